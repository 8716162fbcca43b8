"""The attacks of the torchattacks library (Kim, 2020), which is an optional extra."""

import inspect
from typing import Any, ClassVar, Literal

import torch
from pydantic import ConfigDict, NonNegativeFloat, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor

from robustkit import Attack, Number, Options, Target, Threat, UserError, format_suggestion, hookimpl
from robustkit_attacks.model_adapter import ModelAdapter

_BUDGET_PARAMETERS = ("eps", "max_epsilon")
_DLR_ATTACKS = ("APGD", "APGDT", "AutoAttack")
_MAX_CLASS_COUNT = 10
"""The library uses `n_classes` only to target the `n_classes - 1` likeliest incorrect classes; AutoAttack takes 9."""
_UNBOUNDED_ATTACK_NORMS: dict[str, Literal["l0", "l1"]] = {
    **dict.fromkeys(("JSMA", "OnePixel", "Pixle", "SparseFool"), "l0"),
    **dict.fromkeys(("EADEN", "EADL1"), "l1"),
}


def _import_attack_class(name: str) -> Any:
    try:
        import torchattacks
    except ImportError:
        raise UserError(f"The attack {name} requires torchattacks. Install it: pip install torchattacks") from None
    attack_classes = {key: value for key, value in vars(torchattacks).items() if inspect.isclass(value)}
    if name not in attack_classes:
        raise UserError(
            f"torchattacks has no attack '{name}'. Use torchattacks:NAME. {format_suggestion(name, attack_classes)}"
        )
    return attack_classes[name]


class LibraryAttack(Attack):
    """Base class that forwards its options, under the same names, to the torchattacks class `library_name`."""

    library_name: str

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.arguments = self.options.model_dump()
        self.library_name = self.arguments.pop("variant", None) or getattr(self, "library_name", "")
        self._attack_class = _import_attack_class(self.library_name)
        parameters = inspect.signature(self._attack_class).parameters
        self.defaults = {name: parameter.default for name, parameter in parameters.items() if name != "model"}
        self._budget_parameter = next((name for name in _BUDGET_PARAMETERS if name in self.defaults), None)
        if not self._budget_parameter:
            self.own_norm = _UNBOUNDED_ATTACK_NORMS.get(self.library_name, "l2")
        elif "norm" in self.defaults:
            self.norms = ("linf", "l2")
        else:
            self.norms = ("l2",) if self.library_name.endswith("L2") else ("linf",)

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        derived_arguments = {"norm": threat.norm.capitalize(), "n_classes": min(model.traits.classes, _MAX_CLASS_COUNT)}
        if "seed" in self.defaults:  # These attacks reseed torch, by default with 0 or the time.
            derived_arguments["seed"] = int(torch.randint(2**31, ()))
        if self._budget_parameter:
            derived_arguments[self._budget_parameter] = threat.eps
            if "alpha" in self.defaults:  # Keep the library's ratio of step size to budget.
                derived_arguments["alpha"] = self.defaults["alpha"] * threat.eps / self.defaults[self._budget_parameter]
        arguments = {name: value for name, value in derived_arguments.items() if name in self.defaults} | self.arguments
        # The library's Pixle swaps height and width.
        needs_square = self.library_name == "Pixle" and images.shape[2] != images.shape[3]
        min_logit_count = 4 if self.library_name in _DLR_ATTACKS else 2
        adapter = ModelAdapter(model, images, pad_to_square=needs_square, min_logit_count=min_logit_count)
        with model.disable_features(bf16=True):
            attack = self._attack_class(adapter, **arguments)
            attack.set_device(images.device)
            return adapter.crop_images(attack(adapter.pad_images(images), labels))


class AnyTorchattackOptions(Options):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")
    variant: str = ""
    """The name of the torchattacks class. All other options are passed to its constructor."""


class AnyTorchattack(LibraryAttack):
    """Any attack of torchattacks, written `torchattacks:NAME`."""

    options: AnyTorchattackOptions

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if required_names := [name for name, default in self.defaults.items() if default is inspect.Parameter.empty]:
            raise UserError(
                f"torchattacks:{self.library_name} requires the arguments {', '.join(required_names)}, "
                "which cannot be set as options."
            )
        self.arguments = {name: self._parse_option(name, value) for name, value in self.arguments.items()}

    def _parse_option(self, name: str, value: Any) -> Any:
        """Validate the option `name`, and convert a string `value` to the type of the library's default."""
        option_names = self.defaults.keys() - {*_BUDGET_PARAMETERS, "norm"}
        key = f"torchattacks:{self.library_name}.{name}"
        if name not in option_names:
            raise UserError(f"Unknown option '{key}'. {format_suggestion(name, option_names)}")
        default = self.defaults[name]
        value_type: Any = type(default) if isinstance(default, bool | str) else int | Number
        try:
            return TypeAdapter(value_type).validate_python(value) if isinstance(value, str) else value
        except ValidationError:
            raise UserError(f"{key} must be a value like {default!r}; got {value!r}.") from None


class CarliniWagnerOptions(Options):
    steps: PositiveInt = 50
    """Number of Adam steps."""
    c: PositiveFloat = 1.0
    """The weight of the margin loss relative to the distance. It is fixed, with no binary search."""
    kappa: NonNegativeFloat = 0.0
    """The margin at which the loss saturates."""
    lr: PositiveFloat = 0.01
    """Adam's learning rate."""


class CarliniWagner(LibraryAttack):
    """Carlini and Wagner's L2 attack (2017). It has no budget."""

    options: CarliniWagnerOptions
    library_name = "CW"


class PixleOptions(Options):
    restarts: PositiveInt = 20
    """Number of restarts."""
    max_iterations: PositiveInt = 10
    """Number of patches tried in each restart."""


class Pixle(LibraryAttack):
    """Rearranges a few pixels, without gradients (Pomponi et al., 2022). It has no budget."""

    options: PixleOptions
    library_name = "Pixle"


class OnePixelOptions(Options):
    pixels: PositiveInt = 1
    """Number of pixels to change."""
    steps: PositiveInt = 10
    """Number of generations of differential evolution."""
    popsize: PositiveInt = 10
    """The population size."""


class OnePixel(LibraryAttack):
    """Sets single pixels to arbitrary values, without gradients (Su et al., 2019)."""

    options: OnePixelOptions
    library_name = "OnePixel"


class SparseFoolOptions(Options):
    steps: PositiveInt = 10
    """Maximum number of linearisations of the decision boundary."""
    lam: PositiveFloat = 3.0
    """λ: larger values change more pixels, and need fewer steps."""
    overshoot: NonNegativeFloat = 0.02
    """The relative overshoot past the decision boundary."""


class SparseFool(LibraryAttack):
    """Minimises the number of changed pixels (Modas et al., 2019). It has no budget."""

    options: SparseFoolOptions
    library_name = "SparseFool"

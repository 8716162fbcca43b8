"""The base classes of plugins."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, get_type_hints

from robustkit.hooks.options import Options


class Plugin:
    """The base class of plugins. A subclass implements some of the hooks in `robustkit.hooks.specs`.

    Annotate `options` with an `Options` subclass to accept settings. The first line of the class's
    docstring is its summary in `robustkit plugins list`.
    """

    options: Options
    priority: ClassVar[int] = 0
    """Plugins apply in ascending order of priority, then of name."""
    objective: ClassVar[bool] = False
    """True if its loss streams replace the base loss. A phase has at most one objective."""
    capturable: bool = False
    """True if its views, losses, modules and attack can be replayed as CUDA graphs. It is not inherited."""

    code: str | None = None
    """For a plugin that is not installed: its file, or a marker for an object in memory. robustkit sets it."""

    def __init__(self, **options: Any) -> None:
        self.options = self.get_options_class().parse(options)

    def __init_subclass__(cls) -> None:
        if "capturable" not in vars(cls):
            cls.capturable = False

    @classmethod
    def get_options_class(cls) -> type[Options]:
        """Return the class with which `options` is annotated."""
        options_class: type[Options] = get_type_hints(cls)["options"]
        return options_class

    def conflict(self, other: "Plugin") -> str | None:
        """Check whether this plugin can run in the same phase as another.

        Args:
            other: Another plugin of the phase.

        Returns:
            The reason for the conflict, or None if they are compatible.
        """
        return "both replace the base loss" if self.objective and other.objective else None

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and primitive values that a resumed run must restore."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the plugin's state on resuming. It is called after `start_phase`.

        Args:
            state: A result of `state_dict`.
        """


class Attack(Plugin):
    """A plugin that implements the `attack` hook."""

    norms: tuple[str, ...] = ("linf", "l2", "l1")
    """The norms that it supports."""
    own_norm: Literal["l0", "l1", "l2", "linf"] | None = None
    """Set if it ignores `threat.eps`. It is then measured in this norm, and only examples within the budget count."""
    adaptive: ClassVar[bool] = False
    """True if it averages over repeated passes of a randomised model."""
    own_batching: ClassVar[bool] = False
    """True if it accepts any number of images, and passes at most `model.batch_size` to the model per call."""
    training_options: ClassVar[Mapping[str, Any]] = {}
    """Option defaults that apply when it generates training examples."""

    def expected_passes(self, randomized: bool) -> tuple[float, float] | None:
        """Estimate the attack's cost, from which the duration of an evaluation is predicted.

        Args:
            randomized: True if the model's outputs differ between passes.

        Returns:
            The passes per image without a gradient and with a gradient, or None if they are unknown.
        """
        return None

    @property
    def is_bounded(self) -> bool:
        """True if its examples stay within `threat.eps`."""
        return self.own_norm is None

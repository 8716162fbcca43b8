"""Every setting of training and evaluation. `None` selects a default that depends on the data and the model."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from robustkit.config.fields import CommaSeparated, Number, SettingsModel
from robustkit.config.shipped import DEFAULT_ATTACK, DEFAULT_DATA, DEFAULT_MODEL, EVALUATION_ATTACKS
from robustkit.runtime.class_files import Classes, parse_classes
from robustkit.runtime.entry_points import PROTOCOL_GROUP, list_entry_points
from robustkit.runtime.errors import format_suggestion
from robustkit.runtime.parsing import parse_list

Norm = Literal["linf", "l2", "l1"]
Precision = Literal["auto", "bf16", "fp32"]
Activation = Literal["relu", "silu"]
Optimizer = Literal["sgd", "adamw", "muon"]
Schedule = Literal["onecycle", "cosine", "step", "multistep", "constant"]
Balance = Literal["auto", "none"]
Labels = Literal["given", "predicted"]
Checkpoint = Literal["best", "last"]
GateName = Literal["robust", "clean", "worst_class"]
Budget = Annotated[Number, Field(ge=0)]
PositiveNumber = Annotated[Number, Field(gt=0)]
UnitFraction = Annotated[Number, Field(ge=0, le=1)]

IN_MEMORY = "<in memory>"
"""The placeholder in a stored config for a module or tensors that were passed to the Python API."""
UNDEFENDED = "undefended"
MAX_SIZE = 4096
DEFAULT_NORM: Norm = "linf"
DEFAULT_DRAW_COUNT = 32
CODE_KEY = "code"
"""The option of an unpackaged plugin that holds its file or its instance."""

SETTINGS_EXCLUDED_FROM_TASK_KEY = frozenset({"device", "checkpoint_seconds"})
"""Hardware settings that do not distinguish one sweep task from another."""
SETTINGS_MUTABLE_ON_RESUME = SETTINGS_EXCLUDED_FROM_TASK_KEY | {"precision", "compile"}
"""Hardware settings that may change on resume. `precision` and `compile` affect rounding, so task keys include them."""


def _check_protocol(name: str) -> str:
    if name not in (entry_points_by_name := list_entry_points(PROTOCOL_GROUP)):
        raise ValueError(f"no such protocol is installed. {format_suggestion(name, entry_points_by_name)}".rstrip("."))
    return name


def _parse_gates(value: object) -> object:
    """Convert `0.45` or `robust=0.45,clean=0.9` to a table of thresholds."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        assignments = (str(item).rpartition("=") for item in parse_list(value))
        pairs = [(name.strip() or "robust", threshold) for name, _, threshold in assignments]
    if not pairs or len(dict(pairs).keys() & set(get_args(GateName))) < len(pairs):
        raise ValueError("expected 0.45 or robust=0.45,clean=0.9,worst_class=0.2, with each gate at most once")
    return dict(pairs)


class Config(SettingsModel):
    """The settings common to training and evaluation."""

    plugins: CommaSeparated[str] = ()
    """Plugins to apply, in any order."""
    data: str = DEFAULT_DATA
    """A data set name or a path that an installed data source recognises."""
    model: str = DEFAULT_MODEL
    """An architecture that an installed model source recognises, or `file.py:factory`."""
    pretrained: bool = False
    """Start from the architecture's pretrained weights."""
    weights: str | None = None
    """Start from this weights file."""
    eps: Budget | None = None
    """The perturbation budget, for images in [0, 1]."""
    norm: Annotated[Norm, BeforeValidator(lambda name: str(name).lower())] = DEFAULT_NORM
    """The norm of the budget."""
    source: str | None = None
    """A frozen model on which to generate transfer examples: a run, a pretrained architecture or a factory.

    In evaluation, `undefended` is the model without its input transforms.
    """
    batch_size: PositiveInt | None = None
    """Images per optimiser step over all ranks; in evaluation, per forward pass."""
    limit: PositiveInt | None = None
    """Use at most this many images of each split."""
    size: Annotated[int, Field(gt=0, le=MAX_SIZE)] | None = None
    """Resize and centre-crop images to this many pixels square."""
    channels: Annotated[Literal[1, 3], BeforeValidator(int)] | None = None
    """Read images as greyscale (1) or colour (3)."""
    classes: Annotated[Classes, BeforeValidator(parse_classes)] | None = None
    """The class names in output order, or a file of them. In evaluation, several outputs may share a class."""
    normalize: Literal["imagenet"] | None = None
    """Normalise images with this data set's mean and std, for a network that does not normalise its input."""
    mean: CommaSeparated[Number] | None = None
    """Subtract this from images in [0, 1] before the network: one value, or one per channel. It requires `std`."""
    std: CommaSeparated[PositiveNumber] | None = None
    """Divide by this after subtracting `mean`."""
    seed: NonNegativeInt = 0
    """The seed of every random draw except the data split."""
    device: str = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Precision = "auto"
    """The floating-point format inside the model. Perturbations and reported accuracies are always fp32."""
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each plugin's options, written as `PLUGIN.OPTION=VALUE` or as a TOML table."""

    def get_budgets(self) -> tuple[float, ...]:
        return () if self.eps is None else (self.eps,)

    def list_plugin_names(self) -> list[str]:
        """List every plugin that this config uses, including attacks."""
        return list(self.plugins)

    @model_validator(mode="after")
    def _check_budgets_and_weights(self) -> Self:
        for eps in self.get_budgets():
            if self.norm == "linf" and eps >= 1:
                raise ValueError(
                    f"eps = {eps:g} under L∞ allows any perturbation, because pixel values "
                    f"range from 0 to 1. Did you mean {eps:g}/255?"
                )
        if self.pretrained and self.weights:
            raise ValueError("pretrained and weights are mutually exclusive.")
        if self.normalize and (self.mean or self.std):
            raise ValueError("normalize sets mean and std, so it cannot be combined with them.")
        if len(self.mean or ()) != len(self.std or ()):
            raise ValueError(f"mean and std need equally many values; got mean = {self.mean} and std = {self.std}.")
        return self


class TrainingAttack(SettingsModel):
    """The attack that generates training examples, and the mode of the model during the attack."""

    name: str = DEFAULT_ATTACK
    mode: Literal["eval", "train"] = "eval"


class PhaseConfig(SettingsModel):
    """One phase of training. Its `plugins` add to the run's, and its `epochs` and `lr` replace the run's."""

    plugins: CommaSeparated[str] = ()
    epochs: NonNegativeInt | None = None
    lr: PositiveNumber | None = None


class TrainConfig(Config):
    """The settings of `train`."""

    init: str | None = None
    """Continue from this run's best weights, with its model, data, split and threat."""
    attack: TrainingAttack = TrainingAttack()
    """The attack that generates training examples. `attack.mode=train` attacks the model in training mode."""
    built_in_activation: Activation | None = None
    """With `silu`, a randomly initialised architecture is replaced by its `_silu` variant, if it has one."""
    epochs: NonNegativeInt | None = None
    """Passes over the training images."""
    lr: PositiveNumber | None = None
    """The peak learning rate."""
    optimizer: Optimizer | None = None
    """The optimiser."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's or Muon's momentum, or AdamW's β₁."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's β₂."""
    weight_decay: NonNegativeFloat | None = None
    """Weight decay. AdamW and Muon exclude biases and normalisation layers."""
    schedule: Schedule | None = None
    """The learning-rate schedule within a phase."""
    lr_warmup: UnitFraction | None = None
    """The fraction of a phase over which the learning rate rises from zero."""
    step_size: PositiveInt = 2500
    """Optimiser steps between learning-rate decays of the `step` schedule."""
    milestones: CommaSeparated[UnitFraction] = (0.5, 0.75)
    """The fractions of a phase at which the `multistep` schedule decays the learning rate."""
    gamma: PositiveNumber = 0.1
    """The factor of each learning-rate decay."""
    eps_warmup: UnitFraction | None = None
    """The fraction of the first phase over which the training ε rises from zero."""
    head_warmup: UnitFraction | None = None
    """The fraction of the first phase in which only the classifier head is trained, at 10 × `lr`."""
    accumulate: PositiveInt = 1
    """Split each batch into this many microbatches, to save memory."""
    augment: CommaSeparated[Literal["shift", "resized_crop", "flip", "light", "none"]] | None = None
    """Augmentations of training images. `light` is `flip` if a test shows that it keeps labels, else `none`."""
    balance: Balance = "auto"
    """With `auto`, sampling is class-balanced if the largest class has twice the images of the smallest."""
    split_seed: NonNegativeInt = 0
    """The seed that splits a data set that has no test or validation images."""
    validation_attack: str = DEFAULT_ATTACK
    """The attack used for validation, with its default options for training."""
    validate_every: PositiveInt | None = None
    """Epochs between validations, each of which also saves the weights. A phase's last epoch is always validated."""
    test_attacks: CommaSeparated[str] = ()
    """The attacks of the final evaluation, with their default options. By default, those of `eval`."""
    test_images: NonNegativeInt = 1000
    """The maximum number of test images in the final evaluation; 0 skips it."""
    compile: bool | None = None
    """Run the model through `torch.compile`. By default on CUDA, in phases that are long enough to amortise it."""
    checkpoint_seconds: NonNegativeFloat = 300
    """The maximum time between checkpoints. One is also written after each epoch, and on Ctrl-C or SIGTERM."""
    phases: tuple[PhaseConfig, ...] = ()
    """Consecutive phases, each with additional `plugins` and optional `epochs` and `lr`."""

    def list_plugin_names(self) -> list[str]:
        return [*self.plugins, *(name for phase in self.phases for name in phase.plugins), self.attack.name]

    @model_validator(mode="after")
    def _check_initial_weights(self) -> Self:
        if self.init and (self.pretrained or self.weights):
            raise ValueError("pretrained, weights and init are mutually exclusive.")
        return self


class EvalConfig(Config):
    """The settings of `evaluate`."""

    eps: CommaSeparated[Budget] = ()  # type: ignore[assignment]
    """The perturbation budgets. Several give an accuracy curve; `robust_accuracy` refers to the first."""
    attacks: CommaSeparated[str] = ()
    """The attacks. An image is robust only if every attack fails on it. The default depends on `norm`."""
    protocol: Annotated[str, AfterValidator(_check_protocol)] | None = None
    """An installed evaluation protocol to report in addition to the white-box result."""
    protocol_attacks: CommaSeparated[str] = ()
    """The attacks of `protocol` to run, by their labels in the protocol."""
    checkpoint: Checkpoint = "best"
    """The weights of the run to evaluate."""
    labels: Labels = "given"
    """With `predicted`, each image is labelled by the model's clean prediction, and the result is its stability."""
    draws: PositiveInt = DEFAULT_DRAW_COUNT
    """The number of predictions per image for a randomised model."""
    groups: dict[str, CommaSeparated[str]] = Field(default_factory=dict)
    """Named sets of classes to report on, written as `groups.pets=cat,dog`."""
    fail_under: Annotated[dict[GateName, UnitFraction], BeforeValidator(_parse_gates)] | None = None
    """Gates: the lowest `robust`, `clean` and `worst_class` accuracy that passes. A single number is `robust`."""

    @field_validator("eps", mode="before")
    @classmethod
    def _reject_decimal_comma(cls, value: object) -> object:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+),(\d+(/\d+)?)", value.strip())):
            left, right = match[1], match[2]
            raise ValueError(f"ambiguous comma. Write {left}.{right} for one budget, or {left}.0,{right} for two")
        return value

    def get_budgets(self) -> tuple[float, ...]:
        return self.eps

    def list_plugin_names(self) -> list[str]:
        return [*self.plugins, *(self.attacks or EVALUATION_ATTACKS[self.norm])]

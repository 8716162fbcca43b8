"""Finds the settings that other settings make inert, so that a command rejects them instead of ignoring them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from robustkit.config.defaults import apply_training_defaults
from robustkit.config.schema import Config, EvalConfig, TrainConfig
from robustkit.config.serialization import dump_config
from robustkit.runtime.errors import UserError

_SCHEDULES_BY_SETTING = {"step_size": ("step",), "milestones": ("multistep",), "gamma": ("step", "multistep")}


@dataclass(frozen=True)
class InertSetting:
    """Why a setting has no effect."""

    reason: str
    """The end of the sentence "KEY has no effect ...", and the remedy."""
    context_keys: tuple[str, ...] = ()
    """The settings that make it inert. A flag that sets one of them overrides the inert setting of a config file."""


def find_inert_training_settings(config: TrainConfig) -> dict[str, InertSetting]:
    """Return the settings that a training with `config` would not read, whether or not they are set."""
    resolved_config = apply_training_defaults(
        config, side=1
    )  # The default optimiser and schedule do not depend on `side`.
    inert = {
        key: InertSetting(
            f"under the {resolved_config.schedule} schedule. Pass --set schedule={' or '.join(schedules)}",
            ("schedule",),
        )
        for key, schedules in _SCHEDULES_BY_SETTING.items()
        if resolved_config.schedule not in schedules
    }
    if resolved_config.optimizer == "sgd":
        inert["beta2"] = InertSetting("with the optimizer sgd. Pass --set optimizer=adamw or muon", ("optimizer",))
    if not config.test_images:
        inert["test_attacks"] = InertSetting("with test_images = 0. Raise test_images", ("test_images",))
    for key in ("epochs", "lr"):
        if config.phases and all(getattr(phase, key) not in (None, getattr(config, key)) for phase in config.phases):
            inert[key] = InertSetting(f"because every phase sets {key}. Set it in `phases`", ("phases",))
    return inert


def find_inert_evaluation_settings(config: EvalConfig, has_run: bool) -> dict[str, InertSetting]:
    """Return the settings that an evaluation with `config` would not read, whether or not they are set."""
    inert = {}
    if not config.protocol:
        inert["protocol_attacks"] = InertSetting("without a protocol. Pass --protocol", ("protocol",))
    if not has_run:
        inert["checkpoint"] = InertSetting("without a run. Name a run directory")
    return inert


def reject_inert_settings(
    inert: Mapping[str, InertSetting], layer: Mapping[str, Any], upper_keys: Collection[str] = ()
) -> None:
    """Check that every setting of a layer takes effect.

    Args:
        inert: The settings that have no effect in the final config.
        layer: Settings that the user wrote. If it is complete, as a copy of a stored config is, defaults are accepted.
        upper_keys: The keys of the layer above `layer`.

    Raises:
        UserError: A setting of `layer` is inert, and `upper_keys` is not the cause.
    """
    is_complete = layer.keys() >= dump_config(Config()).keys()
    defaults = dump_config(TrainConfig()) | dump_config(EvalConfig())
    for key in sorted(inert.keys() & layer.keys()):
        is_default = is_complete and layer[key] == defaults.get(key, layer[key])
        if not is_default and set(inert[key].context_keys).isdisjoint(upper_keys):
            raise UserError(f"{key} has no effect {inert[key].reason}, or remove {key}.")

"""Resolves the settings of a training into a `TrainConfig`. Imports no torch, so invalid settings fail fast."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustkit.builders.config import build_config, resolve_plugin_reference
from robustkit.builders.pretrained_default import apply_pretrained_default
from robustkit.config import layers
from robustkit.config.applicability import InertSetting, find_inert_training_settings, reject_inert_settings
from robustkit.config.defaults import apply_training_defaults
from robustkit.config.fields import resolve_if_path
from robustkit.config.layers import Settings
from robustkit.config.recipes import get_recipe_file, read_settings
from robustkit.config.runs import Run
from robustkit.config.schema import IN_MEMORY, SETTINGS_MUTABLE_ON_RESUME, TrainConfig
from robustkit.config.serialization import is_stored_config
from robustkit.hooks.registry import load_plugin_class
from robustkit.runtime import user_code
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.runtime.parsing import parse_list

_FIXED_BY_INIT = ("model", "size", "channels", "normalize", "mean", "std")
_INHERITED_FROM_INIT = (*_FIXED_BY_INIT, "data", "norm", "eps", "split_seed", "augment", "optimizer", "weight_decay")
_INHERITED_ON_RESUME = ("balance", "head_warmup", "batch_size", "epochs", "lr", "weight_decay", "augment")
"""A resumed run keeps its original values of these, even if this release has different defaults."""
_MIN_SGD_SCALE_LR = 0.05
"""A learning rate from this value upwards is usual for SGD, and destroys pretrained weights under AdamW."""


def describes_training(overrides: Mapping[str, Any], config_file: PathLike | None, recipe: str | None) -> bool:
    """Return True if a command has a config file, a recipe or any setting other than those of the hardware."""
    keys = {key for key, value in overrides.items() if value is not None}
    return bool(config_file or recipe or keys - SETTINGS_MUTABLE_ON_RESUME)


def find_resumed_run(output_directory: PathLike | None, resume: bool, may_start: bool = True) -> Run | None:
    """Open the run to resume. Return None if it does not exist yet, so that a batch script can always pass --resume.

    Args:
        output_directory: The value of `--out`.
        resume: The value of `--resume`.
        may_start: False if the command has no settings from which to start a run.

    Raises:
        UserError: `resume` is set without `output_directory`, or there is no run and `may_start` is False.
    """
    if not resume:
        return None
    if not output_directory:
        raise UserError("--resume needs --out, the directory of the run to resume.")
    if Run(Path(output_directory).expanduser()).exists():
        return Run.open(output_directory)
    if not may_start:
        raise UserError(f"{output_directory} holds no run to resume. Correct --out, or pass --data to start a run.")
    return None


def read_config_layer(config_file: PathLike | None, recipe: str | None, flags: Settings) -> Settings:
    """Read a config file or a recipe, and record whether the code that it names may be imported.

    A file stored in a run or an evaluation may come from a third party, so its code requires `trust_code`.

    Args:
        config_file: The value of `--config`.
        recipe: The value of `--recipe`.
        flags: The layer above. Values that it overrides are not checked for code.

    Returns:
        The settings, or an empty dict if neither source is set.

    Raises:
        UserError: Both sources are set, the source is unreadable or empty, it names untrusted code or a missing
            plugin, or `flags` would discard the recipe's method.
    """
    if config_file is not None and recipe is not None:
        raise UserError("--config and --recipe are mutually exclusive.")
    if recipe is not None:
        settings = read_settings(get_recipe_file(recipe))
        _check_recipe_plugins(recipe, settings.get("plugins", []), parse_list(flags.get("plugins", ())))
        return settings
    if config_file is None:
        return {}
    path = Path(config_file).expanduser()
    if not (settings := read_settings(path)):
        raise UserError(f"The config file {path} has no settings. Add some, or remove --config.")
    if origin := _find_stored_origin(path):
        effective_settings = {
            key: value for key, value in settings.items() if isinstance(value, dict) or key not in flags
        }
        user_code.mark_origin_untrusted(origin, effective_settings)
    else:
        user_code.allow_code(settings)
    if Run(path.parent).exists() and "plugins" not in flags:
        run = Run.open(path.parent)
        run.require_plugins(run.read_json("run")["versions"]["plugins"])
    return settings


def _check_recipe_plugins(recipe: str, recipe_plugins: list[str], references: list[Any]) -> None:
    """Reject a `--plugins` that may be meant to add to `recipe_plugins`, which it would replace.

    It is a replacement if it is empty, repeats one of `recipe_plugins`, or exchanges one objective for another.
    """
    plugins = list(map(resolve_plugin_reference, references))
    if not plugins or not recipe_plugins or any(name in recipe_plugins for name, _ in plugins):
        return
    has_objective = any(load_plugin_class(name, tables.get(name)).objective for name, tables in plugins)
    if dropped_names := [name for name in recipe_plugins if not (has_objective and load_plugin_class(name).objective)]:
        added_names = [item if isinstance(item, str) else type(item).__name__ for item in references]
        raise UserError(
            f"--plugins replaces the plugins of the recipe '{recipe}', so {', '.join(dropped_names)} would not run. "
            f"To run both, pass --plugins {','.join([*dropped_names, *added_names])}. To replace them, set `plugins` "
            f'in a --config file with extends = "{recipe}".'
        )


def read_user_settings(config_file: PathLike | None) -> Settings:
    """Return the settings that the user wrote in `config_file`: none of a stored config or of the extended recipe."""
    if config_file is None or is_stored_config(path := Path(config_file).expanduser()):
        return {}
    return layers.read_toml(path)


def _find_stored_origin(config_path: Path) -> Path | None:
    """Return the run or evaluation directory that contains `config_path` or any path in its symlink chain."""
    if any((config_path.parent / name).exists() for name in ("run.json", "evaluation.json", "subject.sha256")):
        return config_path.parent
    return _find_stored_origin(config_path.parent / config_path.readlink()) if config_path.is_symlink() else None


def resolve_train_config(
    overrides: Mapping[str, Any], config_file: PathLike | None, recipe: str | None, resumed_run: Run | None
) -> TrainConfig:
    """Collect the layers of a training's settings and validate them. `layers.merge_layers` defines the precedence.

    Args:
        overrides: Command-line flags or keyword arguments. Keys may be dotted.
        config_file: The value of `--config`.
        recipe: The value of `--recipe`.
        resumed_run: The run to resume. Its config file is the default of `config_file`.

    Returns:
        The config. Settings whose defaults depend on the data or the model are still None.

    Raises:
        UserError: A setting is unknown, invalid or inert, or conflicts with the `init` run.
    """
    flags = layers.expand_dotted_keys(overrides)
    resumed_layer = resumed_run.read_config() if resumed_run else {}
    resumed_layer = {key: resumed_layer[key] for key in _INHERITED_ON_RESUME if key in resumed_layer}
    default_file = resumed_run.config_path if resumed_run and not recipe else None
    file_layer = read_config_layer(config_file or default_file, recipe, flags)
    if "sweep" in file_layer:
        raise UserError(f"{config_file or recipe} describes a sweep. Run it with `robustkit ablate`.")
    config = build_train_config(flags, file_layer, resumed_layer)
    if not resumed_run:  # A resumed run repeats its original command, and any changed setting is rejected later.
        user_settings = read_user_settings(config_file)
        inert = find_inert_settings(config, user_settings | flags)
        reject_inert_settings(inert, flags)
        reject_inert_settings(inert, user_settings, flags)
    return config


def build_train_config(flags: Settings, file_layer: Settings, resumed_layer: Settings) -> TrainConfig:
    """Merge the layers over those of the `init` run and validate them, accepting inert settings.

    Raises:
        UserError: A setting is unknown or invalid, or conflicts with the `init` run.
    """
    init_layer = _read_init_layer(file_layer | flags)
    lower_layers = layers.merge_lower_layers(init_layer, resumed_layer, file_layer, flags=flags)
    config = apply_pretrained_default(build_config(TrainConfig, lower_layers, flags))
    if not resumed_layer and "optimizer" not in file_layer | flags:
        _check_lr_scale(config)
    return config


def _check_lr_scale(config: TrainConfig) -> None:
    lr = max([config.lr or 0, *(phase.lr or 0 for phase in config.phases)])
    if lr >= _MIN_SGD_SCALE_LR and apply_training_defaults(config, side=1).optimizer == "adamw":
        raise UserError(
            f"lr = {lr:g} is usual for SGD, but fine-tuning defaults to AdamW. "
            "Pass --set optimizer=sgd, or --set optimizer=adamw to confirm."
        )


def find_inert_settings(config: TrainConfig, settings: Settings) -> dict[str, InertSetting]:
    """Extend `find_inert_training_settings` by those of `settings` that depend on plugins, the model or a run."""
    table_names = {key for key, value in settings.items() if isinstance(value, dict)} - TrainConfig.model_fields.keys()
    unused_plugin = InertSetting("because that plugin is not in use. Add it", ("plugins", "attack", "phases"))
    inert = find_inert_training_settings(config) | dict.fromkeys(table_names - config.options.keys(), unused_plugin)
    if "built_in_activation" in settings and not _applies_activation(config):
        inert["built_in_activation"] = InertSetting(
            f"on {config.model}. Use a randomly initialised built-in architecture",
            ("model", "pretrained", "weights", "init"),
        )
    if "split_seed" in settings and config.init and (run := Run(Path(config.init).expanduser())).exists():
        stored_settings = run.read_config()
        if (
            stored_settings["data"] in (config.data, resolve_if_path(config.data))
            and stored_settings["split_seed"] != config.split_seed
        ):
            inert["split_seed"] = InertSetting("with --init, which keeps its run's split. Remove --init", ("init",))
    return inert


def _applies_activation(config: TrainConfig) -> bool:
    """Return True if `built_in_activation` selects a variant of the model, or the model already is that variant."""
    from robustkit.builders.model_definitions import resolve_model  # Imports torch.

    activation = config.built_in_activation
    if config.pretrained or config.weights or config.init or config.model == IN_MEMORY:
        return activation != "silu"
    name = resolve_model(config.model, activation=activation).name
    return name != resolve_model(config.model).name or name.endswith("_silu") == (activation == "silu")


def inherit_from_runs(config: TrainConfig, resumed_run: Run | None) -> TrainConfig:
    """Fill the settings that are None from the `init` run and the resumed run.

    A sweep needs this because it builds its configs before those runs exist.

    Raises:
        UserError: `config` conflicts with the `init` run.
    """
    explicit_settings = {key: value for key, value in config if value is not None}
    resumed_layer = resumed_run.read_config() if resumed_run else {}
    resumed_layer = {key: resumed_layer[key] for key in resumed_layer.keys() & TrainConfig.model_fields}
    init_layer = _read_init_layer(resumed_layer | explicit_settings)
    return TrainConfig.parse(layers.merge_layers(init_layer, resumed_layer, flags=explicit_settings))


def _read_init_layer(upper_layers: Settings) -> Settings:
    """Return the settings inherited from the run that `upper_layers` names as `init`, if any."""
    if not isinstance(init := upper_layers.get("init"), str):
        return {}
    run = Run.open(init)
    stored_settings = run.read_config()
    for key in _FIXED_BY_INIT:
        value = upper_layers.get(key)
        requested_value = user_code.resolve_code_spec(str(list(value) if isinstance(value, tuple) else value))
        if key in upper_layers and requested_value not in (str(stored_settings.get(key)), IN_MEMORY):
            raise UserError(
                f"--init uses the {key} of {run.path}; got {key} = {upper_layers[key]}. Remove one of them."
            )
    return {key: stored_settings[key] for key in _INHERITED_FROM_INIT if key in stored_settings}

"""Resolves the settings of an evaluation into an `EvalConfig`. Imports no torch, so invalid settings fail fast."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustkit.builders.config import build_config, list_used_plugins, select_plugin_tables
from robustkit.builders.pretrained_default import apply_pretrained_default
from robustkit.config import layers
from robustkit.config.applicability import find_inert_evaluation_settings, reject_inert_settings
from robustkit.config.layers import Settings
from robustkit.config.runs import Run
from robustkit.config.schema import DEFAULT_NORM, EvalConfig
from robustkit.config.shipped import EVALUATION_ATTACKS
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.runtime.parsing import parse_list

_FIXED_BY_RUN = ("model", "weights", "pretrained", "size", "channels", "normalize", "mean", "std")
_INHERITED_FROM_RUN = ("data", "norm", "eps")


def find_evaluated_run(model: PathLike) -> Run | None:
    """Open the run that `model` names. Return None for any other string, file or directory.

    Raises:
        UserError: `model` is a path object that does not exist.
    """
    path = Path(model).expanduser()
    return Run.open(model) if Run(path).exists() or not (isinstance(model, str) or path.exists()) else None


def resolve_eval_config(overrides: Mapping[str, Any], run: Run | None) -> EvalConfig:
    """Collect the layers of an evaluation's settings and validate them. `layers.merge_layers` defines the precedence.

    Args:
        overrides: Command-line flags or keyword arguments. Keys may be dotted.
        run: The run to evaluate, which supplies `data`, `norm` and `eps`.

    Returns:
        The config. Settings whose defaults depend on the data or the model are still unset.

    Raises:
        UserError: A setting is unknown, invalid or inert, or is fixed by `run`.
    """
    flags = layers.expand_dotted_keys(overrides)
    run_layer = _read_run_layer(run, flags) if run else {}
    flags |= _add_gate_attacks(run_layer | flags)
    config = build_config(EvalConfig, run_layer, flags, _list_model_plugins(run) if run else ())
    reject_inert_settings(find_inert_evaluation_settings(config, has_run=run is not None), flags)
    return apply_pretrained_default(config)


def inherit_from_run(config: EvalConfig, run: Run) -> EvalConfig:
    """Fill the unset `data`, `norm` and `eps` of `config` from `run`.

    A sweep needs this because it builds its configs before the run exists.

    Raises:
        UserError: `config` has a setting that `run` fixes, or options for a plugin that is not in use.
    """
    explicit_settings = {key: value for key, value in config if key in config.model_fields_set and value is not None}
    used_names = [*list_used_plugins(config, config.options), *_list_model_plugins(run)]
    explicit_settings["options"] = select_plugin_tables(config.options, used_names, config.options)
    settings = layers.merge_layers(_read_run_layer(run, explicit_settings), flags=explicit_settings)
    return EvalConfig.parse(settings | _add_gate_attacks(settings))


def _add_gate_attacks(settings: Settings) -> Settings:
    """Return a layer that adds the norm's default attacks to `attacks`, so that a weak attack cannot pass a gate."""
    if "fail_under" not in settings or not (attacks := parse_list(settings.get("attacks", ()))):
        return {}
    default_attacks = EVALUATION_ATTACKS.get(str(settings.get("norm", DEFAULT_NORM)).lower(), ())
    return {"attacks": [*(name for name in default_attacks if name not in attacks), *attacks]}


def _read_run_layer(run: Run, flags: Settings) -> Settings:
    for key in _FIXED_BY_RUN:
        if flags.get(key):
            raise UserError(f"The run {run.path} fixes the model and the image shape, so {key} cannot be set.")
    stored_settings = run.read_config()
    return {key: stored_settings[key] for key in _INHERITED_FROM_RUN}


def _list_model_plugins(run: Run) -> list[str]:
    return list(run.read_json("run")["model"]["plugins"])

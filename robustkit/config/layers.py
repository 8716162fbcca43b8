"""Reads settings from TOML files and `--set`, and merges the layers in order of precedence."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from robustkit.config.fields import SettingsModel
from robustkit.runtime.errors import UserError

Settings = dict[str, Any]
"""One layer of settings before validation. Nested dicts correspond to TOML tables."""

_DEPENDENT_KEYS = {"norm": ("eps",), "optimizer": ("lr", "weight_decay")}
"""For each setting, those whose scale is specific to its value."""


def read_toml(path: str | os.PathLike[str]) -> Settings:
    """Read a config file and expand its dotted keys.

    Raises:
        UserError: `path` is unreadable, or is not valid UTF-8 TOML.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return expand_dotted_keys(tomllib.loads(text))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the config file {path} as UTF-8 text: {error}") from None
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        # repr() makes invisible characters, such as a pasted no-break space, visible.
        excerpt = "".join(f" {lines[int(line) - 1]!r}" for line in re.findall(r"at line (\d+)", str(error)))
        raise UserError(
            f'{path} is not valid TOML: {error}{excerpt}. Strings and fractions need quotes: "8/255".'
        ) from None


def parse_assignments(assignments: Iterable[str], flag: str = "--set") -> Settings:
    """Parse `key=value` command-line arguments.

    Args:
        assignments: The arguments.
        flag: The flag that received them, for the error message.

    Returns:
        The values by key, both as stripped strings.

    Raises:
        UserError: An argument has no `=`.
    """
    settings = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(f"{flag} takes key=value, such as epochs=3; got '{assignment}'.")
        settings[key.strip()] = value.strip()
    return settings


def expand_dotted_keys(settings: Mapping[str, Any]) -> Settings:
    """Normalise a layer: expand dotted keys, move the tables of `options` to the top level, and drop None values."""
    nested_settings: Settings = {}
    for key, value in settings.items():
        if value is None:
            continue
        value = _convert_to_builtin_types(value)
        if key == "attack" and not isinstance(value, dict | SettingsModel):
            value = {"name": value}
        top_level_key, *nested_keys = key.split(".")
        for nested_key in reversed(nested_keys):
            value = {nested_key: value}
        nested_settings = merge_configs(nested_settings, {top_level_key: value})
    options = nested_settings.get("options")
    if isinstance(options, dict) and all(isinstance(table, dict) for table in options.values()):
        return merge_configs(nested_settings.pop("options"), nested_settings)
    return nested_settings


def _convert_to_builtin_types(value: object) -> object:
    """Convert mappings to dicts and paths to strings, at any depth."""
    if isinstance(value, Mapping):
        return {key: _convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(_convert_to_builtin_types, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def merge_configs(lower_layer: Mapping[str, Any], upper_layer: Mapping[str, Any]) -> Settings:
    """Merge two mappings recursively. Tables merge by key; for any other value, `upper_layer` wins."""
    merged_settings = dict(lower_layer)
    for key, value in upper_layer.items():
        are_both_tables = isinstance(value, dict) and isinstance(merged_settings.get(key), dict)
        merged_settings[key] = merge_configs(merged_settings[key], value) if are_both_tables else value
    return merged_settings


def merge_layers(*lower_layers: Mapping[str, Any], flags: Mapping[str, Any] | None = None) -> Settings:
    """Merge layers by the precedence rule of every command: stored run < recipe or config file < flags.

    A layer that states a `norm` other than the final one loses its `eps`, because a budget is specific to its norm.
    Likewise, one that states another `optimizer` loses its `lr` and `weight_decay`.
    Defaults rank lowest: the schema and `config.defaults` supply them later, for keys that no layer sets.

    Args:
        *lower_layers: The layers below the flags, lowest first.
        flags: Command-line flags or keyword arguments. Their `epochs` and `lr` also override those of each phase.

    Returns:
        The merged settings. No argument is modified.
    """
    flags = flags or {}
    return apply_flags(merge_lower_layers(*lower_layers, flags=flags), flags)


def merge_lower_layers(*lower_layers: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Merge as `merge_layers` does, but take only `norm` and `optimizer` from `flags`."""
    final = {key: layer[key] for layer in (*lower_layers, flags) for key in layer.keys() & _DEPENDENT_KEYS.keys()}
    merged_settings: Settings = {}
    for layer in lower_layers:
        changed_keys = [
            key for key in final.keys() & layer.keys() if str(layer[key]).lower() != str(final[key]).lower()
        ]
        merged_settings = merge_configs(
            merged_settings, _drop_keys(layer, {key for name in changed_keys for key in _DEPENDENT_KEYS[name]})
        )
    return merged_settings | final


def _drop_keys(layer: Mapping[str, Any], keys: set[str]) -> Settings:
    """Return a copy of `layer` without `keys`, also in its phases."""
    kept = {key: value for key, value in layer.items() if key not in keys}
    if isinstance(phases := kept.get("phases"), list):
        kept["phases"] = [_drop_keys(phase, keys) if isinstance(phase, dict) else phase for phase in phases]
    return kept


def apply_flags(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Merge `flags` into `settings`, letting `epochs` and `lr` override every phase that does not set `epochs = 0`."""
    merged_settings = merge_configs(settings, flags)
    if "phases" not in flags and isinstance(phases := settings.get("phases"), list):
        overridden_keys = flags.keys() & {"epochs", "lr"}
        merged_settings["phases"] = [
            {key: phase[key] for key in phase.keys() - overridden_keys}
            if isinstance(phase, dict) and phase.get("epochs") != 0
            else phase
            for phase in phases
        ]
    return merged_settings

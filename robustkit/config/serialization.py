"""Writes and reads the `config.toml` of a run or an evaluation."""

import tomllib
from pathlib import Path

import tomli_w

from robustkit.config.layers import Settings, read_toml
from robustkit.config.schema import IN_MEMORY, Config, EvalConfig, TrainConfig
from robustkit.runtime.errors import UserError

_IMPLICIT_SETTINGS: dict[type[Config], Settings] = {
    TrainConfig: {"balance": "none", "head_warmup": 0.0},
    EvalConfig: {"labels": "given"},
}
"""The values that were in effect if a stored config predates these keys."""


def dump_config(config: Config) -> Settings:
    """Convert `config` to TOML-compatible values, with one top-level table per plugin."""
    settings = config.model_dump(mode="json", exclude_none=True, fallback=lambda _: IN_MEMORY)
    plugin_tables = {name: table for name, table in settings.pop("options").items() if table}
    return {key: value for key, value in settings.items() if key != "phases" or value} | plugin_tables


def format_toml(config: Config) -> str:
    return tomli_w.dumps(dump_config(config))


def read_stored_config(path: Path, config_class: type[Config]) -> Settings:
    """Read the config file of a run or an evaluation.

    Args:
        path: The `config.toml`.
        config_class: The class of the config that was stored.

    Returns:
        The stored settings, with the implicit values of keys that the file predates.

    Raises:
        UserError: The file is unreadable or lacks a required key.
    """
    stored_settings = read_toml(path)
    if missing_keys := sorted({*dump_config(Config()), "eps"} - stored_settings.keys()):
        raise UserError(f"{path.parent} is corrupt: {path.name} lacks {', '.join(missing_keys)}.")
    return _IMPLICIT_SETTINGS.get(config_class, {}) | stored_settings


def is_stored_config(path: Path) -> bool:
    """Return True if `path` holds output of `format_toml`: all required keys, identical formatting and no comments."""
    text = path.read_text(encoding="utf-8-sig")
    stored_settings = tomllib.loads(text)
    return stored_settings.keys() >= dump_config(Config()).keys() and tomli_w.dumps(stored_settings) == text

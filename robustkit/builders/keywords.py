"""Types of the keyword arguments of `train`, `evaluate` and `ablate`, which accept the values that the CLI accepts.

Each function lists the schema's fields as keywords, because type checkers cannot yet combine `Unpack[TypedDict]` with
keywords named after arbitrary plugins. tests/config/test_keywords.py keeps the lists equal to the schema.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from robustkit.config.layers import Settings
from robustkit.config.schema import Config
from robustkit.hooks.plugin import Plugin
from robustkit.runtime.files import PathLike

type NumberLike = float | str
"""A number, or a fraction such as `"8/255"`."""

type NameList = str | Sequence[str]
"""A sequence of names, or a comma-separated string."""

type ClassesLike = PathLike | Sequence[str] | Mapping[str, str | int | Sequence[str | int]]
"""A file, the class names in output order, or the outputs of each class."""

type PluginReference = PathLike | Plugin
"""An installed plugin's name, a `.py` file or a plugin instance."""

type PluginList = PluginReference | Sequence[PluginReference]
"""One plugin, a sequence of plugins, or a comma-separated string."""

type SettingsTable = Mapping[str, object]
"""Nested settings, such as the options of one plugin."""


def select_settings(arguments: Mapping[str, Any], *config_classes: type[Config]) -> Settings:
    """Return the entries of a function's `locals()` that are fields of `config_classes` and are not None."""
    field_names = {name for config_class in config_classes for name in config_class.model_fields}
    return {name: value for name, value in arguments.items() if name in field_names and value is not None}

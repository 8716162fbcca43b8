"""Describes the installed plugins and sources, from their classes and options."""

import inspect
from typing import Any, TypedDict

from robustkit.hooks import registry
from robustkit.hooks.options import Options
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.sources import SOURCE_CLASSES, Source, load_source
from robustkit.runtime.entry_points import PLUGIN_GROUP, format_package, list_entry_points

_CATEGORY_HOOKS = ("attack", "feature_hook", "input_transform", "loss_stream", *registry.SOURCE_FLAGS)
"""The first of these hooks that a plugin implements determines its category."""


class PluginDescription(TypedDict):
    """One entry of `robustkit plugins list --json`."""

    name: str
    package: str
    kind: str
    summary: str
    hooks: list[str]
    options: dict[str, dict[str, Any]]
    syntax: str | None
    """The values that a source recognises. None for other plugins."""
    error: str | None
    """The error message if it fails to load."""


def describe_installed_plugins() -> list[PluginDescription]:
    """Return a description of each installed plugin that `--plugins` or `--attacks` accepts, sorted by name."""
    return [_describe_plugin(name) for name in list_entry_points()]


def describe_installed_sources() -> list[PluginDescription]:
    """Return a description of each installed data source, then of each installed model source."""
    return [
        _describe_plugin(name, base_class)
        for base_class in SOURCE_CLASSES
        for name in list_entry_points(base_class.group)
    ]


def _describe_plugin(name: str, source_base: type[Source] | None = None) -> PluginDescription:
    package = ", ".join(
        map(format_package, list_entry_points(source_base.group if source_base else PLUGIN_GROUP)[name])
    )
    try:
        source = load_source(name, source_base) if source_base else None
        plugin_class = type(source) if source else registry.load_plugin_class(name)
        options = _describe_options(plugin_class.get_options_class())
    except Exception as error:  # A plugin that fails to load must not prevent listing the others.
        return PluginDescription(
            name=name, package=package, kind="broken", summary="", hooks=[], options={}, syntax=None, error=str(error)
        )
    hooks = [hook for hook in registry.HOOK_NAMES if hasattr(getattr(plugin_class, hook, None), "robustkit_impl")]
    return PluginDescription(
        name=name,
        package=package,
        kind=_get_category(plugin_class, hooks),
        summary=(inspect.getdoc(plugin_class) or "").partition("\n")[0],
        hooks=hooks,
        options=options,
        syntax=source.syntax if source else None,
        error=None,
    )


def _describe_options(options_class: type[Options]) -> dict[str, dict[str, Any]]:
    schema = options_class.model_json_schema()["properties"]
    return {
        key: {"default": field.get("default"), "help": field.get("description", "")} for key, field in schema.items()
    }


def _get_category(plugin_class: type[Plugin], hooks: list[str]) -> str:
    if plugin_class.objective:
        return "objective"
    return next((hook.replace("_", " ") for hook in _CATEGORY_HOOKS if hook in hooks), "training aid")

"""Builds a typed config from layers of settings, resolving the plugins that they name."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from robustkit.config.layers import Settings, merge_configs, merge_layers
from robustkit.config.schema import (
    CODE_KEY,
    SETTINGS_MUTABLE_ON_RESUME,
    Config,
    EvalConfig,
    TrainConfig,
    TrainingAttack,
)
from robustkit.config.serialization import dump_config, read_stored_config
from robustkit.config.shipped import EVALUATION_ATTACKS
from robustkit.hooks import registry, unpackaged
from robustkit.hooks.plugin import Attack, Plugin
from robustkit.runtime import user_code
from robustkit.runtime.entry_points import get_entry_point, list_entry_points
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.parsing import parse_list

_CLEARABLE_SETTINGS = ("plugins", "source")
"""The settings for which an empty string means none. For any other it is usually an unset shell variable."""


def resolve_plugin_reference(reference: Any) -> tuple[Any, Settings]:
    """Convert a reference to a plugin into a name and options.

    Args:
        reference: An installed plugin's name, a `.py` file or a plugin instance. Any other value is returned as the
            name, for the schema to reject.

    Returns:
        The name, and `{name: options}` for a file or an instance, or else an empty dict.

    Raises:
        UserError: The name derived from a file or a class collides with an installed plugin or a setting.
    """
    reference = os.fspath(reference) if isinstance(reference, os.PathLike) else reference
    if isinstance(reference, Plugin) and (name := registry.find_installed_name(reference)):
        return name, {name: reference.options.model_dump(mode="json", exclude_unset=True)}
    if not (isinstance(reference, Plugin) or (isinstance(reference, str) and user_code.is_python_file(reference))):
        return reference, {}
    name = unpackaged.derive_plugin_name(reference)
    if name in (*list_entry_points(), *TrainConfig.model_fields, *EvalConfig.model_fields):
        raise UserError(f"The name '{name}' is taken by an installed plugin or a setting. Rename the file or class.")
    return name, {name: {CODE_KEY: user_code.resolve_code_spec(reference) if isinstance(reference, str) else reference}}


def _resolve_plugin_references(settings: Mapping[str, Any]) -> Settings:
    """Replace plugin files and instances with names, and add a table of options for each."""
    plugin_tables: Settings = {}

    def resolve_name(reference: Any) -> Any:
        name, tables = resolve_plugin_reference(reference)
        if tables and plugin_tables.setdefault(name, tables[name]) != tables[name]:
            raise UserError(f"Two different plugins are both named '{name}'. Rename one.")
        return name

    def resolve_name_lists(table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        list_keys = table.keys() & {"plugins", "attacks"}
        return {**table, **{key: list(map(resolve_name, parse_list(table[key]))) for key in list_keys}}

    resolved_settings: Settings = resolve_name_lists(settings)
    if isinstance(attack := resolved_settings.get("attack"), dict) and "name" in attack:
        resolved_settings["attack"] = attack | {"name": resolve_name(attack["name"])}
    if isinstance(resolved_settings.get("phases"), list | tuple):
        resolved_settings["phases"] = list(map(resolve_name_lists, resolved_settings["phases"]))
    return merge_configs(plugin_tables, resolved_settings)


def build_config[C: Config](
    config_class: type[C], stored_settings: Settings, flags: Settings, model_plugins: Iterable[str] = ()
) -> C:
    """Merge `flags` over `stored_settings` and validate the result, importing a plugin only to check unused options.

    Args:
        config_class: The schema.
        stored_settings: The merged layers below the flags. Options for unused plugins are checked and dropped.
        flags: Command-line flags or keyword arguments. Options for unused plugins are an error.
        model_plugins: Plugins that the model already contains. They accept options without being listed.

    Returns:
        The config, with each plugin's table under `options`.

    Raises:
        UserError: A setting is unknown or invalid, or a plugin is not installed.
    """
    _reject_empty_values(config_class, stored_settings | flags)
    stored_settings, flags = _resolve_plugin_references(stored_settings), _resolve_plugin_references(flags)
    settings = merge_layers(stored_settings, flags=flags)
    plugin_tables = {
        key: settings.pop(key)
        for key in list(settings)
        if key not in config_class.model_fields and isinstance(settings[key], dict)
    }
    if "attack" in config_class.model_fields and isinstance(attack := settings.get("attack"), dict):
        # `attack.steps` sets the option `steps` of the selected attack.
        settings["attack"] = {key: attack[key] for key in attack.keys() & TrainingAttack.model_fields}
        if attack_options := {key: attack[key] for key in attack.keys() - TrainingAttack.model_fields}:
            plugin_tables = merge_configs(plugin_tables, {attack.get("name", TrainingAttack().name): attack_options})

    config = config_class.parse(settings)
    for name in config.list_plugin_names():
        if CODE_KEY not in plugin_tables.get(name, ()):
            get_entry_point(name)
    used_names = [*list_used_plugins(config, plugin_tables), *model_plugins]
    used_tables = select_plugin_tables(plugin_tables, used_names, flags)
    return config.model_copy(update={"options": merge_configs(config.options, used_tables)})


def _reject_empty_values(config_class: type[Config], settings: Settings) -> None:
    for key in sorted(settings.keys() & config_class.model_fields.keys() - set(_CLEARABLE_SETTINGS)):
        if (key == "eps" or isinstance(settings[key], str)) and not parse_list(settings[key]):
            raise UserError(f"{key} is empty: {settings[key]!r}. Pass a value, or omit it to use the default.")


def list_used_plugins(config: Config, plugin_tables: Settings) -> list[str]:
    """List the plugins of `config`, and any default attack in `plugin_tables` that runs although it is not listed.

    Args:
        config: The validated settings. An evaluation adds the default attacks if none of its own is bounded by eps.
        plugin_tables: Options by plugin name.
    """
    names = config.list_plugin_names()
    unlisted_names = plugin_tables.keys() & set(EVALUATION_ATTACKS[config.norm]) - set(names)
    if unlisted_names and isinstance(config, EvalConfig):
        attacks = (registry.create_plugin(name, plugin_tables.get(name, {})) for name in config.attacks)
        if not any(isinstance(attack, Attack) and attack.is_bounded for attack in attacks):
            return [*names, *sorted(unlisted_names)]
    return names


def select_plugin_tables(
    plugin_tables: Settings, used_names: Collection[str], explicit_names: Collection[str]
) -> Settings:
    """Return the option tables of the plugins in use.

    Args:
        plugin_tables: Options by plugin name.
        used_names: The plugins in use.
        explicit_names: The plugins whose options the user set explicitly.

    Raises:
        UserError: A table belongs to no plugin or to an unused plugin in `explicit_names`, or is invalid.
    """
    for name, table in plugin_tables.items():
        if name in used_names or CODE_KEY in table:
            continue
        if name.partition(":")[0] not in list_entry_points():
            suggestion = format_suggestion(name, used_names)
            raise UserError(f"Options are set for '{name}', which is not an installed plugin. {suggestion}")
        if name in explicit_names:
            raise UserError(f"Options are set for '{name}', which is not in use. Add the plugin or remove its options.")
        registry.load_plugin_class(name).get_options_class().validate_partial_settings(table, prefix=f"{name}.")
    return {name: table for name, table in plugin_tables.items() if name in used_names}


def validate_resume_config(config_path: Path, config: Config) -> None:
    """Check that a resumed run or evaluation keeps its settings.

    Args:
        config_path: The stored `config.toml`.
        config: The current config, with its defaults applied.

    Raises:
        UserError: A setting outside `SETTINGS_MUTABLE_ON_RESUME` differs.
    """
    stored_settings, current_settings = read_stored_config(config_path, type(config)), dump_config(config)
    for name in stored_settings.keys() & current_settings.keys() & set(list_entry_points()):
        # An option that the stored config predates counts as having had its default value.
        fields = registry.load_plugin_class(name).get_options_class().model_fields
        defaults = {key: fields[key].default for key in current_settings[name].keys() & fields.keys()}
        stored_settings[name] = {
            key: value for key, value in defaults.items() if current_settings[name][key] == value
        } | stored_settings[name]
    compared_keys = (stored_settings.keys() | current_settings.keys()) - SETTINGS_MUTABLE_ON_RESUME
    if changed_keys := sorted(key for key in compared_keys if stored_settings.get(key) != current_settings.get(key)):
        changes = "; ".join(
            f"{key} was {stored_settings.get(key)} and is now {current_settings.get(key)}" for key in changed_keys
        )
        raise UserError(f"Cannot resume {config_path.parent} with different settings: {changes}.")

"""Enumerates the cells of a sweep from its flags and its recipe. Imports no torch."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, product
from pathlib import Path
from typing import Any

from pydantic import Field

from robustkit.builders.config import resolve_plugin_reference
from robustkit.config import layers
from robustkit.config.fields import SettingsModel
from robustkit.config.layers import Settings
from robustkit.config.recipes import resolve_extends
from robustkit.config.schema import CODE_KEY, DEFAULT_NORM, EvalConfig, TrainConfig
from robustkit.config.shipped import DEFAULT_ATTACK
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.parsing import parse_list

MAX_CELL_COUNT = 10_000
_NO_PLUGINS = "none"
_SUBSETS_PREFIX = "subsets:"


class SweepTable(SettingsModel):
    """The `[sweep]` table of a recipe or a config file."""

    rows: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Named sets of settings, which may also have the keys `published`, `quoted` and `keep_phases`."""
    cases: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Named sets of settings. Every row runs once per case."""
    models: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Auxiliary trainings, such as a teacher, that other settings refer to as `@NAME`."""
    vary: dict[str, Any] = Field(default_factory=dict)
    """The values to try for each setting, as with `--vary`."""
    note: str = ""
    """Text to append to the caption of the result table."""


@dataclass(frozen=True)
class Cell:
    """One combination of settings, and one row of the result. It is trained once per seed."""

    name: str
    case: str
    settings: Settings
    """The training settings, with the evaluation settings under `eval`. The planner validates them."""
    published: Mapping[str, float] = field(default_factory=dict)
    """The published accuracies as fractions, keyed by `clean` and by attack label."""
    is_quoted: bool = False
    """True for a method that robustkit does not implement. The cell shows published accuracies and is not run."""


@dataclass(frozen=True)
class _AxisValue:
    """One alternative of a `--vary` or `--subsets` axis."""

    label: str
    settings: Settings = field(default_factory=dict)
    plugins: Sequence[Any] = ()


def route_eval_settings(settings: Mapping[str, Any]) -> Settings:
    """Expand dotted keys, and move the settings that only `EvalConfig` has into the `eval` table.

    Raises:
        UserError: `eval` is not a table.
    """
    routed_settings = layers.expand_dotted_keys(settings)
    eval_only_keys = EvalConfig.model_fields.keys() - TrainConfig.model_fields.keys()
    eval_settings = {key: routed_settings.pop(key) for key in routed_settings.keys() & eval_only_keys}
    if not isinstance(routed_settings.get("eval", {}), dict):
        raise UserError(f"eval must be a table of settings, as in eval.limit=100; got {routed_settings['eval']!r}.")
    return layers.merge_configs(routed_settings, {"eval": eval_settings}) if eval_settings else routed_settings


def enumerate_cells(
    file_layer: Settings,
    flags: Settings,
    sweep_table: SweepTable,
    subsets: bool,
    vary: Mapping[str, Any],
    selected_names: Sequence[str],
    seed_count: int,
) -> list[Cell]:
    """List the product of the cases, the rows and the varied settings.

    Args:
        file_layer: The settings of the recipe or config file, without its `[sweep]` table.
        flags: Command-line flags or keyword arguments.
        sweep_table: The `[sweep]` table.
        subsets: Add an axis with every subset of `plugins`.
        vary: The values to try for each setting. They replace those of `sweep_table.vary`.
        selected_names: The rows or cases to keep. If none is a row, all rows are kept, and likewise for cases.
        seed_count: The number of seeds per cell, which counts towards `MAX_CELL_COUNT`.

    Returns:
        The cells, in table order.

    Raises:
        UserError: A selected name is unknown, an axis is empty, or there are too many cells.
    """
    known_names = {*sweep_table.rows, *sweep_table.cases}
    for name in selected_names:
        if name not in known_names:
            raise UserError(f"The sweep has no row or case '{name}'. {format_suggestion(name, known_names)}")
    cases, rows = (
        {name: settings for name, settings in table.items() if name in selected_names} or table or {"": {}}
        for table in (sweep_table.cases, sweep_table.rows)
    )
    axes = [_parse_axis(key, values) for key, values in {**sweep_table.vary, **vary}.items()]
    if subsets:
        plugins = parse_list(flags.get("plugins", file_layer.get("plugins", ())))
        if not plugins:
            raise UserError("--subsets requires plugins: --plugins A,B.")
        plugin_subsets = _list_subsets(plugins, min_size=0)
        axes.insert(0, [_AxisValue(_format_plugins(subset), plugins=subset) for subset in plugin_subsets])
        flags = flags | {"plugins": []}
    _check_cell_count(len(cases) * len(rows) * math.prod(map(len, axes)) * seed_count)
    return [
        cell
        for (case, case_settings), (row_name, row) in product(cases.items(), rows.items())
        for cell in _enumerate_row_cells(
            layers.merge_layers(file_layer, route_eval_settings(case_settings)), case, row_name, dict(row), flags, axes
        )
    ]


def _enumerate_row_cells(
    file_layer: Settings, case: str, row_name: str, row: Settings, flags: Settings, axes: Sequence[Sequence[_AxisValue]]
) -> Iterator[Cell]:
    percentages, is_quoted = row.pop("published", []), row.pop("quoted", False)
    phase_count = row.pop("keep_phases", None)
    if isinstance(percentages, dict) and (percentages := percentages.get(case)) is None:
        return
    file_layer = layers.merge_layers(file_layer, resolve_extends(route_eval_settings(row)))
    if "phases" in file_layer:
        file_layer["phases"] = file_layer["phases"][:phase_count]
    attack_labels = parse_list(file_layer.get("eval", {}).get("protocol_attacks", ()))
    published_accuracies = {
        label: percentage / 100
        for label, percentage in zip(["clean", *attack_labels], percentages, strict=False)
        if not math.isnan(percentage)
    }
    if is_quoted:
        yield Cell(row_name, case, {}, published_accuracies, is_quoted=True)
        return
    if row.get("epochs") == 0:  # `--epochs` must not train a row that evaluates an untrained or pretrained model.
        flags = flags | {"epochs": 0}
    for axis_values in product(*axes):
        # Varied values belong to the flags layer, so `--eps` applies under every varied norm.
        cell_flags = reduce(layers.apply_flags, (value.settings for value in axis_values), flags)
        settings = _merge_cell_layers(file_layer, cell_flags)
        for value in axis_values:
            settings["plugins"] = [*parse_list(settings.get("plugins", ())), *value.plugins]
        labels = [row_name, *(value.label for value in axis_values if _affects_cell(value, settings))]
        name = ", ".join(filter(None, labels)) or _format_plugins(parse_list(settings.get("plugins", ())))
        yield Cell(name, case, settings, {} if axis_values else published_accuracies)


def _merge_cell_layers(file_layer: Settings, flags: Settings) -> Settings:
    """Apply `merge_layers` to the training settings and to the `eval` table, whose norm defaults to the training's."""
    settings = layers.merge_layers(file_layer, flags=flags)
    if "eps" in file_layer.get("eval", {}):
        lower_layer = {key: file_layer[key] for key in file_layer.keys() & {"norm"}} | file_layer["eval"]
        eval_norm = settings["eval"].get("norm", settings.get("norm", DEFAULT_NORM))
        if "eps" not in layers.merge_layers(lower_layer, flags=flags.get("eval", {}) | {"norm": eval_norm}):
            settings["eval"] = {key: value for key, value in settings["eval"].items() if key != "eps"}
    return settings


def list_cell_plugins(settings: Settings) -> set[str]:
    """Return the names of the plugins that unvalidated training settings use, including the attack."""
    references = [*parse_list(settings.get("plugins", ())), settings.get("attack", {}).get("name", DEFAULT_ATTACK)]
    references += (plugin for phase in settings.get("phases", ()) for plugin in parse_list(phase.get("plugins", ())))
    return {resolve_plugin_reference(reference)[0] for reference in references}


def _affects_cell(value: _AxisValue, settings: Settings) -> bool:
    """Return False if `value` sets an option of a plugin that the cell does not use."""
    return all(key in (*TrainConfig.model_fields, "eval", *list_cell_plugins(settings)) for key in value.settings)


def _parse_axis(key: str, values: Any) -> list[_AxisValue]:
    if isinstance(values, str) and values.startswith(_SUBSETS_PREFIX):
        alternatives: list[Any] = _list_subsets(re.split("[+,]", values.removeprefix(_SUBSETS_PREFIX)), min_size=1)
    else:
        alternatives = [_split_list_value(value) for value in parse_list(values)]
    if not alternatives:
        raise UserError(f"--vary takes key=a,b, such as lr=0.1,0.01; got no value for '{key}'.")
    if key == "plugins":
        plugin_lists = [[] if value == _NO_PLUGINS else parse_list(value) for value in alternatives]
        references = [reference for plugins in plugin_lists for reference in plugins]
        return [_AxisValue(_format_plugins(plugins, references), plugins=plugins) for plugins in plugin_lists]
    return [
        _AxisValue(
            f"{key}={'+'.join(map(str, value)) if isinstance(value, list | tuple) else value}",
            route_eval_settings({key: [] if (key, value) == ("eval.plugins", _NO_PLUGINS) else value}),
        )
        for value in alternatives
    ]


def _split_list_value(value: Any) -> Any:
    """Split `value` at `+`, since commas separate alternatives. Keep exponents such as 1e+3 and existing paths."""
    if not isinstance(value, str) or Path(value).exists():
        return value
    items = re.split(r"(?<!\de)\+", value)
    return items if len(items) > 1 else value


def _list_subsets(items: Sequence[Any], min_size: int) -> list[list[Any]]:
    _check_cell_count(2 ** len(items))
    return [list(subset) for size in range(min_size, len(items) + 1) for subset in combinations(items, size)]


def _format_plugins(plugins: Sequence[Any], alternatives: Sequence[Any] = ()) -> str:
    return "+".join(_format_plugin(reference, alternatives) for reference in plugins) or _NO_PLUGINS


def _format_plugin(reference: Any, alternatives: Sequence[Any]) -> str:
    """Return the plugin's name, or its relative path if another file among `alternatives` has the same name."""
    name, tables = resolve_plugin_reference(reference)
    if not isinstance(path := tables.get(name, {}).get(CODE_KEY), str):
        return str(name)
    specs = [
        resolve_plugin_reference(other_reference)[1].get(name, {}).get(CODE_KEY) for other_reference in alternatives
    ]
    paths = {spec for spec in specs if isinstance(spec, str)}
    return os.path.relpath(path, os.path.commonpath(paths)) if len(paths) > 1 else str(name)


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELL_COUNT:
        raise UserError(
            f"The sweep has at least {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}. Vary fewer settings."
        )

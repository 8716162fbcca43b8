"""Looks up the entry points of installed packages. Only `load_entry_point` imports anything."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from robustkit.runtime.errors import UserError, format_suggestion

PLUGIN_GROUP = "robustkit"
DATA_SOURCE_GROUP = "robustkit.data_sources"
MODEL_SOURCE_GROUP = "robustkit.model_sources"
PROTOCOL_GROUP = "robustkit.protocols"
ANALYSIS_GROUP = "robustkit.analyses"


@cache
def _index_entry_points() -> dict[str, dict[str, list[EntryPoint]]]:
    index: dict[str, dict[str, list[EntryPoint]]] = {}
    for entry_point in sorted(entry_points(), key=lambda entry_point: entry_point.name):
        index.setdefault(entry_point.group, {}).setdefault(entry_point.name, []).append(entry_point)
    return index


def clear_entry_point_cache() -> None:
    """Clear the index, so that the next lookup reflects newly installed or removed packages."""
    _index_entry_points.cache_clear()


def list_entry_points(group: str = PLUGIN_GROUP) -> dict[str, list[EntryPoint]]:
    """Return the entry points of `group` by name, sorted. Several packages may declare the same name."""
    return _index_entry_points().get(group, {})


def get_entry_point(name: str, group: str = PLUGIN_GROUP) -> EntryPoint:
    """Return the entry point of `name` in `group`.

    Args:
        name: A plugin name, optionally with a variant: `name:variant`.
        group: The entry-point group.

    Raises:
        UserError: No package or several packages supply `name`.
    """
    entry_points_by_name = list_entry_points(group)
    candidates = entry_points_by_name.get(name.partition(":")[0], [])
    if not candidates:
        for source_group, flag in ((DATA_SOURCE_GROUP, "--data"), (MODEL_SOURCE_GROUP, "--model")):
            if group == PLUGIN_GROUP and name in list_entry_points(source_group):
                raise UserError(
                    f"'{name}' is a source, which is selected by the value of {flag} and not by name. "
                    "`robustkit plugins list` shows the values that it recognises."
                )
        raise UserError(f"No plugin named '{name}' is installed. {format_suggestion(name, entry_points_by_name)}")
    if len(candidates) > 1:
        packages = " and ".join(map(format_package, candidates))
        raise UserError(f"{packages} both supply a plugin named '{name}'. Uninstall one.")
    return candidates[0]


def load_entry_point(name: str, group: str = PLUGIN_GROUP) -> Any:
    """Import and return the object that `name` refers to in `group`.

    Args:
        name: A plugin name, optionally with a variant: `name:variant`.
        group: The entry-point group.

    Raises:
        UserError: No package or several packages supply `name`, or the import fails.
    """
    entry_point = get_entry_point(name, group)
    try:
        return entry_point.load()
    except (Exception, SystemExit) as error:
        raise UserError(f"Plugin '{name}' of {format_package(entry_point)} fails to import: {error}") from error


def format_package(entry_point: EntryPoint) -> str:
    """Return the name and version of the distribution that declares `entry_point`."""
    return f"{entry_point.dist.name} {entry_point.dist.version}" if entry_point.dist else entry_point.module

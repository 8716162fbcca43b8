"""The API for analyses: functions in the entry-point group `robustkit.analyses`, which `robustkit.NAME` resolves."""

from robustkit.reports.figures.attacked_samples import map_attacked_samples
from robustkit.reports.figures.context import FigureContext, PluginReferences, normalize_paths
from robustkit.reports.figures.grid import create_figure_output, save_figure
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds
from robustkit.runtime.tables import Metric, Table, TableCell
from robustkit.runtime.user_code import guard_imports

__all__ = [
    "FigureContext",
    "Metric",
    "PathLike",
    "PluginReferences",
    "Seeds",
    "Table",
    "TableCell",
    "create_figure_output",
    "guard_imports",
    "map_attacked_samples",
    "normalize_paths",
    "save_figure",
]

"""Renders the charts of a report as SVG."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robustkit.evaluation.result import Evaluation, Interval
from robustkit.reports.tables import format_attack_names
from robustkit.runtime.tables import Metric

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_MARKERS = "osD^v"

Histories = Sequence[Sequence[Mapping[str, Any]]]
"""The epoch events of each seed."""
ResultsByModel = Mapping[str, Sequence[Evaluation]]
"""The results of each model name, one per seed."""


@contextmanager
def _draw_chart(svg: io.BytesIO, title: str, x_label: str, y_label: str) -> Iterator[Axes]:
    """Yield axes to plot on, then add the legend and save the chart to `svg`.

    Series labels need a leading space, because matplotlib treats a leading underscore as "no label".
    """
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its fonts.
        figure = Figure((4.9, 3.1))
        yield (axes := figure.subplots(subplot_kw={"title": title, "xlabel": x_label, "ylabel": y_label}))
        artists: list[Any] = [*axes.containers]
        labels = [str(artist.get_label()).removeprefix(" ") for artist in artists]
        axes.legend(artists, labels, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})


def _plot_lines(
    title: str, x_label: str, y_label: str, points: Iterable[tuple[str, float, float]], has_integer_x: bool
) -> bytes:
    """Plot `(series, x, y)` points. Several values at one x, one per seed, become their mean with an error bar."""
    series: dict[str, dict[float, list[float]]] = {}
    for name, x_value, y_value in points:
        series.setdefault(name, {}).setdefault(x_value, []).append(y_value)
    has_spread = any(len(values) > 1 for values_by_x in series.values() for values in values_by_x.values())
    with _draw_chart(svg := io.BytesIO(), title + "\n(mean ± SD over seeds)" * has_spread, x_label, y_label) as axes:
        for index, (name, values_by_x) in enumerate(series.items()):
            metrics = [Metric.from_values(values) for values in values_by_x.values()]
            axes.errorbar(
                list(values_by_x),
                [metric.value for metric in metrics],
                [metric.deviation or 0 for metric in metrics] if has_spread else None,
                marker=_MARKERS[index // 10 % len(_MARKERS)],
                markersize=3,
                elinewidth=0.7,
                label=f" {name}",
            )
        axes.set_ylim(bottom=min(0.0, axes.dataLim.ymin))
        axes.locator_params(axis="x", integer=has_integer_x)
    return svg.getvalue()


def _format_series_name(name: str, result: Evaluation) -> str:
    return name if result.is_worst_case else f"{name} ({result.threat['access']}: {format_attack_names(result)})"


def plot_losses(histories: Histories) -> bytes:
    points = (
        (stream, epoch, loss)
        for history in histories
        for epoch, event in enumerate(history, 1)
        for stream, loss in event["losses"].items()
    )
    return _plot_lines("Loss per stream", "epoch", "loss", points, has_integer_x=True)


def plot_validation(histories: Histories, attack_name: str) -> bytes:
    points = (
        (name, epoch, 100 * event[f"validation_{metric}_accuracy"])
        for metric, name in {"clean": "clean", "robust": f"robust ({attack_name})"}.items()
        for history in histories
        for epoch, event in enumerate(history, 1)
    )
    return _plot_lines("Validation accuracy", "epoch", "accuracy, %", points, has_integer_x=True)


def plot_accuracy_curve(results_by_model: ResultsByModel, norm: str, robust_term: str) -> bytes:
    """Plot the results that have this `norm` and `Evaluation.robust_term`."""
    scale, x_label = (255, "L∞ ε, in 255ths") if norm == "linf" else (1, f"{norm.upper()} ε")
    points = (
        (_format_series_name(name, results[0]), scale * eps, 100 * accuracy)
        for name, results in results_by_model.items()
        for result in results
        if (result.threat["norm"], result.robust_term) == (norm, robust_term)
        for eps, accuracy in (
            {0.0: result.clean_accuracy} | {point["eps"]: point["robust_accuracy"] for point in result.curve}
        ).items()
    )
    title = f"{robust_term.capitalize()} versus ε (markers are measured values)"
    return _plot_lines(title, x_label, f"{robust_term}, %", points, has_integer_x=False)


def plot_trade_off(results_by_model: ResultsByModel) -> bytes:
    has_spread = any(len(results) > 1 for results in results_by_model.values())
    title = "Clean versus robust accuracy" + ("\n(mean ± SD over seeds)" if has_spread else ", with 95% intervals")

    def compute_error_bar(accuracies: Iterable[float], interval: Interval) -> tuple[float, list[list[float]]]:
        metric = Metric.from_values(accuracies)
        errors = [metric.deviation or 0] * 2 if has_spread else [abs(bound - metric.value) for bound in interval]
        return 100 * metric.value, [[100 * error] for error in errors]

    with _draw_chart(svg := io.BytesIO(), title, "clean accuracy, %", "robust accuracy, %") as axes:
        for index, (name, results) in enumerate(results_by_model.items()):
            x_value, x_errors = compute_error_bar(
                (result.clean_accuracy for result in results), results[0].clean_interval
            )
            y_value, y_errors = compute_error_bar(
                (result.robust_accuracy for result in results), results[0].robust_interval
            )
            marker, label = _MARKERS[index // 10 % len(_MARKERS)], f" {_format_series_name(name, results[0])}"
            axes.errorbar(x_value, y_value, y_errors, x_errors, marker, elinewidth=0.7, label=label)
    return svg.getvalue()

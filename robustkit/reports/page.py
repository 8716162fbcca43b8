"""Renders a report as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import tomli_w
from torch import Tensor

from robustkit.config import layers
from robustkit.config.shipped import DEFAULT_ATTACK, get_template_path
from robustkit.evaluation.api import evaluate
from robustkit.evaluation.ranking import GALLERY_SIZE
from robustkit.evaluation.result import Check, Evaluation, Gallery, Interval
from robustkit.reports import budget, charts, gates, tables, weaknesses
from robustkit.reports.comparison import build_comparison_table
from robustkit.reports.figures.grid import normalize_difference, render_panel
from robustkit.reports.inputs import ReportEntry, ReportInputs
from robustkit.reports.names import format_class_name, format_image_name
from robustkit.runtime.errors import UserError
from robustkit.runtime.sanitizing import escape_control_characters, redact_settings, redact_text
from robustkit.runtime.tables import Metric, Table

_THUMBNAIL_SIZE = 128
_EXAMPLE_SIZE = 256
_MID_GRAY = 128


def render_page(inputs: ReportInputs, sweep_tables: Sequence[Table], include_images: bool) -> str:
    """Render `report.html` with an overview, and one section per entry of `inputs`."""
    standalone_results = inputs.collect_results(include_sweeps=False)
    overview_tables = list(reversed(sweep_tables))
    if standalone_results and len(inputs.entries) > 1:
        overview_tables.append(tables.build_summary_table(standalone_results))
    titles = [sweep.title for sweep in inputs.sweeps]
    titles += [name for name, entry in inputs.entries.items() if not entry.is_in_sweep]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(get_template_path()), autoescape=True)
    environment.filters["encode_svg"] = lambda content: _encode_data_url("svg+xml", content)
    html = environment.get_template("report.html").render(
        include_images=include_images,
        title=", ".join(titles),
        tables=overview_tables,
        comparison=build_comparison_table(inputs),
        charts=_plot_overview(inputs),
        sections=[_build_section(entry, include_images) for entry in inputs.entries.values()],
    )
    return escape_control_characters(html)


def _plot_overview(inputs: ReportInputs) -> list[bytes]:
    results = {name: entry.results for name, entry in inputs.entries.items() if entry.results}
    labelled_results = {
        name: seed_results for name, seed_results in results.items() if seed_results[0].labels == "given"
    }
    curve_keys = sorted({(result.threat["norm"], result.robust_term) for result, *_ in results.values()})
    has_trade_off = labelled_results and (inputs.sweeps or len(labelled_results) > 1)
    return [
        *([charts.plot_trade_off(labelled_results)] if has_trade_off else []),
        *(charts.plot_accuracy_curve(results, *key) for key in curve_keys),
    ]


def _build_section(entry: ReportEntry, include_images: bool) -> dict[str, Any]:
    histories = [[event for event in run.read_events("epoch") if event["losses"]] for run in entry.runs]
    try:
        gallery, gallery_error = _load_gallery(entry) if include_images else None, ""
    except UserError as error:
        gallery, gallery_error = None, redact_text(str(error))
    directory = entry.runs[0].path if entry.runs else entry.directory
    assert directory
    settings = redact_settings(layers.read_toml(directory / "config.toml"))
    training_charts = []
    if any(histories):
        validation_attack = settings.get("validation_attack", DEFAULT_ATTACK)
        training_charts = [charts.plot_losses(histories), charts.plot_validation(histories, validation_attack)]
    return {
        "name": entry.name,
        "is_in_sweep": entry.is_in_sweep,
        "is_run": not entry.directory,
        "seed_count": len(entry.results),
        "outcomes": [_build_outcome(name, result) for name, result in entry.results_by_name.items() if result.gates],
        "cards": _build_cards(entry.results) if entry.results else [],
        "findings": _build_findings(entry.results[0], gallery) if entry.results else None,
        "checks": _merge_checks(entry.results),
        "tables": tables.build_evaluation_tables(entry.results_by_name)[1:],
        "charts": training_charts,
        "gallery": _render_gallery(gallery) if gallery else [],
        "gallery_error": gallery_error,
        "config": tomli_w.dumps(settings),
    }


def _build_outcome(name: str, result: Evaluation) -> dict[str, Any]:
    has_warnings = not all(check["passed"] for check in result.checks)
    is_certain = gates.is_outcome_conclusive(result) and not has_warnings
    return {
        "name": name,
        "css_class": "fail" if not result.passed else "pass" if is_certain else "uncertain",
        "has_warnings": has_warnings,
        "headline": gates.format_outcome(result),
        "conditions": f"{result.samples:,} images, {tables.format_conditions(result)}",
        "gates": [
            {
                "status": gates.format_status(gate["passed"]),
                "description": gates.describe_gate(result, gate),
                "caveats": gates.list_gate_caveats(gate),
            }
            for gate in result.gates
        ],
    }


def _build_findings(result: Evaluation, gallery: Gallery | None) -> dict[str, Any]:
    """Build the explanation of ε, the worst classes, the weakest images and the provenance of one evaluation."""
    norm, eps = result.threat["norm"], result.threat["eps"]
    gallery_shape = list(gallery.images.shape[1:]) if gallery else None
    shape = result.provenance["image_shape"] if result.provenance else gallery_shape
    change = budget.compute_pixel_change(norm, eps, shape or ()) if shape or norm == "linf" else 0
    return {
        "threat": tables.format_primary_threat(result),
        "access": budget.ACCESS_DESCRIPTIONS[result.threat["access"]],
        "budget": budget.describe_budget(norm, eps, shape),
        "gray_levels": [min(max(_MID_GRAY + sign * change, 0), 255) for sign in (-1, 0, 1)] if change else [],
        "example": _render_example(gallery) if gallery else None,
        "worst_classes": weaknesses.build_worst_class_table(result),
        "weakest_images": weaknesses.build_weakest_image_table({"": result}),
        "provenance": tables.build_provenance_table({"": result}),
    }


def _build_cards(results: Sequence[Evaluation]) -> list[dict[str, str]]:
    """Build the cards of the robust, clean and protocol accuracies. `results` has one evaluation per seed."""
    first_result = results[0]

    def build_card(
        css_class: str,
        label: str,
        accuracies: list[float],
        caption: str,
        interval: Interval | None = None,
        explanation: str = "",
    ) -> dict[str, str]:
        if len(results) > 1:
            caption += f"; mean ± SD over {len(results)} seeds"
        elif interval:
            caption += f"; 95%: {interval[0]:.1%} to {interval[1]:.1%}"
        return {
            "css_class": css_class,
            "label": label,
            "value": f"{Metric.from_values(accuracies)}%",
            "caption": caption,
            "explanation": explanation,
        }

    robust_accuracies = [result.robust_accuracy for result in results]
    clean_accuracies = [result.clean_accuracy for result in results]
    conditions, images = tables.format_conditions(first_result), f"{first_result.samples:,} test images"
    term, interval = first_result.robust_term.capitalize(), first_result.robust_interval
    if first_result.labels == "predicted":
        explanation = (
            f"Share of the {images} whose prediction no attack changed. "
            "They have no labels, so a stable prediction may be wrong."
        )
        cards = [build_card("main", term, robust_accuracies, conditions, interval, explanation)]
    else:
        explanation = "Share of the images that stay correct under every attack that was tried."
        cards = [
            build_card("main", term, robust_accuracies, conditions, interval, explanation),
            build_card(
                "",
                "Clean accuracy",
                clean_accuracies,
                images,
                first_result.clean_interval,
                "Share of the images that are correct without an attack.",
            ),
        ]
    return [
        *cards,
        *(
            build_card(
                "protocol",
                "Protocol result (not robustness)",
                [result.protocols[index]["accuracy"] for result in results],
                f"{protocol['threat']['access']}; {redact_text(protocol['description'])}",
            )
            for index, protocol in enumerate(first_result.protocols)
        ),
    ]


def _merge_checks(results: Sequence[Evaluation]) -> list[Check]:
    """List each check once, failed checks first. A check fails if it failed for any seed."""
    checks: dict[str, Check] = {}
    for check in sorted((check for result in results for check in result.checks), key=lambda check: check["passed"]):
        checks.setdefault(check["name"], check)
    return list(checks.values())


def _load_gallery(entry: ReportEntry) -> Gallery | None:
    """Load an evaluation's gallery, or attack a few images of a run, which stores none so that it exposes no data."""
    if entry.directory:
        return Evaluation.open(entry.directory, gallery=True).gallery
    return evaluate(entry.runs[0].path, limit=2 * GALLERY_SIZE, attacks=DEFAULT_ATTACK, draws=4, quiet=True).gallery


def _render_gallery(gallery: Gallery) -> list[dict[str, str]]:
    return [_render_gallery_item(gallery, index, _THUMBNAIL_SIZE) for index in range(len(gallery.labels))]


def _render_example(gallery: Gallery) -> dict[str, str] | None:
    """Render the image with the largest perturbation among the successful attacks, or else among all images."""
    changes = (gallery.examples - gallery.images).abs().flatten(1).amax(1).mul(255).round(decimals=1).tolist()
    index = max(
        range(len(changes)),
        key=lambda index: (changes[index] > 0 and gallery.labels[index] != gallery.predictions[index], changes[index]),
    )
    if not changes[index]:
        return None
    return _render_gallery_item(gallery, index, _EXAMPLE_SIZE) | {"largest_change": f"{changes[index]:g}"}


def _render_gallery_item(gallery: Gallery, index: int, size: int) -> dict[str, str]:
    image, example = gallery.images[index], gallery.examples[index]
    return {
        "name": format_image_name(gallery.names[index]) if gallery.names else "",
        "label": format_class_name(gallery.labels[index]),
        "prediction": format_class_name(gallery.predictions[index]),
        "clean": _encode_png(image, size),
        "adversarial": _encode_png(example, size),
        "difference": _encode_png(normalize_difference(image, example), size),
    }


def _encode_png(panel: Tensor, size: int) -> str:
    render_panel(panel, size).save(buffer := io.BytesIO(), "png")
    return _encode_data_url("png", buffer.getvalue())


def _encode_data_url(mime_subtype: str, content: bytes) -> str:
    return f"data:image/{mime_subtype};base64,{base64.b64encode(content).decode()}"

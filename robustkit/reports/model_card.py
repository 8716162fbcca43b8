"""Renders the Markdown model card of an exported model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from robustkit.config.formatting import format_threat
from robustkit.config.layers import read_toml
from robustkit.config.runs import Run
from robustkit.config.shipped import get_template_path
from robustkit.evaluation.model_digest import find_evaluations
from robustkit.evaluation.result import Evaluation
from robustkit.models.classifier import Classifier
from robustkit.reports import tables
from robustkit.reports.gates import build_gate_table
from robustkit.runtime.sanitizing import redact_settings
from robustkit.runtime.tables import Table, TableCell

_MEASUREMENT_FIELDS = ("threat", "samples", "labels", "clean_accuracy", "robust_accuracy", "gates")


def render_model_card(run: Run, model: Classifier, model_path: Path, overrides: Mapping[str, Any]) -> str:
    """Render the card of an exported model, with only the results that were measured on that model.

    Args:
        run: The run that trained `model`.
        model: The model that was exported.
        model_path: The exported file.
        overrides: The plugin options that differ from the run's.

    Returns:
        The Markdown text.
    """
    train_settings, spec = run.read_config(), model.spec
    is_code_unchanged = run.read_json("run")["model"].get("fingerprint", "") == model.fingerprint
    test_events = run.read_events("test")[-1:] if is_code_unchanged and not overrides else []
    results = [(train_settings["data"], Evaluation.from_json(event)) for event in test_events]
    for directory in find_evaluations(model, [Path(), Path("runs"), run.path, run.path.parent]):
        results.append((read_toml(directory / "config.toml")["data"], Evaluation.open(directory)))
    # A repeated measurement appears once.
    unique_results = {
        repr((data, [getattr(result, name) for name in _MEASUREMENT_FIELDS])): (data, result)
        for data, result in results
    }
    plugins = [*train_settings["plugins"], *spec.plugins]
    properties = {
        "architecture": redact_settings(spec.architecture),
        "data": redact_settings(train_settings["data"]),
        "plugins": ", ".join(dict.fromkeys(plugins)) or "none",
        "training threat": format_threat(train_settings["norm"], train_settings["eps"]),
        "training": run.describe_unfinished_training() or "finished",
        "option overrides": json.dumps(redact_settings(overrides)) if overrides else "none",
        "input": f"float32 in [0, 1], of shape (batch, {', '.join(map(str, spec.image_shape))})",
        "resizing": f"crop fraction {spec.crop:.1%}, crop mode {spec.crop_mode}, {spec.interpolation} interpolation",
        "normalisation": f"subtract {spec.mean} and divide by {spec.std}"
        if spec.mean and model_path.suffix == ".safetensors"
        else "not required",
    }
    template = jinja2.Template(
        get_template_path("model_card.md").read_text(encoding="utf-8"), keep_trailing_newline=True
    )
    return template.render(  # type: ignore[no-any-return]
        suffix=model_path.suffix,
        properties=_format_rows([{"property": name, "value": value} for name, value in properties.items()]),
        results=[_format_result(model_path.name, data, result) for data, result in unique_results.values()],
        is_code_unchanged=is_code_unchanged,
        outputs=_format_rows([{"output": str(index), "class": name} for index, name in enumerate(spec.classes)]),
    )


def _format_result(name: str, data: str, result: Evaluation) -> str:
    builders = (build_gate_table, tables.build_summary_table, tables.build_attack_table, tables.build_provenance_table)
    return "\n".join(
        [
            _format_rows([{"data": redact_settings(data), "images": str(result.samples)}]),
            *(table.format_markdown() for build_table in builders if (table := build_table({name: result})).rows),
            _format_rows([{"check": check["message"]} for check in result.checks]),
        ]
    )


def _format_rows(rows: list[dict[str, TableCell]]) -> str:
    return Table("", "", rows).format_markdown()

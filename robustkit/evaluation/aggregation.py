"""Aggregates the chunk results into an `Evaluation`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from robustkit.attacks.counters import AttackDiagnostics
from robustkit.attacks.probing import ModelProperties
from robustkit.attacks.threat import Threat
from robustkit.evaluation import subsets
from robustkit.evaluation.attack_run import AttackRun
from robustkit.evaluation.checks import CheckInputs, run_checks
from robustkit.evaluation.chunk_evaluator import format_success_key
from robustkit.evaluation.chunks import ChunkResult
from robustkit.evaluation.gallery import merge_galleries
from robustkit.evaluation.probes import ProbeResults
from robustkit.evaluation.protocols import EvaluationProtocol
from robustkit.evaluation.result import (
    AttackRow,
    Check,
    CurvePoint,
    Evaluation,
    Gallery,
    ProtocolResult,
    ThreatModel,
    combine_access,
    compute_wilson_interval,
    reword_as_stability,
)
from robustkit.evaluation.samples import Samples

_MARGIN_DECIMALS = 3
"""Further decimals are rounding error, which varies with the batch size and the device."""


def aggregate_chunks(
    chunks: Sequence[ChunkResult],
    attack_runs: Sequence[AttackRun],
    threats: Sequence[Threat],
    samples: Samples,
    groups: subsets.ClassGroups | None,
    draw_count: int,
    seconds: float,
    device_description: str,
) -> Evaluation:
    """Combine `chunks`, which are in image order, and run the checks. `threats[0]` is the primary threat."""
    primary_threat, first_chunk = threats[0], chunks[0]
    columns = {name: torch.cat([chunk["columns"][name] for chunk in chunks]) for name in first_chunk["columns"]}
    counters = {name: sum(chunk["counts"][name] for chunk in chunks) for name in first_chunk["counts"]}
    means = {name: values.double().mean().item() for name, values in columns.items()}
    labels, clean_scores, robust_scores = columns["label"], columns["clean"], columns[primary_threat.eps]
    sample_count = len(labels)
    chunks_by_run = {run: [chunk["rows"][index] for chunk in chunks] for index, run in enumerate(attack_runs)}
    properties = ModelProperties(**max((chunk["traits"] for chunk in chunks), key=lambda traits: traits["randomized"]))
    diagnostics = AttackDiagnostics(
        **{name: sum(int(chunk["counts"].get(name, 0)) for chunk in chunks) for name in vars(AttackDiagnostics())}
    )
    attack_rows = {
        run: run.build_row(
            chunks_by_run[run],
            in_headline=run.is_bounded_by(primary_threat) or counters.get(format_success_key(index), 0) > 0,
            is_differentiable=properties.differentiable or diagnostics.inner_network_images > 0,
        )
        for index, run in enumerate(attack_runs)
    }
    access = combine_access(row for row in attack_rows.values() if row["in_headline"])
    primary_runs = [run for run in attack_runs if run.threat == primary_threat and not run.protocol]
    check_inputs = CheckInputs(
        model_properties=properties,
        diagnostics=diagnostics,
        probes=ProbeResults(**next((chunk["probes"] for chunk in chunks if chunk["probes"]["images"]), {})),
        labels=labels,
        predictions=columns["prediction"],
        clean_accuracy=means["clean"],
        draw_count=draw_count,
        has_adaptive_attack=any(run.runner.plugin.adaptive for run in primary_runs),
        transfer_gain=means["transfer_gain"] if any(run.is_transfer for run in attack_runs) else None,
        has_predicted_labels=samples.is_predicted,
    )
    names = list(samples.names[:sample_count]) or [f"row {row}" for row in range(sample_count)]
    class_groups = {samples.classes[label]: [label] for label in labels.unique().tolist()}
    protocols = {run.protocol.name: run.protocol for run in attack_runs if run.protocol}
    has_details = "margin" in columns  # False if an earlier release saved the first chunk of a resumed evaluation.
    gallery = merge_galleries([chunk["gallery"] for chunk in chunks]) if has_details else first_chunk["gallery"]
    return Evaluation(
        clean_accuracy=means["clean"],
        clean_interval=compute_wilson_interval(means["clean"], sample_count),
        robust_accuracy=means[primary_threat.eps],
        robust_interval=compute_wilson_interval(means[primary_threat.eps], sample_count),
        samples=sample_count,
        threat=ThreatModel(norm=primary_threat.norm, eps=primary_threat.eps, access=access),
        randomized=properties.randomized,
        attacks=list(attack_rows.values()),
        protocols=[_build_protocol_result(protocol, attack_rows, primary_threat) for protocol in protocols.values()],
        checks=[_reword_check(check) if samples.is_predicted else check for check in run_checks(check_inputs)],
        curve=[
            CurvePoint(
                eps=eps, robust_accuracy=means[eps], robust_interval=compute_wilson_interval(means[eps], sample_count)
            )
            for eps in sorted({threat.eps for threat in threats})
        ],
        per_class=subsets.compute_group_accuracies(class_groups, labels, clean_scores, robust_scores),
        groups=subsets.compute_group_accuracies(
            groups or subsets.resolve_class_groups(samples.classes, {}), labels, clean_scores, robust_scores
        ),
        forward_passes=int(counters["forward"]),
        backward_passes=int(counters["backward"]),
        seconds=seconds,
        inference_seconds=counters["clean_seconds"] / sample_count,
        hardware=device_description,
        per_image={
            "id": list(samples.ids or range(sample_count)),
            "name": names,
            **{name: columns[name].tolist() for name in ("label", "prediction", "clean")},
            "robust": robust_scores.tolist(),
            **{
                f"robust:{run.runner.name}": torch.cat([result["robust"] for result in chunks_by_run[run]]).tolist()
                for run in primary_runs
            },
            **(_build_detail_columns(columns) if has_details else {}),
        },
        gallery=Gallery.from_columns(gallery, samples.classes, names),
        labels="predicted" if samples.is_predicted else "given",
        classes=list(samples.classes),
    )


def _build_detail_columns(columns: Mapping[str | float, Tensor]) -> dict[str, list[Any]]:
    labels, predictions, worst_predictions, margins, hashes = (
        columns[name].tolist() for name in ("label", "prediction", "worst_prediction", "margin", "hash")
    )
    return {
        "margin": [round(margin, _MARGIN_DECIMALS) if math.isfinite(margin) else None for margin in margins],
        "adversarial_class": [
            worst_prediction if prediction == label != worst_prediction else None
            for label, prediction, worst_prediction in zip(labels, predictions, worst_predictions, strict=True)
        ],
        "hash": [value.to_bytes(8, signed=True).hex() for value in hashes],
    }


def _reword_check(check: Check) -> Check:
    return check | {"message": reword_as_stability(check["message"])}


def _build_protocol_result(
    protocol: EvaluationProtocol, attack_rows: Mapping[AttackRun, AttackRow], threat: Threat
) -> ProtocolResult:
    accuracies = {run: row["accuracy"] for run, row in attack_rows.items() if run.protocol is protocol}
    bounded_accuracies = [accuracy for run, accuracy in accuracies.items() if run.runner.plugin.is_bounded]
    access = combine_access(attack_rows[run] for run in accuracies)
    return ProtocolResult(
        name=protocol.name,
        description=protocol.description,
        threat=ThreatModel(norm=threat.norm, eps=threat.eps, access=access),
        source=protocol.source_name,
        accuracy=min(bounded_accuracies or accuracies.values()),
        by_attack={run.label: accuracy for run, accuracy in accuracies.items()},
    )

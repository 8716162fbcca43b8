"""Compares an evaluation with the thresholds of `fail_under`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from robustkit.config.schema import GateName
from robustkit.evaluation.result import Evaluation, Gate, compute_wilson_interval

_SIGNIFICANCE_LEVEL = 0.025
"""One tail of a 95% interval."""
_INVALIDATED_GATES: dict[str, tuple[GateName, ...]] = {
    "constant_predictor": ("robust", "clean", "worst_class"),
    "chance_accuracy": ("robust", "clean", "worst_class"),
    "unbounded_attack": ("robust", "worst_class"),
}
"""For each check, the gates whose figure is invalid if the check fails."""


def apply_gates(result: Evaluation, thresholds: Mapping[GateName, float] | None) -> Evaluation:
    """Return `result` with one entry in `gates` for each of `thresholds`."""
    return replace(result, gates=[_build_gate(result, *item) for item in (thresholds or {}).items()])


def _build_gate(result: Evaluation, name: GateName, threshold: float) -> Gate:
    measurements: dict[str | None, tuple[float, int]]
    if name == "worst_class":
        measurements = {key: (subset["robust_accuracy"], subset["samples"]) for key, subset in result.per_class.items()}
    else:
        measurements = {None: (result.clean_accuracy if name == "clean" else result.robust_accuracy, result.samples)}
    class_name, (value, sample_count) = min(measurements.items(), key=lambda item: item[1][0])
    invalidating_checks = [
        check["name"]
        for check in result.checks
        if not check["passed"] and name in _INVALIDATED_GATES.get(check["name"], ())
    ]
    return Gate(
        name=name,
        threshold=threshold,
        value=value,
        interval=compute_wilson_interval(value, sample_count),
        samples=sample_count,
        class_name=class_name,
        passed=value >= threshold and not invalidating_checks,
        is_conclusive=is_conclusive(list(measurements.values()), threshold),
        invalidated_by=invalidating_checks,
    )


def is_conclusive(measurements: Sequence[tuple[float, int]], threshold: float) -> bool:
    """Test whether the images suffice to tell on which side of `threshold` the lowest true accuracy lies.

    It uses exact one-sided binomial tests, because the Wilson interval is too narrow for a few images. A pass needs
    every accuracy to be significantly above `threshold`. A failure needs one below it, with the Bonferroni correction.

    Args:
        measurements: The accuracy and the image count of each subset. The count of correct images may be fractional.
        threshold: The lowest accuracy that passes.
    """
    from scipy.special import betainc

    if min(accuracy for accuracy, _ in measurements) >= threshold:
        return threshold == 0 or all(
            betainc(count * accuracy, count * (1 - accuracy) + 1, threshold) <= _SIGNIFICANCE_LEVEL
            for accuracy, count in measurements
        )
    return any(
        betainc(count * (1 - accuracy), count * accuracy + 1, 1 - threshold) <= _SIGNIFICANCE_LEVEL / len(measurements)
        for accuracy, count in measurements
        if accuracy < threshold
    )


def list_gate_failures(result: Evaluation) -> list[str]:
    """Return a message for each reason that `result` fails one of its gates."""
    invalidating_checks = {name for gate in result.gates for name in gate["invalidated_by"]}
    check_failures = [
        f"The check {check['name']} failed, so the {result.robust_term} is invalid. {check['message']}"
        for check in result.checks
        if check["name"] in invalidating_checks
    ]
    return check_failures + [
        f"{result.get_gate_term(gate['name']).capitalize()} {gate['value']:.4f} is below "
        f"--fail-under {gate['name']}={gate['threshold']:g}."
        for gate in result.gates
        if gate["value"] < gate["threshold"]
    ]

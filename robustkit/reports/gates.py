"""Describes the gates of an evaluation, for the terminal, the tables and the page."""

from collections.abc import Mapping

from robustkit.config.formatting import format_threat
from robustkit.evaluation.result import Evaluation, Gate
from robustkit.reports.names import format_class_name
from robustkit.runtime.tables import Metric, Table, TableCell


def format_status(passed: bool | None) -> str:
    return "" if passed is None else "PASS" if passed else "FAIL"


def is_outcome_conclusive(result: Evaluation) -> bool:
    """Return False if more images of the same kind could plausibly reverse `result.passed`."""
    if result.passed:
        return all(gate["is_conclusive"] for gate in result.gates)
    return any(gate["is_conclusive"] or gate["invalidated_by"] for gate in result.gates if not gate["passed"])


def format_outcome(result: Evaluation) -> str:
    """Format the outcome of all gates, such as `FAIL: 1 of 3 gates failed`. Empty if there are no gates."""
    if not result.gates:
        return ""
    count = sum(gate["passed"] == result.passed for gate in result.gates)
    return (
        f"{format_status(result.passed)}: {count} of {_format_count(len(result.gates), 'gate')} "
        f"{'passed' if result.passed else 'failed'}"
        f"{'' if is_outcome_conclusive(result) else ', but on too few images to be sure'}"
    )


def describe_gate(result: Evaluation, gate: Gate) -> str:
    """State the figure and the threshold of `gate` in one sentence."""
    class_text = "" if gate["class_name"] is None else f" ({format_class_name(gate['class_name'])})"
    return (
        f"{result.get_gate_term(gate['name']).capitalize()}{class_text} is {_create_value_metric(gate)}%; "
        f"the gate requires {_create_threshold_metric(gate)}%."
    )


def list_gate_caveats(gate: Gate) -> list[str]:
    """Return one sentence for each reason not to rely on the figure of `gate`."""
    caveats = [f"The figure is invalid, because the check {name} failed." for name in gate["invalidated_by"]]
    if not gate["is_conclusive"]:
        side = "below" if gate["value"] >= gate["threshold"] else "above"
        # The class that lacks images for a pass need not be the one with the lowest figure.
        subject = (
            f"({gate['samples']:,}): the true figure"
            if gate["class_name"] is None
            else f"per class: the true figure of {'a' if side == 'below' else 'every'} class"
        )
        caveats.append(f"Too few images {subject} could be {side} {_create_threshold_metric(gate)}%.")
    return caveats


def build_gate_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate the gates, with one row per model and gate."""
    rows: list[dict[str, TableCell]] = [
        {
            "model": name if len(results) > 1 else None,
            "result": format_status(gate["passed"]),
            "gate": result.get_gate_term(gate["name"]),
            "class": gate["class_name"] and format_class_name(gate["class_name"]),
            "threat": None if gate["name"] == "clean" else format_threat(result.threat["norm"], result.threat["eps"]),
            "required": _create_threshold_metric(gate),
            "measured": Metric(gate["value"], None, gate["interval"], _create_value_metric(gate).format_spec),
            "images": Metric(gate["samples"], format_spec=",.0f", scale=1),
            "note": " ".join(list_gate_caveats(gate)),
        }
        for name, result in results.items()
        for gate in result.gates
    ]
    return Table("gates", "Gates, in percent, with 95% intervals.", rows)


def _create_threshold_metric(gate: Gate) -> Metric:
    return Metric(gate["threshold"], format_spec="g")


def _create_value_metric(gate: Gate) -> Metric:
    """Use more decimals near the threshold, where rounding could contradict the outcome."""
    return Metric(gate["value"], format_spec=".3f" if 0 < abs(gate["value"] - gate["threshold"]) < 0.001 else ".1f")


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

"""Prints results to stdout, as text or as one JSON document."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import TYPE_CHECKING, Any

from robustkit.runtime.sanitizing import escape_control_characters

if TYPE_CHECKING:
    from robustkit.evaluation.result import Evaluation, Interval
    from robustkit.runtime.tables import Table


def redirect_stdout_to_stderr() -> AbstractContextManager[Any]:
    """Redirect what models and libraries print, so that stdout holds only the result."""
    return redirect_stdout(sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1))


def print_line(text: str) -> None:
    """Print `text` with its control characters escaped."""
    print(escape_control_characters(text))


def print_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `header` in aligned columns. Lines are wrapped only on a terminal."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000).print(table)


def print_table(table: Table) -> None:
    print_line(f"\n{table.caption}")
    print_rows(table.header, table.formatted_rows)


def print_evaluation(result: Evaluation) -> None:
    """Print the attack table, the failed checks, the accuracies and the gates."""
    from robustkit.reports import gates, tables

    print_table(tables.build_attack_table({"": result}))
    if len(result.curve) > 1:
        print_table(tables.build_curve_table(result))
    if result.groups:
        print_table(tables.build_group_table({"": result}))
    print(f"\n{sum(check['passed'] for check in result.checks)} of {len(result.checks)} checks passed.")
    for check in result.checks:
        if not check["passed"]:
            print_line(f"Check failed: {check['message']}")
    print()
    for protocol in result.protocols:
        description = f"{protocol['threat']['access']}; {protocol['description']}"
        print_line(f"protocol result  {protocol['accuracy']:6.1%}  (not {result.robust_term})  {description}")
    clean_accuracy = _format_accuracy(result.clean_accuracy, result.clean_interval)
    robust_accuracy = _format_accuracy(result.robust_accuracy, result.robust_interval)
    if result.labels == "given":
        print(f"clean accuracy   {clean_accuracy}  {result.samples:,} images")
    else:
        print(f"labels           the model's own predictions on {result.samples:,} images, which may be wrong")
    print_line(f"{result.robust_term:16} {robust_accuracy}  {tables.format_conditions(result)}")
    for gate in result.gates:
        print_line(f"gate             {gates.format_status(gate['passed'])}  {gates.describe_gate(result, gate)}")
        for caveat in gates.list_gate_caveats(gate):
            print(f"{'':23}{caveat}")
    if result.gates:
        print(f"sign-off         {gates.format_outcome(result)}")


def _format_accuracy(accuracy: float, interval: Interval) -> str:
    return f"{accuracy:6.1%}  (95% CI: {interval[0]:.1%} to {interval[1]:.1%})"

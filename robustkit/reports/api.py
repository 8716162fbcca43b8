"""`robustkit.report`: writes an HTML page or tables."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robustkit.reports import tables
from robustkit.reports.comparison import build_comparison_table
from robustkit.reports.gates import build_gate_table
from robustkit.reports.inputs import ReportInputs
from robustkit.reports.weaknesses import build_weakest_image_table
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.files import PathLike, encode_text
from robustkit.runtime.outputs import OutputFile, write_outputs
from robustkit.runtime.sanitizing import redact_text
from robustkit.runtime.tables import Table
from robustkit.runtime.user_code import guard_imports

_TABLE_FORMATTERS = {".md": Table.format_markdown, ".tex": Table.format_latex, ".csv": Table.format_csv}


@guard_imports
def report(
    paths: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    table: str | None = None,
    images: bool = True,
    force: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a report on runs, evaluations and sweeps.

    Args:
        paths: Run directories, evaluation directories, and sweep files or directories. Two evaluations, the
            earlier first, are also compared image by image.
        out: The output file. Its suffix selects a page (`.html`) or tables (`.md`, `.tex`, `.csv`).
        table: The name of the only table to write; not for a page. A CSV file holds one table: by default `sweep` if
            there is a sweep, else `summary`.
        images: Include test images in a page. If False, no model is loaded.
        force: Allow `out` to replace a file that robustkit did not write.
        trust_code: Allow importing code that only a stored run refers to.

    Returns:
        The path of the output file.

    Raises:
        UserError: A path, the suffix of `out` or `table` is invalid, or there are no results to tabulate.
    """
    path = Path(out).expanduser()
    if (suffix := path.suffix.lower()) not in (".html", *_TABLE_FORMATTERS):
        raise UserError(f"--out must end in .html, .md, .csv or .tex; got {path}.")
    if table is not None and suffix == ".html":
        raise UserError(f"--table '{table}' requires an --out that ends in .md, .csv or .tex. A page has every table.")
    output = OutputFile(path, force)
    inputs = ReportInputs.open([paths] if isinstance(paths, str | os.PathLike) else paths)
    sweep_tables = [
        _redact_table(sweep_table) for sweep in inputs.sweeps for sweep_table in tables.build_sweep_tables(sweep)
    ]
    if suffix == ".html":
        from robustkit.reports.page import render_page

        write_outputs([(output, encode_text(render_page(inputs, sweep_tables, images)))])
        return path

    results = inputs.collect_results(include_sweeps=bool(table))
    if not (results or sweep_tables):
        raise UserError(
            "There are no test results to tabulate. Run `robustkit eval`, and report on its output directory."
        )
    output_tables = [
        *sweep_tables,
        build_gate_table(results),
        build_comparison_table(inputs),
        *tables.build_evaluation_tables(results),
        build_weakest_image_table(results),
        tables.build_provenance_table(results),
    ]
    output_tables = [output_table for output_table in output_tables if output_table.rows]
    if table_name := table or (("sweep" if sweep_tables else "summary") if suffix == ".csv" else None):
        output_tables = _select_tables(output_tables, table_name)
        if suffix == ".csv":
            output_tables = [
                Table(table_name, "", [row for selected_table in output_tables for row in selected_table.rows])
            ]
    write_outputs([(output, encode_text("\n".join(map(_TABLE_FORMATTERS[suffix], output_tables))))])
    return path


def _select_tables(candidates: Sequence[Table], name: str) -> list[Table]:
    if not (matches := [table for table in candidates if table.name == name]):
        raise UserError(f"Unknown table '{name}'. {format_suggestion(name, {table.name for table in candidates})}")
    return matches


def _redact_table(table: Table) -> Table:
    """Remove the directories from a sweep's table, whose status column quotes error messages."""
    rows = [
        {key: redact_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()} for row in table.rows
    ]
    return replace(table, rows=rows)

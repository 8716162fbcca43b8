"""`robustkit report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import robustkit
from robustkit.cli import flags, output


def run_command(
    inputs: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Runs, evaluations or sweeps. BEFORE AFTER compares two evaluations."),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html|.md|.csv|.tex", help="The output file. Defaults to an HTML page under runs/."),
    ] = None,
    table: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="One table: sweep, published, gates, comparison, summary, attacks, classes, groups, weakest or "
            "provenance.",
        ),
    ] = None,
    no_images: Annotated[bool, Option("--no-images", help="Omit the test images from the page.")] = False,
    force: flags.Force = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Write a self-contained HTML page or tables for runs, evaluations and sweeps."""
    from robustkit.reports.comparison import build_comparison_table
    from robustkit.reports.inputs import ReportInputs
    from robustkit.runtime.outputs import generate_output_directory_path

    with output.redirect_stdout_to_stderr():
        path = robustkit.report(
            inputs,
            out or generate_output_directory_path("report") / "report.html",
            table=table,
            images=not no_images,
            force=force,
            trust_code=trust_code,
        )
        if len(inputs) == 2 and (comparison := build_comparison_table(ReportInputs.open(inputs))).rows:
            output.print_table(comparison)
    print(path)

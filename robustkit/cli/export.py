"""`robustkit export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import robustkit
from robustkit.cli import flags, output


def run_command(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors|.pt2|.onnx", help="The output file.")],
    assignments: flags.Assignments = None,
    force: flags.Force = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Write a run's model to a file that loads without robustkit, and a model card next to it."""
    with output.redirect_stdout_to_stderr():
        path = robustkit.export(
            run, out, force=force, trust_code=trust_code, **flags.collect_overrides({}, assignments)
        )
    print(f"{path}\n{path}.md")

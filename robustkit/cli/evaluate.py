"""`robustkit eval`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from robustkit.cli import flags, output
from robustkit.config.shipped import EVALUATION_ATTACKS
from robustkit.runtime.errors import UserError


def run_command(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run directory. Alternatively, pass --model.")] = None,
    model: flags.Model = None,
    weights: flags.Weights = None,
    pretrained: flags.Pretrained = False,
    data: flags.Data = None,
    classes: flags.Classes = None,
    labels: Annotated[
        str | None,
        Option(metavar="given|predicted", help="With `predicted`, images need no labels, and the result is stability."),
    ] = None,
    eps: Annotated[
        list[str] | None,
        Option(metavar="8/255", help="The perturbation budget. Several give a curve; robust accuracy uses the first."),
    ] = None,
    norm: flags.Norm = None,
    attacks: Annotated[
        list[str] | None, Option(metavar="A,B", help=f"The attacks ({','.join(EVALUATION_ATTACKS['linf'])}).")
    ] = None,
    plugins: Annotated[
        list[str] | None, Option(metavar="A,B", help="Input transforms to prepend to the model.")
    ] = None,
    source: flags.Source = None,
    protocol: Annotated[str | None, Option(metavar="NAME", help="Also report this evaluation protocol.")] = None,
    limit: flags.Limit = None,
    batch_size: flags.BatchSize = None,
    size: flags.Size = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    assignments: flags.Assignments = None,
    save_adversarial: Annotated[
        Path | None, Option(metavar="FILE.safetensors", help="Save each image's worst-case adversarial example.")
    ] = None,
    fail_under: Annotated[
        list[str] | None,
        Option(
            metavar="0.45|robust=0.45,clean=0.9,worst_class=0.2",
            help="Exit with code 1 if an accuracy is lower, or a check invalidates it. The default attack always runs.",
        ),
    ] = None,
    force: flags.Force = False,
    out: flags.Out = None,
    resume: Annotated[bool, Option("--resume", help="Continue the evaluation in --out.")] = False,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Measure the clean and the white-box robust accuracy of a run, or of any model."""
    arguments = dict(locals())
    from robustkit.builders.keywords import select_settings
    from robustkit.config.runs import Run
    from robustkit.config.schema import EvalConfig
    from robustkit.evaluation.request import find_evaluated_run, resolve_eval_config
    from robustkit.runtime import outputs

    overrides = flags.collect_overrides(select_settings(arguments, EvalConfig), assignments)
    if not (run or "model" in overrides):
        raise UserError("Name a run directory, or a model with --model.")
    with flags.grant_consent(overrides, trust_code), output.redirect_stdout_to_stderr():
        evaluated_run = Run.open(run) if run else find_evaluated_run(str(overrides["model"]))
        if evaluated_run and not run:  # --model names a run directory.
            del overrides["model"]
        eval_config = resolve_eval_config(overrides, evaluated_run)
        out = out if out or resume else outputs.generate_output_directory_path("eval")

        from robustkit.evaluation.pipeline import run_evaluation  # Imports torch, so it follows validation.

        result = run_evaluation(
            eval_config,
            evaluated_run,
            output_directory=out,
            examples_path=save_adversarial,
            force=force,
            resume=resume,
            is_distributed=True,
            trust_code=trust_code,
        )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        output.print_json(result.to_json())
    else:
        output.print_evaluation(result)
        print(f"saved in         {out}")
    from robustkit.evaluation.gates import list_gate_failures

    if failures := list_gate_failures(result):
        print(*failures, sep="\n", file=sys.stderr)
        raise Exit(1)

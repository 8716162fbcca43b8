"""`robustkit show`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import robustkit
from robustkit.cli import flags, output
from robustkit.config.shipped import DEFAULT_ATTACK, FIGURE_PLUGINS
from robustkit.runtime.errors import UserError


def run_command(
    images: Annotated[list[Path] | None, Argument(metavar="IMAGE...", help="Image files.")] = None,
    figure: Annotated[
        Literal["steps", "compare", "attack", "features", "diversity"],
        Option(
            help="steps: each plugin's intermediate outputs. compare: the plugins' outputs side by side. "
            "attack: those outputs under attack. features: t-SNE of a run's test images. "
            "diversity: distances between the images and their random transforms."
        ),
    ] = "steps",
    plugins: Annotated[
        list[str] | None, Option(metavar="A,B", help=f"The plugins to illustrate ({','.join(FIGURE_PLUGINS)}).")
    ] = None,
    run: Annotated[list[Path] | None, Option("--run", metavar="RUN", help="Use this run's model and plugins.")] = None,
    attack: Annotated[
        str, Option(metavar="NAME", help="The attack for the figures `attack` and `features`.")
    ] = DEFAULT_ATTACK,
    eps: flags.Eps = None,
    limit: flags.Limit = None,
    size: flags.Size = None,
    seed: flags.Seed = None,
    assignments: flags.Assignments = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.png", help="The output file. Defaults to one under runs/.")
    ] = None,
    force: flags.Force = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Plot the effect of plugins and attacks on images."""
    from robustkit.runtime.outputs import generate_output_directory_path

    flag_values = {"plugins": plugins, "eps": eps, "limit": limit, "size": size, "seed": seed}
    overrides: dict[str, Any] = flags.collect_overrides(flag_values, assignments) | {"trust_code": trust_code}
    if figure == "diversity":
        for run_directory in run or (None,):
            output.print_table(robustkit.image_diversity(images or (), run=run_directory, **overrides))
        return
    out = out or generate_output_directory_path("show") / "figure.png"
    if figure != "features":
        robustkit.show(images or (), figure=figure, run=run or (), attack=attack, out=out, force=force, **overrides)
    elif images:
        raise UserError("The figure `features` uses a run's test images. Select others with --set data=DIRECTORY.")
    else:
        output.print_table(robustkit.feature_analysis(run or (), attack=attack, out=out, force=force, **overrides))
    print(out)

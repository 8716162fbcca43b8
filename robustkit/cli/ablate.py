"""`robustkit ablate`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import robustkit
from robustkit.cli import flags, output


def run_command(
    plugins: flags.Plugins = None,
    subsets: Annotated[
        bool, Option("--subsets", help="Try every subset of the plugins, including the empty one.")
    ] = False,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="Try each value: lr=0.1,0.01. A + joins the items of a list: augment=flip,flip+shift.",
        ),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="Repeat each cell with this many seeds.")] = 1,
    rows: Annotated[list[str] | None, Option(metavar="A,B", help="Run only these rows or cases of the recipe.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate and list the cells without running them.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Run only the I-th of N shards, as in a job array.")] = "1/1",
    data: flags.Data = None,
    model: flags.Model = None,
    pretrained: flags.Pretrained = False,
    weights: flags.Weights = None,
    init: flags.Init = None,
    eps: flags.Eps = None,
    norm: flags.Norm = None,
    attack: flags.TrainingAttack = None,
    source: flags.Source = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    lr: flags.Lr = None,
    limit: flags.Limit = None,
    size: flags.Size = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    config: flags.ConfigFile = None,
    recipe: flags.Recipe = None,
    assignments: flags.Assignments = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The directory that sweeps share (runs/ablations).")] = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Train and evaluate each unfinished combination of settings (cell), and print one table."""
    arguments = dict(locals())
    from robustkit.builders.keywords import select_settings
    from robustkit.config.schema import TrainConfig

    overrides = flags.collect_overrides(select_settings(arguments, TrainConfig), assignments)
    with output.redirect_stdout_to_stderr():
        sweep = robustkit.ablate(
            subsets=subsets,
            vary=_parse_vary_flags(vary or []),
            seeds=seeds,
            rows=",".join(rows or ()),
            config=config,
            recipe=recipe,
            out=out,
            shard=shard,
            dry_run=dry_run,
            trust_code=trust_code,
            **overrides,
        )

    from robustkit.reports import tables

    if as_json:
        output.print_json(sweep.to_json())
    else:
        for table in tables.build_sweep_tables(sweep):
            output.print_table(table)
        print("\nAll cells are valid. Nothing was run." if dry_run else f"\nsaved in {sweep.path}")
    has_failed_gate = any(result.passed is False for row in sweep.rows for result in row.results.values())
    if not dry_run and (has_failed_gate or any(row.errors for row in sweep.rows)):
        raise Exit(1)


def _parse_vary_flags(assignments: list[str]) -> dict[str, str]:
    """Parse the arguments of `--vary`, concatenating the values of a repeated key."""
    from robustkit.config.layers import parse_assignments

    values_by_key: dict[str, str] = {}
    for assignment in assignments:
        for key, values in parse_assignments([assignment], "--vary").items():
            values_by_key[key] = f"{values_by_key[key]},{values}" if key in values_by_key else values
    return values_by_key

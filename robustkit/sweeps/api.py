"""`robustkit.ablate`. It imports torch only after the cells are enumerated, so invalid settings fail fast."""

import functools
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from robustkit.builders.config import resolve_plugin_reference
from robustkit.builders.keywords import (
    ClassesLike,
    NameList,
    NumberLike,
    PluginList,
    PluginReference,
    SettingsTable,
    select_settings,
)
from robustkit.config.layers import merge_configs
from robustkit.config.runs import is_run_directory
from robustkit.config.schema import (
    Activation,
    Balance,
    Checkpoint,
    EvalConfig,
    Labels,
    Norm,
    Optimizer,
    Precision,
    Schedule,
    TrainConfig,
)
from robustkit.runtime import files, outputs, user_code
from robustkit.runtime.entry_points import get_entry_point
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.runtime.parsing import parse_list
from robustkit.sweeps.cells import SweepTable, enumerate_cells, route_eval_settings
from robustkit.sweeps.result import FORMAT_VERSION, Sweep, is_sweep_file
from robustkit.sweeps.tasks import EvaluationTask
from robustkit.training.request import read_config_layer, read_user_settings

_DEFAULT_STORE = Path("runs", "ablations")


@user_code.guard_imports
def ablate(
    *,
    subsets: bool = False,
    vary: Mapping[str, object] | None = None,
    seeds: int = 1,
    rows: NameList = (),
    eval: SettingsTable | None = None,
    config: PathLike | None = None,
    recipe: str | None = None,
    out: PathLike | None = None,
    shard: str = "1/1",
    dry_run: bool = False,
    trust_code: bool = False,
    quiet: bool = False,
    model: str | None = None,
    data: PathLike | None = None,
    plugins: PluginList | None = None,
    pretrained: bool | None = None,
    weights: PathLike | None = None,
    eps: NumberLike | None = None,
    norm: Norm | None = None,
    source: PathLike | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
    size: int | None = None,
    channels: int | None = None,
    classes: ClassesLike | None = None,
    normalize: Literal["imagenet"] | None = None,
    mean: NumberLike | Sequence[NumberLike] | None = None,
    std: NumberLike | Sequence[NumberLike] | None = None,
    seed: int | None = None,
    device: NameList | None = None,
    precision: Precision | None = None,
    options: Mapping[str, SettingsTable] | None = None,
    init: PathLike | None = None,
    attack: PluginReference | SettingsTable | None = None,
    built_in_activation: Activation | None = None,
    epochs: int | None = None,
    lr: NumberLike | None = None,
    optimizer: Optimizer | None = None,
    momentum: float | None = None,
    beta2: float | None = None,
    weight_decay: float | None = None,
    schedule: Schedule | None = None,
    lr_warmup: NumberLike | None = None,
    step_size: int | None = None,
    milestones: NumberLike | Sequence[NumberLike] | None = None,
    gamma: NumberLike | None = None,
    eps_warmup: NumberLike | None = None,
    head_warmup: NumberLike | None = None,
    accumulate: int | None = None,
    augment: NameList | None = None,
    balance: Balance | None = None,
    split_seed: int | None = None,
    validation_attack: str | None = None,
    validate_every: int | None = None,
    test_attacks: NameList | None = None,
    test_images: int | None = None,
    compile: bool | None = None,
    checkpoint_seconds: float | None = None,
    phases: Sequence[SettingsTable] | None = None,
    attacks: PluginList | None = None,
    protocol: str | None = None,
    protocol_attacks: NameList | None = None,
    checkpoint: Checkpoint | None = None,
    labels: Labels | None = None,
    draws: int | None = None,
    groups: Mapping[str, NameList] | None = None,
    fail_under: NumberLike | Mapping[str, NumberLike] | None = None,
    **plugin_options: SettingsTable,
) -> Sweep:
    """Train and evaluate every cell that `out` does not hold yet, and return the results.

    The keywords from `model` to `phases` are the settings of `train`, except that `device` may list several devices.
    Those from `attacks` to `fail_under` are the settings that only `evaluate` has. See docs/reference.md.

    Args:
        subsets: Create a cell for every subset of `plugins`.
        vary: The values to try for each setting, such as `{"lr": [0.1, 0.01]}`.
        seeds: The number of seeds per cell, counting up from `seed`.
        rows: The rows or cases of the recipe to run. Defaults to all.
        eval: Settings of `evaluate`, such as `{"limit": 100}`.
        config: A TOML file of settings, optionally with a `[sweep]` table.
        recipe: The name of a shipped config file.
        out: The directory in which sweeps share trainings and evaluations. Defaults to `runs/ablations`.
        shard: `"I/N"`, to run only the I-th of N shards.
        dry_run: Validate and list the cells without running them.
        trust_code: Import code that only a stored run names.
        quiet: Suppress progress output.
        **plugin_options: The options of each plugin, as `PLUGIN={"OPTION": value}`. Dotted keys, as in `--set`,
            are also accepted at run time.

    Returns:
        One row per cell. A cell that fails while running has the status `failed`, and raises nothing.

    Raises:
        UserError: An argument or any cell's settings are invalid. No cell has run in that case.
    """
    flags = route_eval_settings(select_settings(locals(), TrainConfig, EvalConfig) | {"eval": eval} | plugin_options)
    store = Path(out or _DEFAULT_STORE).expanduser().resolve()
    for key in ("model", "data"):
        if not isinstance(value := flags.get(key, ""), str):
            raise UserError(f"{key} must be a name or a path, as each cell loads it again; got {type(value).__name__}.")
    if seeds < 1:
        raise UserError(f"--seeds must be at least 1; got {seeds}.")
    shard_index, shard_count = _parse_shard(shard)
    outputs.require_writable(store, _is_sweep_store)
    file_layer = route_eval_settings(read_config_layer(config, recipe, flags))
    sweep_table = SweepTable.parse(file_layer.pop("sweep", {}), prefix="sweep.")
    for name, plugin_tables in map(resolve_plugin_reference, parse_list(flags.get("plugins", ()))):
        if not plugin_tables:
            get_entry_point(name)
    devices = parse_list(flags.pop("device", file_layer.pop("device", "auto")))
    cells = enumerate_cells(file_layer, flags, sweep_table, subsets, vary or {}, parse_list(rows), seeds)

    from robustkit.sweeps.planner import Planner

    planner = Planner(store, sweep_table, flags, trust_code)
    stored_rows: dict[tuple[str, str], dict[str, Any]] = {}
    tasks: dict[Path, EvaluationTask] = {}
    for cell in cells:
        cell_tasks = [] if cell.is_quoted else [planner.plan_cell(cell, offset) for offset in range(seeds)]
        tasks |= {task.directory: task for task in cell_tasks}
        task_keys = [[task.training.directory.name, task.directory.name] for task in cell_tasks]
        for number in itertools.count(1):  # Cells with equal names share a row only if they share their tasks.
            name = cell.name if number == 1 else f"{cell.name} ({number})"
            row = {"name": name, "case": cell.case, "published": cell.published, "work": task_keys}
            if stored_rows.setdefault((cell.case, name), row)["work"] == task_keys:
                break
    varied_settings = [route_eval_settings({key: ""}) for key in vary or {}]
    for settings in (flags, *varied_settings):
        planner.check_unused_options(settings)
        planner.check_inert_settings(settings)
    user_settings = route_eval_settings(read_user_settings(config))
    planner.check_file_options(user_settings)
    planner.check_inert_settings(user_settings, functools.reduce(merge_configs, varied_settings, flags))

    title = recipe or "ablation"
    content = {"format": FORMAT_VERSION, "title": title, "note": sweep_table.note, "rows": list(stored_rows.values())}
    path = store / f"sweep-{hashlib.sha256(repr(content).encode()).hexdigest()[:12]}.json"
    if not dry_run:
        from robustkit.sweeps.scheduler import run_shard

        outputs.require_writable(path, is_sweep_file)
        files.write_json(path, content)
        run_shard(list(tasks.values()), store, shard_index, shard_count, devices, quiet)
    return Sweep.from_json(content, path)


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", shard)
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"--shard takes I/N, with I from 0 to N − 1 or from 1 to N; got '{shard}'.")
    return int(match[1]), int(match[2])


def _is_sweep_store(directory: Path) -> bool:
    """Return True if `directory` has no visible entry, or already holds a sweep or one of its trainings."""
    if all(path.name.startswith(".") for path in directory.iterdir()):
        return True
    return any(outputs.may_modify(path, is_sweep_file) for path in directory.glob("sweep-*.json")) or any(
        outputs.may_modify(path, is_run_directory) for path in directory.glob(f"trainings/{'[0-9a-f]' * 16}")
    )

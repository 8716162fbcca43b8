"""`robustkit.evaluate`."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import nn

from robustkit.builders.keywords import ClassesLike, NameList, NumberLike, PluginList, SettingsTable, select_settings
from robustkit.config.runs import Run
from robustkit.config.schema import IN_MEMORY, Checkpoint, EvalConfig, Labels, Norm, Precision
from robustkit.evaluation.pipeline import run_evaluation
from robustkit.evaluation.request import find_evaluated_run, resolve_eval_config
from robustkit.evaluation.result import Evaluation
from robustkit.evaluation.samples import InMemoryInput
from robustkit.models.classifier import Classifier
from robustkit.runtime import user_code
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike


@user_code.guard_imports
def evaluate(
    model: nn.Module | PathLike,
    data: InMemoryInput | PathLike | None = None,
    *,
    out: PathLike | None = None,
    save_adversarial: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    distributed: bool = False,
    trust_code: bool = False,
    quiet: bool = False,
    plugins: PluginList | None = None,
    pretrained: bool | None = None,
    weights: PathLike | None = None,
    eps: NumberLike | Sequence[NumberLike] | None = None,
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
    device: str | None = None,
    precision: Precision | None = None,
    options: Mapping[str, SettingsTable] | None = None,
    attacks: PluginList | None = None,
    protocol: str | None = None,
    protocol_attacks: NameList | None = None,
    checkpoint: Checkpoint | None = None,
    labels: Labels | None = None,
    draws: int | None = None,
    groups: Mapping[str, NameList] | None = None,
    fail_under: NumberLike | Mapping[str, NumberLike] | None = None,
    **plugin_options: SettingsTable,
) -> Evaluation:
    """Measure clean and robust accuracy. The model and torch's global random state are left unchanged.

    The keywords from `plugins` to `fail_under` are the settings described in `EvalConfig` and docs/reference.md. A
    setting that is None takes its value from the evaluated run or the defaults.

    Args:
        model: A module that takes images in [0, 1], a run directory, or a value of `--model`.
        data: `(images, labels)`, a Dataset, a DataLoader, or a value of `--data`. Defaults to the run's data.
        out: The directory for progress and results. With None, neither is saved.
        save_adversarial: A `.safetensors` file for the worst-case adversarial example of each image.
        force: Let `save_adversarial` replace a file that robustkit did not write.
        resume: Continue the evaluation in `out`.
        distributed: Shard the images over the ranks of a `torchrun` launch. Every rank must make the same call.
        trust_code: Import code that only a stored run names.
        quiet: Suppress progress output.
        **plugin_options: The options of each plugin or attack, as `PLUGIN={"OPTION": value}`. Dotted keys, as in
            `--set`, are also accepted at run time.

    Returns:
        The accuracies, their confidence intervals, the checks and the per-image results.

    Raises:
        UserError: A setting, the data, the model or an output path is invalid, or memory runs out.
    """
    overrides = select_settings(locals(), EvalConfig) | plugin_options
    module = model if isinstance(model, nn.Module) else None
    in_memory_data = None if isinstance(data, str | os.PathLike) else data
    run = _find_module_run(model) if isinstance(model, nn.Module) else find_evaluated_run(model)
    if module is not None and not run and data is None:
        raise UserError("`data` is required for a module: evaluate(model, (images, labels), eps=8/255).")
    overrides["data"] = data if in_memory_data is None else IN_MEMORY
    overrides["model"] = None if run else model if module is None else IN_MEMORY
    return run_evaluation(
        resolve_eval_config(overrides, run),
        run,
        module=module,
        in_memory_data=in_memory_data,
        output_directory=out,
        examples_path=save_adversarial,
        force=force,
        resume=resume,
        is_distributed=distributed,
        trust_code=trust_code,
        quiet=quiet,
    )


def _find_module_run(module: nn.Module) -> Run | None:
    """Open the run that `module` was trained in or loaded from, if it still exists."""
    directory = module.run if isinstance(module, Classifier) else None
    return Run.open(directory) if directory and Run(directory).exists() else None

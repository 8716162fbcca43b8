"""`robustkit.train`."""

from collections.abc import Mapping, Sequence
from typing import Literal

from torch import nn
from torch.utils.data import DataLoader, Dataset

from robustkit.builders.keywords import (
    ClassesLike,
    NameList,
    NumberLike,
    PluginList,
    PluginReference,
    SettingsTable,
    select_settings,
)
from robustkit.config.schema import IN_MEMORY, Activation, Balance, Norm, Optimizer, Precision, Schedule, TrainConfig
from robustkit.data.stores import convert_to_tensor
from robustkit.runtime import user_code
from robustkit.runtime.files import PathLike
from robustkit.training.in_memory import TrainingData
from robustkit.training.pipeline import Trained, run_training
from robustkit.training.request import describes_training, find_resumed_run, resolve_train_config

__all__ = ["Trained", "train"]


@user_code.guard_imports
def train(
    *,
    model: str | nn.Module | None = None,
    data: PathLike | TrainingData | None = None,
    plugins: PluginList | None = None,
    config: PathLike | None = None,
    recipe: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    trust_code: bool = False,
    quiet: bool = False,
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
    device: str | None = None,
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
    **plugin_options: SettingsTable,
) -> Trained:
    """Train a classifier, store the run and evaluate it on the test split.

    The keywords from `pretrained` to `phases` are the settings described in `TrainConfig` and docs/reference.md. A
    setting that is None takes its value from `config`, `recipe`, a stored run or the defaults.

    Args:
        model: A value of `--model`, or a module, which is trained in place.
        data: A value of `--data`, or `(images, labels)`, a Dataset or a DataLoader with images in [0, 1].
        plugins: Plugin names, `.py` files or plugin instances.
        config: A TOML file of settings.
        recipe: The name of a shipped config file.
        out: The run directory. Defaults to a new one under `runs/`.
        resume: Continue the run in `out` if it exists. Without any setting, it must exist.
        trust_code: Import code that only a stored run names.
        quiet: Suppress progress output.
        **plugin_options: The options of each plugin, as `PLUGIN={"OPTION": value}`. Dotted keys, as in `--set`,
            are also accepted at run time.

    Returns:
        The run directory, the model with its best weights, the history and the test evaluation.

    Raises:
        UserError: A setting, the data, the model or `out` is invalid, or memory runs out.
    """
    overrides = select_settings(locals(), TrainConfig) | plugin_options
    module = model if isinstance(model, nn.Module) else None
    in_memory_data: TrainingData | None = data if isinstance(data, Dataset | DataLoader) else None
    if isinstance(data, tuple | list):
        in_memory_data = convert_to_tensor(data[0]), convert_to_tensor(data[1])
    overrides |= {
        "model": model if module is None else IN_MEMORY,
        "data": data if in_memory_data is None else IN_MEMORY,
    }
    resumed_run = find_resumed_run(out, resume, describes_training(overrides, config, recipe))
    return run_training(
        resolve_train_config(overrides, config, recipe, resumed_run),
        module=module,
        in_memory_data=in_memory_data,
        output_directory=out,
        resumed_run=resumed_run,
        trust_code=trust_code,
        quiet=quiet,
    )

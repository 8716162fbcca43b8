"""Resolves a training config: splits the data, builds the model, creates the plugins and applies the defaults."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from robustkit.attacks.threat import Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.builders.data import open_dataset
from robustkit.builders.models import build_classifier, load
from robustkit.builders.split_records import find_weights_run, read_split_record
from robustkit.config.defaults import apply_training_defaults
from robustkit.config.runs import Run, resolve_model_name
from robustkit.config.schema import PhaseConfig, TrainConfig
from robustkit.data.augment import Augmentation
from robustkit.data.classes import map_classes_to_outputs
from robustkit.data.extra_data import ExtraDataFilter
from robustkit.data.id_splits import limit_format_1_size
from robustkit.data.image_set import DatasetSplits, ImageSet
from robustkit.data.invariance import InvarianceProbe
from robustkit.data.loader import Loader
from robustkit.data.output_classes import get_min_output_count, resolve_output_classes
from robustkit.data.splits import TrainingSplits, split_dataset
from robustkit.hooks.plugin import Attack
from robustkit.hooks.registry import PluginManager, load_plugin_class
from robustkit.models.classifier import Classifier, ModelSpec, remove_external_hooks
from robustkit.runtime import user_code
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds
from robustkit.training.in_memory import TrainingData, read_training_data
from robustkit.training.phase import PhaseSpec, TrainingContext


@dataclass(frozen=True)
class TrainingSetup:
    """The result of `prepare_training`."""

    context: TrainingContext
    phase_specs: list[PhaseSpec]
    validation_loader: Loader
    """This rank's shard of the validation images."""
    test_images: ImageSet
    splits: TrainingSplits
    """The splits before `limit` is applied."""
    notes: tuple[str, ...]
    """What was decided about the data and the model, one sentence each."""


def prepare_training(
    config: TrainConfig,
    module: nn.Module | None,
    in_memory_data: TrainingData | None,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    trust_code: bool,
    resumed_run: Run | None = None,
    dataset: DatasetSplits | None = None,
    splits: TrainingSplits | None = None,
) -> TrainingSetup:
    """Build the model, the data loaders and the phases that `config` describes.

    Args:
        config: The settings, before the defaults that depend on the data and the model are applied.
        module: An in-memory backbone that replaces `config.model`, or None.
        in_memory_data: In-memory images and labels that replace `config.data`, or None.
        device_config: The device and the precision.
        distributed: The process group.
        trust_code: Allow importing code that only a stored run names.
        resumed_run: The run whose checkpoint training continues from, and whose split is kept.
        dataset: `config.data`, if the caller has opened it.
        splits: The splits of an earlier call with the same data, `split_seed` and initial weights.

    Returns:
        The setup. Its `context.config` is fully resolved.

    Raises:
        UserError: If the plugins conflict, the data has one class, or a microbatch would have fewer than 2 images.
    """
    config = extract_attack_plugin(config)
    attack_runner = build_attack_runner(
        config.attack.name, config.options.get(config.attack.name, {}), config.norm, training=True
    )
    options = dict(config.options)
    model = None
    if config.init:
        # Plugins that are stored in the model keep their options, except those that `config` overrides.
        stored_plugins = Run.open(config.init).read_json("run")["model"]["plugins"]
        stored_plugin_overrides = {name: options[name] for name in stored_plugins.keys() & options.keys()}
        if module is not None:  # `load` would otherwise copy a module that an earlier training attached plugins to.
            remove_external_hooks(module)
        model = load(config.init, backbone=module, options=stored_plugin_overrides, trust_code=trust_code)
        options = model.spec.plugins | {
            name: model.spec.plugins.get(name, {}) | overrides for name, overrides in options.items()
        }
    phases = config.phases or (PhaseConfig(),)
    plugin_managers = [
        PluginManager.from_names({*config.plugins, *phase.plugins}, options, seeds=Seeds(config.seed))
        for phase in phases
    ]

    dataset = dataset or (open_dataset(config.data) if in_memory_data is None else read_training_data(in_memory_data))
    class_order = _resolve_class_order(config)
    if len(dataset.classes) < 2:
        raise UserError(f"{dataset.name} has one class, '{dataset.classes[0]}'. A classifier needs two or more.")
    is_format_1 = resumed_run is not None and resumed_run.read_format_version() == 1
    earlier_run = resumed_run or _find_initial_run(config, module)
    splits = splits or split_dataset(
        dataset,
        config.split_seed,
        read_split_record(earlier_run, dataset) if earlier_run else None,
        resumed_run.read_json("split") if resumed_run and is_format_1 else None,
    )
    limit_size = limit_format_1_size if is_format_1 else ImageSet.limit_size
    has_new_head = False
    if model is None:
        resumed_spec = ModelSpec.from_json(resumed_run.read_json("run")["model"]) if resumed_run else None
        model, has_new_head = build_classifier(
            config,
            replace(dataset, classes=class_order, has_class_indices=False) if class_order else dataset,
            module,
            for_training=True,
            activation=config.built_in_activation,
            resumed_spec=resumed_spec,
        )
    if class_order and tuple(model.spec.classes) != class_order:
        raise UserError(
            f"--classes lists {len(class_order):,} names, but the model has {len(model.spec.classes):,} classes of its "
            f"own, starting with {', '.join(model.spec.classes[:3])}. List those in order, or remove --classes."
        )
    output_indices = map_classes_to_outputs(dataset, model.spec.classes)
    train, validation_images, test_set = (
        limit_size(images, config.limit).map_labels(output_indices)
        for images in (splits.train, splits.validation, splits.test)
    )

    invariance_probe = InvarianceProbe(train, model.spec.resize_crop)
    config = apply_training_defaults(
        config,
        max(model.spec.image_shape[1:]),
        image_count=len(train),
        microbatch_count=distributed.world_size * config.accumulate,
        has_new_head=has_new_head,
        preserves_labels=invariance_probe.preserves_labels,
    )
    model.notes.extend(invariance_probe.notes)
    assert config.eps is not None and config.batch_size and config.lr and config.epochs is not None  # noqa: PT018
    batch_size = min(config.batch_size, len(train))
    if batch_size < 2 * distributed.world_size * config.accumulate:
        raise UserError(
            f"batch_size = {batch_size}, split over {distributed.world_size} rank(s) with "
            f"accumulate = {config.accumulate}, gives microbatches of fewer than 2 images. "
            "Increase --batch-size or --limit."
        )
    phase_specs = [
        PhaseSpec(plugins, config.epochs if phase.epochs is None else phase.epochs, phase.lr or config.lr, index)
        for index, (phase, plugins) in enumerate(zip(phases, plugin_managers, strict=True))
    ]
    model.spec.architecture = user_code.resolve_code_spec(model.spec.architecture)
    resolved_config = config.model_copy(
        update={
            "plugins": tuple(sorted(set(config.plugins))),
            "data": dataset.name,
            "model": model.spec.architecture,
            "source": config.source and resolve_model_name(config.source),
            **{
                key: str(Path(path).expanduser().resolve())
                for key in ("weights", "init")
                if (path := getattr(config, key))
            },
            "options": {attack_runner.name: attack_runner.options}
            | {name: values for plugins in plugin_managers for name, values in plugins.dump_options().items()},
        }
    )
    augment = Augmentation(config.augment or (), model.spec.resize_crop)
    loader = Loader(train, augment.decode_resize_crop, device_config.device)
    context = TrainingContext(
        resolved_config,
        model,
        attack_runner,
        Threat(config.norm, config.eps),
        batch_size,
        augment,
        loader,
        device_config,
        distributed,
        trust_code,
        ExtraDataFilter(splits.record),
    )
    validation_shard = validation_images.select_subset(
        np.arange(distributed.rank, len(validation_images), distributed.world_size)
    )
    return TrainingSetup(
        context,
        phase_specs,
        Loader(validation_shard, model.spec.resize_crop, device_config.device),
        test_set,
        splits,
        (*dataset.notes, *splits.notes, *model.notes),
    )


def _resolve_class_order(config: TrainConfig) -> tuple[str, ...]:
    """Return the class name of each output according to `config.classes`, or nothing if that is unset."""
    if config.classes is None:
        return ()
    output_names = [str(index) for index in range(get_min_output_count(config.classes))]
    is_indexed = isinstance(config.classes, tuple) or all(
        len(outputs) == 1 and outputs[0].isdecimal() for outputs in config.classes.values()
    )
    classes = resolve_output_classes(config.classes, output_names) if is_indexed else None
    if classes is None or classes.is_merged or classes.unmapped_outputs:
        raise UserError(
            "Training fits one output per class, so --classes must list distinct names in output order. Only `eval` "
            "merges outputs. Remove --classes to train on the classes of the data."
        )
    return classes.names


def _find_initial_run(config: TrainConfig, module: nn.Module | None) -> Run | None:
    """Return the run that trained the initial weights, if any."""
    if config.init:
        return Run.open(config.init)
    if isinstance(module, Classifier) and module.run and Run(module.run).exists():
        return Run(module.run)
    return find_weights_run(config.weights)


def extract_attack_plugin(config: TrainConfig) -> TrainConfig:
    """Move an attack that is listed in `config.plugins` to `config.attack`.

    Args:
        config: The settings, whose `plugins` may include an attack.

    Returns:
        An equivalent config whose `plugins` include no attack.

    Raises:
        UserError: If a phase lists an attack, or `config` names two different attacks.
    """

    def is_attack(name: str) -> bool:
        return issubclass(load_plugin_class(name, config.options.get(name)), Attack)

    attacks = set(filter(is_attack, config.plugins))
    if phase_attack := next((name for phase in config.phases for name in phase.plugins if is_attack(name)), None):
        raise UserError(f"All phases share one attack. Pass '{phase_attack}' with --attack, not in a phase's plugins.")
    if not attacks:
        return config
    attack_names = attacks | ({config.attack.name} if "name" in config.attack.model_fields_set else set())
    if len(attack_names) > 1:
        first_name, second_name, *_ = sorted(attack_names)
        raise UserError(f"Plugins '{first_name}' and '{second_name}' conflict: training takes one attack. Drop one.")
    attack = config.attack.model_copy(update={"name": attack_names.pop()})
    return config.model_copy(update={"attack": attack, "plugins": tuple(set(config.plugins) - attacks)})

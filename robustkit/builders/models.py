"""Builds a classifier for a data set, or loads one from a run."""

import copy
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from robustkit.builders.backbones import (
    adapt_backbone,
    count_logits,
    list_exported_modules,
    probe_single_output,
    run_on_blank_images,
)
from robustkit.builders.config import resolve_plugin_reference
from robustkit.builders.model_definitions import resolve_model
from robustkit.builders.plugin_modules import attach_plugins
from robustkit.builders.preprocessing import adopt_preprocessing, choose_preprocessing, get_requested_normalization
from robustkit.builders.split_records import find_weights_run
from robustkit.builders.summary import describe_single_output
from robustkit.config import layers
from robustkit.config.runs import Run, is_run_directory
from robustkit.config.schema import IN_MEMORY, Config
from robustkit.data.classes import infer_output_classes, is_imagenet
from robustkit.data.image_set import DatasetSplits
from robustkit.data.output_classes import get_min_output_count
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.registry import PluginManager
from robustkit.hooks.sources import ModelSource, SourceRegistry
from robustkit.models.classifier import Classifier, ModelSpec, find_external_hooks, remove_external_hooks
from robustkit.models.definition import ModelDefinition
from robustkit.models.outputs import has_single_output
from robustkit.models.weights import WeightsFile, load_weights, read_weights, read_weights_file
from robustkit.runtime import user_code
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds


def build_classifier(
    config: Config,
    dataset: DatasetSplits,
    module: nn.Module | None = None,
    *,
    for_training: bool,
    activation: str | None = None,
    resumed_spec: ModelSpec | None = None,
) -> tuple[Classifier, bool]:
    """Build the model that `config` names, or wrap `module`, for the images and classes of `dataset`.

    Args:
        config: Supplies `model`, `pretrained`, `weights`, `seed` and the preprocessing settings.
        dataset: Determines the image shape and the classes unless the model defines them.
        module: A network to use instead of `config.model`.
        for_training: Allow an untrained model, and give a pretrained one a new head unless the classes are ImageNet's.
        activation: The setting `built_in_activation`.
        resumed_spec: The spec of a resumed run, whose preprocessing is kept.

    Returns:
        The classifier, and whether it has pretrained layers under a newly initialised head.

    Raises:
        UserError: The model is unknown, lacks the required trained weights, or is incompatible with the data.
    """
    weights_path = Path(config.weights or "").expanduser()
    weights_file = read_weights_file(weights_path) if config.weights else WeightsFile({}, {}, [])
    weights, notes = weights_file.weights, [*weights_file.notes]
    if module is None:
        definition = resolve_model(config.model, config.pretrained, weights, activation)
        _validate_definition(definition, config, for_training)
    else:
        definition = ModelDefinition(config.model, lambda _shape, _output_count: module)

    has_new_head = for_training and config.pretrained and not _has_head_for_classes(definition, dataset.classes)
    if has_new_head:
        definition = replace(definition, classes=())
    output_count = len(definition.classes or dataset.classes) or get_min_output_count(config.classes)
    if config.pretrained and definition.output_count and not has_new_head:
        output_count = definition.output_count
    # A run of format 1 may have outputs for unused integer labels, or its own head for ImageNet's English names.
    if resumed_spec and (resumed_spec.classes == dataset.classes or all(map(str.isdecimal, dataset.classes))):
        output_count = resumed_spec.backbone_output_count
    if weights_file.classes and not definition.classes and set(dataset.classes) <= set(weights_file.classes):
        definition, output_count = replace(definition, classes=weights_file.classes), len(weights_file.classes)
        notes.append(f"The class order is that stored in {weights_path.name}.")
    file_metadata = weights_file.metadata if weights else definition.metadata
    if stored_spec := _read_stored_spec(config.weights, file_metadata):
        file_name = Path(config.weights or config.model).name
        if get_requested_normalization(config) not in (None, (stored_spec.mean, stored_spec.std)):
            raise UserError(f"robustkit stored {file_name} with its normalisation. Remove normalize, mean and std.")
        definition = _adopt_weights_spec(definition, stored_spec, dataset.classes, for_training)
        output_count = stored_spec.backbone_output_count
        notes.append(f"The preprocessing and the class names that robustkit stored with {file_name} are used.")
    if head_keys := [key for key in weights if f".{key}".endswith(f".{definition.head}.weight")]:
        output_count = len(weights[min(head_keys, key=len)])  # The other keys belong to nested layers of that name.
    spec, size_notes = choose_preprocessing(
        config,
        dataset,
        adopt_preprocessing(definition, resumed_spec) if resumed_spec else definition,
        is_size_unlimited=module is not None and dataset.name == IN_MEMORY,
        has_new_head=has_new_head,
    )
    with Seeds(config.seed).seed_global_rng("backbone"):
        network = definition.create(spec.image_shape, output_count)
    notes += definition.list_notes(network)
    if for_training and list_exported_modules(network):
        raise UserError("A module from torch.export has no training mode. Train the module that it was exported from.")
    backbone = adapt_backbone(network, spec.image_shape, notes)
    if for_training and module is not None and backbone is not module:
        warnings.warn(
            "`model` does not have float32 weights, so a float32 copy is trained and `model` is unchanged. "
            "The trained copy is the attribute `model` of the result.",
            stacklevel=1,
        )
    if for_training and find_external_hooks(backbone):
        remove_external_hooks(backbone)
        notes.append("The plugin modules of an earlier training are detached from the model.")

    output = run_on_blank_images(backbone, spec.image_shape)
    class_count = len(definition.classes or dataset.classes)
    output_count, is_single = count_logits(output, class_count), has_single_output(output, class_count)
    if not isinstance(output, Tensor):
        width = 1 if is_single else output_count
        notes.append(f"The model returns {type(output).__name__}; its entry of width {width} is the logits.")
    if is_single and class_count > 2:
        raise UserError(f"The model has one output, which separates 2 classes; got {class_count} classes.")
    if definition.classes and output_count != len(definition.classes):
        raise UserError(f"{definition.name} has {output_count} outputs but {len(definition.classes)} class names.")
    is_trained = not (for_training and output_count == len(dataset.classes))
    classes = tuple(definition.classes) or infer_output_classes(dataset, output_count, is_trained)
    model = Classifier(backbone, replace(spec, classes=classes, fingerprint=definition.fingerprint))
    model.notes, model.file_metadata = notes + size_notes, file_metadata
    if resumed_spec:
        model.spec.stage_version = resumed_spec.stage_version
    if weights:
        is_from_run = weights.keys() >= {f"backbone.{key}" for key in backbone.state_dict()}
        model.notes += load_weights(model if is_from_run else backbone, weights, weights_path)
    if is_single:
        model.spec.single_output = probe_single_output(backbone, spec.image_shape, is_trained=not for_training)
        model.notes.append(describe_single_output(model.spec))
    return model, has_new_head


def _validate_definition(definition: ModelDefinition, config: Config, for_training: bool) -> None:
    if config.pretrained and not definition.has_pretrained_weights:
        raise UserError(f"'{config.model}' has no pretrained weights. Remove --pretrained, or pass --weights.")
    if for_training and not definition.is_trainable:
        raise UserError(
            f"{config.model} is an exported model, which can be evaluated but not trained. "
            "Pass the architecture that it was exported from to --model, and its checkpoint to --weights."
        )
    if not (for_training or definition.is_trained or config.weights):
        raise UserError(
            f"The pretrained weights of '{config.model}' leave its head or other layers untrained. "
            "Fine-tune it with `robustkit train`, or pass --weights."
            if config.pretrained
            else f"'{config.model}' is untrained. Pass --weights or --pretrained, or specify a run."
        )


def _has_head_for_classes(definition: ModelDefinition, classes: Sequence[str]) -> bool:
    """Return True if the pretrained head covers `classes`, or the source cannot replace it."""
    if definition.classes:
        covers_imagenet = len(definition.classes) == 1000 and is_imagenet(definition.classes) and is_imagenet(classes)
        return not definition.head or set(classes) <= set(definition.classes) or covers_imagenet
    return definition.output_count != 0 and is_imagenet(classes)


def _read_stored_spec(weights: str | None, metadata: Mapping[str, str]) -> ModelSpec | None:
    """Return the spec of the run that the file `weights` belongs to, or else that in the `metadata` of an export."""
    if (run := find_weights_run(weights)) and is_run_directory(run.path):
        spec = ModelSpec.from_json(run.read_json("run")["model"])
        if spec.plugins:
            raise UserError(
                f"{weights} belongs to a model with the modules of {', '.join(spec.plugins)}, which --weights would "
                f"omit. Evaluate the run {run.path}, or continue from it with --init."
            )
        return spec
    return parse_export_metadata(metadata) if metadata.keys() >= {"architecture", "classes", "image_shape"} else None


def parse_export_metadata(metadata: Mapping[str, str]) -> ModelSpec:
    """Parse the spec that `export` stores in an exported file.

    Raises:
        UserError: A value of `metadata` is not JSON.
    """
    try:
        keys = metadata.keys() & {field.name for field in fields(ModelSpec)}
        return ModelSpec.from_json({key: json.loads(metadata[key]) for key in keys})
    except ValueError as error:
        raise UserError(f"The metadata of the file is not in the format of `robustkit export`: {error}") from None


def _adopt_weights_spec(
    definition: ModelDefinition, spec: ModelSpec, data_classes: Sequence[str], for_training: bool
) -> ModelDefinition:
    """Apply what robustkit stored with the weights. Training may adapt them to another size and other classes."""
    has_names = spec.classes != tuple(map(str, range(len(spec.classes))))
    if has_names and (not for_training or set(data_classes) <= set(spec.classes)):
        definition = replace(definition, classes=spec.classes)
    adopted = adopt_preprocessing(definition, spec)
    return replace(adopted, image_shape=definition.image_shape) if for_training else adopted


@user_code.guard_imports
def load(
    run: PathLike,
    *,
    checkpoint: Literal["best", "last"] = "best",
    backbone: nn.Module | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    plugins: Sequence[Plugin | PathLike] = (),
    trust_code: bool = False,
) -> Classifier:
    """Load the trained model of a run.

    Args:
        run: The run directory.
        checkpoint: "best" for the weights that validation selected, or "last" for the latest weights.
        backbone: A module to load the weights into, instead of building the run's architecture. Required if the run
            was trained on a module in memory. One that carries the plugin modules of an earlier call is copied.
        options: Option overrides for the plugins in the model, keyed by plugin name.
        plugins: Replacements for the plugins in the model that were passed to `train` as objects or files.
        trust_code: Allow importing Python code that only the run refers to.

    Returns:
        The classifier on the CPU in eval mode. It takes NCHW images in [0, 1].

    Raises:
        UserError: `run` is not a run or lacks `checkpoint`, a required plugin or `backbone` is missing, `options`
            names a plugin that is not in the model, or the run refers to untrusted code.
    """
    stored_run = Run.open(run)
    weights_path = stored_run.get_weights_path(checkpoint)
    if not weights_path.is_file():
        raise UserError(f"The run {run} has no {checkpoint} weights yet. Finish it with --resume.")
    spec = ModelSpec.from_json(stored_run.read_json("run")["model"])
    plugin_options, spec.plugins = spec.plugins, {}
    for name in options or {}:
        if name not in plugin_options:
            raise UserError(
                f"The model of {run} contains no plugin '{name}'. {format_suggestion(name, plugin_options)}"
            )
    stored_run.require_plugins(plugin_options)
    replacement_options = {
        name: values for plugin in plugins for name, values in resolve_plugin_reference(plugin)[1].items()
    }
    overrides = layers.merge_configs(dict(options or {}), replacement_options)
    plugin_options = {name: {**values, **overrides.get(name, {})} for name, values in plugin_options.items()}
    if backbone is None:
        if spec.architecture == IN_MEMORY:
            raise UserError(
                f"{run} was trained on a module in memory. Pass an equivalent one: load(run, backbone=module)."
            )
        definition = resolve_model(spec.architecture)
        with Seeds(0).seed_global_rng():
            backbone = definition.create(spec.image_shape, spec.backbone_output_count)
        spec.fingerprint = definition.fingerprint
    else:
        spec.fingerprint = ""
        if find_external_hooks(backbone):  # They are part of the classifier that registered them.
            backbone = remove_external_hooks(copy.deepcopy(backbone))
    notes: list[str] = []
    model = Classifier(adapt_backbone(backbone, spec.image_shape, notes), spec)
    model.notes = notes
    for name, values in plugin_options.items():
        attach_plugins(model, PluginManager.from_names([name], {name: values}), Seeds(0))
    load_weights(model, read_weights(weights_path), weights_path)
    model.run = stored_run.path
    return model.eval()


def load_frozen_model(name: str, primary_spec: ModelSpec, *, trust_code: bool = False) -> nn.Module:
    """Load a trained auxiliary model in eval mode, without weight gradients.

    Args:
        name: A run directory, or a value of `--model` that has trained or pretrained weights.
        primary_spec: The image shape and classes that the auxiliary model must support.
        trust_code: Allow code that only the run `name` refers to.

    Returns:
        The auxiliary model, which takes images in [0, 1].

    Raises:
        UserError: The model is unknown, untrained, or has different classes.
    """
    if Run(Path(name).expanduser()).exists():
        model = load(name, trust_code=trust_code)
    else:
        if Path(name).exists() and not SourceRegistry(ModelSource).find_source(name):
            raise UserError(f"{name} is not a run directory. Specify a run, a pretrained model or file.py:factory.")
        definition = resolve_model(name, pretrained=True)
        if not definition.is_trained:
            raise UserError(
                f"'{name}' has no pretrained weights. Specify a run, a pretrained model or file.py:factory."
            )
        if stored_spec := _read_stored_spec(None, definition.metadata):
            definition = _adopt_weights_spec(definition, stored_spec, primary_spec.classes, for_training=False)
        classes = tuple(definition.classes) or primary_spec.classes
        with Seeds(0).seed_global_rng():
            backbone = definition.create(primary_spec.image_shape, definition.output_count or len(classes))
        normalization = definition.get_normalization(primary_spec.image_shape[0])
        spec = ModelSpec(name, classes, primary_spec.image_shape, 1.0, *normalization)
        backbone = adapt_backbone(backbone, spec.image_shape, [])
        if has_single_output(run_on_blank_images(backbone, spec.image_shape), len(classes)):
            spec.single_output = probe_single_output(backbone, spec.image_shape, is_trained=True)
        model = Classifier(backbone, spec)
        model.fingerprint = definition.fingerprint
    if model.spec.classes != primary_spec.classes:
        raise UserError(f"{name} and the primary model were trained on different classes.")
    output_count = count_logits(run_on_blank_images(model, primary_spec.image_shape), None)
    if output_count != len(primary_spec.classes):
        raise UserError(f"{name} has {output_count} outputs, but the primary model has {len(primary_spec.classes)}.")
    return model.eval().requires_grad_(False)

"""Loads the model and the test images of an evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from robustkit.builders.data import open_dataset
from robustkit.builders.models import build_classifier, load
from robustkit.builders.output_classes import apply_output_classes
from robustkit.builders.plugin_modules import attach_plugins
from robustkit.builders.split_records import find_weights_run, read_in_memory_record, read_split_record
from robustkit.config.runs import Run
from robustkit.config.schema import EvalConfig
from robustkit.data.class_matching import describe_matches
from robustkit.data.identity import Identities, concatenate_identities, identify_batch, identify_rows
from robustkit.data.image_set import DatasetSplits, Indices
from robustkit.data.in_memory import compute_image_ids, create_tensor_dataset
from robustkit.data.loader import Batch
from robustkit.data.output_classes import OutputClasses, resolve_output_classes
from robustkit.data.sampling import is_representative, sample_indices_evenly, select_limited_indices
from robustkit.data.selection import Selection, require_images, select_evaluation_images, select_unseen_images
from robustkit.data.torch_datasets import find_class_names
from robustkit.evaluation.in_memory import (
    IndexedData,
    InMemoryInput,
    ResizedBatches,
    buffer_batches,
    open_in_memory_data,
    peek_first_batch,
)
from robustkit.evaluation.in_memory_labels import map_in_memory_labels
from robustkit.evaluation.input_checks import check_class_order, check_images_unseen
from robustkit.evaluation.predicted_labels import attach_placeholder_labels, label_with_predictions
from robustkit.evaluation.samples import Samples
from robustkit.hooks.plugin import Attack
from robustkit.hooks.registry import PluginManager
from robustkit.models.classifier import Classifier
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds

_MIN_CANDIDATE_COUNT = 1000
_CANDIDATES_PER_SCORED_IMAGE = 10
"""Together they bound the images of an iterator that are buffered for `limit`, and of a Dataset that are sampled."""


def load_model_and_samples(
    config: EvalConfig,
    run: Run | None,
    module: nn.Module | None,
    data: InMemoryInput | None,
    trust_code: bool,
    is_read_twice: bool = False,
) -> tuple[Classifier, Samples]:
    """Load the model and the test images that `config` specifies.

    Args:
        config: The resolved evaluation settings.
        run: The run that supplies the model and the record of its images, if any.
        module: An in-memory model, used instead of `config.model`.
        data: In-memory images, used instead of `config.data`.
        trust_code: Allow importing code that only the run refers to.
        is_read_twice: Keep the images of an iterable in memory, so that the samples can be read again.

    Returns:
        The model with `config.classes` and the input transforms of `config.plugins` applied, and the images, labelled
        by output index.

    Raises:
        UserError: The model or the data cannot be loaded, or no image is left that the model was not trained on.
    """
    is_predicted = config.labels == "predicted"
    if data is None:
        model, samples = _load_dataset_inputs(config, run, module, trust_code)
    else:
        data = attach_placeholder_labels(data) if is_predicted else data
        model, samples = _load_in_memory_inputs(config, run, module, data, trust_code, is_read_twice or is_predicted)
    return model, label_with_predictions(model, samples, config) if is_predicted else samples


def _load_dataset_inputs(
    config: EvalConfig, run: Run | None, module: nn.Module | None, trust_code: bool
) -> tuple[Classifier, Samples]:
    source_run = run or find_weights_run(config.weights)
    has_labels = config.labels == "given"
    dataset = open_dataset(config.data, preferred_splits=("test", "validation"), needs_labels=has_labels)
    model, classes = _load_model(config, run, module, dataset, trust_code)
    record = read_split_record(source_run, dataset) if source_run else None
    images, selection = select_evaluation_images(dataset, record, config.limit if has_labels else None)
    notes = dataset.notes + selection.notes
    if has_labels:
        output_indices = classes.map_dataset_classes(dataset)
        notes += describe_matches(dataset.classes, [classes.names[index] for index in output_indices])
        if not (source_run or config.classes):
            check_class_order(model, dataset, images, output_indices)
    else:  # Without labels, an order by class cannot be detected, so the first images may not be representative.
        images = images.select_subset(sample_indices_evenly(len(images), config.limit or len(images)))
        output_indices = np.zeros(len(dataset.classes), np.int64)
    if not source_run:
        check_images_unseen(model, len(images), lambda indices: identify_rows(images.store, images.rows[indices]))
    samples = Samples.from_image_set(images.map_labels(output_indices), model.spec)
    return model, replace(samples, origin=selection.origin, notes=notes)


def _load_in_memory_inputs(
    config: EvalConfig,
    run: Run | None,
    module: nn.Module | None,
    data: InMemoryInput,
    trust_code: bool,
    is_read_twice: bool,
) -> tuple[Classifier, Samples]:
    if hasattr(data, "shape"):
        raise UserError('data has no labels. Pass (images, labels), or set labels="predicted".')
    source_run = run or find_weights_run(config.weights)
    (first_images, first_labels), batches = peek_first_batch(open_in_memory_data(data))
    needs_class_count = module is None and run is None
    if not isinstance(batches, IndexedData) and (source_run or config.weights or needs_class_count or is_read_twice):
        batches = buffer_batches(batches, _get_candidate_count(config.limit))
    # With a module or a run, labels are output indices and do not define the classes.
    max_label = min(int(first_labels.max()), 2)  # Enough to tell a binary classifier's outputs from other ones.
    if needs_class_count and isinstance(batches, IndexedData):
        max_label = int(batches.read_labels(np.arange(batches.count)).max())
    dataset = create_tensor_dataset(first_images, torch.full((len(first_images),), max_label))
    model, classes = _load_model(config, run, module, dataset, trust_code)
    if not source_run and isinstance(batches, IndexedData):
        check_images_unseen(model, batches.count, partial(_identify_in_memory_images, batches))
    if config.labels == "predicted":
        return model, _create_in_memory_samples(batches, model, source_run, config.limit, _sample_evenly)
    batches, notes = map_in_memory_labels(batches, find_class_names(data), classes)
    samples = _create_in_memory_samples(batches, model, source_run, config.limit, _limit_indices)
    return model, replace(samples, notes=samples.notes + notes)


def _identify_in_memory_images(data: IndexedData, indices: Indices) -> Identities:
    return concatenate_identities([identify_batch(images) for images, _ in data.read_batches(indices)])


def _load_model(
    config: EvalConfig, run: Run | None, module: nn.Module | None, dataset: DatasetSplits, trust_code: bool
) -> tuple[Classifier, OutputClasses]:
    if isinstance(module, Classifier):
        _require_no_load_settings(config, module)
        model = module
    elif run:
        model_plugins = run.read_json("run")["model"]["plugins"].keys() - set(config.plugins)
        options = {name: config.options[name] for name in model_plugins & config.options.keys()}
        model = load(run.path, checkpoint=config.checkpoint, options=options, trust_code=trust_code)
    else:
        if config.classes or config.labels == "predicted":  # The data's classes then say nothing about the outputs.
            dataset = replace(dataset, classes=(), has_class_indices=True)
        model, _ = build_classifier(config, dataset, module, for_training=False)
    classes = resolve_output_classes(config.classes, model.spec.classes)
    return prepend_input_transforms(apply_output_classes(model, classes), config), classes


def _require_no_load_settings(config: EvalConfig, model: Classifier) -> None:
    names = [name for name in model.spec.plugins if config.options.get(name) and name not in config.plugins]
    if names := names + sorted(config.model_fields_set & {"checkpoint", "normalize", "mean"}):
        raise UserError(
            f"The model is already loaded, so '{names[0]}' cannot be applied. Pass the run directory to evaluate(), or "
            "use load(run, checkpoint=..., options=...)."
        )


def _get_candidate_count(limit: int | None) -> int | None:
    return limit and max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_SCORED_IMAGE * limit)


def _create_in_memory_samples(
    data: IndexedData | Iterator[Batch],
    model: Classifier,
    run: Run | None,
    limit: int | None,
    limit_indices: Callable[[IndexedData, Indices, int | None], Indices],
) -> Samples:
    resize_crop, classes = model.spec.resize_crop, model.spec.classes
    if not isinstance(data, IndexedData):
        return Samples(
            ResizedBatches(lambda: data, resize_crop, limit), resize_crop, classes, limit, origin="in memory"
        )
    selection = _select_unseen_indices(data, run) if run else Selection(np.arange(data.count), "in memory")
    indices = limit_indices(data, selection.indices, limit)
    # Without ids, `per_image` numbers the images from 0, which is their index only if they are the first.
    ids = () if np.array_equal(indices, np.arange(len(indices))) else indices.tolist()
    batches = ResizedBatches(partial(data.read_batches, indices), resize_crop)
    return Samples(batches, resize_crop, classes, len(indices), ids, selection.origin, selection.notes)


def _select_unseen_indices(data: IndexedData, run: Run) -> Selection:
    identities, labels, ids = [], [], list[str]()
    is_format_1 = run.read_format_version() == 1
    for images, batch_labels in data.read_batches(np.arange(data.count)):
        identities.append(identify_batch(images))
        labels.append(batch_labels.cpu())
        ids += compute_image_ids(images) if is_format_1 else ()
    all_identities = concatenate_identities(identities)
    record = read_in_memory_record(run, all_identities, ids)
    selection = select_unseen_images(all_identities, torch.cat(labels).numpy(), record, "in memory", keeps_order=True)
    require_images(selection, "the data")
    return selection


def _sample_evenly(_data: IndexedData, indices: Indices, limit: int | None) -> Indices:
    return indices[sample_indices_evenly(len(indices), limit or len(indices))]


def _limit_indices(data: IndexedData, indices: Indices, limit: int | None) -> Indices:
    """Apply `limit`. A large Dataset is read whole for its labels only if a random sample shows that it is sorted."""
    candidate_count = _get_candidate_count(limit)
    if not (limit and candidate_count) or limit >= len(indices):
        return indices
    if data.labels is None and len(indices) > candidate_count:
        candidates = np.sort(np.random.RandomState(0).choice(indices, candidate_count, replace=False))
        if is_representative(data.read_labels(indices[:limit]), data.read_labels(candidates)):
            return indices[:limit]
    return indices[select_limited_indices(data.read_labels(indices), limit)]


def prepend_input_transforms(model: Classifier, config: EvalConfig) -> Classifier:
    """Return `model` with the input transforms of `config.plugins` applied before it.

    Raises:
        UserError: A plugin has a feature hook, or supplies no input transform for evaluation.
    """
    if not config.plugins:
        return model
    plugins = PluginManager.from_names(config.plugins, config.options)
    # Wrap the model, so that the caller's instance is not modified.
    wrapper = Classifier(model, replace(model.spec, mean=(), std=(), plugins={}))
    wrapper.fingerprint, wrapper.notes, wrapper.file_metadata = model.fingerprint, model.notes, model.file_metadata
    if not plugins.list_implementers("feature_hook"):
        attach_plugins(wrapper, plugins, Seeds(config.seed))
    if invalid_names := [*plugins.list_implementers("feature_hook"), *(plugins.keys() - wrapper.front.keys())]:
        name = invalid_names[0]
        advice = "Pass it to --attacks." if isinstance(plugins[name], Attack) else "It applies only to `train`."
        raise UserError(f"--plugins accepts only input transforms in evaluation; got '{name}'. {advice}")
    return wrapper

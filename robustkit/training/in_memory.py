"""Reads the images that a program passes to `train`: tensors, a Dataset or a DataLoader."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from robustkit.data.image_set import DatasetSplits
from robustkit.data.in_memory import create_tensor_dataset
from robustkit.data.loader import Batch
from robustkit.data.stores import convert_to_float
from robustkit.data.torch_datasets import find_class_names
from robustkit.evaluation.in_memory import IndexedData, open_in_memory_data, peek_first_batch
from robustkit.runtime.errors import UserError, report_out_of_memory
from robustkit.runtime.seeding import Seeds

_READ_BATCH_SIZE = 64
_QUANTIZATION_TOLERANCE = 1e-6

TrainingData = tuple[Tensor, Tensor] | Dataset[Any] | DataLoader[Any]


def read_training_data(data: TrainingData) -> DatasetSplits:
    """Read every image once, because the split and the training order depend on the pixels.

    Returns:
        An unsplit data set, with the Dataset's class names if it has any.

    Raises:
        UserError: The items are not images of one shape in [0, 1] with integer labels, or memory runs out.
    """
    if isinstance(data, tuple):
        return create_tensor_dataset(*data)
    notes = []
    # A fixed seed gives a random transform the same result on every rank and on resume.
    with Seeds(0).seed_global_rng(), report_out_of_memory("Pass a directory or a table of image files as `data`."):
        try:
            _, source = peek_first_batch(open_in_memory_data(_create_sequential_loader(data)))
            batches = source.read_batches(np.arange(source.count)) if isinstance(source, IndexedData) else source
            images, labels = _concatenate_batches(batches)
        except RuntimeError as error:
            if "equal size" not in str(error) and "Sizes of tensors must match" not in str(error):
                raise
            raise UserError(
                "The Dataset's images differ in shape. Add Resize and CenterCrop to its transform."
            ) from error
        if isinstance(source, IndexedData) and _has_random_transform(source, images):
            notes.append(
                "The Dataset has a random transform, but each image is read only once, also for testing. Remove the "
                "transform, and use the setting augment."
            )
    dataset = create_tensor_dataset(images, labels)
    if len(names := find_class_names(data)) >= len(dataset.classes):
        dataset = replace(dataset, classes=names)
    if isinstance(data, DataLoader):
        notes.append("The DataLoader supplies only the images: robustkit sets the batch size and the order.")
    return replace(dataset, notes=tuple(notes))


def _create_sequential_loader(data: Dataset[Any] | DataLoader[Any]) -> DataLoader[Any]:
    """Read each image that `data` can yield exactly once, whatever its order, `drop_last` and rank."""
    loader: Any = data if isinstance(data, DataLoader) else DataLoader(data, _READ_BATCH_SIZE)
    dataset = loader.dataset
    return DataLoader(
        dataset if isinstance(dataset, IterableDataset) else Subset(dataset, _list_indices(loader)),
        loader.batch_size or (None if loader.batch_sampler is None else _READ_BATCH_SIZE),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _list_indices(loader: Any) -> list[int]:
    """List the indices that the sampler can yield. One that selects a subset may be withholding test images."""
    sampler = getattr(loader.batch_sampler, "sampler", None) or loader.sampler
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, RandomSampler | DistributedSampler):
        return list(range(len(loader.dataset)))
    has_custom_batches = loader.batch_sampler is not None and not hasattr(loader.batch_sampler, "sampler")
    return sorted(set(map(int, chain.from_iterable(loader.batch_sampler) if has_custom_batches else sampler)))


def _compact_images(images: Tensor) -> Tensor:
    """Copy `images` to the CPU: as uint8 if that is lossless, as it is after `ToTensor`."""
    floats = convert_to_float(images.to("cpu", copy=True))
    quantized_images = (floats * 255).round().byte()
    return quantized_images if (quantized_images / 255 - floats).abs().max() <= _QUANTIZATION_TOLERANCE else floats


def _concatenate_batches(batches: Iterator[Batch]) -> Batch:
    images, labels = zip(
        *((_compact_images(images), labels.to("cpu", copy=True)) for images, labels in batches), strict=True
    )
    has_floats = any(batch.is_floating_point() for batch in images)
    return torch.cat([convert_to_float(batch) if has_floats else batch for batch in images]), torch.cat(labels)


def _has_random_transform(source: IndexedData, images: Tensor) -> bool:
    repeated_images, _ = _concatenate_batches(source.read_batches(np.arange(min(source.count, _READ_BATCH_SIZE))))
    first_images = images[: len(repeated_images)]
    return not torch.allclose(convert_to_float(repeated_images), convert_to_float(first_images), atol=1e-5)

"""Reads the images that a program passes to `evaluate`: tensors, a Dataset, a DataLoader or an iterable of batches."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robustkit.data.decoding import ResizeCrop
from robustkit.data.image_set import Indices
from robustkit.data.loader import Batch
from robustkit.data.stores import convert_to_float, convert_to_tensor, resize_and_crop, validate_images, validate_labels
from robustkit.runtime.errors import UserError

_READ_BATCH_SIZE = 64

InMemoryInput = tuple[Tensor, Tensor] | Dataset[Any] | Iterable[Any]


@dataclass(frozen=True)
class IndexedData:
    """Images that can be read repeatedly and in any order."""

    count: int
    read_batches: Callable[[Indices], Iterator[Batch]]
    labels: Indices | None = None
    """The labels, if they are known without reading the images."""

    def read_labels(self, indices: Indices) -> Indices:
        if self.labels is not None:
            return self.labels[indices]
        return torch.cat([labels.cpu() for _, labels in self.read_batches(indices)]).numpy()


@dataclass(frozen=True)
class ResizedBatches:
    """Iterates over at most `limit` images as floats of the model's input shape."""

    read_batches: Callable[[], Iterator[Batch]]
    resize_crop: ResizeCrop
    limit: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        for images, labels in _limit_batches(self.read_batches(), self.limit):
            yield convert_to_float(resize_and_crop(images, self.resize_crop)), labels


def open_in_memory_data(data: InMemoryInput) -> IndexedData | Iterator[Batch]:
    """Wrap `data` for random access if it supports that. Batches are validated as they are read.

    Raises:
        UserError: `data` is a DataLoader that omits or repeats images of its Dataset.
    """
    if isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape"):
        images = convert_to_tensor(data[0])
        validate_images(images[:_READ_BATCH_SIZE])
        labels = validate_labels(convert_to_tensor(data[1]), len(images)).cpu()
        return IndexedData(len(images), partial(_read_tensors, images, labels), labels.numpy())
    loader: Any = DataLoader(data, _READ_BATCH_SIZE) if isinstance(data, Dataset) else data
    if isinstance(loader, DataLoader):
        if loader.drop_last:
            raise UserError("The DataLoader has drop_last=True, which would omit test images. Set drop_last=False.")
        if loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
            return _index_loader(loader)
    return _validate_batches(loader)


def peek_first_batch(data: IndexedData | Iterator[Batch]) -> tuple[Batch, IndexedData | Iterator[Batch]]:
    """Return the first batch, and data that still includes it."""
    batches = data.read_batches(np.arange(min(data.count, _READ_BATCH_SIZE))) if isinstance(data, IndexedData) else data
    if (first_batch := next(batches, None)) is None:
        raise UserError("data contains no images.")
    return first_batch, data if isinstance(data, IndexedData) else chain([first_batch], batches)


def buffer_batches(batches: Iterator[Batch], limit: int | None) -> IndexedData:
    """Copy at most `limit` images to CPU memory, for random access."""
    samples = [
        sample
        for images, labels in _limit_batches(batches, limit)
        for sample in zip(images.to("cpu", copy=True).split(1), labels.to("cpu", copy=True).split(1), strict=True)
    ]
    labels = np.array([int(label) for _, label in samples])
    return IndexedData(len(samples), lambda indices: (samples[index] for index in indices), labels)


def _limit_batches(batches: Iterator[Batch], limit: int | None) -> Iterator[Batch]:
    for images, labels in batches:
        yield images[:limit], labels[:limit]
        if limit is not None and (limit := limit - len(labels)) <= 0:
            return


def _read_tensors(images: Tensor, labels: Tensor, indices: Indices) -> Iterator[Batch]:
    for batch_indices in torch.from_numpy(indices).split(_READ_BATCH_SIZE):
        yield validate_images(images[batch_indices]), labels[batch_indices]


def _index_loader(loader: Any) -> IndexedData:
    """Read the Dataset of `loader` with its `collate_fn` and workers, but in the Dataset's own order."""
    image_count, index_batches = len(loader.dataset), list(loader.batch_sampler)
    if sorted(map(int, chain.from_iterable(index_batches))) != list(range(image_count)):
        raise UserError(
            f"The DataLoader's sampler does not yield each of the Dataset's {image_count:,} images exactly once. "
            "Remove the sampler, and pass torch.utils.data.Subset(dataset, indices) to evaluate on a subset."
        )
    create_loader = partial(
        DataLoader,
        loader.dataset,
        max(map(len, index_batches), default=1),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return IndexedData(image_count, lambda indices: _validate_batches(create_loader(sampler=indices.tolist())))


def _validate_batches(batches: Iterable[Any]) -> Iterator[Batch]:
    try:
        for batch in batches:
            if not (isinstance(batch, tuple | list) and len(batch) >= 2 and isinstance(batch[0], Tensor)):
                raise UserError(f"data must yield pairs of (images, labels) as tensors; got {type(batch).__name__}.")
            yield validate_images(batch[0]), validate_labels(convert_to_tensor(batch[1]), len(batch[0]))
    except (TypeError, ValueError) as error:
        if not re.search("default_collate|negative strides", str(error)):
            raise
        raise UserError(
            f"The Dataset's items cannot be batched: {error}\nReturn each image as a CHW tensor in [0, 1], "
            "for example with torchvision's ToTensor() as the transform."
        ) from error

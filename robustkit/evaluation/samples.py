"""Streams the test images, so that memory does not grow with their number."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from robustkit.data.image_set import ImageSet
from robustkit.data.loader import Batch, Loader
from robustkit.data.stores import (
    ResizeCrop,
    Shape,
    TensorImageStore,
)
from robustkit.evaluation.in_memory import InMemoryInput as InMemoryInput
from robustkit.models.classifier import ModelSpec
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.errors import UserError

_CHUNK_PIXELS = 2**23
_MIN_BATCHES_PER_CHUNK = 4


@dataclass(frozen=True)
class Samples:
    """The labelled test images of an evaluation."""

    source: ImageSet | Iterable[Batch]
    resize_crop: ResizeCrop
    classes: Sequence[str]
    """The class name of each model output."""
    count: int | None = None
    """None for an iterable of unknown length."""
    ids: Sequence[str] = field(default_factory=tuple)
    origin: str = ""
    """A phrase that says which images of the data these are."""
    notes: tuple[str, ...] = ()
    """What was decided or left out in selecting them, one sentence each."""
    is_predicted: bool = False
    """True if the labels are the model's own predictions, so that results measure stability and not accuracy."""
    predicted_labels: Tensor | None = None
    """The model's clean prediction for each image, which replaces the labels of `source`."""

    @property
    def names(self) -> Sequence[str]:
        """For each image, its path relative to the data, or else its row. Empty for an iterable of unknown length."""
        if not isinstance(self.source, ImageSet):
            return [f"row {row}" for row in self.ids or range(self.count or 0)]
        if isinstance(self.source.store, TensorImageStore):  # Its ids may be hashes of the pixels.
            return [f"row {row}" for row in self.source.rows.tolist()]
        return self.ids

    @classmethod
    def from_image_set(cls, images: ImageSet, spec: ModelSpec) -> "Samples":
        """Create samples that are resized and cropped as `spec` specifies."""
        return cls(images, spec.resize_crop, spec.classes, len(images), images.ids.tolist())

    @property
    def shape(self) -> Shape:
        return self.resize_crop.shape

    def iterate_chunks(
        self,
        batch_size: int,
        device: torch.device,
        skip_count: int = 0,
        distributed: DistributedContext | None = None,
    ) -> Iterator[tuple[int, Batch]]:
        """Yield this rank's chunks of images.

        A chunk has several batches, so that an attack which drops misclassified images can keep its batches full.

        Args:
            batch_size: The number of images per forward pass.
            device: The device to move the chunks to.
            skip_count: The number of leading images to skip.
            distributed: The ranks, which take chunks in round-robin order. By default, a single process.

        Yields:
            The index of the chunk's first image, and the chunk's images and labels.

        Raises:
            UserError: A label is not less than the number of model outputs.
        """
        distributed = distributed or DistributedContext()
        chunk_size = max(_CHUNK_PIXELS // math.prod(self.shape) // batch_size, _MIN_BATCHES_PER_CHUNK) * batch_size
        if self.count:
            chunk_size = min(chunk_size, math.ceil(self.count / distributed.world_size))
        start_indices = range(
            skip_count + distributed.rank * chunk_size, self.count or sys.maxsize, distributed.world_size * chunk_size
        )
        if isinstance(self.source, ImageSet):
            indices = (np.arange(start, min(start + chunk_size, len(self.source))) for start in start_indices)
            batches = Loader(self.source, self.resize_crop, device, is_reused=False).iterate_batches(indices)
        else:
            batches = islice(
                _regroup_batches(self.source, chunk_size, skip_count), distributed.rank, None, distributed.world_size
            )
        for start_index, (images, labels) in zip(start_indices, batches, strict=False):
            if self.predicted_labels is not None:
                labels = self.predicted_labels[start_index : start_index + len(labels)]
            if (max_label := int(labels.max())) >= len(self.classes):
                raise UserError(f"An image has the label {max_label}, but the model has {len(self.classes)} outputs.")
            yield start_index, (images.to(device).contiguous(), labels.to(device))


def _regroup_batches(batches: Iterable[Batch], chunk_size: int, skip_count: int) -> Iterator[Batch]:
    """Skip `skip_count` images, then yield batches of `chunk_size` images. The last may be smaller."""
    buffer: list[Batch] = []
    buffered_count = 0
    for images, labels in batches:
        images, labels, skip_count = images[skip_count:], labels[skip_count:], max(skip_count - len(labels), 0)
        if len(labels):
            buffer.append((images, labels))
            buffered_count += len(labels)
        while buffered_count >= chunk_size:
            images, labels = _concatenate_batches(buffer)
            yield images[:chunk_size], labels[:chunk_size]
            buffer, buffered_count = [(images[chunk_size:], labels[chunk_size:])], buffered_count - chunk_size
    if buffered_count:
        yield _concatenate_batches(buffer)


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    images, labels = zip(*batches, strict=True)
    return torch.cat(images).contiguous(), torch.cat(labels)

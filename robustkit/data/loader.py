"""Loads batches onto the device, overlapping decoding with computation."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from robustkit.data.decoding import ResizeCrop
from robustkit.data.image_set import ImageSet, Indices
from robustkit.data.stores import convert_to_float

Batch = tuple[Tensor, Tensor]
RESIDENT_PIXELS = 2**28
_PREFETCH_BATCH_COUNT = 2


class Loader:
    """Loads batches of an image set, either from a cache on the device or by prefetching.

    Args:
        images: The images to load.
        resize_crop: The output shape and the crop fraction.
        device: The device of the batches.
        is_reused: True if the images are read repeatedly. A set of up to `RESIDENT_PIXELS` values is then cached on
            `device`.
    """

    def __init__(
        self, images: ImageSet, resize_crop: ResizeCrop, device: torch.device, *, is_reused: bool = True
    ) -> None:
        self.images, self.resize_crop, self.device = images, resize_crop, device
        self._is_resident = is_reused and len(images) * math.prod(resize_crop.shape) <= RESIDENT_PIXELS

    @cached_property
    def _resident_batch(self) -> Batch:
        pixels, labels = self._read_cpu_batch(np.arange(len(self)))
        return pixels.to(self.device), labels.to(self.device)

    def read_batch(self, indices: Indices) -> Batch:
        """Return the float images and labels at `indices` on the device, bypassing the cache."""
        return self._copy_batch(self._read_pinned_batch(indices))

    def __len__(self) -> int:
        return len(self.images)

    def iterate_sequential_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield all images in order, in batches of at most `batch_size`."""
        return self.iterate_batches(np.split(np.arange(len(self)), range(batch_size, len(self), batch_size)))

    def iterate_batches(self, index_batches: Iterable[Indices]) -> Iterator[Batch]:
        """Load a sequence of batches.

        Args:
            index_batches: For each batch, its indices into `images`.

        Yields:
            NCHW float images in [0, 1] and their labels, on the device.

        Raises:
            UserError: An image is unreadable.
        """
        if self._is_resident:
            index_batches = list(index_batches)
            all_indices = self._copy_to_device(self._pin_tensor(torch.from_numpy(np.concatenate(index_batches))))
            pixels, labels = self._resident_batch
            for indices in all_indices.split(list(map(len, index_batches))):
                yield convert_to_float(pixels[indices]), labels[indices]
            return
        # Reader threads decode and pin. They enqueue no device work, so they cannot disturb a CUDA graph capture.
        with ThreadPoolExecutor(_PREFETCH_BATCH_COUNT, "robustkit-read") as readers:
            pending_batches: deque[Future[Batch]] = deque()
            for batch_indices in index_batches:
                pending_batches.append(readers.submit(self._read_pinned_batch, batch_indices))
                if len(pending_batches) > _PREFETCH_BATCH_COUNT:
                    yield self._copy_batch(pending_batches.popleft().result())
            while pending_batches:
                yield self._copy_batch(pending_batches.popleft().result())

    def _read_cpu_batch(self, indices: Indices) -> Batch:
        return self.images.read_images(indices, self.resize_crop), torch.from_numpy(self.images.labels[indices])

    def _read_pinned_batch(self, indices: Indices) -> Batch:
        pixels, labels = self._read_cpu_batch(indices)
        return self._pin_tensor(pixels), self._pin_tensor(labels)

    def _pin_tensor(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # A new thread's current device is 0, regardless of the rank.
            # Unlike pin_memory(), empty_like accepts the zero strides of a grayscale image expanded to three channels.
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return tensor.to(self.device, non_blocking=True).contiguous()

    def _copy_batch(self, batch: Batch) -> Batch:
        pixels, labels = map(self._copy_to_device, batch)
        return convert_to_float(pixels), labels

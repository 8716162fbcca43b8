"""Labelled images that are decoded on demand, and the splits of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustkit.data.decoding import ResizeCrop, Shape
from robustkit.data.sampling import Indices as Indices
from robustkit.data.sampling import sample_indices_evenly as sample_indices_evenly
from robustkit.data.sampling import select_limited_indices
from robustkit.data.stores import ImageStore

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""Maps each accepted lowercase spelling of a split to its key in `DatasetSplits.splits`."""
_SHAPE_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class ImageSet:
    """A sequence of labelled images in a store. A data source creates one per split with `from_store`."""

    store: ImageStore
    rows: Indices
    """The row of each image in `store`."""
    labels: Indices
    """The class index of each image."""
    ids: NDArray[np.object_]
    """A string per image that is the same each time the data set is opened. Results name images by it."""

    @classmethod
    def from_store(cls, store: ImageStore, labels: Sequence[int] | Indices, ids: Sequence[str]) -> "ImageSet":
        """Create a set of all rows of a store.

        Args:
            store: Supplies the pixels.
            labels: The class of each row, as an index into `DatasetSplits.classes`.
            ids: A stable identifier for each row, such as its relative path or a hash of its content.

        Returns:
            A set whose image `i` is row `i` of `store`.
        """
        return cls(store, np.arange(len(ids)), np.asarray(labels, np.int64), np.array(ids, dtype=object))

    def __len__(self) -> int:
        return len(self.rows)

    def select_subset(self, selection: Indices | NDArray[np.bool_]) -> "ImageSet":
        """Select images without copying their pixels.

        Args:
            selection: Indices into this set, or a boolean mask of its length.

        Returns:
            A set of the selected images on the same store.
        """
        return ImageSet(self.store, self.rows[selection], self.labels[selection], self.ids[selection])

    def limit_size(self, limit: int | None) -> "ImageSet":
        """Select at most `limit` images.

        Args:
            limit: The maximum image count, or None for no limit.

        Returns:
            The first images if this set is shuffled, and otherwise every class in proportion.
        """
        return self.select_subset(select_limited_indices(self.labels, limit))

    def map_labels(self, new_labels: Indices) -> "ImageSet":
        """Translate the labels through a lookup table.

        Args:
            new_labels: The new label of each class index.

        Returns:
            A set of the same images in which the label `i` is `new_labels[i]`.
        """
        return replace(self, labels=new_labels[self.labels])

    def sample_shapes(self) -> set[Shape]:
        """Return the distinct shapes of up to 64 evenly spaced images."""
        return {
            self.store.get_shape(int(row)) for row in self.rows[sample_indices_evenly(len(self), _SHAPE_SAMPLE_COUNT)]
        }

    def read_images(self, indices: Indices, resize_crop: ResizeCrop) -> Tensor:
        """Read a batch of images from the store.

        Args:
            indices: Indices into this set.
            resize_crop: The output shape and the crop fraction.

        Returns:
            NCHW images on the CPU, as uint8 or as floats in [0, 1].

        Raises:
            UserError: An image is unreadable.
        """
        return self.store.read_images(self.rows[indices].tolist(), resize_crop)


@dataclass(frozen=True)
class DatasetSplits:
    """The classes and labelled images of a data set: the return value of the `data_source` hook."""

    name: str
    """The value of `--data` that reopens the data set from any working directory. A run stores it."""
    classes: tuple[str, ...]
    """The class name of each label."""
    splits: dict[str, ImageSet]
    """The images under the keys "train", "validation" and "test". A data set with one key is treated as unsplit."""
    has_class_indices: bool = True
    """True if the data defines the class indices. False if the source assigned them, such as by sorting names."""
    is_partial: bool = False
    """True if only one split was requested and downloaded, so the data set may have others."""
    notes: tuple[str, ...] = ()
    """What the source decided or skipped, one sentence each. Commands print them at the start."""
    is_immutable: bool = False
    """True if the images and their order never change and none is a copy. The split then follows the row order."""
    has_unlabelled_split: bool = False
    """True if a validation or test split was omitted because it has no labels."""

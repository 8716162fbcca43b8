"""The cascade's unit of work: one image paired with one target class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pairs:
    """A table of (image, target class) pairs. Every field has one row per pair, and indexing selects rows."""

    image_indices: Tensor
    """The index of the image in the `SearchState`."""
    target_classes: Tensor
    points: Tensor
    """The current iterate."""
    best_margins: Tensor
    """The highest z_t − z_y so far, for logits z, target class t and label y."""
    curvatures: Tensor
    """The margin that the gradient predicted for the first step minus the actual margin, or zero if that is negative.

    It is zero for a linear model. The higher it is, the more a longer search can gain. Between the first and the
    second step, this field holds the predicted margin.
    """
    rounding_errors: Tensor
    """The largest difference between a clean margin at the search's precision and in fp32."""

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, rows: Tensor | slice) -> "Pairs":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]  # Synchronise with the device once, instead of once per field.
        return Pairs(*(column[rows] for column in vars(self).values()))


def concatenate_pairs(tables: Sequence[Pairs]) -> Pairs:
    return Pairs(*map(torch.cat, zip(*(vars(table).values() for table in tables), strict=True)))

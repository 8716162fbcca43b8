"""Selects the weakest images of an evaluation, whose pixels the report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustkit.evaluation.ranking import GALLERY_SIZE, rank_images

Columns = Mapping[str, Tensor]
"""Per-image values on the CPU. The keys include `indices` and the parameters of `rank_images`."""


def merge_galleries(galleries: Sequence[Columns]) -> dict[str, Tensor]:
    """Return the `GALLERY_SIZE` weakest images among `galleries`."""
    return _select_weakest({name: torch.cat([gallery[name] for gallery in galleries]) for name in galleries[0]})


def _select_weakest(columns: Columns) -> dict[str, Tensor]:
    indices = rank_images(*(columns[name].numpy() for name in ("is_correct", "robust_scores", "margins")))
    return {name: values[indices[:GALLERY_SIZE]] for name, values in columns.items()}


@dataclass
class GallerySelector:
    """Tracks the weakest images over consecutive chunks, so that most chunks store no pixels."""

    _galleries: list[Columns] = field(default_factory=list)

    def select_candidates(self, columns: Columns) -> dict[str, Tensor]:
        """Return the rows of the next chunk that are among the weakest so far."""
        self._galleries = [gallery := merge_galleries([*self._galleries, _select_weakest(columns)])]
        is_new = gallery["indices"] >= columns["indices"][0]
        return {name: values[is_new].contiguous() for name, values in gallery.items()}

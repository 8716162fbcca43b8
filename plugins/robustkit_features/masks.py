"""Random binary masks. On a CPU, sampling can cost as much as the convolutions, so few random bits are drawn."""

import torch
from torch import Tensor

_LEVEL_COUNT = 2**16
_INT16_PER_INT64 = 4
_DEVICES_WITH_64_BIT_DRAWS = ("cpu", "cuda")
"""Other backends may randomise only some bits of an int64: MPS draws 32 bits in torch 2.11."""


def _draw_int16(value_count: int, device: torch.device) -> Tensor:
    """Return `value_count` independent values, uniform over the range of int16."""
    if device.type not in _DEVICES_WITH_64_BIT_DRAWS:
        return torch.randint(-_LEVEL_COUNT // 2, _LEVEL_COUNT // 2, (value_count,), dtype=torch.int16, device=device)
    return torch.randint(-(2**63), 2**63 - 1, (value_count // _INT16_PER_INT64 + 1,), device=device).view(torch.int16)[
        :value_count
    ]


def draw_masks(features: Tensor, r1: float, r2: float) -> tuple[Tensor, Tensor]:
    """Draw two independent binary masks with the shape, dtype and device of `features`.

    They drop the fractions `r1` and `r2`, with a resolution of 1/65,536. One uniform variable u determines both: the
    second mask is 0 where u < r2, and the first in an interval of length r1 that overlaps [0, r2) by r1·r2.
    """
    image_count, channel_count, height, width = features.shape
    u = _draw_int16(features.numel(), features.device)

    def is_below(threshold: float) -> Tensor:
        level = round(threshold * _LEVEL_COUNT)
        return u < level - _LEVEL_COUNT // 2 if level < _LEVEL_COUNT else torch.ones_like(u, dtype=torch.bool)

    def convert_to_mask(is_dropped: Tensor) -> Tensor:
        # The CPU converts bytes to floats much faster than it converts booleans.
        mask = is_dropped.logical_not_().view(torch.uint8).to(features.dtype)
        return mask.view(image_count, height, width, channel_count).permute(0, 3, 1, 2)

    return convert_to_mask(is_below(r2 * (1 - r1)) ^ is_below(r2 + r1 * (1 - r2))), convert_to_mask(is_below(r2))

"""Adapts a model and its images to the assumptions of attack libraries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustkit import Target


class ModelAdapter(nn.Module):
    """Wraps a target so that it accepts padded images and returns a minimum number of logits.

    Args:
        model: The frozen target.
        images: A batch with the unpadded height and width.
        pad_to_square: Make `pad_images` return squares. The model receives only the unpadded region.
        draw_count: The number of passes to average. Above 1, the logits have no gradient.
        min_logit_count: Logits that are never the maximum are appended up to this count. The DLR loss reads four.
    """

    def __init__(
        self, model: Target, images: Tensor, *, pad_to_square: bool, draw_count: int = 1, min_logit_count: int = 4
    ) -> None:
        super().__init__()
        self.model, self.draw_count, self.min_logit_count = model, draw_count, min_logit_count
        self.height, self.width = images.shape[2:]
        side_length = max(self.height, self.width, 10)
        side_length += (
            -side_length % 5 if side_length < 25 else 0
        )  # Square's initial 5×5 tiling goes out of bounds for other small sides.
        self.padding = (0, side_length - self.width, 0, side_length - self.height) if pad_to_square else (0, 0, 0, 0)

    def pad_images(self, images: Tensor) -> Tensor:
        return F.pad(images, self.padding).contiguous()

    def crop_images(self, images: Tensor) -> Tensor:
        return images[..., : self.height, : self.width] if any(self.padding) else images

    def forward(self, images: Tensor) -> Tensor:
        images = self.crop_images(images)
        logits: Tensor = (
            self.model(images) if self.draw_count == 1 else self.model.compute_mean_logits(images, self.draw_count)
        )
        if (missing_count := self.min_logit_count - logits.shape[1]) <= 0:
            return logits
        return torch.cat([logits, (logits.detach().amin(1, keepdim=True) - 1).expand(-1, missing_count)], 1)

import numpy as np
import torch
from torch import Tensor

from robustkit_shape.encoder import MaskEncoder
from robustkit_shape.masks import FloatMap, GrayImage, Mask, compute_distance_transform, has_boundary, invert_mask


def compute_signed_distances(mask: Mask) -> FloatMap:
    """Compute eqs. 2 and 3, in pixels: positive inside the object, and all zeros if `mask` has no boundary."""
    if not has_boundary(mask):
        return np.zeros(mask.shape, np.float32)
    return np.subtract(
        compute_distance_transform(mask), compute_distance_transform(invert_mask(mask)), dtype=np.float32
    )


class Sdf(MaskEncoder):
    """ShapePuri's shape stream: the adversarial image, modulated by the object's signed distance field."""

    stream_name = "sdf"
    capturable = True

    def encode_mask(self, mask: Mask) -> FloatMap:
        field = compute_signed_distances(mask)
        field /= max(field.max(), -field.min())
        return field

    def render_intermediate_panels(self, blurred_image: GrayImage) -> dict[str, Tensor]:
        field = torch.from_numpy(compute_signed_distances(self.compute_mask(blurred_image)))
        return super().render_intermediate_panels(blurred_image) | {
            "Inner distance": field.relu(),
            "Outer distance": (-field).relu(),
        }

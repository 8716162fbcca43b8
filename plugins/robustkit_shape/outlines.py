"""The encoders that ShapePuri compares with the SDF. Their maps are 1 on the detected lines and 0 elsewhere."""

from typing import Annotated

import cv2
import numpy as np
from pydantic import Field, NonNegativeFloat
from skimage.morphology import skeletonize

from robustkit_shape.encoder import EncoderOptions, MaskEncoder, ShapeEncoder
from robustkit_shape.masks import FloatMap, GrayImage, Mask

_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class EdgeOptions(EncoderOptions):
    sigma: Annotated[float, Field(ge=0, le=0.25)] = 0.005
    """The blur's σ, as a fraction of the image's shorter side."""
    low: NonNegativeFloat = 50
    """Canny's lower threshold, on the Sobel gradient of an 8-bit image."""
    high: NonNegativeFloat = 150
    """Canny's upper threshold."""


class Edge(ShapeEncoder):
    """A shape stream from Canny's edges."""

    options: EdgeOptions
    stream_name = "edge"
    capturable = True

    def encode_image(self, blurred_image: GrayImage) -> FloatMap:
        edges = np.asarray(cv2.Canny(blurred_image, self.options.low, self.options.high, L2gradient=True))
        return (edges > 0).astype(np.float32)


class Contour(MaskEncoder):
    """A shape stream from the outline of the principal object."""

    stream_name = "contour"
    capturable = True

    def encode_mask(self, mask: Mask) -> FloatMap:
        return np.asarray(mask - cv2.erode(mask, _CROSS_KERNEL), np.float32)


class Skeleton(MaskEncoder):
    """A shape stream from the skeleton of the principal object (Zhang and Suen's thinning)."""

    stream_name = "skeleton"
    capturable = True

    def encode_mask(self, mask: Mask) -> FloatMap:
        return np.asarray(skeletonize(mask.view(bool)), np.float32)

"""Sample images, and helpers for the tests of data sets."""

import numpy as np

from robustkit.data import ResizeCrop
from robustkit.testing import toy_images

IMAGES, LABELS = toy_images(30, (3, 8, 10))
RESIZE_CROP = ResizeCrop((3, 8, 10))


def read_sorted_samples(image_set):
    """Return the (label, pixel bytes) of every image, sorted so that comparisons ignore the row order."""
    pixels = image_set.read_images(np.arange(len(image_set)), RESIZE_CROP)
    return sorted(zip(image_set.labels.tolist(), (image.numpy().tobytes() for image in pixels), strict=True))

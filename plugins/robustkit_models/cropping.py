"""Converts other libraries' resize and crop sizes to the `crop` of a `ModelDefinition`."""

import math


def compute_crop_fraction(crop_size: int, resize_size: int) -> float:
    """Return the fraction for which `floor(crop_size / fraction)` is `resize_size`, despite rounding errors."""
    fraction = crop_size / resize_size
    return fraction if crop_size / fraction >= resize_size else math.nextafter(fraction, 0)

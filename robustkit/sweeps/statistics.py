"""The confidence interval of the difference between two rows that were evaluated on the same images."""

import math

import numpy as np
from numpy.typing import NDArray


def compute_paired_interval(differences: NDArray[np.float64]) -> tuple[float, float]:
    """Compute the 95% confidence interval of a mean per-image difference.

    It combines a t interval for the sampling of images with, for several seeds, one for the variance between seeds.
    Half a pseudo-observation per side is added to the variance (Agresti and Min, 2005), so the width is never zero.

    Args:
        differences: The differences, with shape `(seed_count, image_count)`.

    Returns:
        The lower and upper bounds, clipped to [-1, 1].
    """
    from scipy.stats import t

    seed_count, image_count = differences.shape
    image_means, seed_means = differences.mean(0), differences.mean(1)
    terms = [((image_means.var() + 1 / image_count) / image_count, max(image_count - 1, 1))]
    if seed_count > 1:
        terms.append((seed_means.var(ddof=1) / seed_count, seed_count - 1))
    half_width = math.sqrt(sum(variance * t.ppf(0.975, dof) ** 2 for variance, dof in terms))
    mean = float(differences.mean())
    return max(mean - half_width, -1.0), min(mean + half_width, 1.0)

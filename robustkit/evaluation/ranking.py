"""Ranks images by weakness.

The ranking uses the margin on the clean image. The margin of an adversarial example would rank the attack's effort:
an attack stops at its first misclassified example, and stops early on an image that it is unlikely to misclassify.
"""

import numpy as np
from numpy.typing import ArrayLike

GALLERY_SIZE = 8


def rank_images(is_correct: ArrayLike, robust_scores: ArrayLike, margins: ArrayLike) -> list[int]:
    """Return the image indices: successful attacks, robust images, then clean errors, each by ascending margin.

    A margin of None or NaN comes last in its group.
    """
    groups = np.where(np.asarray(is_correct), np.asarray(robust_scores), np.inf)
    return list(map(int, np.lexsort((np.asarray(margins, dtype=float), groups))))

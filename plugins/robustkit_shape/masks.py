"""Segmentation of an image's principal object (ShapePuri, section 3.2)."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

GrayImage = NDArray[np.uint8]
Mask = NDArray[np.uint8]
"""1 on the object and 0 elsewhere."""
FloatMap = NDArray[np.float32]


def blur_image(image: GrayImage, sigma: float) -> GrayImage:
    if sigma == 0:
        return image
    kernel_size = 2 * math.ceil(3 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma))


def compute_distance_transform(mask: Mask) -> FloatMap:
    """Return the exact Euclidean distance from every pixel to the nearest 0. `mask` must contain a 0."""
    # Intel IPP's rounding depends on the output's memory address, so runs with the same seed would differ.
    was_ipp_enabled = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)
    try:
        return np.asarray(cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE))
    finally:
        cv2.ipp.setUseIPP(was_ipp_enabled)


def invert_mask(mask: Mask) -> Mask:
    return np.equal(mask, 0).view(np.uint8)


def threshold_foreground(image: GrayImage, tau: float) -> Mask:
    """Apply Otsu's threshold. A mask that covers more than the fraction `tau` is taken for background and inverted."""
    mask = np.asarray(cv2.threshold(image, 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)[1], np.uint8)
    return invert_mask(mask) if np.count_nonzero(mask) > tau * mask.size else mask


def select_principal_object(mask: Mask, delta: float) -> Mask:
    """Keep the component with the largest A·D² (eq. 4), and the components within `delta` pixels of it."""
    label_count, components = cv2.connectedComponents(mask, connectivity=8)
    if label_count <= 2:
        return mask
    is_foreground = mask.view(bool)
    labels = np.asarray(components)[is_foreground].astype(np.intp)
    areas = np.bincount(labels, minlength=label_count)[1:]
    mean_depths = np.bincount(labels, compute_distance_transform(mask)[is_foreground], label_count)[1:] / areas
    principal_label = 1 + int(np.argmax(areas * mean_depths**2))

    offsets = np.arange(-int(delta), int(delta) + 1)
    disk = (np.hypot(*np.meshgrid(offsets, offsets)) <= delta).view(np.uint8)
    dilated_mask = np.asarray(cv2.dilate((components == principal_label).view(np.uint8), disk))
    is_selected = np.zeros(label_count, np.uint8)
    is_selected[labels[dilated_mask[is_foreground].view(bool)]] = 1
    merged_mask = np.zeros_like(mask)
    merged_mask[is_foreground] = is_selected[labels]
    return merged_mask


def fill_holes(mask: Mask) -> Mask:
    """Set every pixel that a flood fill from the image border does not offsets."""
    padded_mask = np.asarray(cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0))
    cv2.floodFill(padded_mask, None, (0, 0), 2)
    return np.not_equal(padded_mask[1:-1, 1:-1], 2).view(np.uint8)


def has_boundary(mask: Mask) -> bool:
    return bool(0 < np.count_nonzero(mask) < mask.size)

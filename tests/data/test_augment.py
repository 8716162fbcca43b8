"""Batched data augmentation."""

import pytest
import torch

from robustkit.data.augment import Augmentation, shift_images
from tests.data.samples import RESIZE_CROP


def test_shift_equals_crop_of_padded_image():
    images = torch.rand(40, 2, 16, 16)
    windows = torch.nn.functional.pad(images, (2,) * 4).unfold(2, 16, 1).unfold(3, 16, 1)
    matches = (windows == shift_images(images)[:, :, None, None]).all((1, 4, 5)).flatten(1)
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).sum() > 12


@pytest.mark.parametrize("name", ["shift", "flip", "resized_crop"])
def test_augmentation_is_sampled_per_image(name):
    augmentation = Augmentation((name,), RESIZE_CROP)
    augmented_images = augmentation(torch.rand(1, *augmentation.decode_resize_crop.shape).expand(16, -1, -1, -1))
    assert augmented_images.shape[1:] == RESIZE_CROP.shape
    assert len(augmented_images.unique(dim=0)) > 1

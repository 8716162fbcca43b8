"""Compare the purifiers' matmul resize with `F.interpolate`, whose antialiased backward pass MPS lacks."""

import pytest
import torch
import torch.nn.functional as F

from robustkit_purify.sampler import resize_images
from tests.plugins.comparisons import assert_same_value_and_gradient


@pytest.mark.parametrize("size", [(4, 5), (30, 17), (12, 40)])
def test_resize_matches_antialiased_interpolation(size):
    images = torch.rand(2, 3, 12, 19, requires_grad=True)
    with torch.inference_mode():  # The cached weights must still be usable by autograd afterwards.
        resize_images(images, 3, size)
    with torch.autocast("cpu", torch.bfloat16):
        actual = resize_images(images, 3, size)
    assert_same_value_and_gradient(actual, F.interpolate(images, size, mode="bilinear", antialias=True), images, 1e-5)

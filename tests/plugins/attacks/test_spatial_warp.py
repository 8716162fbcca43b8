"""Compare the portable image warp with `F.grid_sample`, which it replaces for MPS."""

import pytest
import torch
import torch.nn.functional as F

from robustkit_attacks.spatial import warp_images
from tests.plugins.comparisons import assert_same_value_and_gradient


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_warp_matches_grid_sample(memory_format):
    images = torch.rand(2, 3, 5, 8).double().contiguous(memory_format=memory_format)
    flow = (3 * torch.randn(2, 5, 8, 2)).double().requires_grad_()
    grid = F.affine_grid(torch.eye(2, 3).double().expand(2, 2, 3), images.shape, align_corners=False)
    grid = grid + flow * flow.new_tensor([2 / 8, 2 / 5])
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    assert_same_value_and_gradient(warp_images(images, flow), expected, flow, 1e-12)

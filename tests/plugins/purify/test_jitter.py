"""Compare the colour adjustments with torchvision."""

import torch
from torchvision.transforms.v2 import functional as vision

from robustkit_purify.jitter import adjust_colors


def test_color_adjustment_matches_torchvision():
    images, factors = torch.rand(3, 3, 7, 9, dtype=torch.float64), torch.tensor([0.7, 1.0, 1.3], dtype=torch.float64)
    hues = torch.tensor([-0.2, 0.05, 0.3], dtype=torch.float64)
    expected = [
        vision.adjust_contrast(vision.adjust_brightness(vision.adjust_hue(image, hue), factor), 2 - factor)
        for image, hue, factor in zip(images, hues.tolist(), factors.tolist(), strict=True)
    ]
    torch.testing.assert_close(
        adjust_colors(images, hues, factors, 2 - factors), torch.stack(expected), atol=1e-4, rtol=0
    )
    assert torch.autograd.gradcheck(
        lambda inputs: adjust_colors(inputs, hues, factors, factors), images[..., :2, :2].requires_grad_()
    )

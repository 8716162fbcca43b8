"""`StridedStem` matches torch's convolution."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from robustkit import Target
from robustkit.attacks.stem_gradient import StridedStem


@given(st.integers(1, 4), st.integers(1, 7), st.tuples(*[st.integers(0, 4)] * 2), st.tuples(*[st.integers(7, 12)] * 2))
def test_output_and_gradient_match_conv2d(channel_count, kernel_size, padding, image_size):
    weight, bias = torch.randn(5, channel_count, kernel_size, kernel_size).double(), torch.randn(5).double()
    images = torch.rand(2, channel_count, *image_size).double().requires_grad_()
    outputs = StridedStem(weight, bias, padding)(images), F.conv2d(images, weight, bias, 2, padding)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), images) for output in outputs))


def test_gradient_matches_conv2d_under_autocast():
    weight, images = torch.randn(5, 3, 3, 3), torch.rand(2, 3, 8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = StridedStem(weight, torch.zeros(5), (1, 1))(images), F.conv2d(images, weight, None, 2, 1)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), images) for output in outputs), atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [({}, True), ({"padding_mode": "reflect"}, False), ({"dilation": 2}, False), ({"groups": 3}, False)],
)
def test_target_replaces_only_supported_stems(options, is_replaced):
    stem = nn.Conv2d(3, 6, 3, 2, 1, **options)
    model = nn.Sequential(stem, nn.BatchNorm2d(6), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    images = torch.rand(4, 3, 9, 9, requires_grad=True)
    with Target(model, images.detach()).freeze_model() as target:
        assert (stem(images).grad_fn.name() == "_StemConvolutionBackward") == is_replaced
        _, gradient, _ = target.gradient(images, lambda _, logits: logits[:, 0])
    torch.testing.assert_close(gradient, torch.autograd.grad(model(images)[:, 0].sum(), images)[0])

"""Smoothed gradients against a transcription of their formulas."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from robustkit import Target
from robustkit.attacks.smoothing import SmoothingMode

TEMPERATURE = 0.4
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.LeakyReLU, nn.SiLU, nn.ELU]


def run_smoothed(function, inputs, temperature=TEMPERATURE):
    inputs = inputs.clone().requires_grad_()
    with SmoothingMode(torch.tensor(temperature)):
        outputs = function(inputs.clone())
    weights = torch.arange(outputs.numel()).view_as(outputs).cos()
    return outputs, torch.autograd.grad(outputs, inputs, weights)[0], weights


def compute_width(inputs):
    return TEMPERATURE * inputs.std((1, 2, 3), correction=0, keepdim=True)


def apply_relu_in_place(inputs):
    inputs.relu_()
    return inputs


@pytest.mark.parametrize(
    "function", [torch.relu, F.relu, nn.ReLU(True), apply_relu_in_place, torch.ops.aten.relu.default]
)
def test_relu_slope_is_sigmoid_of_scaled_input(function):
    inputs = torch.randn(3, 2, 4, 4) * torch.tensor([1, 100, 0.01]).view(3, 1, 1, 1)
    outputs, gradient, weights = run_smoothed(function, inputs)
    assert torch.equal(outputs, inputs.relu())
    torch.testing.assert_close(gradient, weights * (inputs / compute_width(inputs)).sigmoid())


@pytest.mark.parametrize(
    "function",
    [
        *(module(inplace=flag) for module in ACTIVATIONS for flag in (False, True)),
        nn.GELU(),
        nn.Tanh(),
        nn.MaxPool2d(2),
    ],
)
def test_only_gradient_changes_and_only_above_zero_temperature(function):
    inputs = (4 * torch.randn(3, 2, 6, 6)).requires_grad_()
    outputs, gradient, weights = run_smoothed(function, inputs.detach(), 0.0)
    expected_outputs = function(inputs.clone())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected_outputs, inputs, weights)[0])
    smoothed_outputs, smoothed_gradient, _ = run_smoothed(function, inputs.detach())
    assert torch.equal(outputs, expected_outputs)
    assert torch.equal(smoothed_outputs, expected_outputs)
    assert (smoothed_gradient - gradient).abs().max() > 0.05


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2), st.booleans())
def test_pooling_gradient_is_that_of_log_sum_exp(size, stride, padding, dilation, ceil_mode):
    assume(2 * padding <= size)
    inputs, pool = torch.randn(2, 1, 7, 8), nn.MaxPool2d(size, stride, padding, dilation, ceil_mode=ceil_mode)
    outputs, gradient, weights = run_smoothed(pool, inputs)
    width, leaf = 1.5 * compute_width(inputs), inputs.requires_grad_()
    exponentials = F.pad((leaf / width).exp(), (padding, padding + stride) * 2)
    sums = F.conv2d(exponentials, torch.ones(1, 1, size, size), stride=stride, dilation=dilation)
    soft_maxima = width * sums[..., : outputs.shape[2], : outputs.shape[3]].log()
    torch.testing.assert_close(gradient, torch.autograd.grad(soft_maxima, leaf, weights)[0], atol=1e-4, rtol=1e-4)


def test_target_smooths_only_inside_context():
    model, images = nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Linear(4, 2)), torch.tensor([[[[0.0, 1], [0, 1]]]])

    def compute_first_derivative():
        return target.gradient(images, lambda _, logits: logits[:, 0])[1].flatten()[0]

    with Target(model, images.repeat(2, 1, 1, 1)).freeze_model() as target:
        with target.smooth_gradients(0.3):
            assert compute_first_derivative() == pytest.approx(model[2].weight[0, 0].item() / 2)
        assert compute_first_derivative() == 0

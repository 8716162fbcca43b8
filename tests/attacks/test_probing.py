"""Probing detects randomness and batch dependence, and does not hide a lack of memory."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkit
from robustkit import Target, UserError, create_untargeted_loss
from robustkit.runtime.device import DeviceConfig
from tests.helpers import EPS, FunctionModule


def prepend_function(function, model):
    return nn.Sequential(FunctionModule(function), model).eval()


@pytest.mark.parametrize("draw_number", [lambda: torch.rand(()), random.random, np.random.random])
def test_rare_transform_is_detected(toy_problem, draw_number):
    model, images, _ = toy_problem
    model = prepend_function(lambda inputs: inputs.flip(1) if draw_number() < 0.02 else inputs, model)
    assert Target(model, images[:2]).traits.randomized


def test_discarded_random_number_is_not_randomness(toy_problem):
    model, images, _ = toy_problem
    assert Target(model, images[:2]).passes.forward < 40
    assert not Target(prepend_function(lambda inputs: inputs + 0 * torch.rand(()), model), images[:2]).traits.randomized


@pytest.mark.parametrize("mask_value", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("noise_std", [0, 1e-3])
def test_masked_class_does_not_affect_randomness(toy_problem, mask_value, noise_std):
    model, images, _ = toy_problem
    mask = FunctionModule(
        lambda outputs: F.pad(
            outputs + torch.randn_like(outputs) * noise_std if noise_std else outputs, (0, 1), value=mask_value
        )
    )
    assert Target(nn.Sequential(model, mask), images[:2]).traits.randomized == bool(noise_std)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: x - x.mean().detach(),
        lambda x: x / x.max(),
        lambda x: F.batch_norm(x + 0.05 * torch.randn_like(x), None, None, training=True),
    ],
)
def test_batch_dependent_model_is_refused(toy_problem, transform):
    model, images, labels = toy_problem
    model = prepend_function(transform, model)
    with pytest.raises(UserError, match=r"other images in its batch.*--batch-size 1"):
        robustkit.evaluate(model, (images, labels), eps=EPS, quiet=True)
    Target(model, images[:1], batch_size=1)
    assert not torch.equal(robustkit.Adversary(model, "fgsm", eps=EPS)(images, labels), images)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x, _: F.dropout(x, 0.5),
        lambda x, _: torch.poisson(x.detach() * 5) / 5 + 0 * x,
        lambda x, generator: x + torch.randn(x.shape, generator=generator),
        lambda x, generator: 1 - x if torch.rand((), generator=generator) < 0.5 else x,
        lambda x, _: x.bfloat16().float(),
        lambda x, _: (x / x.max() * 127).round() / 127 * x.max(),
    ],
)
def test_randomness_and_rounding_are_not_batch_dependence(toy_problem, transform):
    model, images, _ = toy_problem
    generator = torch.Generator().manual_seed(0)
    Target(prepend_function(lambda inputs: transform(inputs, generator), model), images[:4])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@pytest.mark.parametrize(
    "is_too_large",
    [lambda x: x.requires_grad, lambda x: not x.is_contiguous(), lambda _: torch.is_autocast_enabled("cpu")],
)
def test_trial_passes_do_not_suppress_out_of_memory(toy_problem, error, is_too_large):
    def allocate_memory(images):
        if is_too_large(images):
            raise error
        return images

    model, images, _ = toy_problem
    with pytest.raises(type(error)):
        Target(prepend_function(allocate_memory, model), images[:2], DeviceConfig(images.device, bf16=True))


def test_gradient_test_does_not_suppress_out_of_memory(toy_problem):
    def allocate_memory(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return images

    model, images, labels = toy_problem
    target = Target(prepend_function(allocate_memory, model), images[:2])
    with target.freeze_model(), pytest.raises(torch.OutOfMemoryError):
        target.has_nonzero_gradient(images, create_untargeted_loss(labels))

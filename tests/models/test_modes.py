"""The caller's model keeps its modes, weights and buffers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkit
from robustkit import Target
from robustkit.models.modes import set_training_mode
from tests.helpers import EPS


class MergingAdapter(nn.Linear):
    """Adds `delta` to its weight in eval mode, and subtracts it in training mode."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.delta, self.merge_count = nn.Parameter(torch.randn_like(self.weight)), 0
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data.add_(self.delta.data, alpha=-1 if mode else 1)
            self.is_merged, self.merge_count = not mode, self.merge_count + (not mode)
        return super().train(mode)

    def forward(self, features):
        return F.linear(features, self.weight if self.is_merged else self.weight + self.delta, self.bias)


class DriftingOffset(nn.Module):
    """Is the identity in its first pass, and changes its buffers in every pass and in each possible way."""

    def __init__(self):
        super().__init__()
        for name in ("overwritten", "replaced", "resized"):
            self.register_buffer(name, torch.zeros(1))

    def forward(self, images):
        offset = self.overwritten + self.replaced + len(self.resized) - 1
        self.overwritten.data.add_(0.1)
        self.replaced = self.replaced + 0.1
        self.resized.resize_(2).zero_()
        return images + offset


def assert_equal_state(model, expected_state):
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)


def test_adversary_restores_merging_adapter_and_mixed_modes():
    model = nn.Sequential(nn.BatchNorm2d(3).eval(), nn.Flatten(), MergingAdapter(48, 3))
    expected_state, images = copy.deepcopy(model.state_dict()), torch.rand(4, 3, 4, 4)
    robustkit.Adversary(model, "fgsm", eps=EPS)(images, torch.tensor([0, 1, 2, 0]))
    assert [module.training for module in model.modules()] == [True, False, True, True]
    assert_equal_state(model, expected_state)
    model(images).sum().backward()
    assert model[2].delta.grad.any()


def test_wrapper_in_training_mode_does_not_unmerge_adapter():
    wrapper = nn.Sequential(adapter := MergingAdapter(2, 2).eval())
    with set_training_mode(wrapper, training=False):
        pass
    assert (wrapper.training, adapter.training, adapter.merge_count) == (True, False, 1)


def test_every_pass_starts_from_original_buffers(toy_problem):
    model, images, labels = toy_problem
    drifting_model = nn.Sequential(DriftingOffset(), model).eval()
    expected_state = copy.deepcopy(drifting_model.state_dict())
    settings = {"data": (images, labels), "eps": EPS, "attacks": "fgsm", "quiet": True}
    assert robustkit.evaluate(drifting_model, **settings).per_image == robustkit.evaluate(model, **settings).per_image
    actual, expected = (robustkit.Adversary(net, "fgsm", eps=EPS)(images, labels) for net in (drifting_model, model))
    assert torch.equal(actual, expected)
    assert_equal_state(drifting_model, expected_state)


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_quantization_observers_keep_their_ranges(toy_problem, is_calibrated):
    model, images, _ = toy_problem
    model = nn.Sequential(torch.ao.quantization.FakeQuantize(), model).eval()
    if is_calibrated:
        model(images / 2)
    expected_state, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    reference[0].enable_observer(not is_calibrated)
    with Target(model, images[:4]).freeze_model() as target:
        target.compute_fp32_logits(images * 3)
        torch.testing.assert_close(target.compute_fp32_logits(images), reference(images))
    assert_equal_state(model, expected_state)

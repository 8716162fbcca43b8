"""Attacks and plugin modules in a custom training loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkit
from robustkit.testing import toy_images


def test_adversary_and_plugin_modules_train_in_custom_loop():
    images, labels = toy_images(24)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 49, 3))
    model = robustkit.with_plugins(backbone, "dfm", (3, 16, 16), dfm={"stages": [1]})
    assert len(list(model.parameters())) > len(list(backbone.parameters()))
    adversary = robustkit.Adversary(model, "pgd", eps="8/255", steps=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    losses = []
    for _ in range(8):
        rng_state = torch.get_rng_state()
        examples = adversary(images, labels)
        assert torch.equal(rng_state, torch.get_rng_state())
        assert (examples - images).abs().max() == pytest.approx(8 / 255, abs=1e-6)
        assert all(module.training for module in model.modules())
        losses.append(F.cross_entropy(model(examples), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2

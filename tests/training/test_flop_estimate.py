"""Tests the estimate of a training step's floating-point operations."""

import torch
from torch import nn

from robustkit.builders.attacks import build_attack_runner
from robustkit.training.workload import estimate_training_flops


def test_flop_estimate_includes_attack_passes():
    attack = build_attack_runner("pgd", {"steps": 7}, "linf", training=True).plugin
    assert estimate_training_flops(nn.Linear(5, 3), torch.ones(2, 5), attack) == 2 * 5 * 3 * (2 * 7 + 3)

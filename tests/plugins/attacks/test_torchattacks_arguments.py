"""The arguments that are derived for the classes of torchattacks."""

import pytest
import torch
from torch import nn

from robustkit import Adversary

torchattacks = pytest.importorskip("torchattacks")


def test_seed_governs_apgd(toy_problem):
    model, images, labels = toy_problem
    first_result, repeated, other_seed_result = (
        Adversary(model, "torchattacks:APGD", eps=0.1, norm="l2", seed=seed, steps=2)(images, labels)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first_result, repeated)
    assert not torch.equal(first_result, other_seed_result)


def test_autoattack_takes_nine_targets_and_derived_seed(monkeypatch):
    components = []

    def record_components(attack, images, _labels):
        components.append(attack._autoattack.attacks)
        return images

    monkeypatch.setattr(torchattacks.AutoAttack, "forward", record_components)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1000))
    for seed in (1, 1, 2):
        Adversary(model, "torchattacks:AutoAttack", eps=0.1, seed=seed)(torch.rand(2, 3, 4, 4), torch.tensor([0, 999]))
    first_seeds, repeated, other_seeds = ([attack.seed for attack in attacks] for attacks in components)
    assert first_seeds == repeated != other_seeds
    assert [attack.n_target_classes for attack in components[0][1:3]] == [9, 9]

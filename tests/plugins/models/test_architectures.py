"""The built-in architectures."""

import pytest
import torch

from robustkit.builders.model_definitions import create_backbone


@pytest.mark.parametrize(
    ("name", "shape", "expected_count"),
    [
        ("cifar_resnet18", (3, 32, 32), 11_173_962),
        ("preact_resnet18", (3, 32, 32), 11_172_170),
        ("wrn-28-10", (3, 32, 32), 36_479_194),
        ("lenet", (1, 28, 28), 61_706),
    ],
)
def test_parameter_count_matches_reference(name, shape, expected_count):
    model = create_backbone(name, shape, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected_count
    assert model(torch.rand(2, *shape)).shape == (2, 10)

"""The caller's module keeps its memory layout."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from robustkit.testing import toy_images
from robustkit.testing.plugin_checks import Interruption
from tests.training.helpers import train_small_run


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_trained_module_keeps_its_strides(is_interrupted):
    convolutions = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last), nn.Conv2d(4, 4, 1)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(576, 3))
    model.register_buffer("mask", torch.ones(1, 3, 2, 2))
    initial_state = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(InterruptedError) if is_interrupted else nullcontext():
        train_small_run(
            toy_images(), model=model, plugins=["natural", Interruption()], epochs=3 if is_interrupted else 1
        )
    assert all(value.stride() == initial_state[key].stride() for key, value in model.state_dict().items())
    assert not torch.equal(model[0].weight, initial_state["0.weight"])

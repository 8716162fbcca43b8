"""Head warm-up."""

import copy

import pytest
from torch import nn

from robustkit import UserError
from robustkit.testing import create_phase, toy_images
from tests.helpers import FunctionModule


def test_head_warmup_updates_only_head_parameters():
    data = toy_images(23)
    phase = create_phase(data, plugins="natural", head_warmup=0.5, epochs=2, batch_size=8, schedule="constant", lr=0.01)
    changed_names = []
    for index in range(phase.updates):
        previous_parameters = copy.deepcopy(dict(phase.model.named_parameters()))
        phase.apply_update(phase.create_update([data], index))
        changed_names.append(
            {name for name, value in phase.model.named_parameters() if not value.equal(previous_parameters[name])}
        )
    assert changed_names == [{"backbone.head.weight", "backbone.head.bias"}] * 2 + [set(previous_parameters)] * 2
    assert [phase.compute_learning_rate(index) for index in range(4)] == pytest.approx([0.1, 0.1, 0.01, 0.01])


def test_head_warmup_rejects_model_without_head():
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 6), FunctionModule(lambda features: features[:, :3]))
    with pytest.raises(UserError, match="head_warmup needs a Linear or Conv2d layer with 3 outputs"):
        create_phase(toy_images(), model, head_warmup=0.5)

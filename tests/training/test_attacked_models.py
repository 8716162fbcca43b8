"""Training on models whose gradient or logits need repair."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.helpers import FunctionModule
from tests.models.test_modes import MergingAdapter


def train_model(model, plugins="at"):
    settings = {"eps": 0.05, "pgd": {"steps": 1}, "epochs": 1, "batch_size": 8, "test_images": 0, "quiet": True}
    return robustkit.train(model=model, data=toy_images(30, (3, 8, 8)), plugins=plugins, out="run", **settings)


def test_model_without_input_gradient_is_refused_before_first_update():
    model = nn.Sequential(FunctionModule(lambda inputs: inputs.detach().flatten(1)), nn.Linear(192, 3))
    initial_weight = model[1].weight.clone()
    with pytest.raises(UserError, match="needs the gradient"):
        train_model(model)
    assert torch.equal(model[1].weight, initial_weight)


def test_merging_adapter_learns():
    adapter = MergingAdapter(192, 3)
    nn.init.zeros_(adapter.delta)
    train_model(nn.Sequential(nn.Flatten(), adapter))
    assert adapter.delta.any()


def test_trades_trains_with_masked_class():
    linear = nn.Linear(192, 3)
    initial_weight = linear.weight.clone()
    mask = FunctionModule(lambda outputs: F.pad(outputs, (0, 1), value=-torch.inf))
    model = nn.Sequential(nn.Flatten(), linear, mask)
    train_model(model, "trades")
    assert linear.weight.isfinite().all()
    assert not torch.equal(linear.weight, initial_weight)

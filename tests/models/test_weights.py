"""Reading and loading weight files."""

from pathlib import Path

import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.models.weights import load_weights, read_weights


def wrap_state_dict(weights):
    return {"state_dict": {f"module._orig_mod.{key}": value for key, value in weights.items()}}


@pytest.mark.parametrize("create_checkpoint", [lambda weights: weights, wrap_state_dict], ids=["flat", "wrapped"])
def test_flat_and_wrapped_state_dicts_load(create_checkpoint):
    saved_model, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save(create_checkpoint(saved_model.state_dict()), path := Path("weights.pt"))
    load_weights(model, read_weights(path), path)
    assert torch.equal(model.weight, saved_model.weight)


def test_submodule_named_module_keeps_its_prefix():
    weights = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)}).state_dict()
    torch.save(weights, path := Path("weights.pt"))
    assert read_weights(path).keys() == weights.keys()


@pytest.mark.parametrize(
    ("file_name", "write_file", "message"),
    [
        ("page.pt", lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        ("page.safetensors", lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        ("pickled_module.pt", lambda path: torch.save(nn.Linear(2, 2), path), "could run code"),
        ("incomplete.pt", lambda path: torch.save({"weight": torch.ones(2, 2)}, path), r"1 missing \(bias\)"),
    ],
)
def test_invalid_weights_are_rejected(file_name, write_file, message):
    write_file(path := Path(file_name))
    with pytest.raises(UserError, match=message):
        load_weights(nn.Linear(2, 2), read_weights(path), path)


def test_evaluation_rejects_model_without_weights(npz):
    with pytest.raises(UserError, match="untrained"):
        robustkit.evaluate("lenet", npz)

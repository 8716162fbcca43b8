"""The kinds of checkpoint that other training scripts write."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.builders.model_definitions import create_backbone
from robustkit.models.weights import load_weights, read_weights, read_weights_file
from robustkit.runtime.user_code import Consent, use_consent
from tests.plugins.models.model_files import open_model

WEIGHTS = {"weight": torch.eye(2), "bias": torch.ones(2)}
PATH = Path("checkpoint")


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
@pytest.mark.parametrize("name", ["blob", "model.safetensors", "model.pt"])
def test_format_is_detected_by_content(save, name):
    save(WEIGHTS, str(PATH))
    torch.testing.assert_close(read_weights(PATH.rename(name)), WEIGHTS)


def test_plain_data_beside_weights_needs_no_trust():
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "counts": np.arange(3)}
    torch.save({"model": WEIGHTS, **extras}, PATH)
    torch.testing.assert_close(read_weights(PATH), WEIGHTS)


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_objects_require_trust_code(is_zip):
    (module := nn.Linear(2, 2)).load_state_dict(WEIGHTS)
    torch.save({"net": module}, PATH, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match="--trust-code"):
        read_weights(PATH)
    with use_consent(Consent(trust_code=True)):
        torch.testing.assert_close(read_weights(PATH), WEIGHTS)


def test_averaged_weights_are_selected_and_noted():
    torch.save({"state_dict": nn.Linear(2, 2).state_dict(), "state_dict_ema": WEIGHTS}, PATH)
    weights_file = read_weights_file(PATH)
    torch.testing.assert_close(weights_file.weights, WEIGHTS)
    assert "state_dict_ema is used" in weights_file.notes[0]


@pytest.mark.parametrize("prefix", ["", "module."])
def test_weights_load_into_data_parallel(prefix):
    torch.save({prefix + key: value for key, value in WEIGHTS.items()}, PATH)
    load_weights(model := nn.DataParallel(nn.Linear(2, 2)), read_weights(PATH), PATH)
    torch.testing.assert_close(model.module.state_dict(), WEIGHTS)


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model_state": WEIGHTS, "epoch": 3},
        {"model": {key: value + 1 for key, value in WEIGHTS.items()}, "ema": WEIGHTS},
        {"state_dict": {f"model.{key}": value for key, value in WEIGHTS.items()} | {"loss.weight": torch.ones(2)}},
    ],
)
def test_state_dict_is_found_under_other_keys_and_attributes(checkpoint):
    torch.save(checkpoint, PATH)
    load_weights(model := nn.Linear(2, 2), read_weights(PATH), PATH)
    torch.testing.assert_close(model.state_dict(), WEIGHTS)


def test_several_unconventional_state_dicts_are_rejected():
    torch.save({"student": WEIGHTS, "teacher": WEIGHTS}, PATH)
    with pytest.raises(UserError, match="several state dicts: student, teacher"):
        read_weights(PATH)


class CreatesFile:
    def __reduce__(self):
        return open, ("created", "w")


def test_lightning_hyperparameters_are_skipped_without_running_them():
    hyperparameters = {"path": Path("data"), "loss": nn.CrossEntropyLoss(torch.ones(2)), "object": CreatesFile()}
    state_dict = {f"net._orig_mod.{key}": value for key, value in WEIGHTS.items()} | {"mean": torch.ones(3)}
    torch.save({"pytorch-lightning_version": "2", "state_dict": state_dict, "hyper_parameters": hyperparameters}, PATH)
    notes = load_weights(model := nn.Linear(2, 2), read_weights(PATH), PATH)
    torch.testing.assert_close(model.state_dict(), WEIGHTS)
    assert notes == ["The weights under 'net._orig_mod' in checkpoint are used, and 1 others are not (mean)."]
    assert not Path("created").exists()


def test_model_under_several_attributes_is_rejected():
    weights = {f"{name}.{key}": value for name in ("student", "teacher") for key, value in WEIGHTS.items()}
    with pytest.raises(UserError, match="under each of student, teacher"):
        load_weights(nn.Linear(2, 2), weights, PATH)


def test_checkpoint_as_model_names_the_weights_flag(npz):
    torch.save(WEIGHTS, PATH)
    with pytest.raises(UserError, match="pass it to --weights"):
        robustkit.evaluate(PATH, npz)


def test_lightning_checkpoint_with_one_output_sets_the_head():
    network, images = create_backbone("lenet", (3, 16, 16), 1), torch.rand(2, 3, 16, 16)
    torch.save({"state_dict": {f"model.{key}": value for key, value in network.state_dict().items()}}, PATH)
    model = open_model("lenet", images, 2, weights=str(PATH), mean=0, std=1)
    assert torch.equal(model(images)[:, 1:], network.eval()(images))

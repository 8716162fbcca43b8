"""Plugins in files and as objects."""

from pathlib import Path

import pytest
import torch
from torch import nn

import robustkit
from robustkit import Plugin, UserError, hookimpl
from robustkit.testing import toy_images
from robustkit_shape.sdf import Sdf
from tests.helpers import QUICK_SETTINGS, assert_same_weights
from tests.hooks.helpers import copy_template


class ConvolutionTransform(Plugin):
    @hookimpl
    def input_transform(self):
        return nn.Conv2d(3, 3, 1)


def test_plugin_file_works_in_train_resume_eval_and_ablate(run_cli, npz):
    flags = ["--plugins", copy_template("feature_hook"), "--data", npz, "--epochs", 1, "--set", "idea.stages=2"]
    training_result = run_cli("train", *flags, "--out", "run", "--json").json
    resumed_result = run_cli("train", *flags, "--out", "run", "--resume", "--json").json
    assert resumed_result["clean_accuracy"] == training_result["clean_accuracy"]
    assert "--trust-code" in run_cli("eval", "run").err
    attack_flags = ["--attacks", copy_template("attack", "custom.py"), "--set", "custom.steps=2"]
    assert run_cli("eval", "run", "--trust-code", *attack_flags, "--json").json["attacks"][0]["name"] == "custom"
    assert [row["status"] for row in run_cli("ablate", *flags, "--subsets", "--json").json["rows"]] == ["done"] * 2


def test_object_of_installed_plugin_equals_name_with_options(npz):
    assert_same_weights(
        robustkit.train(data=npz, plugins=[Sdf(beta=0.1)], **QUICK_SETTINGS),
        robustkit.train(data=npz, plugins="sdf", sdf={"beta": 0.1}, **QUICK_SETTINGS),
    )


def test_load_requires_plugin_object_with_modules(npz):
    training_result, images = (
        robustkit.train(data=npz, plugins=[ConvolutionTransform()], **QUICK_SETTINGS),
        toy_images()[0],
    )
    with pytest.raises(UserError, match="object in memory"):
        robustkit.load(training_result)
    torch.testing.assert_close(
        robustkit.load(training_result, plugins=[ConvolutionTransform()])(images), training_result.model(images)
    )


@pytest.mark.parametrize(
    ("file_name", "code", "expected_message"),
    [
        ("idea.py", "x = 1", "defines 0 plugin classes"),
        ("idea.py", "class A(Plugin): ...\nclass B(Plugin): ...", "defines 2 plugin classes"),
        ("idea.py", "def broken(", "Cannot import"),
        ("sdf.py", "", "is taken"),
        ("idea.py", "class Idea(Plugin):\n    @hookimpl\n    def los_stream(self): ...", "Did you mean 'loss_stream'"),
        ("idea.py", "class Idea(Plugin):\n    def loss_stream(self): ...", "Decorate it with @hookimpl"),
        ("idea.py", "class Idea(Plugin):\n    @hookimpl\n    def loss_stream(self, modle): ...", "modle"),
    ],
)
def test_invalid_plugin_file_exits_with_message(run_cli, file_name, code, expected_message):
    Path(file_name).write_text(f"from robustkit import Plugin, hookimpl\n{code}")
    command_result = run_cli("train", "--plugins", file_name)
    assert command_result.code == 2
    assert expected_message in command_result.err

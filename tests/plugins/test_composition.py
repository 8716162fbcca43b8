"""Train, reload and evaluate with every plugin, every plugin pair and every recipe."""

from itertools import combinations
from pathlib import Path

import pytest
import torch

import robustkit
from robustkit import UserError
from robustkit.config.recipes import list_recipe_files, read_settings
from robustkit.hooks.registry import load_plugin_class
from robustkit.testing import toy_images
from tests.helpers import METHODS, QUICK_SETTINGS

FEW_STEP_ATTACKS = ["fast-fgsm", "n-fgsm", "apgd2"]
PAIRS = [pair for pair in combinations(METHODS + FEW_STEP_ATTACKS, 2) if not set(pair) <= set(FEW_STEP_ATTACKS)]
CONFLICTING_PAIRS = [pair for pair in PAIRS if all(load_plugin_class(name).objective for name in pair)] + [
    ("consistency", "mixup")
]


@pytest.fixture(scope="module", params=[3, 1], ids=["rgb", "grayscale"])
def data_and_teacher(request, tmp_path_factory, get_required_options):
    """Return the arguments of `train_reload_and_evaluate` after `plugins`."""
    data = toy_images(30, (request.param, 13, 18))
    return (
        data,
        robustkit.train(data=data, out=tmp_path_factory.mktemp("teacher"), **QUICK_SETTINGS).run,
        get_required_options,
    )


def train_reload_and_evaluate(plugins, data, teacher, get_options):
    options = get_options(*plugins) | ({"adaad": {"teacher": teacher}} if "adaad" in plugins else {})
    options |= {} if set(plugins) & {*FEW_STEP_ATTACKS, "apgd"} else {"pgd.steps": 2}
    training_result = robustkit.train(
        data=data, plugins=plugins, validation_attack="fgsm", **QUICK_SETTINGS | {"precision": "auto"}, **options
    )
    assert training_result.history[0]["losses"]

    outputs = []
    for model in (training_result.model, robustkit.load(training_result)):
        torch.manual_seed(0)
        outputs.append(model(data[0]))
    torch.testing.assert_close(*outputs)
    result = robustkit.evaluate(training_result, data, limit=4, attacks="fgsm", draws=2, quiet=True)
    assert result.samples == 4
    assert result.randomized == bool({"dfm", "jitter", "diffpure", "gdmp"} & set(plugins))
    return training_result


@pytest.mark.parametrize("plugin", [*METHODS, *FEW_STEP_ATTACKS, "apgd"])
def test_plugin_trains_reloads_and_evaluates(data_and_teacher, plugin):
    train_reload_and_evaluate([plugin], *data_and_teacher)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair not in CONFLICTING_PAIRS], ids="+".join)
def test_compatible_pair_trains_reloads_and_evaluates(data_and_teacher, pair):
    train_reload_and_evaluate(pair, *data_and_teacher)


def test_six_plugins_combine_their_loss_streams(data_and_teacher):
    training_result = train_reload_and_evaluate(["trades", "awp", "ema", "sdf", "gad", "dfm"], *data_and_teacher)
    assert training_result.history[0]["losses"].keys() == {"clean", "trades", "sdf", "clean_gad", "adversarial_gad"}


@pytest.mark.parametrize("pair", [*CONFLICTING_PAIRS, ("fast-fgsm", "n-fgsm"), ("trades", "square")], ids="+".join)
def test_conflicting_pair_raises_before_training(run, npz, pair):
    options = {"adaad.teacher": run} if "adaad" in pair else {}
    with pytest.raises(UserError, match="conflict") as exc_info:
        robustkit.train(data=npz, plugins=pair, **options)
    assert all(f"'{name}'" in str(exc_info.value) for name in pair)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "recipe", [name for name, path in list_recipe_files().items() if "sweep" not in read_settings(path)]
)
def test_recipe_trains_at_reduced_size(run, npz, recipe):
    options = {"adaad.teacher": run} if "adaad" in recipe else {}
    overrides = {"data": npz, "model": "small_cnn", "pretrained": False, "size": 16, "limit": 16}
    training_result = robustkit.train(recipe=recipe, **QUICK_SETTINGS, **overrides, **options)
    assert len(training_result.history) == len(read_settings(list_recipe_files()[recipe]).get("phases", [{}]))

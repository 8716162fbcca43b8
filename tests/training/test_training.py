"""End-to-end behaviour of `robustkit.train`."""

import json
import tomllib

import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.testing import create_phase, toy_images
from tests.helpers import FunctionModule, assert_same_weights, read_run_weights
from tests.training.helpers import train_small_run


@pytest.mark.slow
def test_shapepuri_improves_robust_accuracy_on_digits():
    natural_result, shapepuri = (robustkit.train(plugins=plugins, quiet=True) for plugins in ("natural", "sdf,gad"))
    assert shapepuri.evaluation.clean_accuracy >= 0.9
    natural_accuracy, shapepuri_accuracy = (
        robustkit.evaluate(run, attacks="pgd", quiet=True).robust_accuracy for run in (natural_result, shapepuri)
    )
    assert shapepuri_accuracy > natural_accuracy + 0.3


def test_run_directory_contains_metadata_metrics_config_and_weights(run):
    metadata, events = json.loads((run / "run.json").read_text()), (run / "metrics.jsonl").read_text().splitlines()
    *epoch_events, test_event = map(json.loads, events)
    assert metadata["format"] == 2
    assert metadata["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert metadata["versions"]["plugins"].keys() == {"at", "pgd"}
    assert [(epoch["epoch"], *epoch["losses"]) for epoch in epoch_events] == [
        (epoch_number, "adversarial") for epoch_number in (1, 2, 3, 4)
    ]
    assert test_event["threat"]["access"] == "white-box"
    assert tomllib.loads((run / "config.toml").read_text())["pgd"]["steps"] == 10
    assert read_run_weights(run, "best").keys() == read_run_weights(run, "last").keys()


def test_stored_config_reproduces_weights(run):
    assert_same_weights(run, robustkit.train(config=run / "config.toml", quiet=True))


def test_plugin_order_does_not_affect_weights(npz):
    assert_same_weights(
        *(train_small_run(npz, plugins=order) for order in ("gad,dfm,ema,sdf,awp", "awp,sdf,ema,dfm,gad"))
    )


def test_added_plugin_does_not_affect_random_draws_of_other_plugins():
    data = toy_images()
    gad_step, sdf_gad_step = (
        create_phase(data, plugins=plugins).create_update([data]).steps[0] for plugins in ("gad", "sdf,gad")
    )
    sdf_gad_step.view("sdf")
    for view in ("clean_gad", "adversarial_gad"):
        assert torch.equal(gad_step.view(view), sdf_gad_step.view(view))


def test_seed_changes_weights_but_not_split(npz):
    first_result, second_result = (train_small_run(npz, plugins="natural", seed=seed) for seed in (0, 1))
    assert (first_result.run / "split.json").read_text() == (second_result.run / "split.json").read_text()
    assert not torch.equal(*(read_run_weights(run)["backbone.head.weight"] for run in (first_result, second_result)))


def test_gradient_accumulation_matches_full_batch_update(npz):
    settings = {"model": "lenet", "augment": "none", "pgd.random_start": False, "batch_size": 20}
    assert_same_weights(train_small_run(npz, **settings), train_small_run(npz, accumulate=3, **settings), 1e-5)


def test_training_with_source_reports_transfer_protocol(run, npz):
    result = train_small_run(npz, source=run, test_images=10).evaluation
    assert (result.threat["access"], result.protocols[0]["threat"]["access"]) == ("white-box", "transfer")


def test_module_is_trained_in_place_and_loads_into_new_instance():
    def create_model():
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), FunctionModule(lambda inputs: inputs.view(len(inputs), -1)), nn.Linear(4 * 14 * 14, 3)
        )

    module, data = create_model(), toy_images()
    result = train_small_run(data, model=module)
    assert torch.equal(robustkit.load(result, backbone=create_model())(data[0]), module(data[0]))


def test_model_with_final_softmax_is_rejected():
    with pytest.raises(UserError, match="remove its final softmax"):
        train_small_run(toy_images(), model=nn.Sequential(nn.Flatten(), nn.Linear(768, 3), nn.Softmax(1)))


@pytest.mark.parametrize("recipe", ["fast", "strong"])
def test_recipe_uses_silu_and_reloaded_weights_keep_activation(npz, recipe):
    result = train_small_run(npz, recipe=recipe, model="wrn-10-1" if recipe == "fast" else None, size=8, limit=16)
    activations = {type(module) for module in robustkit.load(result).modules()} & {nn.ReLU, nn.SiLU}
    assert activations == {nn.SiLU}
    relu_name = result.model.spec.architecture.removesuffix("_silu")
    reloaded_result = train_small_run(
        npz, model=relu_name, weights=result.run / "best.safetensors", epochs=0, size=8, limit=16
    )
    images = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(reloaded_result.model(images), result.model(images))

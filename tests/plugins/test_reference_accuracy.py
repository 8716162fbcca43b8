"""Accuracy of defences on real images, from the directory `ROBUSTKIT_SHARED`."""

import runpy

import pytest
import torch
from safetensors.torch import load_file

import robustkit
from tests.plugins.attacks.helpers import evaluate_reference_model


@pytest.mark.slow
def test_shapepuri_exceeds_chance_accuracy_on_cifar(shared):
    settings = {"plugins": "sdf,gad", "limit": 4000, "epochs": 3, "pgd.steps": 2, "lr": 0.02, "test_images": 500}
    assert robustkit.train(data=shared / "data/cifar10-jpeg", quiet=True, **settings).evaluation.clean_accuracy > 0.25


@pytest.mark.slow
def test_pretrained_model_evaluates_and_fine_tunes_on_class_subset(shared):
    model, data = "resnet18.a1_in1k", shared / "data/imagenet-sample"
    pretrained_result = robustkit.evaluate(model, data, pretrained=True, eps=0, quiet=True)
    assert pretrained_result.clean_accuracy == pytest.approx(0.81, abs=0.02)
    assert pretrained_result.groups.keys() == {"dogs", "birds"}
    fine_tuned = robustkit.train(
        model=model, data=data, pretrained=True, plugins="sdf,gad", epochs=1, limit=64, quiet=True
    )
    assert fine_tuned.evaluation.clean_accuracy > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("purifier", "step_count"), [("diffpure", 10), ("gdmp", 3)])
def test_purifiers_restore_most_predictions_after_fab(shared, purifier, step_count):
    undefended_result = evaluate_reference_model(
        shared, "small", 60, attacks="fab", save_adversarial="examples.safetensors"
    ).per_image
    is_flipped = torch.tensor(undefended_result["clean"]) > torch.tensor(undefended_result["robust"])
    examples, labels = (load_file("examples.safetensors")[key][is_flipped] for key in ("images", "labels"))
    model = runpy.run_path(str(shared / "models/nets.py"))["small"]()
    model.load_state_dict(load_file(shared / "models/small-at.safetensors"))
    purified_model = robustkit.with_plugins(model, purifier, (3, 32, 32), **{purifier: {"steps": step_count}}).eval()
    assert (purified_model(examples).argmax(1) == labels).float().mean() > 0.5

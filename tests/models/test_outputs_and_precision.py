"""Single outputs, structured outputs, other precisions and `normalize`, through the public functions."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.helpers import EPS, QUICK_SETTINGS, FunctionModule, save_npz
from tests.plugins.models.model_files import open_model

DTYPES = [torch.float16, torch.bfloat16, torch.float64]
FACTORY_SOURCE = """
from torch import nn

def create_sigmoid():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 1), nn.Sigmoid())

def create_bare(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, num_classes))
"""


@pytest.mark.parametrize(
    "convert_output",
    [
        lambda z: z,
        torch.squeeze,
        lambda z: (1000 * z).sigmoid(),
        lambda z: {"features": z.repeat(1, 8), "score": z[:, 0]},
        lambda z: torch.cat([-z, z], 1).softmax(1)[:, 1],
    ],
    ids=["logit", "squeezed", "saturated-sigmoid", "dict", "probability"],
)
def test_single_logit_has_the_exact_accuracy_of_a_linear_model(convert_output):
    linear, images = nn.Linear(48, 1, bias=False), torch.rand(33, 3, 4, 4) / 2 + 0.25
    linear.weight.data -= linear.weight.mean()
    logits = linear(images.flatten(1))[:, 0]
    labels = ((logits > 0) ^ (torch.arange(33) < 3)).long()
    is_robust = logits * (2 * labels - 1) > 0.01 * linear.weight.abs().sum()
    model = nn.Sequential(nn.Flatten(), linear, FunctionModule(convert_output))
    settings = {"eps": 0.01, "batch_size": 32, "precision": "fp32", "verdict": {"queries": 1}, "quiet": True}
    result = robustkit.evaluate(model, (images, labels), **settings)
    assert 0 < is_robust.sum() < 30
    class_zero_result = robustkit.evaluate(model, (images[labels == 0], labels[labels == 0]), **settings)
    assert "gradient is zero" not in str(class_zero_result.checks)
    assert (result.clean_accuracy, result.robust_accuracy) == pytest.approx((30 / 33, is_robust.sum().item() / 33))


def test_single_output_is_trained_loaded_and_exported():
    Path("nets.py").write_text(FACTORY_SOURCE)
    (images, labels), settings = (
        toy_images(60, (3, 16, 16), 2),
        QUICK_SETTINGS | {"epochs": 5, "pgd.steps": 1, "lr": 0.01},
    )
    result = robustkit.train(model="nets.py:create_sigmoid", data=(images, labels), augment="none", **settings)
    assert torch.equal(result.model.backbone(images)[:, 0] > 0.5, labels.bool())
    assert "probability: above 0.5 it predicts the second class" in result.model.notes[-1]
    assert result.model.spec.classes[1] == "1"
    assert torch.equal(robustkit.load(result, trust_code=True)(images), result.model(images))
    weights = robustkit.export(result, "model.safetensors", trust_code=True)
    assert torch.equal(
        open_model("nets.py:create_sigmoid", images, 2, weights=str(weights))(images), result.model(images)
    )


def test_single_output_rejects_more_classes():
    with pytest.raises(UserError, match="one output, which separates 2 classes; got 3"):
        robustkit.train(model=nn.Sequential(nn.Flatten(), nn.Linear(768, 1)), data=toy_images(30), **QUICK_SETTINGS)


@pytest.mark.parametrize("pack_logits", [lambda z: {"logits": z, "other": -z}, lambda z: (z.repeat(1, 2), z)])
def test_adversary_selects_logits_from_structured_output(toy_problem, pack_logits):
    network, *data = toy_problem
    model = nn.Sequential(network, FunctionModule(pack_logits)).eval()
    assert torch.equal(*(robustkit.Adversary(module, eps=EPS, steps=2)(*data) for module in (model, network)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_adversary_follows_the_weights_of_another_precision(dtype):
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).to(dtype),
        (torch.rand(4, 3, 4, 4) / 2 + 0.25).to(dtype),
    )
    adversary = robustkit.Adversary(model, "fgsm", eps=0.1, precision="fp32")
    for _ in range(2):
        perturbation = adversary(images, torch.zeros(4).long()).double() - images.double()
        weight = model[1].weight
        assert torch.equal(perturbation.sign().flatten(1), (weight[1] - weight[0]).sign().double().expand(4, -1))
        assert 0.09 < perturbation.abs().min() <= perturbation.abs().max() <= 0.1 + 1e-6
        weight.data.neg_()
    assert weight.dtype == adversary(images, torch.zeros(4).long()).dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_another_precision_trains_a_float32_copy(dtype):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 3)).to(dtype)
    initial_weights, float_model = copy.deepcopy(model.state_dict()), copy.deepcopy(model).float()
    settings = QUICK_SETTINGS | {"data": toy_images(30), "pgd.steps": 1, "augment": "none"}
    with pytest.warns(UserWarning, match="float32 copy is trained"):
        result = robustkit.train(model=model, **settings)
    robustkit.train(model=float_model, **settings)
    torch.testing.assert_close(result.model.backbone.state_dict(), float_model.state_dict())
    torch.testing.assert_close(model.state_dict(), initial_weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({"normalize": "imagenet"}, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ({"mean": "0.1,0.2,0.3", "std": "1,2,3"}, [0.1, 0.2, 0.3], [1, 2, 3]),
        ({"mean": 0, "std": "1/255"}, [0], [1 / 255]),
    ],
)
def test_normalization_precedes_a_bare_network(settings, mean, std):
    Path("nets.py").write_text(FACTORY_SOURCE)
    model = open_model("nets.py:create_bare", images := toy_images(6)[0], **settings)
    torch.testing.assert_close(model(images), model.backbone(Normalize(mean, std)(images)))


def test_run_keeps_its_normalization(run_cli):
    data, assignments = save_npz("data.npz", *toy_images(30)), ["--set", "mean=0.1,0.2,0.3", "--set", "std=1,1,1"]
    flags = ["--epochs", 0, "--set", "test_images=0"]
    assert run_cli("train", "--data", data, "--model", "lenet", "--out", "run", *flags, *assignments).code == 0
    assert run_cli("train", "--init", "run", "--out", "next", *flags).code == 0
    assert run_cli("train", "--out", "next", "--resume").code == 0
    assert robustkit.load("next").spec.mean == (0.1, 0.2, 0.3)
    for model in ("run", robustkit.load("run")):
        with pytest.raises(UserError, match="normalize"):
            robustkit.evaluate(model, normalize="imagenet")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": 0.5}, "equally many values"),
        ({"normalize": "imagenet", "mean": 0, "std": 1}, "cannot be combined"),
        ({"mean": 0, "std": 0}, "greater than 0"),
        ({"mean": "0,0", "std": "1,1"}, "2 values, but the images have 3"),
    ],
)
def test_invalid_normalization_is_rejected(toy_problem, settings, message):
    with pytest.raises(UserError, match=message):
        robustkit.evaluate(toy_problem[0], toy_problem[1:], **settings)

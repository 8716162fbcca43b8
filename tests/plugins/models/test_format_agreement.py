"""One network gives the same evaluation in every model format."""

from pathlib import Path

import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.helpers import EPS, QUICK_SETTINGS, FunctionModule, save_image_directory, save_npz
from tests.plugins.models.model_files import open_model, save_onnx, save_program, save_torchscript

FACTORY_SOURCE = """
from torch import nn

def create():
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(864, 5))
"""


def save_factory(network, _images):
    Path("factory.py").write_text(FACTORY_SOURCE)
    torch.save(network.state_dict(), "weights.pt")
    return ["--model", "factory.py:create", "--weights", "weights.pt"]


def save_lightning_checkpoint(network, images):
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self, loss, data_directory):
            super().__init__()
            self.save_hyperparameters()
            self.network, self.loss = network, loss

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(Task(nn.CrossEntropyLoss(torch.ones(5)), Path("data")))
    trainer.save_checkpoint("last.ckpt")
    return [*save_factory(network, images)[:3], "last.ckpt"]


def save_with(save, batch_size=2, *flags, **options):
    return lambda network, images: ["--model", save(network, images[:batch_size], **options), *flags]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save_model",
    [
        pytest.param(save_with(save_program), id="pt2"),
        pytest.param(save_with(save_onnx, 1, is_dynamic=False), id="onnx-batch-1"),
        pytest.param(save_with(save_torchscript, 2, "--trust-code"), id="torchscript"),
        pytest.param(save_with(save_program, 1, is_dynamic=False), id="pt2-batch-1", marks=pytest.mark.slow),
        pytest.param(save_with(save_onnx), id="onnx", marks=pytest.mark.slow),
        pytest.param(save_lightning_checkpoint, id="lightning", marks=pytest.mark.slow),
    ],
)
def test_format_gives_the_figures_of_the_factory(run_cli, toy_problem, save_model):
    network, images, labels = toy_problem
    flags = ["--data", save_npz("data.npz", images, labels), "--eps", EPS, "--set", "precision=fp32", "--json"]
    expected, actual = (run_cli("eval", *save(network, images), *flags).json for save in (save_factory, save_model))
    assert 0 < expected["robust_accuracy"] < expected["clean_accuracy"] < 1
    keys = ("clean_accuracy", "robust_accuracy", "is_worst_case", "headline_attacks")
    assert [actual[key] for key in keys] == [expected[key] for key in keys]
    assert actual["attacks"][0]["access"] == "white-box"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_own_export_brings_classes_preprocessing_and_training_images(name):
    data = save_image_directory(Path("images"), *toy_images(40), "xyz")
    result = robustkit.train(data=data, model="lenet", **QUICK_SETTINGS | {"epochs": 0})
    model = open_model(robustkit.export(result, name), images := torch.rand(3, 3, 16, 16))
    assert (model.spec.classes, model.spec.mean) == (("x", "y", "z"), ())
    torch.testing.assert_close(model(images), result.model(images))
    with pytest.raises(UserError, match="were trained or validated on about 80%"):
        robustkit.evaluate(name, data)
    with pytest.raises(UserError, match="Remove normalize"):
        open_model(name, images, normalize="imagenet")


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_program, save_onnx])
def test_exported_softmax_and_rounding_do_not_hide_the_gradient(toy_problem, save):
    network, *data = toy_problem
    layers = FunctionModule(lambda x: (x * 255).round() / 255), network, FunctionModule(lambda z: (100 * z).softmax(1))
    module, settings = nn.Sequential(*layers).eval(), {"data": data, "eps": EPS, "precision": "fp32", "quiet": True}
    actual, expected = (robustkit.evaluate(model, **settings) for model in (save(module, data[0]), module))
    assert (actual.robust_accuracy, actual.checks) == (expected.robust_accuracy, expected.checks)

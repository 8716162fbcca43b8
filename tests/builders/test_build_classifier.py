"""The networks that `build_classifier` accepts, and the preprocessing that it chooses."""

import copy
import json
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.builders.models import build_classifier
from robustkit.config.runs import resolve_model_name
from robustkit.config.schema import Config
from robustkit.data.decoding import ResizeCrop
from robustkit.data.in_memory import create_tensor_dataset
from robustkit.models.classifier import ModelSpec
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, FunctionModule, save_image_directory

IMAGES, LABELS = toy_images(12)


def create_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.Flatten(), nn.Linear(36, 3))


def wrap_module(module, *, for_training=False):
    return build_classifier(Config(), create_tensor_dataset(IMAGES, LABELS), module, for_training=for_training)[0]


def build_for_directory(data, *, for_training=False, resumed_spec=None, **settings):
    dataset = open_dataset(str(data))
    return build_classifier(Config(**settings), dataset, for_training=for_training, resumed_spec=resumed_spec)[0]


def save_images(side, names="abc"):
    return save_image_directory(Path("images"), *toy_images(12, (3, side, side)), names)


@pytest.mark.parametrize(
    "pack_logits",
    [
        lambda logits: {"auxiliary": -logits, "logits": logits},
        lambda logits: {"out": logits},
        lambda logits: (logits, None),
        lambda logits: (logits.repeat(1, 2), logits),
        lambda logits: [logits[:, :2], logits, logits[..., None]],
    ],
)
def test_logits_are_selected_from_structured_output(pack_logits):
    model = wrap_module(nn.Sequential(network := create_network(), FunctionModule(pack_logits)))
    assert torch.equal(model(IMAGES), network(IMAGES))
    assert "width 3 is the logits" in model.notes[0]


def test_auxiliary_outputs_are_ignored_in_training_and_ambiguous_in_evaluation():
    head = FunctionModule(lambda logits: (logits, -logits) if head.training else logits)
    model = wrap_module(nn.Sequential(network := create_network(), head), for_training=True)
    assert torch.equal(model.train()(IMAGES), network(IMAGES))
    with pytest.raises(UserError, match="several entries"):
        wrap_module(nn.Sequential(network, FunctionModule(lambda logits: (logits, -logits))))


def test_second_forward_argument_is_named():
    with pytest.raises(UserError, match="input2"):
        wrap_module(nn.Bilinear(2, 2, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precision_is_evaluated_on_a_float32_copy(dtype):
    network = create_network().to(dtype)
    assert torch.equal(wrap_module(network)(IMAGES), copy.deepcopy(network).float()(IMAGES))
    assert network[0].weight.dtype == dtype


@pytest.mark.slow
def test_exported_module_is_evaluated_like_its_original():
    network, settings = create_network().eval(), {"data": (IMAGES, LABELS), "eps": 0.01, "quiet": True}
    program = torch.export.export(network, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    actual = robustkit.evaluate(program.module(), **settings)
    assert actual.per_image == robustkit.evaluate(network, **settings).per_image
    with pytest.raises(UserError, match="dynamic_shapes"):
        wrap_module(torch.export.export(network, (IMAGES[:2],)).module())


def test_load_into_module_with_plugin_modules_reproduces_logits():
    network, settings = create_network(), QUICK_SETTINGS | {"data": toy_images(40), "pgd": {"steps": 1}}
    training_result = robustkit.train(model=network, plugins="at,dfm", dfm={"test_masks": "mean"}, **settings)
    expected = training_result.model(IMAGES)
    torch.testing.assert_close(robustkit.load(training_result, backbone=network)(IMAGES), expected)
    assert torch.equal(training_result.model(IMAGES), expected)
    (plain_network := create_network()).load_state_dict(network.state_dict())
    torch.testing.assert_close(wrap_module(network, for_training=True)(IMAGES), plain_network(IMAGES))


def test_majority_size_is_kept_unless_a_resumed_run_had_another():
    data = save_images(16)
    save_image_directory(data, torch.rand(1, 3, 17, 16), [0])
    model = build_for_directory(data, for_training=True)
    assert model.spec.image_shape == (3, 16, 16)
    assert "16×16" in model.notes[0]
    resumed_spec = ModelSpec("small_cnn", ("a", "b", "c"), (3, 64, 64))
    assert build_for_directory(data, for_training=True, resumed_spec=resumed_spec).spec.image_shape == (3, 64, 64)


def test_own_weights_supply_classes_and_preprocessing():
    training_result = robustkit.train(data=save_images(16, "xyz"), model="lenet", **QUICK_SETTINGS | {"epochs": 0})
    other_data = save_image_directory(Path("other"), torch.rand(2, 3, 20, 20), [0, 1], "yz")
    for weights in (robustkit.export(training_result, "model.safetensors"), training_result.run / "best.safetensors"):
        model = build_for_directory(other_data, model="lenet", weights=str(weights))
        assert model.spec == training_result.model.spec
        torch.testing.assert_close(model.eval()(IMAGES), training_result.model(IMAGES))


def test_model_file_name_becomes_absolute():
    Path("network.bin").touch()
    assert resolve_model_name("network.bin") == str(Path("network.bin").resolve())


@pytest.fixture
def hub_config(monkeypatch):
    """Serve the returned dict as the config.json of every hub model, with random weights."""
    preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.75, "interpolation": "bilinear", "crop_mode": "squash"}
    config = {
        "architecture": "test_resnet",
        "num_classes": 3,
        "label_names": ["c", "a", "b"],
        "pretrained_cfg": preprocessing | {"classifier": "fc"},
    }

    def write_config(*_arguments, **_keywords):
        (path := Path("config.json")).write_text(json.dumps(config))
        return path

    create_model = timm.create_model
    monkeypatch.setattr(timm.models._hub, "download_from_hf", write_config)
    monkeypatch.setattr(timm, "create_model", lambda name, _pretrained, **options: create_model(name, **options))
    return config


def test_hub_model_supplies_classes_and_preprocessing(hub_config):
    spec = build_for_directory(save_images(32), model="hf-hub:org/name", pretrained=True).spec
    assert spec.classes == ("c", "a", "b")
    assert (spec.crop, spec.interpolation, spec.crop_mode, spec.always_crop) == (0.75, "bilinear", "squash", True)
    assert spec.resize_crop == ResizeCrop((3, 32, 32), 0.75, "bilinear", "squash", True)
    assert ModelSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


def test_pretrained_weights_without_head_can_only_be_fine_tuned(hub_config):
    hub_config.update(num_classes=0, label_names=None)
    settings = {"data": save_images(32), "model": "hf-hub:org/name", "pretrained": True}
    with pytest.raises(UserError, match="head or other layers untrained"):
        build_for_directory(**settings)
    spec = build_for_directory(for_training=True, **settings).spec
    assert (spec.classes, spec.crop) == (("a", "b", "c"), 1.0)

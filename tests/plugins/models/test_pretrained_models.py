"""Models of transformers, torchvision and the hub, against each library's own preprocessing and network."""

import json
import math
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import robustkit
from benchmarks import pretrained
from robustkit import UserError
from robustkit.builders.model_definitions import resolve_model
from robustkit.data.imagenet import get_imagenet_ids
from robustkit.evaluation.inputs import load_model_and_samples
from robustkit.evaluation.request import resolve_eval_config
from robustkit.hooks.sources import ModelSource, SourceRegistry
from robustkit.training.request import resolve_train_config
from robustkit_models.cropping import compute_crop_fraction
from tests.helpers import QUICK_SETTINGS, save_image_directory
from tests.plugins.models.model_files import save_transformers_model


def save_photos(names="abc", image_count=6):
    """Write smooth images whose crop has an offset that rounds differently in transformers and torchvision."""
    images = torch.nn.functional.interpolate(torch.rand(image_count, 3, 5, 5), (36, 47), mode="bilinear")
    return save_image_directory(Path("photos"), images, torch.arange(image_count) % len(names), names)


def load_inputs(model, data):
    config = resolve_eval_config({"model": model, "data": data}, None)
    classifier, samples = load_model_and_samples(config, None, None, None, trust_code=False)
    _, (images, labels) = next(samples.iterate_chunks(100, torch.device("cpu")))
    return classifier.eval(), images, labels, [data / image_id for image_id in samples.ids]


@given(st.integers(1, 1024), st.integers(0, 200))
def test_crop_fraction_restores_the_resize_size(crop_size, margin):
    assert math.floor(crop_size / compute_crop_fraction(crop_size, crop_size + margin)) == crop_size + margin


@pytest.mark.parametrize(
    ("model", "source", "is_pretrained_in_training"),
    [
        ("microsoft/resnet-50", "transformers", True),
        ("timm/resnet50.a1_in1k", "timm", True),
        ("hf-hub:org/name", "timm", True),
        ("resnet50.a1_in1k", "timm", False),
        ("torchvision:resnet18", "torchvision", False),
        ("torchvision:resnet18.IMAGENET1K_V1", "torchvision", True),
    ],
)
def test_name_selects_source_and_pretrained_weights(model, source, is_pretrained_in_training):
    assert SourceRegistry(ModelSource).find_source(model) == source
    assert resolve_eval_config({"model": model}, None).pretrained
    assert resolve_train_config({"model": model}, None, None, None).pretrained == is_pretrained_in_training
    for settings in ({"pretrained": False}, {"weights": "weights.pt"}):
        assert not resolve_train_config({"model": model, **settings}, None, None, None).pretrained


def test_misspelt_local_path_is_not_a_repository():
    Path("runs").mkdir()
    for value in ("runs/typo", "checkpoints/last.ckpt", "./absent", "a/b/c"):
        assert SourceRegistry(ModelSource).find_source(value) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor_class", "options"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 16}}),
        ("ViTImageProcessor", {"size": {"height": 16, "width": 24}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}),
        ("DeiTImageProcessor", {"size": {"height": 20, "width": 20}, "crop_size": {"height": 16, "width": 16}}),
        ("ViTImageProcessor", {"size": {"height": 16, "width": 16}, "do_normalize": False, "do_rescale": False}),
    ],
)
def test_transformers_directory_supplies_preprocessing_and_classes(processor_class, options):
    import transformers

    processor = getattr(transformers, processor_class)(**options)
    model, images, labels, paths = load_inputs(path := save_transformers_model(processor=processor), save_photos())
    inputs = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"].float()
    assert ((model.normalize(images) - inputs) * model.normalize.std).abs().max() < 1.01 / 255
    network = transformers.AutoModelForImageClassification.from_pretrained(path)
    assert torch.equal(model(images), network(model.normalize(images)).logits)
    assert [network.config.id2label[int(label)] for label in labels] == [path.parent.name for path in paths]


@pytest.mark.slow
def test_unsupported_transformers_models_are_rejected():
    import transformers

    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16})
    with pytest.raises(UserError, match="cannot reproduce the MobileViTImageProcessor"):
        resolve_model(save_transformers_model(processor=processor))
    config_path = Path(save_transformers_model(), "config.json")
    config_path.write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}))
    with pytest.raises(UserError, match="--trust-code"):
        resolve_model(str(config_path.parent))


@pytest.mark.slow
def test_transformers_model_is_fine_tuned_reloaded_and_exported():
    model, data = save_transformers_model(), save_photos("xy", 40)
    result = robustkit.train(model=model, data=data, **QUICK_SETTINGS | {"pgd.steps": 1})
    assert result.model.spec.classes == ("x", "y")
    stem_weights = [
        next(network.parameters()) for network in (result.model, resolve_model(model, True).create((3, 16, 16), 3))
    ]
    torch.testing.assert_close(*stem_weights, atol=0.01, rtol=0)
    assert torch.equal(robustkit.load(result)(images := torch.rand(2, 3, 16, 16)), result.model(images))
    assert all(robustkit.export(result, name).exists() for name in ("model.safetensors", "model.pt2", "model.onnx"))


@pytest.fixture
def torchvision_weights(monkeypatch):
    """Serve random weights in place of the download of SqueezeNet's."""
    network = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda *_, **__: network.state_dict())
    return network


def test_torchvision_name_supplies_preprocessing_and_classes(torchvision_weights):
    wordnet_ids = ["n02012849", "n03126707"]  # Both are named "crane".
    model, images, labels, paths = load_inputs("torchvision:squeezenet1_1", save_photos(wordnet_ids, 2))
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    inputs = torch.stack([transform(Image.open(path)) for path in paths])
    torch.testing.assert_close(model(images), torchvision_weights(inputs))
    assert [get_imagenet_ids()[label] for label in labels] == [path.parent.name for path in paths]
    assert model.spec.classes[1] == "goldfish"


def test_torchvision_head_is_replaced_for_other_classes(torchvision_weights):
    network = resolve_model("torchvision:squeezenet1_1", pretrained=True).create((3, 224, 224), 3)
    assert len(network.classifier[1].weight) == 3
    torch.testing.assert_close(network.features.state_dict(), torchvision_weights.features.state_dict())


@pytest.mark.slow
def test_torchvision_heads_have_a_row_per_class():
    for name in torchvision.models.list_models(torchvision.models):
        definition = resolve_model(f"torchvision:{name}")
        if not name.startswith(("regnet", "maxvit")):  # They read tensors in their constructors.
            with torch.device("meta"):
                network = definition.create((3, definition.size, definition.size), 7)
            assert len(network.get_submodule(definition.head).weight) == 7, name


@pytest.mark.slow
@pytest.mark.parametrize("name", pretrained.MODELS)
def test_hub_model_agrees_with_its_library(shared, name):
    try:
        huggingface_hub.hf_hub_download(name.removeprefix("hf-hub:"), "config.json")
    except OSError:
        pytest.skip("The hub is not reachable")
    result = pretrained.compare_with_library(name, shared / "data/imagenet-sample", limit=6)
    assert (result["image_count"], result["label_agreement"], result["prediction_agreement"]) == (6, 1, 1)
    assert result["pixel_error"] <= 2
    assert result["accuracy"] > 0.5

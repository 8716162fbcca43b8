"""The conformance checks accept the first-party sources, and each rejects a defective one."""

import io
import itertools
import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from torch import nn

from robustkit import DataSource, ModelDefinition, ModelSource, UserError, hookimpl
from robustkit.data import DatasetSplits, ImageSet, TensorImageStore
from robustkit.hooks.catalog import describe_installed_sources
from robustkit.runtime.user_code import Consent, use_consent
from robustkit.testing import assert_conforms, check_plugin, toy_images
from tests.helpers import FunctionModule, convert_to_uint8, save_image_directory, save_npz
from tests.plugins.data.idx_files import save_idx_split
from tests.plugins.models.model_files import save_program, save_torchscript, save_transformers_model
from tests.plugins.models.test_onnx_models import save_linear_model

IMAGES, LABELS = toy_images(12)


def write_parquet(path, seed=0):
    images, labels = toy_images(12, seed=seed)
    rows = []
    for pixels in convert_to_uint8(images):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
        rows.append({"bytes": buffer.getvalue(), "path": None})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b", "c"]}}}})}
    pq.write_table(pa.table({"img": rows, "label": labels.numpy()}, metadata=metadata), path)
    return path


def write_label_table(directory):
    paths = sorted(save_image_directory(directory, IMAGES, LABELS).glob("*/*.png"))
    rows = [f"{path.relative_to(directory)},{path.parent.name}" for path in paths]
    (directory / "labels.csv").write_text("\n".join(["file,label", *rows]))
    return directory / "labels.csv"


def mock_hub(directory, monkeypatch):
    """Serve a train and a test split. Unlike the mock of the hub's tests, it works in any working directory."""

    def snapshot_download(repository, *, repo_type, allow_patterns):
        assert (repository, repo_type) == ("org/name", "dataset")
        files = ["train.parquet", "test.parquet"]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            if not (directory / file).exists():
                write_parquet(directory / file, seed=files.index(file))
        return str(directory)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return "hf:org/name"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(source["name"], marks=[pytest.mark.slow] * (source["name"] in ("torchvision", "transformers")))
        for source in describe_installed_sources()
    ],
)
def test_first_party_sources_conform(name, tmp_path, monkeypatch):
    example_factories = {
        "digits": lambda: "digits",
        "directory": lambda: save_image_directory(tmp_path / "images", IMAGES, LABELS),
        "hub": lambda: mock_hub(tmp_path, monkeypatch),
        "idx": lambda: save_idx_split(tmp_path / "idx", "train", convert_to_uint8(IMAGES), LABELS),
        "label-table": lambda: write_label_table(tmp_path),
        "npz": lambda: save_npz(tmp_path / "data.npz", IMAGES, LABELS),
        "parquet": lambda: write_parquet(tmp_path / "data.parquet"),
        "built-in": lambda: "lenet",
        "timm": lambda: "test_resnet",
        "onnx": save_linear_model,
        "pt2": lambda: save_program(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), IMAGES),
        "torchscript": lambda: save_torchscript(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), IMAGES),
        "torchvision": lambda: "torchvision:shufflenet_v2_x0_5",
        "transformers": save_transformers_model,
    }
    with use_consent(Consent(trust_code=name == "torchscript")):
        assert_conforms(name, example=example_factories[name]())


class FileFormat:
    """Recognises `.toy` files, and the values for which `recognizes_extra_value` is true."""

    def recognizes_extra_value(self, value):
        return False

    def recognizes(self, value):
        return (value.endswith(".toy") and Path(value).is_file()) or self.recognizes_extra_value(value)

    def resolve_name(self, value):
        return str(Path(value).absolute())

    def create_example(self, directory):
        (path := directory / "sample.toy").touch()
        return str(path)


class ToyData(FileFormat, DataSource):
    def create_images(self):
        return ImageSet.from_store(TensorImageStore(IMAGES), LABELS.numpy(), [str(index) for index in range(12)])

    def create_splits(self, preferred_splits):
        return {"train": self.create_images()}

    @hookimpl
    def data_source(self, data, preferred_splits):
        return DatasetSplits(self.resolve_name(data), ("a", "b", "c"), self.create_splits(preferred_splits))


class ToyModel(FileFormat, ModelSource):
    def create_network(self, image_shape, output_count):
        return nn.Sequential(nn.Flatten(), nn.Linear(192, output_count))

    def get_fingerprint(self):
        return "constant"

    @hookimpl
    def model_source(self, model):
        fields = {"image_shape": (3, 8, 8), "classes": ("a", "b", "c"), "fingerprint": self.get_fingerprint()}
        return ModelDefinition(self.resolve_name(model), self.create_network, **fields)


def list_failures(source_class, **overrides):
    """Return the checks that `source_class` fails if `overrides` replace its methods."""
    source = source_class()
    vars(source).update(overrides)
    return [check["name"] for check in check_plugin(source) if not check["passed"]]


def replace_image_fields(**factories):
    return {
        "create_images": lambda: replace(
            ToyData().create_images(), **{field_name: create_value() for field_name, create_value in factories.items()}
        )
    }


def create_requested_splits(preferred_splits):
    images = ToyData().create_images()
    splits = {"train": images.select_subset(np.arange(6)), "test": images.select_subset(np.arange(6, 12))}
    return {"test": splits["test"]} if preferred_splits else splits


def create_unseeded_network(image_shape, output_count):
    network = ToyModel().create_network(image_shape, output_count)
    (generator := torch.Generator()).seed()
    nn.init.normal_(network[1].weight, std=0.1, generator=generator)
    return network


def create_network_with_unsaved_state(image_shape, output_count):
    scale = torch.rand(())  # Not a parameter or a buffer, so it is missing from the state dict.
    return nn.Sequential(
        ToyModel().create_network(image_shape, output_count), FunctionModule(lambda inputs: inputs * scale)
    )


@pytest.mark.parametrize("source_class", [ToyData, ToyModel])
@pytest.mark.parametrize(
    ("overrides", "expected_failures"),
    [
        ({}, []),
        ({"recognizes_extra_value": lambda value: value.startswith("unrelated-scheme:")}, ["recognition"]),
        ({"recognizes_extra_value": lambda value: Path(value).name == "unrelated-directory"}, ["recognition"]),
        ({"recognizes_extra_value": lambda value: value.endswith(".npz") or value == "lenet"}, ["exclusivity"]),
        ({"resolve_name": lambda value: value}, ["reopening"]),
    ],
    ids=["valid", "unrelated scheme", "unrelated directory", "value of another source", "relative name"],
)
def test_common_defect_fails_only_expected_check(source_class, overrides, expected_failures):
    assert list_failures(source_class, **overrides) == expected_failures


@pytest.mark.parametrize(
    ("overrides", "expected_failure"),
    [
        (replace_image_fields(labels=lambda: LABELS.numpy() + 1), "labels"),
        (replace_image_fields(labels=lambda: LABELS.numpy()[1:]), "labels"),
        ({"create_splits": lambda _: {"dev": ToyData().create_images()}}, "labels"),
        (replace_image_fields(ids=lambda: np.array(list("abcabcabcabc"), dtype=object)), "ids"),
        (replace_image_fields(store=lambda: TensorImageStore(IMAGES * 255)), "decoding"),
        (replace_image_fields(labels=lambda: np.random.permutation(LABELS.numpy())), "stability"),
        (replace_image_fields(store=lambda: TensorImageStore(torch.rand_like(IMAGES))), "stability"),
        ({"create_splits": create_requested_splits}, "partial_splits"),
    ],
)
def test_defective_data_source_fails_only_expected_check(overrides, expected_failure):
    assert list_failures(ToyData, **overrides) == [expected_failure]


@pytest.mark.parametrize(
    ("overrides", "expected_failures"),
    [
        ({"create_network": lambda shape, _: ToyModel().create_network(shape, 4)}, ["logits", "save_and_load"]),
        ({"create_network": create_unseeded_network}, ["seeding"]),
        ({"get_fingerprint": map(str, itertools.count()).__next__}, ["seeding", "reopening"]),
        ({"create_network": create_network_with_unsaved_state}, ["save_and_load"]),
    ],
)
def test_defective_model_source_fails_only_expected_checks(overrides, expected_failures):
    assert list_failures(ToyModel, **overrides) == expected_failures


def test_example_of_another_source_fails_recognition(run_cli, npz):
    command_result = run_cli("plugins", "check", "parquet", "--set", f"example={npz}", "--json")
    assert command_result.code == 1
    assert json.loads(command_result.out)[0]["message"].endswith("must be 'parquet'; got 'npz'.")


def test_missing_example_raises_user_error():
    with pytest.raises(UserError, match="example=VALUE"):
        list_failures(ToyData, create_example=lambda directory: None)


def test_unknown_setting_raises_user_error():
    with pytest.raises(UserError, match="got exmaple"):
        check_plugin(ToyData(), exmaple="a.toy")


def test_checks_restore_working_directory_and_leave_no_files(tmp_path):
    assert_conforms(ToyModel())
    assert (Path.cwd(), list(tmp_path.iterdir())) == (tmp_path, [])

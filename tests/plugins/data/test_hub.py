"""Hub downloads, against a mock of the client."""

import shutil
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.utils import filter_repo_objects

import robustkit
from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.testing import toy_images
from tests.data.samples import IMAGES, LABELS
from tests.helpers import QUICK_SETTINGS
from tests.plugins.data.parquet_files import create_table, save_parquet

EVALUATION_SPLITS = ("test", "validation")


@pytest.fixture
def list_downloads(monkeypatch):
    """Serve the directory `remote` as the repository org/name, and return a function that lists the local cache."""

    def download_snapshot(repository, *, repo_type, allow_patterns):
        assert (repository, repo_type) == ("org/name", "dataset")
        names = [file.relative_to("remote").as_posix() for file in Path("remote").rglob("*.parquet")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            if not Path("cache", name).exists():
                Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path("remote", name), Path("cache", name))
        return str(Path("cache").absolute())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return lambda: sorted(file.stem for file in Path("cache").rglob("*.parquet"))


def publish_splits(*splits, unlabelled=()):
    for seed, split in enumerate(splits):
        images, labels = toy_images(20 + seed, seed=seed)
        save_parquet(Path(f"remote/data/{split}.parquet"), images, labels * 0 - 1 if split in unlabelled else labels)


@pytest.mark.parametrize(("name", "repository"), [("cifar10", "uoft-cs/cifar10"), ("hf:some/set", "some/set")])
def test_name_resolves_to_hub_repository(tmp_path, monkeypatch, name, repository):
    for split, rows in (("train", slice(20)), ("test", slice(20, 30))):
        save_parquet(tmp_path / repository / f"plain_text/{split}-00000-of-00001.parquet", IMAGES[rows], LABELS[rows])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo_id, **_: tmp_path / repo_id)
    dataset = open_dataset(name)
    assert (dataset.name, dataset.classes) == (name, ("a", "b", "c"))
    assert {split: len(images) for split, images in dataset.splits.items()} == {"train": 20, "test": 10}


@pytest.mark.parametrize(
    ("splits", "unlabelled", "expected_downloads", "expected_splits"),
    [
        (["train", "valid", "Test"], [], ["Test"], ["test"]),
        (["train", "valid", "test"], ["test"], ["test", "valid"], ["validation"]),
        (["train", "test", "extra"], ["test"], ["test", "train"], ["train"]),
        (["part0", "part1"], [], ["part0", "part1"], ["train"]),
    ],
)
def test_download_stops_at_first_labelled_split(
    list_downloads, splits, unlabelled, expected_downloads, expected_splits
):
    publish_splits(*splits, unlabelled=unlabelled)
    assert list(open_dataset("hf:org/name", EVALUATION_SPLITS).splits) == expected_splits
    assert list_downloads() == expected_downloads


def test_classes_without_metadata_are_inferred_from_all_splits(list_downloads):
    Path("remote").mkdir()
    image_column = create_table(IMAGES, LABELS)["img"][:2]
    for split, labels in (("train", ["ant", "bee"]), ("test", ["bee", "bee"])):
        pq.write_table(pa.table({"img": image_column, "label": labels}), f"remote/{split}.parquet")
    assert open_dataset("hf:org/name", EVALUATION_SPLITS).classes == ("ant", "bee")


@pytest.mark.parametrize(("splits", "expected_count"), [(["train", "test"], 21), (["test"], 4)])
def test_run_evaluation_downloads_only_test_split(list_downloads, splits, expected_count):
    publish_splits(*splits)
    run = robustkit.train(data="hf:org/name", plugins="natural", **QUICK_SETTINGS).run
    shutil.rmtree("cache")
    assert robustkit.evaluate(run, eps=0, attacks="fgsm", quiet=True).samples == expected_count
    assert list_downloads() == ["test"]


@pytest.mark.parametrize("name", ["hf:org/name", "hf:org/name/data"])
def test_trailing_slash_is_ignored(list_downloads, name):
    publish_splits("train", "test")
    dataset = open_dataset(f"{name}/")
    assert (dataset.name, list_downloads(), len(dataset.splits["train"])) == (name, ["test", "train"], 20)


@pytest.mark.parametrize("name", ["hf:", "hf:/", "hf:org/name/.."])
def test_malformed_hub_name_is_rejected(list_downloads, name):
    with pytest.raises(UserError, match="hf:org/name"):
        open_dataset(name)

"""The classes and splits of parquet and npz files."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data.classes import infer_output_classes, map_classes_to_outputs
from tests.plugins.data.parquet_files import encode_png

PNG = encode_png(np.zeros((2, 2), np.uint8))


def save_labels(name, labels=(0, 1), class_names=None):
    path = Path("root", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, images=np.zeros((len(labels), 2, 2), np.uint8), labels=labels)
    else:
        features = {"label": {"names": class_names}} if class_names else {}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.table({"image": [PNG] * len(labels), "label": labels}, metadata=metadata), path)
    return str(path)


def list_class_names(dataset, split):
    return [dataset.classes[label] for label in dataset.splits[split].labels]


def compute_output_labels(dataset, output_count):
    output_indices = map_classes_to_outputs(dataset, infer_output_classes(dataset, output_count))
    return output_indices[dataset.splits["train"].labels].tolist()


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
@pytest.mark.parametrize("labels", [[2, 1], [0, 99_999]])
def test_unused_indices_are_not_classes_and_labels_keep_their_outputs(name, labels):
    dataset = open_dataset(save_labels(name, labels))
    assert dataset.classes == tuple(map(str, sorted(labels)))
    assert compute_output_labels(dataset, max(labels) + 1) == labels


def test_labels_from_1_fit_a_model_with_one_output_per_class():
    assert compute_output_labels(open_dataset(save_labels("a.parquet", [3, 1, 2])), 3) == [2, 0, 1]


def test_decimal_text_labels_are_indices():
    assert compute_output_labels(open_dataset(save_labels("a.parquet", list(map(str, range(12))))), 12) == [*range(12)]


@pytest.mark.parametrize(
    ("labels", "class_names"), [(["a", "", "b", " "], None), (["a", None, "b", None], None), ([0, -1, 1, None], "ab")]
)
def test_unlabelled_rows_are_skipped_and_counted(labels, class_names):
    dataset = open_dataset(save_labels("a.parquet", labels, class_names and list(class_names)))
    assert (dataset.classes, dataset.splits["train"].rows.tolist()) == (("a", "b"), [0, 2])
    assert dataset.notes == ("Skipped rows without a label: 2 in train.",)


def test_negative_label_without_class_names_is_rejected():
    with pytest.raises(UserError, match="got -1"):
        open_dataset(save_labels("a.parquet", [-1, 0, 1]))


def test_class_lists_in_different_orders_match_by_name():
    save_labels("train-0.parquet", [0, 1], ["cat", "dog"])
    save_labels("train-1.parquet", [0, 1], ["bird", "cat"])
    save_labels("test.parquet", [0, 1], ["dog", "cat"])
    dataset = open_dataset("root")
    assert dataset.classes == ("cat", "dog", "bird")
    assert list_class_names(dataset, "train") == ["cat", "dog", "bird", "cat"]
    assert list_class_names(dataset, "test") == ["dog", "cat"]


@pytest.mark.parametrize("other_split", ["test_corrupted", "train_noisy", "test2", "extra"])
def test_other_hub_splits_are_skipped_and_counted(other_split):
    for split in ("train", "test", other_split):
        save_labels(f"data/{split}-00000-of-00001-0a1b2c.parquet")
    dataset = open_dataset("root")
    assert {split: len(images) for split, images in dataset.splits.items()} == {"train": 2, "test": 2}
    assert f"1 in data/{other_split}-00000" in dataset.notes[0]


def test_prefixed_shards_form_splits():
    for name in ("mnist_train_part1", "mnist_train_part2", "mnist_eval"):
        save_labels(f"{name}.parquet")
    assert {split: len(images) for split, images in open_dataset("root").splits.items()} == {
        "train": 4,
        "validation": 2,
    }


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("part2", "part2.parquet names no split"), ("test_corrupted", "test_corrupted, train")],
)
def test_file_with_unclear_split_is_rejected(name, expected_message):
    save_labels("train.parquet")
    save_labels(f"{name}.parquet")
    with pytest.raises(UserError, match=expected_message):
        open_dataset("root")


@pytest.mark.parametrize("name", ["test.parquet", "test.npz"])
def test_link_to_blob_without_suffix_opens_and_reopens(name):
    link = Path(save_labels(name))
    link.symlink_to(link.rename("0a1b2c").absolute())
    assert open_dataset(open_dataset(str(link)).name).classes == ("0", "1")

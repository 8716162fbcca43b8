"""Splitting a data set, and limiting the size of a split."""

import json

from hypothesis import given
from hypothesis import strategies as st

from robustkit.builders.data import open_dataset
from robustkit.data import create_tensor_dataset
from robustkit.data.splits import split_dataset
from robustkit.testing import toy_images
from tests.data.samples import IMAGES, LABELS
from tests.helpers import ROOT, save_image_directory


@given(st.integers(6, 200), st.integers(2, 5), st.integers(0, 9))
def test_splits_partition_dataset(image_count, class_count, seed):
    splits = split_dataset(create_tensor_dataset(*toy_images(image_count, (1, 2, 2), class_count)), seed)
    image_sets = [splits.train, splits.validation, splits.test]
    assert sorted(row for image_set in image_sets for row in image_set.rows) == list(range(image_count))
    assert all(image_sets)


def test_validation_split_replaces_missing_test_split(tmp_path):
    save_image_directory(tmp_path / "train", IMAGES[:24], LABELS[:24])
    save_image_directory(tmp_path / "val", IMAGES[24:], LABELS[24:])
    splits = split_dataset(open_dataset(str(tmp_path)), 0)
    assert all(image_id.startswith("val/") for image_id in splits.test.ids)
    assert all(image_id.startswith("train/") for image_id in splits.validation.ids)


def test_limit_samples_evenly_from_images_grouped_by_class(tmp_path):
    image_set = open_dataset(str(save_image_directory(tmp_path, IMAGES, LABELS))).splits["train"]
    assert image_set.limit_size(6).labels.tolist() == [0, 0, 1, 1, 2, 2]


def test_limit_selects_first_images_of_interleaved_classes():
    assert create_tensor_dataset(IMAGES, LABELS).splits["train"].limit_size(4).rows.tolist() == [0, 1, 2, 3]


def test_digits_keep_the_split_and_order_of_format_1():
    (split_file,) = ROOT.glob("tests/stored/format-1/trainings/*/split.json")
    splits = split_dataset(open_dataset("digits"), 0)
    assert splits.held_out == json.loads(split_file.read_text())
    assert splits.train.rows.tolist() == sorted(splits.train.rows)

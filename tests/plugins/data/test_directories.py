"""Image directories."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

import robustkit
from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data.splits import split_dataset
from robustkit.testing import toy_images
from tests.data.samples import IMAGES, LABELS, read_sorted_samples
from tests.helpers import QUICK_SETTINGS, save_image_directory

RGB_IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8))


def test_classes_match_by_name_across_links_and_unicode_forms(tmp_path):
    class_names = ["10", "9", "café"]
    decomposed_names = [unicodedata.normalize("NFD", name) for name in class_names]
    save_image_directory(tmp_path / "set/train", *toy_images(60), class_names)
    save_image_directory(tmp_path / "link_targets", *toy_images(12, seed=1), decomposed_names)
    (tmp_path / "set/test").mkdir()
    for directory in sorted((tmp_path / "link_targets").iterdir())[1:]:  # The test split lacks the first class.
        (tmp_path / "set/test" / directory.name).symlink_to(directory)
    (tmp_path / "set/train/9/loop").symlink_to(tmp_path / "set/train")
    RGB_IMAGE.save(tmp_path / "set/train/9/other size.WEBP")
    overrides = {"epochs": 4, "batch_size": 8, "lr": 0.01, "augment": "none", "size": 16, "test_images": 99}
    training_result = robustkit.train(data="set", plugins="natural", **QUICK_SETTINGS | overrides)
    assert training_result.model.spec.classes == tuple(class_names)
    assert (training_result.evaluation.samples, training_result.evaluation.clean_accuracy) == (8, 1)
    evaluation = robustkit.evaluate(training_result, "set/test", eps=0, quiet=True)
    assert (list(evaluation.per_class), evaluation.clean_accuracy) == (["9", "café"], 1)


def test_decimal_class_names_sort_numerically(tmp_path):
    save_image_directory(tmp_path, *toy_images(6), ["10", "9", "2"])
    assert open_dataset(str(tmp_path)).classes == ("2", "9", "10")


def test_dangling_link_error_names_link_and_target(tmp_path):
    (save_image_directory(tmp_path, *toy_images(6)) / "d").symlink_to("unmounted")
    with pytest.raises(UserError, match="d is a link to unmounted"):
        open_dataset(str(tmp_path))


def test_hidden_and_non_image_files_are_skipped(tmp_path):
    save_image_directory(tmp_path, IMAGES, LABELS)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for relative_path in (".DS_Store", "a/._0.png", "a/Thumbs.db", ".ipynb_checkpoints/x.png"):
        (tmp_path / relative_path).write_text("not an image")
    assert len(read_sorted_samples(open_dataset(str(tmp_path)).splits["train"])) == 30


def test_corrupt_image_error_names_file(tmp_path):
    (save_image_directory(tmp_path, IMAGES, LABELS) / "b/corrupt.JPG").write_text("<html>")
    with pytest.raises(UserError, match=r"corrupt\.JPG"):
        read_sorted_samples(open_dataset(str(tmp_path)).splits["train"])


def test_tiny_imagenet_labels_are_read_from_annotations(tmp_path):
    for stem in (
        "train/n02/images/a",
        "train/n02/images/b",
        "train/n01/images/c",
        "train/n01/images/d",
        "val/images/v0",
        "val/images/v1",
        "test/images/t",
    ):
        (tmp_path / stem).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 64).save(tmp_path / f"{stem}.JPEG")
    (tmp_path / "val/val_annotations.txt").write_bytes(b"v0.JPEG\tn02\t0\t0\t9\t9\r\nv1.JPEG\tn01\t0\t0\t9\t9\r\n")
    dataset = open_dataset(str(tmp_path))
    test_set = split_dataset(dataset, 0).test
    assert dataset.classes == ("n01", "n02")
    assert dict(zip(test_set.ids, test_set.labels, strict=True)) == {"val/images/v0.JPEG": 1, "val/images/v1.JPEG": 0}

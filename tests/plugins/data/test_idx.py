"""IDX files."""

from pathlib import Path

import numpy as np
import pytest
import torch

from robustkit import UserError
from robustkit.builders.data import open_dataset
from tests.plugins.data.idx_files import save_idx, save_idx_split

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 5), dtype=np.uint8)
LABELS = [2, 0, 1, 1, 0, 2]
ROOT = Path("root")
IMAGES_FILE = ROOT / "t10k-images-idx3-ubyte"


def test_pixels_equal_those_of_torchvision():
    from torchvision.datasets.mnist import read_image_file

    images = open_dataset(str(save_idx_split(ROOT, "t10k", PIXELS, LABELS))).splits["test"]
    assert torch.equal(images.store.pixels[:, 0], read_image_file(str(IMAGES_FILE)))
    assert images.labels.tolist() == LABELS


def test_mnist_equals_its_npz_copy(shared):
    actual = open_dataset(str(shared / "mnist")).splits["test"]
    expected = open_dataset(str(shared / "mnist" / "test.npz")).splits["train"]
    assert torch.equal(actual.store.pixels, expected.store.pixels)
    assert np.array_equal(actual.labels, expected.labels)


def test_torchvision_layout_with_gzipped_copies_has_each_split_once():
    for suffix in ("", ".gz"):
        save_idx_split(ROOT / "raw", "train", PIXELS[:4], LABELS[:4], suffix)
    save_idx_split(ROOT / "raw", "t10k", PIXELS[4:], LABELS[4:], ".gz")
    assert {split: len(images) for split, images in open_dataset("root").splits.items()} == {"train": 4, "test": 2}


def test_several_data_sets_are_rejected_unless_one_file_is_passed():
    save_idx_split(ROOT, "emnist-digits-test", PIXELS, LABELS)
    save_idx_split(ROOT, "emnist-letters-test", PIXELS, np.add(LABELS, 1))
    with pytest.raises(UserError, match="pass one of them"):
        open_dataset("root")
    assert open_dataset("root/emnist-letters-test-images-idx3-ubyte").classes == ("1", "2", "3")


def test_labels_are_optional_if_not_needed():
    save_idx_split(ROOT, "t10k", PIXELS, None)
    with pytest.raises(UserError, match="--labels predicted"):
        open_dataset("root")
    assert len(open_dataset("root", needs_labels=False).splits["test"]) == 6


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda content: content[:-1], "fewer values"),
        (lambda content: content + b"\0", "more values"),
        (lambda content: content[:6], "Cannot read"),
        (lambda content: b"<html>", "expected the IDX header"),
        (lambda content: b"\x1f\x8b" + content, "Cannot read"),
        (lambda content: content[:4] + b"\x7f" + content[5:], "would decompress"),
    ],
)
def test_corrupt_file_is_rejected(corrupt, expected_message):
    save_idx_split(ROOT, "t10k", PIXELS, LABELS)
    IMAGES_FILE.write_bytes(corrupt(IMAGES_FILE.read_bytes()))
    with pytest.raises(UserError, match=expected_message):
        open_dataset("root")


def test_other_label_count_is_rejected():
    save_idx(save_idx_split(ROOT, "t10k", PIXELS, None) / "t10k-labels-idx1-ubyte", LABELS[1:])
    with pytest.raises(UserError, match=r"6 images, but .* \(5,\)"):
        open_dataset("root")

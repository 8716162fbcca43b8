"""Which directories become splits and classes, and which files are skipped."""

from pathlib import Path

import numpy as np
import pytest

from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data.selection import select_evaluation_images
from robustkit_data import class_names
from tests.plugins.data.parquet_files import encode_png

PNG = encode_png(np.zeros((2, 2), np.uint8))
CLASSES = {"cat": 1, "dog": 1}
TRAIN = "train/cat train/dog"


def open_layout(layout):
    """Open a tree of the space-separated paths. A path without a suffix is a directory with one image."""
    for index, entry in enumerate(layout.split()):
        path = Path("root", entry if Path(entry).suffix else f"{entry}/image{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"text" if path.suffix in (".csv", ".txt", ".xml", ".dcm") else PNG)
    return open_dataset("root")


def count_images(dataset):
    return {
        split: {
            dataset.classes[label]: image_count
            for label, image_count in enumerate(np.bincount(images.labels))
            if image_count
        }
        for split, images in dataset.splits.items()
    }


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "test/test"),
        ("TrainImages", "TestImages"),
        ("trainset", "holdout"),
        ("archive/pets/Training", "archive/pets/Testing"),
        ("train2017/images", "test2017/images"),
    ],
)
def test_split_directories_are_recognised(train, test):
    dataset = open_layout(f"{train}/cat {train}/dog {test}/cat {test}/dog")
    assert count_images(dataset) == {"train": CLASSES, "test": CLASSES}
    assert all(image_id.startswith(f"{test}/") for image_id in dataset.splits["test"].ids)


@pytest.mark.parametrize(
    ("layout", "expected_counts"),
    [
        (f"{TRAIN} eval/cat", {"train": CLASSES, "validation": {"cat": 1}}),
        (f"{TRAIN} test/Cat test/DOG", {"train": CLASSES, "test": CLASSES}),
        (f"{TRAIN} test/cat/a test/cat/b", {"train": CLASSES, "test": {"cat": 2}}),
        ("cat/train cat/test dog/train dog/test", {"train": CLASSES, "test": CLASSES}),
        ("PetImages/cat PetImages/dog", {"train": CLASSES}),
        ("cat dog/a.tga", {"train": CLASSES}),
        ("car train", {"train": {"car": 1, "train": 1}}),
        ("bullet_train test_tube", {"train": {"bullet_train": 1, "test_tube": 1}}),
        ("train/car train/train test/train", {"train": {"car": 1, "train": 1}, "test": {"train": 1}}),
        ("mask/0.png no_mask/0.png", {"train": {"mask": 1, "no_mask": 1}}),
        ("cat/1/0.png cat/2/0.png cat/3 dog/1 dog/2 dog/3", {"train": {"cat": 3, "dog": 3}}),
    ],
)
def test_every_image_gets_its_split_and_class(layout, expected_counts):
    dataset = open_layout(layout)
    assert count_images(dataset) == expected_counts
    assert set(dataset.classes) == set(expected_counts["train"])
    assert not any(note.startswith("Skipped") for note in dataset.notes)


@pytest.mark.parametrize(
    ("layout", "expected_note"),
    [
        (f"{TRAIN} test/unknown", "1 in test/unknown/"),
        (f"{TRAIN} test/cat test/dog test/unknown", "1 in test/unknown/"),
        (f"{TRAIN} test/test test/test", "2 in test/test/"),
        (f"{TRAIN} test", "1 in test/"),
        (f"{TRAIN} pred", "1 in pred/"),
        (f"{TRAIN} test/cat test/dog test_corrupted/cat", "1 in test_corrupted/cat/"),
        ("cat dog cat/thumbnails", "1 in cat/thumbnails/"),
        ("cat/images cat/masks dog/images dog/masks", "1 in cat/masks/, 1 in dog/masks/"),
        ("cat/a.png cat/a_mask.png cat/a_mask_1.png dog", "2 in cat/"),
        ("cat dog unlabeled", "1 in unlabeled/"),
        ("cat dog cover.png", "1 in ./"),
        ("cat dog annotations/a.xml annotations/b.xml", "2 in *.xml"),
    ],
)
def test_skipped_files_are_counted_and_add_no_class(layout, expected_note):
    dataset = open_layout(layout)
    assert dataset.classes == ("cat", "dog")
    assert all(counts == CLASSES for counts in count_images(dataset).values())
    assert expected_note in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("layout", "expected_message"),
    [
        ("train test labels.csv", "train split .* no class directories"),
        ("train/train test1/test1", "train split .* no class directories"),
        ("train_images test_images train.csv", "train split .* no class directories"),
        ("train/images train/masks test/images test/masks", "annotations, not classes"),
        ("train/images train/labels/a.txt valid/images valid/labels/a.txt", "train split .* no class directories"),
        ("images/train images/val labels/train/a.txt", "train split .* no class directories"),
        (f"{TRAIN} val val.txt", "validation split .* no class directories"),
        (f"{TRAIN} final/cat final/dog", "splits or classes"),
        ("train/steam train/diesel car", "splits or classes"),
        ("cat dog test", "splits or classes"),
        (f"{TRAIN} test_noisy/cat test_noisy/dog", "test_noisy, train"),
        (f"{TRAIN} test/cats test/dog", "'cats' .* no training images"),
        ("train/A+ train/B+ test/A+ test/B-", "'B-' .* no training images"),
        ("north/cat north/dog south/cat south/dog west/cat west/dog", "which directories are the classes"),
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "which directories are the classes"),
        ("color/a color/b color/c gray/a gray/b gray/c", "which directories are the classes"),
        ("cat/0.png cat/small/0.png dog", "small repeats the file names"),
        ("cat dog bird/0.dcm", "bird contains only images without a supported suffix"),
        ("cat dog bird/0.download", "bird contains only images without a supported suffix"),
    ],
)
def test_unclear_layout_error_names_cause(layout, expected_message):
    with pytest.raises(UserError, match=expected_message):
        open_layout(layout)


def test_training_images_do_not_replace_unlabelled_test_split():
    with pytest.raises(UserError, match="leaves only training images"):
        select_evaluation_images(open_layout(f"{TRAIN} test"))


def test_class_directory_count_is_limited(monkeypatch):
    monkeypatch.setattr(class_names, "MAX_CLASSES", 2)
    with pytest.raises(UserError, match="has 3 classes; the maximum is 2"):
        open_layout("a b c")

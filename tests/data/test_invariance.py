"""Default augmentations apply only if they preserve the labels."""

import os
import string
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from robustkit.builders.data import open_dataset
from robustkit.config.defaults import apply_training_defaults
from robustkit.config.schema import TrainConfig
from robustkit.data.decoding import ResizeCrop
from robustkit.data.in_memory import create_tensor_dataset
from robustkit.data.invariance import InvarianceProbe

LABELS = torch.arange(200) % 2


@pytest.fixture(autouse=True)
def seed_global_rng():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def create_probe(dataset, shape):
    return InvarianceProbe(dataset.splits.get("train") or next(iter(dataset.splits.values())), ResizeCrop(shape))


def select_augmentations(images, labels, **settings):
    probe = create_probe(create_tensor_dataset(images, labels), tuple(images.shape[1:]))
    config = TrainConfig(data="photos", **settings)
    return apply_training_defaults(config, 24, preserves_labels=probe.preserves_labels).augment, probe.notes


def create_clouds(image_count=200):
    return F.interpolate(torch.rand(image_count, 1, 6, 6), size=24, mode="bilinear")


def create_wedges():
    """Return wedges at random positions, which point left in class 0 and right in class 1."""
    images = create_clouds() / 4
    for image, label, (top, left) in zip(images, LABELS, torch.randint(17, (200, 2)), strict=True):
        wedge = torch.ones(7, 7).tril()
        image[0, top : top + 7, left : left + 7] += 0.7 * (wedge.flip(1) if label else wedge)
    return images


def create_text():
    generator, pages = np.random.default_rng(0), []
    for label in LABELS:
        page = Image.new("L", (32, 32), 255)
        for top in range(-generator.integers(12), 32, 12):
            text = "".join(generator.choice(list(string.digits if label else string.ascii_lowercase), 9))
            ImageDraw.Draw(page).text((-generator.integers(8), top), text, fill=0)
        pages.append(np.array(page))
    return torch.from_numpy(np.stack(pages))[:, None] / 255


def test_symmetric_images_keep_flip():
    augment, notes = select_augmentations(create_clouds(), LABELS)
    assert augment == ("shift", "flip")
    assert notes == ["Flip augmentation: 200 sampled images are distributed like their mirror images."]
    assert select_augmentations(create_clouds(), torch.arange(200), augment="light")[0] == ("flip",)


@pytest.mark.parametrize("create_images", [create_wedges, create_text])
def test_asymmetric_images_are_not_flipped(create_images):
    augment, (note,) = select_augmentations(images := create_images(), LABELS)
    assert augment == ("shift",)
    assert "distinguishable from their mirror images" in note
    assert select_augmentations(images, LABELS, augment="light")[0] == ("none",)
    assert select_augmentations(images, LABELS, augment="flip") == (("flip",), [])


def test_two_mirror_classes_among_many_disable_flip():
    images = torch.cat([create_wedges()[:100], create_clouds(900)])
    assert select_augmentations(images, torch.cat([LABELS[:100], 2 + torch.arange(900) % 18]))[0] == ("shift",)


@pytest.mark.parametrize("count", [2, 10])
def test_inconclusive_sample_is_not_flipped(count):
    augment, (note,) = select_augmentations(create_clouds(count), LABELS[:count])
    assert augment == ("shift",)
    assert "too few" in note


def test_position_labels_are_not_shifted():
    rows, columns, grid = 10 + 3 * LABELS + torch.rand(200), 9.5 + 4 * torch.rand(200), torch.arange(24)
    squared_distances = (grid[:, None] - rows.view(-1, 1, 1, 1)) ** 2 + (grid - columns.view(-1, 1, 1, 1)) ** 2
    images = 0.8 * (-squared_distances / 9).exp() + 0.2 * torch.rand(200, 1, 24, 24)
    augment, notes = select_augmentations(images, LABELS)
    assert "shift" not in augment
    assert "resemble another class" in notes[0]
    assert "resized_crop" not in select_augmentations(images, LABELS, pretrained=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "shape", "expected"),
    [
        ("data/cifar10-jpeg", (3, 32, 32), {"shift": True, "flip": True}),
        ("data/imagenet-sample", (3, 224, 224), {"resized_crop": True, "flip": True}),
        ("mnist/test.npz", (1, 28, 28), {"shift": True, "flip": False}),
    ],
)
def test_decisions_on_real_images(path, shape, expected):
    if not (data := Path(os.environ.get("ROBUSTKIT_SHARED", "missing"), path)).exists():
        pytest.skip(f"{path} is not under ROBUSTKIT_SHARED.")
    probe = create_probe(open_dataset(str(data)), shape)
    assert {name: probe.preserves_labels(name) for name in expected} == expected

"""Models and data that would give a misleading accuracy together."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data.training_sample import METADATA_KEY, estimate_seen_fraction
from robustkit.testing import toy_images
from tests.helpers import convert_to_uint8, save_image_directory, save_npz

SHAPE = (3, 8, 8)
SETTINGS = {"attacks": "fgsm", "eps": 0.001, "quiet": True}
FACTORY_SOURCE = """
from torch import nn
def create(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))
"""


def create_centroid_model(images, labels, output_by_label):
    """Return a nearest-centroid classifier whose output for label `i` is `output_by_label[i]`."""
    centroids = torch.stack([images[labels == label].mean(0).flatten() for label in np.argsort(output_by_label)])
    linear = nn.Linear(192, len(centroids))
    linear.load_state_dict({"weight": centroids, "bias": -centroids.square().sum(1) / 2})
    return nn.Sequential(nn.Flatten(), linear)


@pytest.mark.parametrize("is_export", [False, True])
def test_detached_weights_reject_training_images(run, npz, is_export):
    if is_export:
        robustkit.export(run, "weights.safetensors")
    else:
        shutil.copy(run / "best.safetensors", "weights.safetensors")
    images, labels = toy_images(90)
    pixels = torch.from_numpy(convert_to_uint8(images)).permute(0, 3, 1, 2)
    for data in (npz, (pixels, labels)):
        with pytest.raises(UserError, match="were trained or validated on about 80%"):
            robustkit.evaluate("small_cnn", data, weights="weights.safetensors", **SETTINGS)
    unseen_data = save_npz(Path("unseen.npz"), *toy_images(12, seed=7))
    assert robustkit.evaluate("small_cnn", unseen_data, weights="weights.safetensors", **SETTINGS).samples == 12


def test_seen_fraction_is_estimated_from_truncated_sample():
    hashes = np.random.default_rng(0).integers(2**64, size=40_000, dtype=np.uint64)
    metadata = {METADATA_KEY: np.sort(hashes[:10_000])[:1000].astype(">u8").tobytes().hex()}
    assert estimate_seen_fraction(metadata, hashes) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("names", "model_order", "library"),
    [
        ([str(index) for index in range(12)], sorted(map(str, range(12))), "ImageFolder"),
        (["ant", "Bee", "cat", "Dog"], ["ant", "Bee", "cat", "Dog"], "timm"),
    ],
)
def test_other_class_order_is_rejected_or_read_from_checkpoint(names, model_order, library):
    images, labels = toy_images(48, SHAPE, len(names))
    directory = save_image_directory(Path("images"), images, labels, names)
    model = create_centroid_model(images, labels, [model_order.index(name) for name in names])
    with pytest.raises(UserError, match=f"class order of .*{library}"):
        robustkit.evaluate(model, directory, **SETTINGS)

    Path("network.py").write_text(FACTORY_SOURCE)
    class_to_idx = {name: model_order.index(name) for name in names}
    torch.save({"model": model.state_dict(), "class_to_idx": class_to_idx}, "checkpoint.pt")
    assert robustkit.evaluate("network.py:create", directory, weights="checkpoint.pt", **SETTINGS).clean_accuracy == 1

    default_order = open_dataset("images").classes
    model = create_centroid_model(images, labels, [default_order.index(name) for name in names])
    assert robustkit.evaluate(model, directory, **SETTINGS).clean_accuracy == 1

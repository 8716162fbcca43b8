"""Batch loading."""

import torch

from robustkit.data import create_tensor_dataset, loader
from tests.data.samples import IMAGES, LABELS, RESIZE_CROP


def test_streamed_batches_equal_resident_batches(monkeypatch):
    images = create_tensor_dataset(IMAGES, LABELS).splits["train"]
    resident_batches = list(loader.Loader(images, RESIZE_CROP, torch.device("cpu")).iterate_sequential_batches(7))
    monkeypatch.setattr(loader, "RESIDENT_PIXELS", 0)
    streamed_batches = list(loader.Loader(images, RESIZE_CROP, torch.device("cpu")).iterate_sequential_batches(7))
    torch.testing.assert_close(streamed_batches, resident_batches)

"""Data and settings that the training tests share."""

import torch

import robustkit
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS


def train_small_run(data, **settings):
    return robustkit.train(data=data, **QUICK_SETTINGS | settings)


def create_skewed_data():
    """Return 180 images of class 0 and 20 of class 1."""
    images, labels = toy_images(360, classes=2)
    is_kept = (labels == 0) | (torch.arange(360) < 40)
    return images[is_kept], labels[is_kept]

"""The `extra` plugin, which adds a second dataset to each training batch."""

from pathlib import Path

import torch

from robustkit.testing import create_phase, toy_images
from tests.helpers import save_npz


def test_ratio_sets_fraction_of_extra_images_per_batch():
    data = toy_images(40)
    extra_path = save_npz(Path("white.npz"), torch.ones(6, 3, 16, 16), torch.full((6,), 2))
    phase = create_phase(data, plugins="extra", extra={"data": extra_path, "ratio": 0.75}, augment="none")
    (step,) = phase.create_update([data]).steps
    assert step.labels[step.clean.eq(1).flatten(1).all(1)].tolist() == [2] * 30


def test_extra_data_excludes_held_out_images(npz):
    images, labels = toy_images(90)
    assert len(create_phase(((images * 255).round().byte(), labels)).open_data(str(npz))) == 90 - 18 - 7

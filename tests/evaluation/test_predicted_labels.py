"""Evaluation of unlabelled images against the model's own predictions."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, Subset

from robustkit import UserError
from robustkit.config.schema import EvalConfig
from robustkit.evaluation.inputs import load_model_and_samples
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import EPS, FunctionModule, convert_to_uint8, save_image_directory


def load_samples(model, data, **settings):
    is_path = isinstance(data, str)
    config = EvalConfig(labels="predicted", **({"data": data} if is_path else {}), **settings)
    return load_model_and_samples(config, None, model, None if is_path else data, False)[1]


def test_stability_equals_robust_accuracy_on_predictions(toy_problem):
    model, images, _ = toy_problem
    actual = run_quiet_evaluation(model, images, labels="predicted", eps=EPS, attacks="pgd")
    expected = run_quiet_evaluation(model, images, model(images).argmax(1), eps=EPS, attacks="pgd")
    assert actual.per_image == expected.per_image
    assert 0 < actual.robust_accuracy < actual.clean_accuracy == 1


@pytest.mark.parametrize(
    "wrap_images",
    [
        lambda images: images.numpy(),
        lambda images: (images, torch.full((40,), -1)),
        lambda images: Subset(images, range(40)),
        lambda images: DataLoader(StackDataset(images, ["name"] * 40), 7, shuffle=True),
        lambda images: images.split(7),
        lambda images: iter(images.split(7)),
    ],
)
def test_in_memory_images_need_no_labels(toy_problem, wrap_images):
    model, images, _ = toy_problem
    samples = load_samples(model, wrap_images(images))
    assert samples.is_predicted
    assert torch.equal(samples.predicted_labels, model(images).argmax(1))
    assert samples.names[-1] == "row 39"


def test_files_need_no_labels(toy_problem):
    model, images, labels = toy_problem
    save_image_directory(Path("photos"), images, labels % 2, [".", "more/nested"])
    np.savez("photos.npz", images=convert_to_uint8(images))
    expected = model((images * 255).round() / 255).argmax(1)
    samples = load_samples(model, "photos")
    assert {"0.png", "more/nested/1.png"} & set(samples.names)
    assert torch.equal(samples.predicted_labels, expected[[int(Path(name).stem) for name in samples.names]])
    samples = load_samples(model, "photos.npz", limit=4)
    assert samples.names == ["row 0", "row 10", "row 20", "row 30"]
    assert torch.equal(samples.predicted_labels, expected[::10])


def test_missing_labels_error_names_setting(toy_problem):
    model, images, labels = toy_problem
    for data in (images, save_image_directory(Path("photos"), images, labels * 0, ["."]), Path()):
        with pytest.raises(UserError, match=r"labels.{1,2}predicted"):
            run_quiet_evaluation(model, data)


def test_randomized_model_is_labelled_by_majority():
    add_noise = FunctionModule(lambda pixels: pixels[:, :2] + 0.5 * torch.randn(len(pixels), 2))
    images = torch.zeros(20, 1, 2, 2)
    images[:, 0, 0, 1] = 0.6  # Class 1 has the probability 0.8.
    samples = load_samples(nn.Sequential(nn.Flatten(), add_noise), images)
    assert samples.predicted_labels.tolist() == [1] * 20
    assert "predicts '1' for 100%" in samples.notes[-1]

"""Tensors, arrays and Datasets that a program passes as data."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, StackDataset

import robustkit
from robustkit import UserError
from robustkit.data import create_tensor_dataset
from tests.data.samples import IMAGES, LABELS, read_sorted_samples
from tests.helpers import QUICK_SETTINGS, assert_same_weights


def test_tensor_dataset_accepts_negative_strides():
    views = create_tensor_dataset(IMAGES.numpy()[..., ::-1], LABELS.numpy()[::-1]).splits["train"]
    copies = create_tensor_dataset(IMAGES.flip(3), LABELS.flip(0)).splits["train"]
    assert read_sorted_samples(views) == read_sorted_samples(copies)


def test_negative_strides_do_not_change_training_or_evaluation(toy_problem):
    model, *tensors = toy_problem
    views = tuple(tensor.numpy()[::-1] for tensor in tensors)
    copies = tuple(tensor.flip(0) for tensor in tensors)
    actual, expected = (robustkit.evaluate(model, data, attacks="fgsm", quiet=True) for data in (views, copies))
    assert actual.per_image == expected.per_image
    assert_same_weights(*(robustkit.train(data=data, model="lenet", **QUICK_SETTINGS) for data in (views, copies)))


@pytest.mark.parametrize("value", [-1.0, 0.5, float("nan")])
def test_invalid_label_error_names_value_and_index(value):
    with pytest.raises(UserError, match=f"got {value} at index 1"):
        create_tensor_dataset(IMAGES[:3], torch.tensor([0, value, -2]))


@pytest.mark.parametrize("wrap_dataset", [lambda dataset: dataset, DataLoader], ids=["dataset", "loader"])
def test_dataset_of_pil_images_raises_user_error(toy_problem, wrap_dataset):
    with pytest.raises(UserError, match="ToTensor"):
        robustkit.evaluate(toy_problem[0], wrap_dataset(StackDataset([Image.new("RGB", (12, 12))], [0])))

"""Training on a Dataset or a DataLoader."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

import robustkit
from robustkit import UserError
from robustkit.training.in_memory import read_training_data
from tests.data.samples import IMAGES, LABELS
from tests.helpers import QUICK_SETTINGS, assert_same_weights, save_image_directory

DATASET = TensorDataset(IMAGES, LABELS)
SETTINGS = QUICK_SETTINGS | {"plugins": "natural", "validation_attack": "fgsm"}


class StreamedImages(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (DATASET, slice(None)),
        (StreamedImages(), slice(None)),
        (DataLoader(DATASET, 7, shuffle=True, drop_last=True), slice(None)),
        (DataLoader(DATASET, 7, sampler=DistributedSampler(DATASET, 2, 1)), slice(None)),
        (DataLoader(DATASET, 7, sampler=SubsetRandomSampler(range(5, 20))), slice(5, 20)),
        (DataLoader(DATASET, 7, sampler=WeightedRandomSampler([1] * 20 + [0] * 10, 5)), slice(20)),
        (DataLoader(DATASET, batch_sampler=[[3, 1], [2]]), slice(1, 4)),
    ],
)
def test_each_reachable_image_is_read_once(data, rows):
    images = read_training_data(data).splits["train"]
    assert torch.equal(images.store.pixels, IMAGES[rows])
    assert images.labels.tolist() == LABELS[rows].tolist()


def test_image_folder_trains_and_evaluates_like_its_directory():
    directory = save_image_directory(Path("images"), IMAGES, LABELS)
    dataset = ImageFolder(directory, transforms.ToTensor())
    loader = DataLoader(Subset(dataset, range(30)), 8, shuffle=True)
    actual, expected = (robustkit.train(data=data, **SETTINGS) for data in (loader, directory))
    assert_same_weights(actual, expected)
    assert actual.model.spec.classes == ("a", "b", "c")
    result = robustkit.evaluate(actual, dataset, attacks="fgsm", quiet=True)
    assert result.samples == 6
    reordered = robustkit.evaluate(actual, dataset, attacks="fgsm", classes="c,b,a", quiet=True)
    assert reordered.per_image["label"] == [2 - label for label in result.per_image["label"]]


def test_random_transform_is_reported_and_reproducible():
    transform = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    dataset = ImageFolder(save_image_directory(Path("images"), IMAGES, LABELS), transform)
    rng_state = torch.get_rng_state()
    first_dataset = read_training_data(dataset)
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.manual_seed(1)
    assert first_dataset.splits["train"].ids.tolist() == read_training_data(dataset).splits["train"].ids.tolist()
    assert "random transform" in first_dataset.notes[0]
    assert not read_training_data(DATASET).notes


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (TensorDataset(IMAGES - 0.5, LABELS), "without normalisation"),
        (StackDataset([IMAGES[0], IMAGES[0, :, 1:]], [0, 1]), "differ in shape"),
        (DataLoader(StackDataset([IMAGES[0], IMAGES[0, :, 1:]], [0, 1])), "differ in shape"),
        (TensorDataset(IMAGES), "pairs of"),
        (Subset(DATASET, []), "no images"),
    ],
)
def test_invalid_dataset_is_rejected(data, expected_message):
    with pytest.raises(UserError, match=expected_message):
        robustkit.train(data=data, **SETTINGS)

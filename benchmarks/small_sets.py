"""Measures the default settings on balanced and imbalanced subsets of a few hundred CIFAR-10 images."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import typer
from torch import Tensor

import robustkit
from benchmarks.harness import print_table
from robustkit.builders.data import open_dataset
from robustkit.data.image_set import ImageSet
from robustkit.data.stores import ResizeCrop

CASES = (
    *(dict.fromkeys(labels, 100) for labels in ((1, 3, 8), (1, 5, 6), (3, 6, 8), (5, 6, 8))),
    *({majority: 360, minority: 40} for majority, minority in ((1, 8), (3, 6), (8, 5))),
)
"""The image count by label. The defaults were tuned on the labels 0, 2, 4, 7 and 9."""
_TEST_IMAGES_PER_CLASS = 400


def read_subset(images: ImageSet, image_counts: dict[int, int]) -> tuple[Tensor, Tensor]:
    """Return the first images of each class, with labels numbered from 0."""
    indices = np.concatenate(
        [np.flatnonzero(images.labels == label)[:image_count] for label, image_count in image_counts.items()]
    )
    labels = torch.repeat_interleave(torch.tensor(list(image_counts.values())))
    return images.read_images(indices, ResizeCrop((3, 32, 32))), labels


def measure_rows(data: str) -> Iterator[list[str]]:
    dataset = open_dataset(data)
    for image_counts in CASES:
        with tempfile.TemporaryDirectory() as output_directory:
            training_data = read_subset(dataset.splits["train"], image_counts)
            model = robustkit.train(data=training_data, out=output_directory, test_images=0, quiet=True).model
        test_data = read_subset(dataset.splits["test"], dict.fromkeys(image_counts, _TEST_IMAGES_PER_CLASS))
        result = robustkit.evaluate(model, test_data, eps="8/255", quiet=True)
        last_class_accuracy = np.mean(result.per_image["clean"][-_TEST_IMAGES_PER_CLASS:])
        accuracies = result.clean_accuracy, result.robust_accuracy, last_class_accuracy
        classes = ", ".join(f"{image_count} {dataset.classes[label]}" for label, image_count in image_counts.items())
        yield [classes, *(f"{100 * accuracy:.1f}" for accuracy in accuracies)]


def main(data: str) -> None:
    """Train and evaluate on subsets of DATA, which must be CIFAR-10."""
    print_table(("Images", "Clean", "verdict", "Clean, last class"), measure_rows(data))


if __name__ == "__main__":
    typer.run(main)

"""Compares the `fast` recipe with an fp32 training loop that uses torchattacks' PGD-10."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import typer
from torch import nn

import robustkit
from benchmarks.baselines import create_baseline_update
from benchmarks.harness import DEVICE, measure_seconds, print_table
from robustkit.builders.data import open_dataset
from robustkit.builders.model_definitions import create_backbone
from robustkit.config.recipes import get_recipe_file, read_settings
from robustkit.data.augment import Augmentation
from robustkit.data.splits import split_dataset
from robustkit.data.stores import ResizeCrop
from robustkit.models.classifier import Normalize

_RESIZE_CROP = ResizeCrop((3, 32, 32))
_BATCH_SIZE = 128
_RECIPE = read_settings(get_recipe_file("fast"))


class Baseline(robustkit.Plugin):
    """Trains the baseline with one-cycle SGD, on robustkit's training split and with its batched augmentation.

    A fraction of its updates runs after each epoch of `fast`, so that drift in the machine's speed affects both.
    """

    def prepare_training(
        self, data: str, architecture: str, epoch_count: int, lr: float, augment: str, seed: int
    ) -> None:
        torch.manual_seed(seed)
        dataset = open_dataset(data)
        train_split = split_dataset(dataset, 0).train
        image_count = len(train_split)
        self.pixels = train_split.read_images(np.arange(image_count), _RESIZE_CROP).contiguous().to(DEVICE)
        self.labels = torch.from_numpy(train_split.labels).to(DEVICE)
        backbone = create_backbone(architecture, _RESIZE_CROP.shape, len(dataset.classes))
        self.model = nn.Sequential(Normalize((0.5,), (0.25,)), backbone)
        self.apply_update, self.optimizer = create_baseline_update(self.model)
        self.augmentation = Augmentation(tuple(augment.split(",")), _RESIZE_CROP)
        self.training_seconds = 0.0
        self.batches = [
            batch for _ in range(epoch_count) for batch in torch.randperm(image_count).split(_BATCH_SIZE)[:-1]
        ]
        progress = (np.arange(len(self.batches)) + 0.5) / len(self.batches)
        self.learning_rates = np.interp(progress, [0, 0.3, 1], [0, lr, 0])

    @robustkit.hookimpl
    def on_event(self, event: dict[str, Any]) -> None:
        update_indices = np.array_split(np.arange(len(self.batches)), _RECIPE["epochs"])[event["epoch"] - 1]
        self.training_seconds += measure_seconds(partial(self._run_updates, update_indices))

    def _run_updates(self, update_indices: np.ndarray) -> None:
        for index in update_indices:
            batch = self.batches[index]
            self.optimizer.param_groups[0]["lr"] = float(self.learning_rates[index])
            self.apply_update(self.augmentation(self.pixels[batch] / 255), self.labels[batch])


def compare_training(data: str, model: str, epoch_count: int, lr: float, augment: str, seed: int) -> list[float]:
    """Return the clean accuracy, robust accuracy and seconds of the baseline, followed by those of `fast`."""
    baseline = Baseline()
    setup_seconds = measure_seconds(lambda: baseline.prepare_training(data, model, epoch_count, lr, augment, seed))
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        fast_model = robustkit.train(
            recipe="fast",
            plugins=[*_RECIPE["plugins"], baseline],
            data=data,
            model=model,
            seed=seed,
            test_images=0,
            out=output_directory,
            quiet=True,
        ).model
        total_seconds = time.perf_counter() - start_time
    metrics = []
    for trained_model, seconds in (
        (baseline.model.eval(), setup_seconds + baseline.training_seconds),
        (fast_model, total_seconds - baseline.training_seconds),
    ):
        result = robustkit.evaluate(trained_model, data, eps="8/255", quiet=True)
        metrics += [100 * result.clean_accuracy, 100 * result.robust_accuracy, seconds]
    return metrics


def format_row(label: str, metrics: list[float]) -> list[str]:
    """Format a result of `compare_training`, and append the ratio of its two durations."""
    cells = [format(value, ",.0f" if index % 3 == 2 else ".2f") for index, value in enumerate(metrics)]
    return [label, *cells, f"{metrics[2] / metrics[5]:.1f}×"]


def main(
    data: str, model: str = "small_cnn", epochs: int = 10, lr: float = 0.2, augment: str = "flip", seeds: str = "0,1,2"
) -> None:
    """Compare `fast` with the baseline, which EPOCHS, LR and AUGMENT configure. Times include reading DATA."""

    def measure_rows() -> Iterator[list[str]]:
        results = []
        for seed in seeds.split(","):
            results.append(compare_training(data, model, epochs, lr, augment, int(seed)))
            yield format_row(seed, results[-1])
        yield format_row("mean", np.mean(results, 0).tolist())

    header = (f"{model}, seed", "Baseline: clean", "verdict", "Seconds", "fast: clean", "verdict", "Seconds", "Ratio")
    print_table(header, measure_rows())


if __name__ == "__main__":
    typer.run(main)

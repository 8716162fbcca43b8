"""Measures the time to identify and split small image files, against one epoch of training on them."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import robustkit
from benchmarks.harness import measure_median_seconds, measure_seconds, print_table
from robustkit.builders.data import open_dataset
from robustkit.data.splits import split_dataset

_CLASS_COUNT = 10


def write_images(directory: Path, image_count: int, suffix: str) -> str:
    """Write distinct 32 px images of smooth noise in class directories, and return the directory."""
    generator = np.random.default_rng(image_count)
    for index in range(image_count):
        path = directory / str(index % _CLASS_COUNT) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(generator.integers(256, size=(6, 6, 3), dtype=np.uint8))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(path)
    return str(directory)


def measure_identity_seconds(data: str) -> tuple[float, float]:
    """Return the seconds of `split_dataset` with an empty and with a full cache, excluding the directory listing."""
    return _measure_split(data), measure_median_seconds({"reopened": data}, timer=_measure_split)["reopened"]


def _measure_split(data: str) -> float:
    dataset = open_dataset(data)
    return measure_seconds(lambda: split_dataset(dataset, 0))


def measure_rows(directory: Path, image_count: int, suffix: str) -> Iterator[list[str]]:
    split_dataset(open_dataset(write_images(directory / "warm-up", 300, suffix)), 0)
    small_seconds = measure_identity_seconds(write_images(directory / "small", image_count // 10, suffix))
    data = write_images(directory / "large", image_count, suffix)
    cold_seconds, reopened_seconds = measure_identity_seconds(data)
    yield [f"Identity of {image_count:,} files, first time", f"{cold_seconds:.2f} s", ""]
    yield ["Identity, reopened", f"{reopened_seconds:.2f} s", "< 2 s"]
    yield ["10× the images, first time", f"{cold_seconds / small_seconds[0]:.1f}×", "≤ 11×"]
    yield ["10× the images, reopened", f"{reopened_seconds / small_seconds[1]:.1f}×", "≤ 11×"]
    run_seconds = measure_seconds(
        lambda: robustkit.train(data=data, epochs=1, test_images=0, out=directory / "run", quiet=True)
    )
    yield ["One-epoch run with the default settings, without identity", f"{run_seconds - reopened_seconds:.1f} s", ""]
    yield [
        "Identity, first time, relative to that run",
        f"{cold_seconds / (run_seconds - reopened_seconds):.1%}",
        "< 10%",
    ]


def main(images: int = 50_000, suffix: str = "png") -> None:
    """Measure on IMAGES files of the format SUFFIX, and on a tenth as many."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = str(Path(directory, "cache"))
        print_table(("Measure", "Result", "Target"), measure_rows(Path(directory), images, suffix))


if __name__ == "__main__":
    typer.run(main)

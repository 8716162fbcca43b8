"""Times an evaluation of the same images in each data format, as a ratio to a directory, and how each format scales."""

import gzip
import os
import struct
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import robustkit
from benchmarks.harness import Workload, measure_median_seconds, print_table
from robustkit.builders.data import open_dataset
from robustkit.config.schema import EvalConfig
from robustkit.data.output_classes import resolve_output_classes
from robustkit.training.in_memory import read_training_data

_CLASS_COUNT = 10
_ATTACK = "pgd"
"""Its cost does not depend on the labels, so every format does the same work."""
_FACTORY_SOURCE = """
import torch
from torch import nn

def create():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))
"""


def write_formats(root: Path, image_count: int, class_count: int = _CLASS_COUNT) -> dict[str, dict[str, str]]:
    """Write distinct 32 px images in each format, and return the settings that evaluate it."""
    generator, labels = np.random.default_rng(0), np.arange(image_count) % class_count
    file_names, images = [f"directory/class{label}/{row}.png" for row, label in enumerate(labels)], []
    for name in file_names:
        image = Image.fromarray(generator.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((32, 32))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
        images.append(np.asarray(image))
    rows = [f"{name},class{label}\n" for name, label in zip(file_names, labels, strict=True)]
    (root / "labels.csv").write_text("file,label\n" + "".join(rows))
    (root / "idx").mkdir()
    for content, values in (("images", np.stack(images)), ("labels", labels.astype(np.uint8))):
        header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
        (root / f"idx/t10k-{content}-idx{values.ndim}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    mapping = "".join(f"{label},group{label // 2}\n" for label in range(class_count))
    (root / "classes.csv").write_text(f"output,class\n{mapping}")
    return {
        "directory": {"data": str(root / "directory")},
        "CSV": {"data": str(root / "labels.csv")},
        "IDX, gzipped": {"data": str(root / "idx")},
        "IDX, outputs merged by --classes": {"data": str(root / "idx"), "classes": str(root / "classes.csv")},
        "directory, --labels predicted": {"data": str(root / "directory"), "labels": "predicted"},
    }


def create_loader(directory: str) -> DataLoader[Any]:
    return DataLoader(ImageFolder(directory, ToTensor()), 64, shuffle=True)


def run_api(root: Path, settings: dict[str, Any]) -> None:
    robustkit.evaluate(f"{root}/network.py:create", attacks=_ATTACK, quiet=True, **settings)


def run_cli(root: Path, settings: dict[str, Any]) -> None:
    flags = settings | {"model": f"{root}/network.py:create", "attacks": _ATTACK, "out": tempfile.mkdtemp(dir=root)}
    command = [sys.executable, "-m", "robustkit", "eval", *(f"--{key}={value}" for key, value in flags.items())]
    subprocess.run(command, check=True, capture_output=True)


def run_training(root: Path, create_data: Callable[[], Any]) -> None:
    output_directory = tempfile.mkdtemp(dir=root)
    robustkit.train(data=create_data(), plugins="at", epochs=1, test_images=0, out=output_directory, quiet=True)


def measure_ratios(root: Path, image_count: int, repeat_count: int, with_cli: bool) -> Iterator[list[str]]:
    formats = write_formats(root / f"ratios-{image_count}", image_count)
    directory = formats["directory"]["data"]
    workloads: dict[str, dict[str, Workload]] = {
        interface: {name: partial(run, root, settings) for name, settings in formats.items()}
        for interface, run in {"evaluate()": run_api, **({"robustkit eval": run_cli} if with_cli else {})}.items()
    }
    workloads["train(), one epoch"] = {
        "directory": partial(run_training, root, lambda: directory),
        "DataLoader": partial(run_training, root, partial(create_loader, directory)),
    }
    for interface, interface_workloads in workloads.items():
        durations = measure_median_seconds(interface_workloads, repeat_count)
        for name, seconds in durations.items():
            yield [interface, f"{image_count:,}", name, f"{seconds:.2f} s", f"{seconds / durations['directory']:.2f}×"]


def match_classes(data: str, classes_file: str, class_count: int) -> None:
    classes = EvalConfig.parse({"classes": classes_file}).classes
    output_names = [f"Class {index}" for index in range(class_count)]
    resolve_output_classes(classes, output_names).map_dataset_classes(open_dataset(data))


def create_opening_workloads(root: Path, image_count: int) -> dict[str, Workload]:
    """Return workloads that open the data without a model. Those named for classes have one class per two images."""
    formats = write_formats(root / f"rows-{image_count}", image_count)
    class_root, class_count = root / f"classes-{image_count}", image_count // 2
    table = write_formats(class_root, image_count, class_count)["CSV"]["data"]
    return {
        **{f"{name}: rows": partial(open_dataset, formats[name]["data"]) for name in list(formats)[:3]},
        "DataLoader: rows": lambda: read_training_data(create_loader(formats["directory"]["data"])),
        "CSV and --classes: rows and classes": partial(match_classes, table, f"{class_root}/classes.csv", class_count),
    }


def measure_peak_bytes(workload: Workload) -> int:
    """Return the peak of Python's and NumPy's allocations, which excludes torch's."""
    tracemalloc.start()
    workload()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def measure_scaling(root: Path, image_count: int, repeat_count: int) -> Iterator[list[str]]:
    small_workloads, large_workloads = (
        create_opening_workloads(root, size) for size in (image_count // 10, image_count)
    )
    for name in small_workloads:
        workloads = {"small": small_workloads[name], "large": large_workloads[name]}
        seconds = measure_median_seconds(workloads, repeat_count)
        small_bytes, large_bytes = map(measure_peak_bytes, workloads.values())
        time_ratio, memory_ratio = seconds["large"] / seconds["small"], large_bytes / small_bytes
        yield [
            name,
            f"{seconds['large']:.3f} s",
            f"{time_ratio:.1f}×",
            f"{large_bytes / 2**20:.1f} MB",
            f"{memory_ratio:.1f}×",
        ]


def main(small: int = 100, large: int = 5000, scaling: int = 20_000, repeats: int = 3, cli: bool = True) -> None:
    """Compare the formats on SMALL and on LARGE images, and open SCALING images and a tenth as many."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        (root / "network.py").write_text(_FACTORY_SOURCE)
        print_table(
            ("Interface", "Images", "Data", "Time", "Relative to a directory (target ≤ 1.3×)"),
            (row for size in dict.fromkeys((small, large)) for row in measure_ratios(root, size, repeats, cli)),
        )
        print_table(
            ("Opening", f"Time for {scaling:,}", "Relative to a tenth", "Python memory", "Relative to a tenth"),
            measure_scaling(root, scaling, repeats),
        )


if __name__ == "__main__":
    typer.run(main)

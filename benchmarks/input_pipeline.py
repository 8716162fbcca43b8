"""Compares decoding with torchvision's ImageFolder and DataLoader, and RandAugment with timm's."""

import io
import multiprocessing
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow.parquet as pq
import torch
import typer
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from benchmarks.harness import DEVICE, Workload, measure_median_seconds, measure_seconds, print_table
from robustkit.builders.data import open_dataset
from robustkit.data.decoder_pool import get_worker_count
from robustkit.data.loader import Loader
from robustkit.data.stores import ResizeCrop
from robustkit_training.augmentation_policies import apply_rand_augment

BATCH_SIZE = 64
FILE_COUNT = 64
BATCHES_PER_WORKER = {32: 6, 64: 4, 224: 1}
Row = tuple[str, str, str, str]


def write_jpegs(directory: Path, image_size: int, parquet_directory: Path | None) -> None:
    """Write CIFAR-10's images or smooth noise. At 224 px the files have ImageNet's typical size, 500×375."""
    (directory / "class").mkdir(parents=True)
    if parquet_directory:
        batch = next(pq.ParquetFile(min(parquet_directory.glob("*.parquet"))).iter_batches(FILE_COUNT))
        image_column = next(column for column in batch.columns if hasattr(column, "field"))
        source_images = [Image.open(io.BytesIO(content)) for content in image_column.field("bytes").to_pylist()]
    else:
        noise = np.random.default_rng(0).integers(256, size=(FILE_COUNT, 16, 16, 3), dtype=np.uint8)
        source_images = list(map(Image.fromarray, noise))
    for index, image in enumerate(source_images):
        image.resize((500, 375) if image_size == 224 else (image_size, image_size)).save(
            directory / f"class/{index}.jpg", quality=90
        )


def compare_rates(task: str, image_count: int, run_robustkit: Workload, run_baseline: Workload) -> Row:
    durations = measure_median_seconds({"robustkit": run_robustkit, "baseline": run_baseline}, repeat_count=1)
    robustkit_rate, baseline_rate = (image_count / seconds for seconds in durations.values())
    return task, f"{robustkit_rate:,.0f}", f"{baseline_rate:,.0f}", f"{robustkit_rate / baseline_rate:.1f}×"


def compare_decoding(directory: Path, image_size: int) -> Row:
    """Stream float batches to the device. Both loaders keep their workers from the warm-up epoch."""
    worker_count = max(get_worker_count(), 1)
    indices = np.arange(BATCHES_PER_WORKER[image_size] * worker_count * BATCH_SIZE) % FILE_COUNT
    images = open_dataset(str(directory)).splits["train"].select_subset(indices)
    loader = Loader(images, ResizeCrop((3, image_size, image_size)), DEVICE, is_reused=False)
    resize = transforms.Resize(image_size, transforms.InterpolationMode.BICUBIC)
    baseline_loader = DataLoader(
        ImageFolder(
            directory, transforms.Compose([resize, transforms.CenterCrop(image_size), transforms.PILToTensor()])
        ),
        BATCH_SIZE,
        sampler=indices.tolist(),
        num_workers=worker_count,
        persistent_workers=True,
        pin_memory=DEVICE.type == "cuda",
        multiprocessing_context="fork" if "fork" in multiprocessing.get_all_start_methods() else None,
    )
    return compare_rates(
        f"Decoding, {image_size} px, {worker_count} workers",
        len(indices),
        lambda: deque(loader.iterate_sequential_batches(BATCH_SIZE), 0),
        lambda: deque((pixels.to(DEVICE, non_blocking=True) / 255 for pixels, _ in baseline_loader), 0),
    )


def compare_rand_augment(directory: Path, image_size: int) -> Row:
    """Time both implementations from a float batch on the device to a float batch on the device."""
    loader = Loader(open_dataset(str(directory)).splits["train"], ResizeCrop((3, image_size, image_size)), DEVICE)
    images, _ = loader.read_batch(np.arange(BATCH_SIZE))
    policy = rand_augment_transform("rand-m9-mstd0.5-inc1", {"img_mean": (128,) * 3})
    batch_count = 1 if image_size == 224 else 4

    def apply_timm_policy() -> Tensor:
        pil_images = map(to_pil_image, (images * 255).round().byte().cpu())
        return torch.stack([pil_to_tensor(policy(image)) for image in pil_images]).to(images.device) / 255

    return compare_rates(
        f"RandAugment, {image_size} px",
        batch_count * BATCH_SIZE,
        lambda: [apply_rand_augment(images, 9) for _ in range(batch_count)],
        lambda: [apply_timm_policy() for _ in range(batch_count)],
    )


def measure_rows(directory: Path, parquet_directory: Path | None) -> Iterator[Row]:
    if parquet_directory:
        images = open_dataset(str(parquet_directory)).splits["train"]
        seconds = measure_seconds(lambda: images.read_images(np.arange(len(images)), ResizeCrop((3, 32, 32))))
        yield f"First read of {len(images):,} parquet images: {seconds:.1f} s", f"{len(images) / seconds:,.0f}", "", ""
    for image_size in BATCHES_PER_WORKER:
        write_jpegs(directory / str(image_size), image_size, parquet_directory)
        yield compare_decoding(directory / str(image_size), image_size)
    for image_size in BATCHES_PER_WORKER:
        yield compare_rand_augment(directory / str(image_size), image_size)


def main(parquet_directory: Annotated[Path | None, typer.Argument()] = None) -> None:
    """Time the input pipeline on CIFAR-10's parquet files in PARQUET_DIRECTORY, or on synthetic images."""
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ["Task", "robustkit, images/s", "Baseline, images/s", "Ratio"],
            measure_rows(Path(directory), parquet_directory),
        )


if __name__ == "__main__":
    typer.run(main)

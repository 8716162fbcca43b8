"""Creates synthetic batches, datasets and training steps."""

import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch import Tensor

from benchmarks.harness import DEVICE, Workload
from robustkit.testing import create_phase, toy_images

DATA_FORMATS = ("directory", "parquet")
LARGE_MODELS = ("resnet50", "convnext_tiny", "swin_tiny_patch4_window7_224")
CLASS_COUNT = 10


def create_batch(batch_size: int, image_size: int) -> tuple[Tensor, Tensor]:
    """Return synthetic square RGB images and their labels, on the device."""
    images, labels = toy_images(batch_size, (3, image_size, image_size), CLASS_COUNT)
    return images.to(DEVICE), labels.to(DEVICE)


def create_training_step(batch: tuple[Tensor, Tensor], model: str, **settings: Any) -> Workload:
    """Return a function that runs one update of `train` on `batch`: augmentation, attack, losses and optimiser step."""
    images, _ = batch
    _, _, height, width = images.shape
    data = toy_images(max(2 * len(images), 20), (3, height, width), CLASS_COUNT)
    phase, update_indices = create_phase(data, model, batch_size=len(images), **settings), itertools.count()
    return lambda: phase.apply_update(phase.create_update([batch], next(update_indices)))


def _generate_jpeg(generator: np.random.Generator, image_size: int) -> bytes:
    image = Image.fromarray(generator.integers(256, size=(image_size // 8, image_size // 8, 3), dtype=np.uint8))
    image.resize((image_size, image_size), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "jpeg")
    return buffer.getvalue()


def write_dataset(
    directory: Path, data_format: str, training_count: int, image_size: int, held_out_count: int = 50
) -> Path:
    """Write a dataset of distinct JPEG images of smooth noise.

    Args:
        directory: The dataset's directory, which must not exist.
        data_format: One of `DATA_FORMATS`.
        training_count: The number of images in the training split.
        image_size: The height and width in pixels.
        held_out_count: The number of images in each of the validation and test splits.

    Returns:
        `directory`.
    """
    generator = np.random.default_rng(0)
    directory.mkdir()
    for split, image_count in (("train", training_count), ("val", held_out_count), ("test", held_out_count)):
        images = [_generate_jpeg(generator, image_size) for _ in range(image_count)]
        labels = [index % CLASS_COUNT for index in range(image_count)]
        if data_format == "parquet":
            table = pa.table({"image": images, "label": labels})
            pq.write_table(table, directory / f"{split}.parquet", row_group_size=100, use_dictionary=False)
        else:
            for index, (jpeg, label) in enumerate(zip(images, labels, strict=True)):
                class_directory = directory / split / str(label)
                class_directory.mkdir(parents=True, exist_ok=True)
                (class_directory / f"{index}.jpg").write_bytes(jpeg)
    return directory

"""The baseline of `benchmarks.jobs`: trains or evaluates from files, and prints its seconds and peak memory in MB."""

import io
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import robustkit
from benchmarks.baselines import create_baseline_update, run_autoattack
from benchmarks.harness import DEVICE, get_peak_megabytes, measure_seconds
from robustkit_models.architectures import find_architecture


class ParquetDataset(Dataset):
    def __init__(self, path: Path, transform: transforms.Compose) -> None:
        self.rows, self.transform = pq.read_table(path).to_pylist(), transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.rows[index]
        return self.transform(Image.open(io.BytesIO(row["image"])).convert("RGB")), row["label"]


def open_split(data: Path, split: str, *augmentations: torch.nn.Module) -> Dataset:
    transform, path = transforms.Compose([*augmentations, transforms.ToTensor()]), data / f"{split}.parquet"
    return ParquetDataset(path, transform) if path.exists() else datasets.ImageFolder(data / split, transform)


def train_model(data: Path, weights_path: Path) -> None:
    build_model = find_architecture("small_cnn")
    assert build_model is not None
    model = build_model((3, 32, 32), 10)
    apply_update, _ = create_baseline_update(model)
    dataset = open_split(data, "train", transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip())
    loader = DataLoader(dataset, 128, shuffle=True, num_workers=2, drop_last=True, multiprocessing_context="fork")
    for images, labels in loader:
        apply_update(images.to(DEVICE), labels.to(DEVICE))
    torch.save(model.state_dict(), weights_path)


def evaluate_model(data: Path, run: Path) -> None:
    images, labels = (tensor.to(DEVICE) for tensor in next(iter(DataLoader(open_split(data, "test"), 10_000))))
    run_autoattack(robustkit.load(run).to(DEVICE).requires_grad_(False), images, labels, 8 / 255)


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    run_command = {"train": train_model, "eval": evaluate_model}[command]
    print(measure_seconds(lambda: run_command(*map(Path, paths))), get_peak_megabytes())

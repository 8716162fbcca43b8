"""Compares `verdict` with AutoAttack on each architecture. Random weights make data and downloads unnecessary."""

from functools import partial
from typing import Any

import torch
import typer

from benchmarks import evaluation
from benchmarks.harness import DEVICE, IS_CPU, print_table
from benchmarks.workloads import CLASS_COUNT, LARGE_MODELS, create_batch
from robustkit import compute_margin
from robustkit.builders.model_definitions import create_backbone

CASES = (
    ("small_cnn", 32, 32),
    ("cifar_resnet18", 32, 8),
    *((architecture, 224, 2) for architecture in LARGE_MODELS),
    ("resnet18", 512, 2),
)
"""Architecture, image size, and image count on a CPU. On an accelerator, the count is 16 times as large."""


def create_attack_inputs(architecture: str, image_size: int, image_count: int) -> evaluation.AttackInputs:
    """Create a randomly initialised model and synthetic images, with the model's predictions as labels."""
    torch.manual_seed(0)
    model = create_backbone(architecture, (3, image_size, image_size), CLASS_COUNT)
    model.to(DEVICE).eval().requires_grad_(False)
    images, _ = create_batch(image_count, image_size)
    return model, images, model(images).argmax(1)


def estimate_median_radius(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the L∞ budget at which a linear approximation of `model` misclassifies half of `images`."""
    margins = compute_margin(model(images.requires_grad_()), labels)
    (gradient,) = torch.autograd.grad(margins.sum(), images)
    return (-margins / gradient.abs().sum((1, 2, 3))).quantile(0.5).item()


def measure_row(architecture: str, image_size: int, image_count: int, timeout: float) -> list[Any]:
    load_inputs = partial(create_attack_inputs, architecture, image_size, image_count if IS_CPU else 16 * image_count)
    eps = estimate_median_radius(*load_inputs())
    cells = evaluation.compare_attacks(load_inputs, eps, timeout=timeout)
    return [f"{architecture}, {image_size} px", f"{eps * 255:.2g}/255", *cells]


def main(only: str = "", timeout: float = 60) -> None:
    """Compare verdict with AutoAttack on the architectures whose names contain ONLY.

    AutoAttack is stopped after TIMEOUT seconds. The ratios of that row are then lower bounds.
    """
    print_table(("Model", "ε", *evaluation.HEADER), (measure_row(*case, timeout) for case in CASES if only in case[0]))


if __name__ == "__main__":
    typer.run(main)

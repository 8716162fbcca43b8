"""Times `eval` on each model format, through the CLI and the API, as a ratio to the same network as a factory."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor, nn

import robustkit
from benchmarks.harness import DEVICE, measure_median_seconds, print_table
from robustkit.testing import toy_images

Settings = dict[str, Any]
"""The keywords of `evaluate` that select a format: `model`, `data`, `weights` or `trust_code`."""


@dataclass(frozen=True)
class Problem:
    """A network with images that it classifies correctly, and a directory for their files."""

    factory_source: str
    network: nn.Module
    images: Tensor
    labels: Tensor
    directory: Path


@dataclass(frozen=True)
class Scale:
    factory_source: str
    image_size: int
    image_count: int
    extra_formats: tuple[str, ...] = ()
    """The keys of `LIBRARY_FORMATS` that can hold this network."""


_SMALL_FACTORY = """
from robustkit_models.architectures import find_architecture

def create():
    return find_architecture("small_cnn")((3, 32, 32), 10)
"""
_LARGE_FACTORY = """
from torchvision.models import resnet18

def create():
    return resnet18(num_classes=10)
"""
_TRANSFORMER_FACTORY = """
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3, "num_hidden_layers": 6}
        self.vit = ViTForImageClassification(ViTConfig(image_size=64, patch_size=8, num_labels=10, **sizes))

    def forward(self, images):
        return self.vit(images).logits

def create():
    return Network()
"""
SCALES = {
    "small": Scale(_SMALL_FACTORY, 32, 256),
    "large": Scale(_LARGE_FACTORY, 224, 4, ("torchvision",)),
    "transformer": Scale(_TRANSFORMER_FACTORY, 64, 8, ("transformers",)),
}
_EPS = 1e-6
"""No attack succeeds at this budget, so every format spends the same number of passes."""
_QUERY_COUNT = 20


def write_factory(problem: Problem, dtype: str = "float32") -> Settings:
    path, weights_path = problem.directory / f"factory_{dtype}.py", problem.directory / "weights.pt"
    path.write_text(
        f"{problem.factory_source}\nimport torch\n\ndef convert():\n    return create().to(torch.{dtype})\n"
    )
    torch.save(problem.network.state_dict(), weights_path)
    return {"model": f"{path}:convert", "weights": weights_path}


def write_npz(problem: Problem) -> Settings:
    pixels = (problem.images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.savez(path := problem.directory / "images.npz", images=pixels, labels=problem.labels.numpy())
    return {"data": path}


def write_lightning_checkpoint(problem: Problem) -> Settings:
    weights = {f"model.{key}": value for key, value in problem.network.state_dict().items()}
    checkpoint = {"pytorch-lightning_version": "2", "state_dict": weights, "hyper_parameters": {"data": Path()}}
    torch.save(checkpoint, path := problem.directory / "last.ckpt")
    return {"weights": path}


def _trace_program(problem: Problem, batch_size: int | None) -> torch.export.ExportedProgram:
    dynamic_shapes = None if batch_size else ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(problem.network, (problem.images[: batch_size or 2],), dynamic_shapes=dynamic_shapes)


def write_program(problem: Problem, batch_size: int | None = None) -> Settings:
    torch.export.save(_trace_program(problem, batch_size), path := problem.directory / f"model_{batch_size}.pt2")
    return {"model": path, "weights": None}


def write_onnx(problem: Problem, batch_size: int | None = None) -> Settings:
    path = problem.directory / f"model_{batch_size}.onnx"
    torch.onnx.export(_trace_program(problem, batch_size), f=path, verbose=False)
    return {"model": path, "weights": None}


def write_torchscript(problem: Problem) -> Settings:
    from torch.jit._serialization import save
    from torch.jit._trace import trace

    with warnings.catch_warnings(action="ignore"):
        save(trace(problem.network, problem.images[:2]), path := problem.directory / "traced.pt")
    return {"model": path, "weights": None, "trust_code": True}


def write_transformers_directory(problem: Problem) -> Settings:
    from transformers import ViTImageProcessor

    size, directory = problem.images.shape[2], problem.directory / "transformers"
    problem.network.vit.config.id2label = {index: str(index) for index in range(10)}
    problem.network.vit.save_pretrained(directory)
    ViTImageProcessor(size={"height": size, "width": size}, do_normalize=False).save_pretrained(directory)
    return {"model": directory, "weights": None}


LIBRARY_FORMATS: dict[str, Callable[[Problem], Settings]] = {
    "torchvision": lambda _: {"model": "torchvision:resnet18", "mean": "0", "std": "1"},
    "transformers": write_transformers_directory,
}
FORMATS: dict[str, Callable[[Problem], Settings]] = {
    "factory in float64": partial(write_factory, dtype="float64"),
    "Lightning checkpoint": write_lightning_checkpoint,
    ".pt2": write_program,
    ".pt2, batch of 1": partial(write_program, batch_size=1),
    "ONNX": write_onnx,
    "ONNX, batch of 1": partial(write_onnx, batch_size=1),
    "TorchScript": write_torchscript,
}
"""Each row writes the problem's model or data in a format, and returns the settings that replace the baseline's."""


@torch.no_grad()
def create_problem(scale: Scale, directory: Path, image_count: int | None) -> Problem:
    torch.manual_seed(0)
    exec(scale.factory_source, namespace := {})
    network = namespace["create"]()
    images = toy_images(image_count or scale.image_count, (3, scale.image_size, scale.image_size), 10)[0]
    images = (images * 255).round() / 255
    for module in network.modules():  # Calibrated statistics make the predictions of random weights vary.
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    network(images[:16])
    return Problem(scale.factory_source, network.eval(), images, network(images).argmax(1), directory)


def evaluate_through_api(settings: Settings) -> None:
    robustkit.evaluate(**settings, eps=_EPS, device=str(DEVICE), verdict={"queries": _QUERY_COUNT}, quiet=True)


def evaluate_through_cli(settings: Settings) -> None:
    flags = [
        f"--{'set=' * (key in ('mean', 'std'))}{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, value in settings.items()
        if value
    ]
    with tempfile.TemporaryDirectory() as output_directory:
        flags += [
            f"--eps={_EPS}",
            f"--device={DEVICE}",
            f"--out={output_directory}",
            f"--set=verdict.queries={_QUERY_COUNT}",
        ]
        subprocess.run([sys.executable, "-m", "robustkit", "eval", *flags], check=True, capture_output=True)


INTERFACES = {"API": evaluate_through_api, "CLI": evaluate_through_cli}


def measure_rows(
    problem: Problem, scale_name: str, only: str, interfaces: str, repeat_count: int
) -> Iterator[list[str]]:
    baseline = write_factory(problem) | write_npz(problem)
    formats = FORMATS | {name: LIBRARY_FORMATS[name] for name in SCALES[scale_name].extra_formats}
    rows = {"factory": baseline} | {name: baseline | write(problem) for name, write in formats.items() if only in name}
    for interface in interfaces.split(","):
        workloads = {name: partial(INTERFACES[interface], settings) for name, settings in rows.items()}
        seconds = measure_median_seconds(workloads, repeat_count)
        for name, duration in seconds.items():
            yield [scale_name, interface, name, f"{duration:.2f}", f"{duration / seconds['factory']:.2f}×"]


def main(
    scales: str = "small,large,transformer",
    interfaces: str = "API,CLI",
    only: str = "",
    repeats: int = 3,
    images: int | None = None,
) -> None:
    """Time the formats whose name contains ONLY. IMAGES overrides the image count of each scale."""
    for name in scales.split(","):
        with tempfile.TemporaryDirectory() as directory:
            problem = create_problem(SCALES[name], Path(directory), images)
            rows = measure_rows(problem, name, only, interfaces, repeats)
            print_table(("Input", "Interface", "Format", "Seconds", "Ratio"), rows)


if __name__ == "__main__":
    typer.run(main)

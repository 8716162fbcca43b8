"""Compares the SDF's time with SciPy's and with a training step, and the memory of five loss streams with one."""

from pathlib import Path

import numpy as np
import typer

from benchmarks.harness import get_peak_megabytes, measure_median_seconds, print_table, run_in_subprocess
from benchmarks.workloads import create_batch, create_training_step
from robustkit.builders.data import open_dataset
from robustkit.data.stores import ResizeCrop, convert_to_float
from robustkit_shape.sdf import Sdf
from tests import references

_CASES = ((32, 64, "cifar_resnet18"), (224, 8, "resnet18"), (512, 2, "resnet18"))
"""Image size, batch size and model."""


def compare_sdf(image_directory: Path, image_size: int, batch_size: int, model: str) -> list[str]:
    """Return a table row of times per image."""
    images = next(iter(open_dataset(str(image_directory)).splits.values())).limit_size(64)
    pixels = convert_to_float(images.read_images(np.arange(len(images)), ResizeCrop((3, image_size, image_size))))
    workloads = {
        "scipy": lambda: [references.run_sdf_pipeline(image) for image in pixels.contiguous().numpy()],
        "robustkit": lambda: [Sdf().maps(batch) for batch in pixels.split(batch_size)],
    }
    scipy_seconds, sdf_seconds = (seconds / len(pixels) for seconds in measure_median_seconds(workloads).values())
    step = create_training_step(create_batch(batch_size, image_size), model, plugins="at")
    step_seconds = measure_median_seconds({"step": step}, 1)["step"] / batch_size
    return [
        f"{image_size} px",
        f"{scipy_seconds * 1e3:.3g}",
        f"{sdf_seconds * 1e3:.3g}",
        f"{scipy_seconds / sdf_seconds:.1f}×",
        f"{sdf_seconds / step_seconds:.2%}",
    ]


def measure_added_megabytes(plugins: str) -> float:
    """Return the increase in peak memory over two training steps. Call it in a new process."""
    run_step = create_training_step(create_batch(128, 32), "cifar_resnet18", plugins=plugins, pgd={"steps": 1})
    initial_peak = get_peak_megabytes()
    run_step()
    run_step()
    return get_peak_megabytes() - initial_peak


def main(image_directory: Path) -> None:
    """Benchmark ShapePuri on the photographs in IMAGE_DIRECTORY, which has one subdirectory per class."""
    at_peak, shapepuri_peak = (run_in_subprocess(measure_added_megabytes, plugins) for plugins in ("at", "sdf,gad"))
    memory_row = f"{at_peak:.0f}", f"{shapepuri_peak:.0f}", f"{shapepuri_peak / at_peak:.2f}×"
    print_table(("One stream, MB", "Five streams, MB", "Ratio"), [memory_row])
    header = ("Image size", "SciPy, ms", "robustkit, ms", "Ratio", "Fraction of a ResNet-18 PGD-10 step")
    print_table(header, (compare_sdf(image_directory, *case) for case in _CASES))


if __name__ == "__main__":
    typer.run(main)

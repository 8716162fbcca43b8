"""Measures the time per epoch and the peak memory for a dataset and for one ten times as large."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import robustkit
from benchmarks.harness import get_peak_megabytes, print_table, run_in_subprocess
from benchmarks.workloads import DATA_FORMATS, write_dataset


def measure_epoch(data: Path, step_count: int) -> tuple[float, float]:
    """Return the second epoch's seconds, and the peak memory in MB. Call it in a new process."""
    settings: dict[str, Any] = {
        "plugins": "at",
        "pgd.steps": step_count,
        "augment": "flip",
        "validation_attack": "fgsm",
    }
    training_result = robustkit.train(
        data=data, epochs=2, batch_size=32, test_images=0, out=f"{data}-run", quiet=True, **settings
    )
    return training_result.history[-1]["seconds"], get_peak_megabytes()


def measure_rows(image_count: int, image_size: int, step_count: int) -> Iterator[tuple[str, ...]]:
    for data_format in DATA_FORMATS:
        with tempfile.TemporaryDirectory() as directory:
            small_dataset, large_dataset = (
                write_dataset(Path(directory, str(count)), data_format, count, image_size)
                for count in (image_count, 10 * image_count)
            )
            small_seconds, small_peak = run_in_subprocess(measure_epoch, small_dataset, step_count)
            large_seconds, large_peak = run_in_subprocess(measure_epoch, large_dataset, step_count)
        yield (
            data_format,
            f"{small_seconds:.1f} → {large_seconds:.1f}",
            f"{large_seconds / small_seconds:.1f}×",
            f"{small_peak:,.0f} → {large_peak:,.0f}",
        )


def main(count: int = 640, side: int = 128, steps: int = 2) -> None:
    """Train on COUNT and on 10 × COUNT images of SIDE pixels, with STEPS steps of PGD.

    With the defaults, the smaller dataset stays in memory and the larger is streamed, which is the worst case.
    """
    header = (f"{count:,} → {10 * count:,} images, {side} px", "Epoch, s", "Ratio", "Peak MB of the process")
    print_table(header, measure_rows(count, side, steps))


if __name__ == "__main__":
    typer.run(main)

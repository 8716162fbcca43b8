"""Times `train` and `eval` end to end, through the CLI and the Python API, against `baseline_script`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from benchmarks.harness import IS_CPU, get_peak_megabytes, measure_seconds, print_table, run_in_subprocess
from benchmarks.workloads import DATA_FORMATS, write_dataset
from robustkit import evaluate, train

_TRAINING_SETTINGS: dict[str, Any] = {"plugins": "at", "epochs": 1, "test_images": 0}


def run_module(*arguments: object) -> tuple[float, str]:
    """Run `python -m` with `arguments`. Return the seconds from interpreter start to exit, and the stdout."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"python -m {arguments[0]} exited with code {process.returncode}:\n{process.stderr}")
    return time.perf_counter() - start_time, process.stdout


def measure_api(command: str, data: Path, run: Path) -> tuple[float, float]:
    """Return the seconds and the peak memory in MB of the Python function for `command`."""
    if command == "train":
        seconds = measure_seconds(lambda: train(data=data, out=run, quiet=True, **_TRAINING_SETTINGS))
    else:
        seconds = measure_seconds(lambda: evaluate(run, quiet=True))
    return seconds, get_peak_megabytes()


def measure_cli(command: str, data: Path, run: Path, output_directory: Path) -> float:
    """Return the seconds that `robustkit COMMAND` takes."""
    setting_flags = (f"--set={name}={value}" for name, value in _TRAINING_SETTINGS.items())
    arguments = ("--data", data, *setting_flags) if command == "train" else (run,)
    return run_module("robustkit", command, "--out", output_directory, *arguments)[0]


def format_speedup(baseline_seconds: float, robustkit_seconds: float) -> str:
    return f"{baseline_seconds:.1f} / {robustkit_seconds:.1f} = {baseline_seconds / robustkit_seconds:.1f}×"


def compare_commands(directory: Path, data_format: str, image_counts: dict[str, int]) -> Iterator[list[str]]:
    data = write_dataset(directory / "data", data_format, image_counts["train"], 32, image_counts["eval"])
    run = directory / "run"
    for command, image_count in image_counts.items():
        model_path = directory / "baseline.pt" if command == "train" else run
        script_seconds, stdout = run_module("benchmarks.baseline_script", command, data, model_path)
        baseline_seconds, baseline_peak = map(float, stdout.split()[-2:])
        api_seconds, api_peak = run_in_subprocess(measure_api, command, data, run)
        cli_seconds = measure_cli(command, data, run, directory / command)
        speedups = format_speedup(script_seconds, cli_seconds), format_speedup(baseline_seconds, api_seconds)
        yield [f"`{command}`", data_format, f"{image_count:,}", *speedups, f"{baseline_peak:,.0f} / {api_peak:,.0f}"]


def main(training_images: int = 12_800 if IS_CPU else 51_200, test_images: int = 20 if IS_CPU else 500) -> None:
    """Train `small_cnn` for one epoch with PGD-10, then evaluate it. API times exclude interpreter start-up."""

    def measure_rows() -> Iterator[list[str]]:
        for data_format in DATA_FORMATS:
            with tempfile.TemporaryDirectory() as directory:
                yield from compare_commands(
                    Path(directory), data_format, {"train": training_images, "eval": test_images}
                )

    print_table(("Command", "Format", "Images", "CLI, s", "Python API, s", "Peak MB of the process"), measure_rows())


if __name__ == "__main__":
    typer.run(main)

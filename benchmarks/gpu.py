"""Runs the accelerator tests and the main benchmarks offline, each with a timeout."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import typer

from benchmarks.harness import print_table

TEST_PATHS = (
    "tests/models/test_graphs.py",
    "tests/runtime/test_device.py",
    "tests/training/test_accelerators.py",
    "tests/training/test_compilation.py",
    "tests/training/test_fused_sgd.py",
)
"""The tests that use an accelerator if there is one."""


@dataclass(frozen=True)
class Stage:
    name: str
    target: str
    timeout: float
    """In seconds. Unused time carries over to the next stage."""
    python_arguments: Sequence[str]
    summarize_output: Callable[[str], str]
    """Converts the stage's stdout to one table cell."""


def select_columns(*prefixes: str) -> Callable[[str], str]:
    """Return a function that summarises a printed Markdown table by the columns whose names have these prefixes."""

    def summarize_table(stdout: str) -> str:
        header, *rows = (line.strip("| ").split(" | ") for line in stdout.splitlines() if line.startswith("| "))
        indices = [index for index, name in enumerate(header) if name.startswith(prefixes)]
        return "; ".join(", ".join(f"{header[index]}: {row[index]}" for index in indices) for row in rows)

    return summarize_table


def _summarize_training(stdout: str) -> str:
    result = json.loads(stdout)
    seconds = sum(epoch["seconds"] for epoch in result["history"])
    return f"clean {result['clean_accuracy']:.1%}, verdict {result['robust_accuracy']:.1%}, trained in {seconds:.0f} s"


def create_stages(data: str, model: str, image_count: int, output_directory: Path) -> dict[str, Stage]:
    test_arguments = ["-m", "pytest", "-q", "-n", "8", "-m", "slow or not slow", *TEST_PATHS]
    step_arguments = ["-m", "benchmarks.training", "--only", f"(at|gad|dfm) {model}"]
    verdict_arguments = ["-m", "benchmarks.evaluation", str(output_directory / "fast"), data, f"--limit={image_count}"]

    def create_training_stage(key: str, name: str, target: str, timeout: float, selection_flag: str) -> Stage:
        arguments = ["-m", "robustkit", "train", selection_flag, key, "--model", model, "--data", data]
        arguments += ["--out", str(output_directory / key), "--json", "--set", "test_images=10000"]
        return Stage(name, target, timeout, arguments, _summarize_training)

    return {
        "tests": Stage("Tests", "all pass", 150, test_arguments, lambda stdout: stdout.strip().splitlines()[-1]),
        "steps": Stage(
            "PGD-10 steps", "`at` 4× and 2×; others 3×", 300, step_arguments, select_columns("Plugins", "Ratio")
        ),
        "fast": create_training_stage("fast", "`fast`", "43% in 30 s", 90, "--recipe"),
        "verdict": Stage(
            "`verdict`", "100× AutoAttack", 200, verdict_arguments, select_columns("Seconds", "Missed by verdict")
        ),
        "at": create_training_stage("at", "PGD-10 training", "", 300, "--plugins"),
        "strong": create_training_stage("strong", "`strong`", "3 points more in 480 s", 540, "--recipe"),
    }


def run_stages(stages: Sequence[Stage]) -> Iterator[tuple[bool, str]]:
    """Run each stage in a subprocess, and yield a success flag and a summary for it."""
    deadline, environment = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
    for stage in stages:
        deadline += stage.timeout
        command = [sys.executable, *stage.python_arguments]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
        ) as process:
            try:
                stdout, _ = process.communicate(timeout=deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                stdout = None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if stdout is None:
            yield False, "timed out"
            continue
        print(stdout, flush=True)
        if process.returncode:
            yield False, f"failed with exit code {process.returncode}"
        else:
            yield True, stage.summarize_output(stdout)


def main(data: str, model: str = "cifar_resnet18", images: int = 1000, only: str = "") -> None:
    """Run the GPU stages on DATA, a local copy of CIFAR-10. Exit with code 1 if a stage fails or times out.

    IMAGES is the number of images for the comparison with AutoAttack. ONLY is a comma-separated subset of the stages
    tests, steps, fast, verdict (which attacks the model that fast trains), at and strong.
    """
    with tempfile.TemporaryDirectory() as output_directory:
        stages_by_key = create_stages(data, model, images, Path(output_directory))
        stages = [stages_by_key[key] for key in (only.split(",") if only else stages_by_key)]
        success_flags, summaries = zip(*run_stages(stages), strict=True)
    rows = ((stage.name, summary, stage.target) for stage, summary in zip(stages, summaries, strict=True))
    print_table((model, "Measured", "Target on an H100"), rows)
    raise typer.Exit(0 if all(success_flags) else 1)


if __name__ == "__main__":
    typer.run(main)

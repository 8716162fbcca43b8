"""Trains a small model with each objective and each few-step attack, and evaluates it with `verdict`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import robustkit
from benchmarks.harness import print_table

OBJECTIVES = ("natural", "at", "trades", "mart", "consistency", "adaad")
FEW_STEP_ATTACKS = ("fast-fgsm", "n-fgsm", "apgd2")


def measure_rows(output_directory: Path, step_count: int, **settings: Any) -> Iterator[tuple[str, ...]]:
    cases = [(objective, "pgd") for objective in OBJECTIVES] + [("at", attack) for attack in FEW_STEP_ATTACKS]
    for objective, attack in cases:
        options: dict[str, Any] = {"pgd.steps": step_count} if attack == "pgd" else {}
        if objective == "adaad":
            options["adaad.teacher"] = output_directory / "at-pgd"
        run = output_directory / f"{objective}-{attack}"
        training_result = robustkit.train(plugins=objective, attack=attack, out=run, quiet=True, **options, **settings)
        result, seconds = training_result.evaluation, sum(epoch["seconds"] for epoch in training_result.history)
        assert result is not None
        attack_label = "" if objective == "natural" else f"pgd, {step_count} steps" if attack == "pgd" else attack
        yield objective, attack_label, f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}", f"{seconds:.0f}"


def main(data: str, epochs: int = 4, steps: int = 5, test_images: int = 2000) -> None:
    """Train `small_cnn` on DATA with each method. STEPS is the number of PGD steps."""
    with tempfile.TemporaryDirectory() as output_directory:
        rows = measure_rows(Path(output_directory), steps, data=data, epochs=epochs, test_images=test_images)
        print_table(("Objective", "Training attack", "Clean", "verdict", "Training, s"), rows)


if __name__ == "__main__":
    typer.run(main)

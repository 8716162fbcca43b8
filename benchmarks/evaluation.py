"""Compares `verdict` with pyautoattack's standard AutoAttack on the same images."""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from pydantic import TypeAdapter
from safetensors.torch import load_file
from torch import Tensor, nn

import robustkit
from benchmarks.baselines import run_autoattack
from benchmarks.harness import (
    DEVICE,
    DEVICE_CONFIG,
    format_utilization,
    get_peak_megabytes,
    print_table,
    run_in_subprocess,
)
from robustkit.config.runs import Run
from robustkit.evaluation.inputs import load_model_and_samples
from robustkit.evaluation.request import resolve_eval_config
from robustkit.training.workload import count_forward_flops

RESCORING_DRAW_COUNT = 50
AttackInputs = tuple[nn.Module, Tensor, Tensor]
"""A model, images and their labels."""
HEADER = (
    *("Images", "Clean", "AutoAttack", "verdict", "Missed by verdict", "Missed by AutoAttack"),
    *("Seconds", "Passes", "Utilisation", "Peak MB, AutoAttack / verdict"),
)


class InstrumentedModel(nn.Module):
    """Counts forward and backward passes per image, and raises `TimeoutError` after `timeout` seconds."""

    def __init__(self, model: nn.Module, timeout: float = math.inf) -> None:
        super().__init__()
        self.model, self.pass_count, self.deadline = model, 0, time.perf_counter() + timeout

    def count_passes(self, batch: Tensor) -> None:
        self.pass_count += len(batch)

    def forward(self, images: Tensor) -> Tensor:
        if time.perf_counter() > self.deadline:
            raise TimeoutError
        self.count_passes(images)
        logits = self.model(images)
        if logits.requires_grad:
            logits.register_hook(self.count_passes)
        return logits


@dataclass(frozen=True)
class AttackMeasurement:
    robust_indices: set[int] | None
    """None if the attack timed out."""
    seconds: float
    pass_count: int
    added_megabytes: float
    """The increase in peak memory during the attack."""


def load_attack_inputs(model: str, **settings: object) -> AttackInputs:
    """Load the model, images and labels that `robustkit eval` would use for `model` and `settings`."""
    run = Run.open(model) if Path(model).is_dir() else None
    config = resolve_eval_config(settings if run else {"model": model, **settings}, run)
    classifier, samples = load_model_and_samples(config, run, None, None, trust_code=False)
    images, labels = map(torch.cat, zip(*dict(samples.iterate_chunks(64, DEVICE)).values(), strict=True))
    return classifier.to(DEVICE).eval().requires_grad_(False), images.contiguous(), labels


@torch.no_grad()
def score_examples(
    model: nn.Module, examples: Tensor, labels: Tensor, draw_count: int = RESCORING_DRAW_COUNT
) -> Tensor:
    """Return each example's accuracy over `draw_count` plain forward passes."""
    with DEVICE_CONFIG.use_full_precision():
        draws = [torch.cat([model(batch).argmax(1) for batch in examples.split(128)]) for _ in range(draw_count)]
    return (torch.stack(draws) == labels).double().mean(0)


def evaluate_and_rescore(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str = "linf"
) -> tuple[robustkit.Evaluation, Tensor]:
    """Run `verdict`, check that its saved examples are within the budget, and score them without robustkit."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "examples.safetensors")
        result = robustkit.evaluate(model, (images, labels), eps=eps, norm=norm, save_adversarial=path, quiet=True)
        examples = load_file(path)["images"].to(DEVICE)
    assert (examples - images).flatten(1).norm(math.inf if norm == "linf" else 2, 1).max() <= eps + 1e-5
    assert 0 <= examples.min() <= examples.max() <= 1
    return result, score_examples(model, examples, labels, RESCORING_DRAW_COUNT if result.randomized else 1)


def measure_verdict(load_inputs: Callable[[], AttackInputs], eps: float, norm: str) -> AttackMeasurement:
    model, images, labels = load_inputs()
    initial_peak = get_peak_megabytes()
    result, scores = evaluate_and_rescore(model, images, labels, eps, norm)
    robust_indices = set(scores.nonzero()[:, 0].tolist())
    pass_count = result.forward_passes + result.backward_passes
    return AttackMeasurement(robust_indices, result.seconds, pass_count, get_peak_megabytes() - initial_peak)


def measure_autoattack(
    load_inputs: Callable[[], AttackInputs], eps: float, norm: str, timeout: float
) -> AttackMeasurement:
    model, images, labels = load_inputs()
    initial_peak = get_peak_megabytes()
    instrumented_model, robust_indices, start_time = InstrumentedModel(model, timeout), None, time.perf_counter()
    with suppress(TimeoutError):
        robust_indices = run_autoattack(instrumented_model, images, labels, eps, norm)
    seconds = time.perf_counter() - start_time
    return AttackMeasurement(
        robust_indices, seconds, instrumented_model.pass_count, get_peak_megabytes() - initial_peak
    )


def compare_attacks(
    load_inputs: Callable[[], AttackInputs], eps: float, norm: str = "linf", timeout: float = math.inf
) -> list[Any]:
    """Run `verdict` and AutoAttack, each in a separate process.

    Args:
        load_inputs: A picklable function that returns the same model, images and labels on every call.
        eps: The perturbation budget.
        norm: `linf` or `l2`.
        timeout: The time limit for AutoAttack, in seconds.

    Returns:
        One cell for each column of `HEADER`.
    """
    verdict = run_in_subprocess(measure_verdict, load_inputs, eps, norm)
    baseline = run_in_subprocess(measure_autoattack, load_inputs, eps, norm, timeout)
    model, images, labels = load_inputs()
    assert verdict.robust_indices is not None
    if baseline.robust_indices is None:
        baseline_accuracy, missed_cells, relation = "timed out", ["", ""], ">"
    else:
        baseline_accuracy, relation = f"{len(baseline.robust_indices) / len(images):.1%}", "="
        differences = verdict.robust_indices - baseline.robust_indices, baseline.robust_indices - verdict.robust_indices
        missed_cells = [f"{sorted(indices) or 'none'}" for indices in differences]
    return [
        len(images),
        f"{(model(images).argmax(1) == labels).float().mean():.1%}",
        baseline_accuracy,
        f"{len(verdict.robust_indices) / len(images):.1%}",
        *missed_cells,
        f"{baseline.seconds:.0f} / {verdict.seconds:.1f} {relation} {baseline.seconds / verdict.seconds:.1f}×",
        f"{baseline.pass_count:,} / {verdict.pass_count:,} {relation} {baseline.pass_count / verdict.pass_count:.1f}×",
        format_utilization(verdict.pass_count * count_forward_flops(model, images[:2]), verdict.seconds),
        f"{baseline.added_megabytes:,.0f} / {verdict.added_megabytes:,.0f}",
    ]


def main(
    model: str,
    data: str,
    eps: str = "8/255",
    norm: str = "linf",
    limit: int = 1000,
    weights: str | None = None,
    pretrained: bool = False,
    size: int | None = None,
) -> None:
    """Compare verdict with AutoAttack on MODEL, which is a run directory or any value of `eval --model`."""
    load_inputs = partial(
        load_attack_inputs, model, data=data, limit=limit, weights=weights, pretrained=pretrained, size=size
    )
    print_table(HEADER, [compare_attacks(load_inputs, TypeAdapter(robustkit.Number).validate_python(eps), norm)])


if __name__ == "__main__":
    typer.run(main)

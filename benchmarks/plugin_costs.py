"""Compares each plugin's time per step with the expected cost of its forward and backward passes."""

import tempfile
from collections.abc import Iterator
from typing import Any

import typer

import robustkit
from benchmarks.harness import measure_median_seconds, print_table
from benchmarks.workloads import create_batch, create_training_step
from robustkit.testing import create_phase, toy_images
from robustkit.training.workload import count_forward_flops

CASES: list[tuple[str, dict[str, Any], float, int]] = [
    ("trades", {}, 1.05, 2),
    ("mart", {}, 1, 2),
    ("adaad", {}, 2.05, 1),
    ("consistency", {}, 2, 2),
    ("at,awp", {}, 1, 2),
    *((f"at,{name}", {}, 1, 1) for name in ("ema", "jitter", "dfm", "fsr")),
    *((f"at,{name}", {}, 1, 2) for name in ("sdf", "edge", "contour", "skeleton")),
    *(("at,gad", {"gad.net": network}, 1, 3) for network in ("conv", "resnet2", "attention", "linear")),
]
"""Plugins, options, PGD-10 attacks per step and training passes per step. A pass without gradient is 1/20 attack."""
MODEL_AND_BATCH_SIZE = {32: ("cifar_resnet18", 32), 224: ("resnet18", 8)}
"""By image size."""


def count_model_flops(model: str, image_size: int, plugins: str) -> float:
    """Return the FLOPs of one forward pass, including the modules that `plugins` insert."""
    classifier = create_phase(toy_images(20, (3, image_size, image_size), 10), model, plugins=plugins).model
    return count_forward_flops(classifier, create_batch(2, image_size)[0])


def measure_rows(image_size: int, repeat_count: int, plugin_filter: str) -> Iterator[tuple[str, ...]]:
    model, batch_size = MODEL_AND_BATCH_SIZE[image_size]
    batch = create_batch(batch_size, image_size)
    reference_steps = {plugins: create_training_step(batch, model, plugins=plugins) for plugins in ("natural", "at")}
    with tempfile.TemporaryDirectory() as teacher_run:
        data = toy_images(20, (3, image_size, image_size), 10)
        robustkit.train(data=data, model=model, epochs=0, test_images=0, out=teacher_run, quiet=True)
        for plugins, options, attack_count, pass_count in (case for case in CASES if plugin_filter in case[0]):
            required_options = {"adaad.teacher": teacher_run} if plugins == "adaad" else {}
            step = create_training_step(batch, model, plugins=plugins, **options, **required_options)
            durations = measure_median_seconds({**reference_steps, "case": step}, repeat_count)
            natural_seconds, at_seconds, measured_seconds = durations.values()
            flop_ratio = 1.0
            if any(name in plugins for name in ("dfm", "fsr")):
                flop_ratio = count_model_flops(model, image_size, plugins) / count_model_flops(model, image_size, "at")
            attack_seconds = at_seconds - natural_seconds
            expected_seconds = flop_ratio * (attack_count * attack_seconds + pass_count * natural_seconds)
            yield (
                " ".join([plugins, *options.values()]),
                f"{expected_seconds / at_seconds:.2f}",
                f"{measured_seconds / at_seconds:.2f}",
                f"{measured_seconds / expected_seconds - 1:+.0%}",
            )


def main(side: int = 32, repeats: int = 2, only: str = "") -> None:
    """Time the plugin lists that contain the substring ONLY, on images of SIDE pixels: 32 or 224."""
    header = (f"Plugins, {side} px", "Expected, in steps of `at`", "Measured", "Overhead")
    print_table(header, measure_rows(side, repeats, only))


if __name__ == "__main__":
    typer.run(main)

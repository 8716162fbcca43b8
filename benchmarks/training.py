"""Times a PGD-10 training step against an fp32 loop with torchattacks and, on a GPU, the same loop in bf16."""

import re
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import torch
import typer

from benchmarks.baselines import MixedPrecisionModel, create_baseline_update
from benchmarks.harness import (
    IS_CPU,
    Workload,
    create_process_executor,
    format_utilization,
    get_peak_megabytes,
    measure_median_seconds,
    measure_seconds,
    print_table,
)
from benchmarks.workloads import CLASS_COUNT, LARGE_MODELS, create_batch, create_training_step
from robustkit.builders.model_definitions import create_backbone
from robustkit.training.workload import count_forward_flops
from tests.references import create_plain_resnet18

IMPLEMENTATIONS = ("baseline", "robustkit") if IS_CPU else ("baseline", "bf16 baseline", "robustkit")


@dataclass(frozen=True)
class Case:
    plugins: str
    model: str
    image_size: int
    batch_size: int

    @property
    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        return create_batch(self.batch_size, self.image_size)

    def create_baseline_model(self) -> torch.nn.Module:
        if self.model == "cifar_resnet18":
            return create_plain_resnet18((1, 2, 4) if "dfm" in self.plugins else ())
        return create_backbone(self.model, (3, self.image_size, self.image_size), CLASS_COUNT)

    def create_step(self, implementation: str) -> Workload:
        """Return a function that runs one training step with `implementation`, one of `IMPLEMENTATIONS`."""
        if implementation == "robustkit":
            epochs = 1 if IS_CPU else 10**7  # On a GPU, only long phases enable compilation and autotuning.
            return create_training_step(
                self.batch, self.model, plugins=self.plugins, augment="flip", lr=0.01, epochs=epochs
            )
        model = self.create_baseline_model()
        if implementation == "bf16 baseline":
            model = MixedPrecisionModel(model)
        apply_update, _ = create_baseline_update(model, self.plugins.removesuffix(",dfm"))
        return partial(apply_update, *self.batch)

    def count_step_flops(self) -> float:
        """Count an attack iteration as two forward passes, and a training pass as three."""
        pass_count = 2 * 10 + 3 * {"trades": 2, "sdf,gad": 5}.get(self.plugins, 1)
        return count_forward_flops(self.create_baseline_model(), self.batch[0][:2].cpu()) * self.batch_size * pass_count


CASES = (
    *(Case(plugins, "small_cnn", 32, 128) for plugins in ("at", "trades", "sdf,gad")),
    *(Case(plugins, "cifar_resnet18", 32, 128) for plugins in ("at", "trades", "sdf,gad", "at,dfm")),
    *(Case("at", model, 224, 4 if IS_CPU else 32) for model in LARGE_MODELS),
    Case("sdf,gad", "resnet18", 512, 2 if IS_CPU else 16),
)


@cache
def _prepare_step(case: Case, implementation: str) -> tuple[float, Workload]:
    """Return the peak memory before the step is created, and the step. Each worker process creates it once."""
    return get_peak_megabytes(), case.create_step(implementation)


def _measure_step_seconds(case: Case, implementation: str) -> float:
    _, run_step = _prepare_step(case, implementation)
    step_count = 1 if IS_CPU and case.model != "small_cnn" else 10
    return measure_seconds(lambda: [run_step() for _ in range(step_count)]) / step_count


def _measure_added_megabytes(case: Case, implementation: str) -> float:
    initial_peak, _ = _prepare_step(case, implementation)
    return get_peak_megabytes() - initial_peak


def compare_implementations(case: Case, repeat_count: int) -> list[str]:
    """Return the table row of `case`. Each implementation runs in a separate process, to isolate its peak memory."""
    with ExitStack() as stack:
        executors = {name: stack.enter_context(create_process_executor()) for name in IMPLEMENTATIONS}

        def run_in_worker(measure: Callable[[Case, str], float], implementation: str) -> float:
            return executors[implementation].submit(measure, case, implementation).result()

        # Create every step before the timing starts.
        wait([executor.submit(_measure_added_megabytes, case, name) for name, executor in executors.items()])
        round_count = repeat_count * (3 if case.model == "small_cnn" else 1)
        durations = measure_median_seconds(
            {name: name for name in executors}, round_count, partial(run_in_worker, _measure_step_seconds)
        )
        peaks = " / ".join(f"{run_in_worker(_measure_added_megabytes, name):,.0f}" for name in executors)
    *baseline_durations, robustkit_seconds = durations.values()
    throughputs = " / ".join(f"{case.batch_size / seconds:,.1f}" for seconds in durations.values())
    ratios = " / ".join(f"{seconds / robustkit_seconds:.2f}×" for seconds in baseline_durations)
    label = f"{case.model}, {case.image_size} px, batch {case.batch_size}"
    utilization = format_utilization(case.count_step_flops(), robustkit_seconds)
    return [case.plugins, label, throughputs, ratios, utilization, peaks]


def main(only: str = "", repeats: int = 3) -> None:
    """Time the cases whose plugins and model match the regular expression ONLY, such as `at cifar_resnet18`."""
    names = " / ".join(IMPLEMENTATIONS)
    header = ("Plugins", "Model", f"Images/s, {names}", "Ratio", "Utilisation", f"Peak MB, {names}")
    cases = (case for case in CASES if re.search(only, f"{case.plugins} {case.model}"))
    print_table(header, (compare_implementations(case, repeats) for case in cases))


if __name__ == "__main__":
    typer.run(main)

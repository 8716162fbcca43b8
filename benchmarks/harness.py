"""Measures time and memory, and prints result tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from robustkit.runtime.device import DeviceConfig

DEVICE_CONFIG = DeviceConfig.from_settings()
DEVICE = DEVICE_CONFIG.device
IS_CPU = DEVICE.type == "cpu"
Workload = Callable[[], object]


def measure_seconds(workload: Workload) -> float:
    """Return the wall-clock time of one call of `workload`, including the device work that it queues."""
    synchronize = (lambda: None) if IS_CPU else torch.accelerator.synchronize
    synchronize()
    start_time = time.perf_counter()
    workload()
    synchronize()
    return time.perf_counter() - start_time


def measure_median_seconds(
    workloads: Mapping[str, Any], repeat_count: int = 3, timer: Callable[[Any], float] = measure_seconds
) -> dict[str, float]:
    """Time the workloads in alternation, so that drift in the machine's speed affects all of them equally.

    Args:
        workloads: The workloads by name.
        repeat_count: The number of timed calls of each workload, after one warm-up call.
        timer: Runs one value of `workloads`, and returns its duration in seconds.

    Returns:
        The median duration in seconds, by name.
    """
    rounds = [{name: timer(workload) for name, workload in workloads.items()} for _ in range(repeat_count + 1)][1:]
    return {name: statistics.median(durations[name] for durations in rounds) for name in workloads}


@cache
def measure_matmul_throughput() -> float:
    """Return the FLOP/s of a large matrix multiplication in the training dtype."""
    size = 2048 if IS_CPU else 8192
    matrix = torch.randn(size, size, device=DEVICE).to(DEVICE_CONFIG.dtype)
    return 2 * size**3 / measure_median_seconds({"matmul": lambda: matrix @ matrix}, 15)["matmul"]


def format_utilization(flop_count: float, seconds: float) -> str:
    """Format `flop_count / seconds` as a percentage of the matrix multiplication throughput."""
    return f"{flop_count / seconds / measure_matmul_throughput():.0%}"


def get_peak_megabytes() -> float:
    """Return the peak allocated memory on CUDA, or otherwise this process's peak resident set size (Linux only)."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    # Unlike getrusage, VmHWM does not inherit the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10


def create_process_executor() -> ProcessPoolExecutor:
    """Return an executor with one spawned process, whose peak memory is independent of this process's."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    with create_process_executor() as executor:
        return executor.submit(function, *arguments).result()


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a description of the machine, then a Markdown table. Each row is printed as soon as it is available."""
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    print(
        f"\n{platform.machine()} {name}, {torch.get_num_threads()} threads, {DEVICE_CONFIG}, "
        f"{measure_matmul_throughput() / 1e9:,.0f} GFLOP/s in matrix multiplication, torch {torch.__version__}\n"
    )
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)

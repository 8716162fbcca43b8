"""Distributes the unfinished tasks of a sweep over shards and devices."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from multiprocessing.queues import Queue
from pathlib import Path

import torch

from robustkit.attacks.example_cache import is_cache_file
from robustkit.runtime import outputs, user_code
from robustkit.runtime.console import Reporter
from robustkit.runtime.device import DeviceConfig
from robustkit.sweeps.result import get_failure_path
from robustkit.sweeps.tasks import EvaluationTask
from robustkit.sweeps.worker import Worker, report_failure

_process_device = "auto"
"""The device of this pool process."""


def run_shard(
    tasks: Sequence[EvaluationTask],
    store: Path,
    shard_index: int,
    shard_count: int,
    devices: Sequence[str],
    quiet: bool,
) -> None:
    """Run the unfinished tasks that belong to one shard.

    Args:
        tasks: All tasks of the sweep.
        store: The sweep's output directory.
        shard_index: The one-based index of the shard, modulo `shard_count`.
        shard_count: The number of shards.
        devices: The values of `--device`. A single `auto` or `cuda` selects every GPU.
        quiet: Suppress progress output.

    Raises:
        UserError: A device does not exist.
    """
    devices = _resolve_devices(devices)
    # All evaluations of one training belong to the same shard.
    training_directories = dict.fromkeys(task.training.directory for task in tasks)
    shard_directories = set(list(training_directories)[(shard_index - 1) % shard_count :: shard_count])
    pending_tasks = [task for task in tasks if not task.is_finished()]
    shard_tasks = [task for task in pending_tasks if task.training.directory in shard_directories]
    should_cache_examples = sum(bool(task.config.source) for task in pending_tasks) > 1
    reporter, cache_directory = Reporter(quiet), store / "examples"
    reporter.log_message(
        f"{len(tasks) - len(pending_tasks)} of {len(tasks)} cells are done; running {len(shard_tasks)}."
    )
    worker = Worker(devices[0], cache_directory if should_cache_examples else None, user_code.get_consent(), quiet)
    for completed_count, task in enumerate(run_tasks(shard_tasks, worker, devices), 1):
        status = "done" if task.is_finished() else f"failed: see {get_failure_path(task.directory)}"
        reporter.log_message(f"Cell {completed_count} of {len(shard_tasks)} {status}\n")
    if all(task.is_finished() for task in tasks):
        outputs.remove_owned_directory(cache_directory, is_cache_file)


def _resolve_devices(devices: Sequence[str]) -> Sequence[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if list(devices) in (["auto"], ["cuda"]) and len(gpus) > 1:
        return gpus
    for device in devices:
        if device not in gpus:  # Selecting a GPU creates a CUDA context, which holds memory. Only its worker may.
            DeviceConfig.from_settings(device)
    return devices


def run_tasks(tasks: Sequence[EvaluationTask], worker: Worker, devices: Sequence[str]) -> Iterator[EvaluationTask]:
    """Run `tasks` and yield each when it finishes or fails. With several `devices`, start one process per device."""
    if len(devices) == 1 or len(tasks) < 2:
        for task in tasks:
            worker.run_task(task)
            yield task
        return
    context = multiprocessing.get_context("spawn")
    device_queue = context.Queue()
    for device in devices:
        device_queue.put(device)
    thread_count = max(torch.get_num_threads() // len(devices), 1)
    pool = ProcessPoolExecutor(len(devices), context, _initialize_process, (device_queue, thread_count))
    try:
        futures = {pool.submit(_run_task_in_process, replace(worker, quiet=True), task): task for task in tasks}
        for future in as_completed(futures):
            if error := future.exception():
                report_failure(futures[future], error)
            yield futures[future]
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_process(device_queue: "Queue[str]", thread_count: int) -> None:
    global _process_device
    _process_device = device_queue.get()
    torch.set_num_threads(thread_count)


def _run_task_in_process(worker: Worker, task: EvaluationTask) -> None:
    replace(worker, device=_process_device).run_task(task)

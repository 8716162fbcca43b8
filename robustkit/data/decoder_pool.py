"""The decoder processes that all image stores of this process share."""

import atexit
import multiprocessing
import os
import pickle
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch

from robustkit.data.decoder_process import DecoderProcess
from robustkit.data.decoding import ImageLocation, ResizeCrop, decode_image
from robustkit.runtime.errors import UserError

WORKER_COUNT_VARIABLE = "ROBUSTKIT_DECODE_WORKERS"
_MAX_DEFAULT_WORKERS = 32
_POOL_LOCK = threading.Lock()


def get_worker_count() -> int:
    """Return the number of decoder processes: by default, the usable cores divided by the local rank count."""
    if value := os.environ.get(WORKER_COUNT_VARIABLE):
        if not value.isdecimal():
            raise UserError(f"{WORKER_COUNT_VARIABLE} must be a non-negative integer; got '{value}'.")
        return int(value)
    return min(max(_count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1), _MAX_DEFAULT_WORKERS)


@cache
def _count_usable_cores() -> int:
    import joblib  # type: ignore[import-untyped]

    core_count: int = joblib.cpu_count()  # Respects the affinity mask and the cgroup quota.
    # A sweep divides the cores among its worker processes by setting torch's thread count.
    return min(core_count, torch.get_num_threads()) if multiprocessing.parent_process() else core_count


class DecoderPool:
    """Up to `worker_count` processes, started on demand. Each task of `threads` may use one at a time."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.threads = ThreadPoolExecutor(worker_count, "robustkit-decode")
        self._idle_processes = deque[DecoderProcess]()
        atexit.register(self._terminate_processes)  # Runs after the interpreter has joined `threads`.

    def decode_images(self, locations: Sequence[ImageLocation], resize_crop: ResizeCrop) -> bytes | None:
        """Return the concatenated pixels of the images, or None if an image is unreadable or the process fails."""
        pixels = self.map_images(partial(decode_image, resize_crop=resize_crop), locations)
        return None if pixels is None else b"".join(pixels)

    def map_images[T](self, decode: Callable[[ImageLocation], T], locations: Sequence[ImageLocation]) -> list[T] | None:
        """Apply `decode` to each image in one process. Return None if an image is unreadable or the process fails."""
        process = None
        try:
            process = self._acquire_process()
            results = process.map_images(decode, locations)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if process:
                process.terminate()
            warnings.warn(f"A decoder process failed ({error}); the main process decodes its images.", stacklevel=1)
            return None
        self._idle_processes.append(process)
        return results

    def _acquire_process(self) -> DecoderProcess:
        try:
            return self._idle_processes.pop()
        except IndexError:
            return DecoderProcess()

    def _terminate_processes(self) -> None:
        while self._idle_processes:
            self._idle_processes.pop().terminate()


def get_decoder_pool() -> DecoderPool | None:
    """Return this process's pool, or None if the worker count is 0."""
    worker_count = get_worker_count()
    with _POOL_LOCK:  # functools.cache would otherwise create one pool for each concurrent first caller.
        return _create_pool(worker_count, os.getpid()) if worker_count else None


@cache
def _create_pool(worker_count: int, _process_id: int) -> DecoderPool:
    """Create one pool per process id, because a forked child has none of its parent's threads."""
    return DecoderPool(worker_count)

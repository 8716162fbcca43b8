"""Records kernels as a CUDA graph, and leaves the process usable if the recording fails."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, Protocol

import torch

SeedPath = tuple[str | int, ...]
"""The arguments of one call of `Seeds.seed_global_rng`."""


class Recording(Protocol):
    """A sequence of device operations on fixed addresses."""

    def capture_operations(self) -> AbstractContextManager[None]:
        """Record the operations of a `with` block. Raise RuntimeError if one synchronises with the host."""

    def select_generator(self, path: SeedPath) -> AbstractContextManager[None]:
        """Make the recorded operations of a `with` block draw from the generator of `path`."""

    def replay(self, seeds: Mapping[SeedPath, int]) -> None:
        """Run the operations again, with each path's generator reset to its seed."""


RecordingFactory = Callable[[torch.device, Sequence[SeedPath], Any], Recording]
"""Takes the device, the seed paths, and either a recording whose memory pool to share or None."""


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device: the allocator reuses a pool's blocks only on the stream that allocated them."""
    return torch.cuda.Stream(device)


class CudaRecording:
    """Implements `Recording` with a `torch.cuda.CUDAGraph`."""

    def __init__(self, device: torch.device, paths: Sequence[SeedPath], sibling: "CudaRecording | None") -> None:
        # The graph's pool can grow to the size of the eager cache, which torch cannot release during a capture.
        free_bytes, reserved_bytes = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
        if free_bytes < reserved_bytes:
            raise RuntimeError(f"{device} has {free_bytes:,} bytes free, and a capture may need {reserved_bytes:,}")
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        self._pool: Any = sibling._pool if sibling else torch.cuda.graph_pool_handle()
        self._default_generator = torch.cuda.default_generators[device.index]
        # A failed capture leaves its generators unusable, so the default generator is never used in one.
        self._outer_generator = torch.Generator(device)
        self._generators = {path: torch.Generator(device) for path in paths}
        if hasattr(self._graph, "register_generator_state"):  # Later releases of torch register at the first draw.
            for generator in self._generators.values():
                self._graph.register_generator_state(generator)

    @contextmanager
    def capture_operations(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.device(self._device))
            stack.callback(torch.cuda.synchronize)
            torch.cuda.synchronize()
            # cuBLAS must allocate its workspace in this graph's pool, and must not use that workspace afterwards.
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
            torch._C._cuda_clearCublasWorkspaces()
            if gc.isenabled():  # Destroying another graph would invalidate the capture.
                stack.callback(gc.enable)
                gc.disable()
            stack.enter_context(torch.cuda.stream(_get_capture_stream(self._device)))
            stack.enter_context(self._swap_generator(self._outer_generator))
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(self._end_capture)
            stack.enter_context(forbid_synchronization())
            yield

    def _end_capture(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph, which is valid.
                self._graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch raises before it stops routing allocations to the pool.
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            torch._C._cuda_releasePool(self._device.index, self._pool)
            raise

    def select_generator(self, path: SeedPath) -> AbstractContextManager[None]:
        return self._swap_generator(self._generators[path])

    @contextmanager
    def _swap_generator(self, generator: torch.Generator) -> Iterator[None]:
        previous_state = self._default_generator.graphsafe_get_state()
        self._default_generator.graphsafe_set_state(generator)
        try:
            yield
        finally:
            self._default_generator.graphsafe_set_state(previous_state)

    def replay(self, seeds: Mapping[SeedPath, int]) -> None:
        for path, seed in seeds.items():
            self._generators[path].manual_seed(seed)
        self._outer_generator.set_state(self._default_generator.get_state())
        self._graph.replay()
        self._default_generator.set_state(self._outer_generator.get_state())


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Make torch raise an error instead of synchronising with a CUDA device, which would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)

"""Decides when to capture a function, and checks each graph against eager execution."""

import os
import pickle
import random
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from robustkit.models.graphs.cuda import CudaRecording, RecordingFactory
from robustkit.models.graphs.fingerprint import compute_fingerprint
from robustkit.models.graphs.graph import Graph, StagedFunction, Tensors, TracingSeeds, clone_tensors, copy_tensors
from robustkit.runtime.seeding import Seeds

BACKENDS: dict[str, RecordingFactory] = {"cuda": CudaRecording}
"""The recording implementation for each device type."""
GRAPHS_ENVIRONMENT_VARIABLE = "ROBUSTKIT_CUDA_GRAPHS"
"""The environment variable that disables graphs when it is set to 0."""
_TOLERANCE = 1e-2
"""The largest relative L2 error of an output. Atomic additions make some bf16 kernels differ from run to run."""
_CHECKED_REPLAY_INDICES, _CHECK_INTERVAL = (8, 64), 512
_MAX_GRAPH_COUNT = 32
"""Bounds the memory of the static buffers when an attack uses many batch sizes."""

_is_checking: ContextVar[bool] = ContextVar("is checking or capturing", default=False)


class CaptureWarning(UserWarning):
    """A function runs eagerly, because its graph could not be captured or its outputs differ from eager execution."""


def supports_graphs(device: torch.device) -> bool:
    """Return True if `device` has a graph backend and the environment does not disable graphs."""
    return device.type in BACKENDS and os.environ.get(GRAPHS_ENVIRONMENT_VARIABLE) != "0"


@dataclass
class _CacheEntry:
    static_inputs: Tensors = field(default_factory=dict)
    """Copied from the last eager call, so that the first check replays on inputs that differ from the capture's."""
    call_count: int = 0
    replay_count: int = 0
    graph: Graph | None = None
    has_failed: bool = False


class GraphCache:
    """Graphs of functions of one model, by key and input shapes. They share one memory pool.

    Args:
        model: The module whose parameters, buffers and attributes the functions read.
        device: The device of the model and of all inputs.
        warmup_call_count: The number of eager calls of a function before it is captured.
        initial_check_count: The number of consecutive replays that are checked after a capture.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, warmup_call_count: int = 1, initial_check_count: int = 2
    ) -> None:
        self._model, self._device = model, device
        self._warmup_call_count, self._initial_check_count = warmup_call_count, initial_check_count
        self._entries: dict[Hashable, _CacheEntry] = defaultdict(_CacheEntry)
        self._fingerprint: object = None

    def discard_stale_graphs(self) -> None:
        """Discard all graphs if a tensor of the model was reallocated or one of its attributes has changed."""
        if not _is_checking.get() and (fingerprint := compute_fingerprint(self._model)) != self._fingerprint:
            if any(entry.graph for entry in self._entries.values()):
                self._warmup_call_count *= 2  # Exponential backoff, for a model that changes at every update.
            self._fingerprint = fingerprint
            for key in [key for key, entry in self._entries.items() if not entry.has_failed]:
                del self._entries[key]

    def get_graph(
        self, key: Hashable, function: StagedFunction, inputs: Tensors, seeds: Seeds | None = None
    ) -> Graph | None:
        """Return the graph of `function`, capturing it and checking it against eager execution when due.

        The model's buffers and the random state are left unchanged. A failure emits a `CaptureWarning`.

        Args:
            key: Identifies everything that determines the operations of `function`, apart from the model and the
                shapes of `inputs`.
            function: The function to capture.
            inputs: The inputs of the current call.
            seeds: The seeds of the current call, if `function` uses them.

        Returns:
            The graph, or None if the caller must run `function` eagerly.
        """
        if _is_checking.get() or torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active():
            return None
        signature = key, *((name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in inputs.items())
        entry = self._entries[signature]
        entry.call_count += 1
        if not entry.static_inputs:
            is_warm = entry.call_count == self._warmup_call_count and not entry.has_failed
            if (
                is_warm
                and sum(bool(other_entry.static_inputs) for other_entry in self._entries.values()) < _MAX_GRAPH_COUNT
            ):
                entry.static_inputs = clone_tensors(inputs)
            return None
        replay_index, entry.replay_count = entry.replay_count, entry.replay_count + 1
        if (
            replay_index < self._initial_check_count
            or replay_index in _CHECKED_REPLAY_INDICES
            or replay_index % _CHECK_INTERVAL == 0
        ):
            try:
                self._capture_and_check(entry, function, inputs, seeds or Seeds(0, self._device))
            except Exception as error:  # An error in `function` itself is raised again by the caller's eager run.
                entry.graph, entry.static_inputs, entry.has_failed = None, {}, True
                reason = str(error).partition("\n")[0]
                warnings.warn(f"Running without a CUDA graph, which is slower: {reason}", CaptureWarning, stacklevel=1)
        return entry.graph

    def _capture_and_check(self, entry: _CacheEntry, function: StagedFunction, inputs: Tensors, seeds: Seeds) -> None:
        """Capture the graph if there is none yet, and raise RuntimeError if its replay differs from an eager run."""
        tracing_seeds = TracingSeeds(seeds.value, seeds.device)
        fingerprint = compute_fingerprint(self._model)
        with self._isolate_state(entry.replay_count):
            expected = [clone_tensors(outputs) for outputs in function(clone_tensors(inputs), tracing_seeds)]
        if compute_fingerprint(self._model) != fingerprint:
            raise RuntimeError("the forward pass changes the model's Python attributes")
        if entry.graph is None:
            sibling = next((other_entry.graph for other_entry in self._entries.values() if other_entry.graph), None)
            create_recording = partial(BACKENDS[self._device.type], self._device)
            with self._isolate_state(entry.replay_count):
                host_state = self._get_host_random_state()
                paths = tracing_seeds.paths
                entry.graph = Graph(function, entry.static_inputs, len(expected), paths, create_recording, sibling)
                if self._get_host_random_state() != host_state:
                    raise RuntimeError("random numbers are drawn on the host")
        with self._isolate_state(entry.replay_count):
            for stage, outputs in enumerate(expected):
                _check_outputs(entry.graph.replay({} if stage else inputs, seeds, stage), outputs)

    @contextmanager
    def _isolate_state(self, seed: int) -> Iterator[None]:
        """Disable nested caches and seed the global generators with `seed`. On exit, restore the model's buffers."""
        buffers = dict(enumerate(self._model.buffers()))
        saved_buffers, token = clone_tensors(buffers), _is_checking.set(True)
        try:
            with Seeds(seed, self._device).seed_global_rng():
                yield
        finally:
            _is_checking.reset(token)
            # Write through `data`, so that an autograd graph which has saved a buffer stays valid.
            copy_tensors([buffer.data for buffer in buffers.values()], list(saved_buffers.values()))

    def _get_host_random_state(self) -> bytes:
        torch_state = torch.get_rng_state().numpy() if self._device.type != "cpu" else None
        return pickle.dumps((torch_state, np.random.get_state(), random.getstate()))


def _check_outputs(actual: Tensors, expected: Tensors) -> None:
    if actual.keys() != expected.keys():
        raise RuntimeError(f"a replay has the outputs {list(actual)}, but an eager run has {list(expected)}")

    def replace_non_finite_values(tensor: Tensor) -> Tensor:
        return tensor.float().nan_to_num(0.0, 1.0, -1.0)

    references = [replace_non_finite_values(tensor) for tensor in expected.values()]
    differences = torch._foreach_sub([replace_non_finite_values(actual[name]) for name in expected], references)
    errors, norms = (torch.stack(torch._foreach_norm(tensors)) for tensors in (differences, references))
    # The median norm supplies a scale for outputs that are zero up to rounding, such as the gradient of a bias
    # before BatchNorm.
    error = (errors / (norms + _TOLERANCE * norms.median()).clamp_min(torch.finfo().tiny)).max().item()
    if not error <= _TOLERANCE:
        raise RuntimeError(f"a replay differs from an eager run by a relative error of {error:.2g}")

"""A function of tensors, captured with static input and output buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robustkit.models.graphs.cuda import Recording, SeedPath
from robustkit.runtime.seeding import Seeds

Tensors = dict[Any, Tensor]
StagedFunction = Callable[[Tensors, Seeds], Iterator[Tensors]]
"""Yields the outputs of each stage. Stages are replayed separately, so eager code can run between them."""


@dataclass(frozen=True)
class TracingSeeds(Seeds):
    """Records the seed paths that a function passes to `seed_global_rng`."""

    paths: list[SeedPath] = field(default_factory=list)

    def seed_global_rng(self, *names: str | int) -> AbstractContextManager[None]:
        self.paths.append(names)
        return super().seed_global_rng(*names)


@dataclass(frozen=True)
class _CapturingSeeds(Seeds):
    """Switches between a recording's generators, since a generator cannot be reseeded during a capture."""

    recordings: Sequence[Recording] = ()

    def seed_global_rng(self, *names: str | int) -> AbstractContextManager[None]:
        return self.recordings[-1].select_generator(names)


class Graph:
    """A captured function, with one recording per stage. The constructor performs the capture.

    Args:
        function: The function to capture.
        static_inputs: The input buffers, which each replay overwrites.
        stage_count: The number of stages that `function` yields.
        paths: The seed paths that `function` uses.
        create_recording: Takes the seed paths, and either a recording whose memory pool to share or None.
        sibling: A graph whose memory pool to share, or None for a new pool.
    """

    def __init__(
        self,
        function: StagedFunction,
        static_inputs: Tensors,
        stage_count: int,
        paths: Sequence[SeedPath],
        create_recording: Callable[[Sequence[SeedPath], Recording | None], Recording],
        sibling: "Graph | None",
    ) -> None:
        self._inputs, self._paths = static_inputs, tuple(dict.fromkeys(paths))
        self._recordings: list[Recording] = []
        self._outputs: list[Tensors] = []
        self._shared_replay_count: list[int] = sibling._shared_replay_count if sibling else [0]
        stages = function(static_inputs, _CapturingSeeds(0, recordings=self._recordings))
        previous_recording = sibling._recordings[0] if sibling else None
        for _ in range(stage_count):
            self._recordings.append(previous_recording := create_recording(self._paths, previous_recording))
            with previous_recording.capture_operations():
                self._outputs.append(next(stages))

    @property
    def pool_version(self) -> int:
        """The replay count of this graph's memory pool. Any replay may overwrite an earlier stage's activations."""
        return self._shared_replay_count[0]

    def replay(self, inputs: Mapping[Any, Tensor], seeds: Seeds | None = None, stage: int = 0) -> Tensors:
        """Run one stage.

        Args:
            inputs: The values to copy into the static buffers. Omitted inputs keep their previous values.
            seeds: The seeds from which to reset the generators, if the function uses them.
            stage: The stage index.

        Returns:
            Copies of the stage's outputs.
        """
        self._shared_replay_count[0] += 1
        with torch.no_grad():
            for name, tensor in inputs.items():
                self._inputs[name].copy_(tensor)
            self._recordings[stage].replay(
                {path: seeds.derive_seed(*path).value for path in self._paths} if seeds else {}
            )
            return clone_tensors(self._outputs[stage])


def clone_tensors(tensors: Mapping[Any, Tensor]) -> Tensors:
    """Return detached copies, using a single kernel where the data types allow."""
    copies = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    copy_tensors(list(copies.values()), list(tensors.values()))
    return copies


@torch.no_grad()
def copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)

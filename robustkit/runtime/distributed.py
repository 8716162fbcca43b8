"""Collective operations across the ranks of a `torchrun` launch. Without `torchrun`, the world size is 1."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import compress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robustkit.runtime.errors import UserError

_COLLECTIVE_TIMEOUT = timedelta(days=1)
"""One rank's evaluation shard may take hours longer than another's. torchrun detects a rank that has crashed."""


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process. Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _groups: dict[str, dist.ProcessGroup] = field(default_factory=dict, compare=False, repr=False)
    """Process groups by device type. "cpu" has a gloo group, which needs no device sync; others use the default."""

    @classmethod
    @contextmanager
    def join_process_group(cls, device: torch.device) -> Iterator["DistributedContext"]:
        """Initialise the default process group if `WORLD_SIZE` exceeds 1 and the caller has not done so.

        Args:
            device: This rank's device. CUDA selects the NCCL backend, and any other device selects gloo.

        Yields:
            This rank's context. On exit, the process groups created here are destroyed.
        """
        owns_default_group = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
        uses_nccl = device.type == "cuda"
        if owns_default_group:
            dist.init_process_group("nccl" if uses_nccl else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        context = cls(dist.get_rank(), dist.get_world_size(), device) if dist.is_initialized() else cls()
        if context.world_size > 1:
            context._groups["cpu"] = cast(
                dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
            )
        has_finished = False
        try:
            yield context
            context.wait_for_ranks()  # No rank may exit while rank 0 is still writing.
            has_finished = True
        finally:
            # Dropping the last reference joins gloo's threads. One that frees a tensor during interpreter shutdown
            # aborts the process, and torch itself keeps references to the default group.
            if context._groups:
                dist.destroy_process_group(context._groups.pop("cpu"))
            # NCCL's shutdown waits for the other ranks, which may be waiting for this one in a collective. After a
            # failure the process exits instead, and torchrun stops the others.
            if owns_default_group and (has_finished or not uses_nccl):
                dist.destroy_process_group()

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and broadcast its result.

        Args:
            function: Takes no arguments and returns a picklable value.

        Returns:
            The return value of `function`, on every rank.

        Raises:
            UserError: On every rank, if `function` raises it.
        """
        if self.world_size == 1:
            return function()
        payload: list[Any] = [None]
        if self.is_rank_zero:
            try:
                payload = [function()]
            except UserError as error:
                payload = [error]
        dist.broadcast_object_list(payload, src=0, group=self._groups.get("cpu"))
        if isinstance(payload[0], UserError):
            raise payload[0]
        return payload[0]  # type: ignore[no-any-return]

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        gathered_values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(gathered_values, value, self._groups.get("cpu"))
        return gathered_values

    def all_reduce_max(self, values: Sequence[int]) -> Sequence[int]:
        """Return the element-wise maximum of `values` over all ranks."""
        if self.world_size == 1:
            return values
        maxima = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._groups.get("cpu"))
        return maxima.tolist()

    def wait_for_ranks(self) -> None:
        """Block until every rank has called this method."""
        self.all_reduce_max([0])

    def all_reduce_sum_(self, tensors: Sequence[Tensor]) -> None:
        """Sum each of `tensors` over all ranks, in place, with a single all-reduce."""
        if self.world_size > 1 and tensors:
            flat_tensor = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat_tensor, group=self._groups.get(flat_tensor.device.type))
            for tensor, total in zip(tensors, flat_tensor.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def sum_gradients(self, model: nn.Module) -> None:
        """Sum the gradients of `model` over all ranks, in place.

        Call it once per update, after all loss groups, so that any group may leave parameters unused.
        """
        if self.world_size == 1:
            return
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        has_gradient_on_any_rank = self.all_reduce_max([parameter.grad is not None for parameter in parameters])
        gradients = []
        for parameter in compress(parameters, has_gradient_on_any_rank):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.all_reduce_sum_(gradients)

    def average_buffers(self, model: nn.Module) -> None:
        """Average the floating-point buffers of `model` over all ranks, in place.

        Call it after each update, so that rank 0's checkpoint includes every rank's BatchNorm statistics.
        """
        if self.world_size > 1:
            buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
            totals = [buffer.to(torch.float64, copy=True) for buffer in buffers]  # float64 keeps constants exact.
            self.all_reduce_sum_(totals)
            for buffer, total in zip(buffers, totals, strict=True):
                buffer.copy_(total / self.world_size)

    def broadcast_weights(self, model: nn.Module) -> None:
        """Load rank 0's state dict into `model` on every rank."""
        if self.world_size > 1:
            model.load_state_dict(
                self.run_on_rank_zero(lambda: {key: value.cpu() for key, value in model.state_dict().items()})
            )

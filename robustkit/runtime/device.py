"""Selects the device and its floating-point precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from robustkit.runtime.errors import UserError


@dataclass(frozen=True)
class DeviceConfig:
    """A device, and whether forward passes on it use bf16 autocast."""

    device: torch.device
    bf16: bool = False

    @classmethod
    def from_settings(cls, device: str = "auto", precision: str = "auto") -> "DeviceConfig":
        """Resolve the `device` and `precision` settings.

        Args:
            device: `cpu`, `mps`, `cuda` or `cuda:INDEX`. `auto` prefers CUDA, then MPS, then the CPU.
            precision: `bf16` or `fp32`. `auto` selects bf16 if the device supports it natively.

        Raises:
            UserError: The device is not available, or the installed torch has no kernels for it.
        """
        resolved_device = _resolve_device(device)
        _increase_malloc_thresholds()
        return cls(resolved_device, _has_native_bf16(resolved_device) if precision == "auto" else precision == "bf16")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context manager that enables bf16 autocast if `bf16` is set, and otherwise does nothing."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext()

    @contextmanager
    def use_full_precision(self) -> Iterator[None]:
        """Compute in IEEE fp32: disable autocast, and TF32 in convolutions, matrix multiplications and RNNs."""
        with _disable_tf32(), torch.autocast(self.device.type, enabled=False):
            yield

    def activate_device(self) -> AbstractContextManager[Any]:
        """Return a context manager that sets `device` as the current CUDA device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def __str__(self) -> str:
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}"


@contextmanager
def autotune_convolutions() -> Iterator[None]:
    """Enable `cudnn.benchmark` temporarily, unless deterministic algorithms are enabled."""
    cudnn, was_enabled = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = was_enabled or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = was_enabled


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Set both `allow_tf32` and `fp32_precision`, because reading the former raises if the two disagree."""
    backends: Any = torch.backends
    operators = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    operators += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    precisions = [operator.fp32_precision for operator in operators]
    allow_tf32, matmul_precision = True, "highest"  # The defaults, for a program that sets only `fp32_precision`.
    with suppress(RuntimeError):
        allow_tf32 = backends.cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    torch._C._set_cudnn_allow_tf32(False)
    torch.set_float32_matmul_precision("highest")
    for operator in operators:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch._C._set_cudnn_allow_tf32(allow_tf32)
        torch.set_float32_matmul_precision(matmul_precision)
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = "none"  # Inherit from the backend again, if that gives the original value.
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision


def _resolve_device(name: str) -> torch.device:
    # device_count() alone queries NVML, which also counts GPUs whose driver is too old for this torch.
    cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device_counts = {"cuda": cuda_count, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available_types = [device_type for device_type, device_count in device_counts.items() if device_count]
    device_type, _, index = (available_types[0] if name == "auto" else name).partition(":")
    if device_type == "cuda" and not index:
        index = os.environ.get("LOCAL_RANK") or str(torch.cuda.current_device() if device_counts[device_type] else 0)
    is_index_valid = not index or (index.isdecimal() and int(index) < device_counts.get(device_type, 0))
    if device_type not in available_types or not is_index_valid:
        raise UserError(f"This machine has no device '{name}'. Choose from: auto, {', '.join(available_types)}.")
    device = torch.device("cpu") if device_type == "cpu" and not index else torch.device(device_type, int(index or 0))
    if device_type == "cuda":
        _check_kernels(device)
    return device


def _check_kernels(device: torch.device) -> None:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot run on {device}: {str(error).splitlines()[0]}. "
            "Install a build of torch that supports this GPU, or pass --device cpu."
        ) from error


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Every CPU with AMX has these instructions too. Without them bf16 is emulated, and slower than fp32.
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _increase_malloc_thresholds() -> None:
    """Stop glibc from returning freed memory to the kernel, which would cause page faults in every step.

    After it frees one block of up to 32 MiB, glibc retains twice that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

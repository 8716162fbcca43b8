"""A disk cache through which the cells of a sweep reuse the examples generated on a frozen source model."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from robustkit.runtime.files import write_bytes
from robustkit.runtime.seeding import Seeds

_MAX_CACHE_BYTES = 2**32


@dataclass
class _ExampleCache:
    directory: Path
    byte_count: int


_active_cache: ContextVar[_ExampleCache | None] = ContextVar("example cache", default=None)


def is_cache_file(path: Path) -> bool:
    """Return True if `path` has the name and contents of a cache entry."""
    if not re.fullmatch(r"[0-9a-f]{64}\.safetensors", path.name):
        return False
    try:
        with safetensors.safe_open(path, "pt") as file:
            return list(file.keys()) == ["examples"]
    except safetensors.SafetensorError:
        return False


@contextmanager
def enable_example_cache(directory: Path) -> Iterator[None]:
    """Make `get_or_compute_examples` cache its results within this context.

    Args:
        directory: Holds the entries. No entry is added once they would exceed 4 GiB.
    """
    byte_count = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    token = _active_cache.set(_ExampleCache(directory, byte_count))
    try:
        yield
    finally:
        _active_cache.reset(token)


def get_or_compute_examples(
    compute_examples: Callable[[], Tensor], attack_key: object, images: Tensor, labels: Tensor
) -> Tensor:
    """Load examples from the active cache, or compute and store them.

    Args:
        compute_examples: Runs the attack. Its result may depend only on the other arguments and the global RNG state.
        attack_key: Identifies the model, the attack and the threat by its `repr`.
        images: The clean images.
        labels: Their class indices.

    Returns:
        The examples, on the device of `images`.
    """
    # A hit, a miss and a disabled cache all consume exactly one draw of the global generator.
    seeds = Seeds(int(torch.randint(2**62, ())), images.device)
    if cache := _active_cache.get():
        digest = hashlib.sha256(repr((attack_key, seeds.value, images.shape, labels.tolist())).encode())
        digest.update(images.cpu().contiguous().numpy().data)
        if (path := cache.directory / f"{digest.hexdigest()}.safetensors").exists():
            return safetensors.torch.load(path.read_bytes())["examples"].to(images.device)
    with seeds.seed_global_rng():
        examples = compute_examples().contiguous()
    if cache and cache.byte_count + examples.nbytes <= _MAX_CACHE_BYTES:
        write_bytes(path, safetensors.torch.save({"examples": examples.cpu()}))
        cache.byte_count += examples.nbytes
    return examples

"""Derives independent random streams, each a pure function of the run's seed and a sequence of keys."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Seeds:
    """A node in a tree of seeds: `seeds.derive_seed("epoch", 3)` is a child, independent of its siblings."""

    value: int
    device: torch.device | None = None
    """The device whose generator `seed_global_rng` seeds in addition to the CPU's."""

    def derive_seed(self, *keys: str | int) -> "Seeds":
        """Return the child seed for `keys`. The same `value` and `keys` always give the same child."""
        digest = hashlib.blake2b(repr((self.value, *keys)).encode(), digest_size=8).digest()
        return Seeds(int.from_bytes(digest) >> 1, self.device)

    def create_numpy_generator(self) -> np.random.Generator:
        """Return a new NumPy generator seeded with `value`."""
        return np.random.default_rng(self.value)

    def seed_global_rng(self, *keys: str | int) -> AbstractContextManager[None]:
        """Seed the global generators of torch, NumPy and Python for the duration of a `with` block.

        Args:
            *keys: Select the child seed, as in `derive_seed`.

        Returns:
            A context manager that restores the generators' previous states on exit.
        """
        return _seed_global_generators(self.derive_seed(*keys).value, self.device)


def get_default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that torch's random operations use on `device`."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.mps._get_default_mps_generator() if device.type == "mps" else torch.default_generator


@contextmanager
def _seed_global_generators(seed: int, device: torch.device | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for generator in {torch.default_generator, get_default_generator(device or torch.device("cpu"))}:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield

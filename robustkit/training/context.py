"""The inputs of a training phase: what all phases share, including the data order, and what differs between them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from robustkit.attacks.runner import AttackRunner
from robustkit.attacks.threat import Threat
from robustkit.config.schema import TrainConfig
from robustkit.data.augment import Augmentation
from robustkit.data.extra_data import ExtraDataFilter
from robustkit.data.image_set import Indices
from robustkit.data.loader import Loader
from robustkit.hooks.registry import PluginManager
from robustkit.models.classifier import Classifier
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.seeding import Seeds
from robustkit.training.balance import is_skewed, sample_balanced_order


@dataclass(frozen=True)
class PhaseSpec:
    """The settings that differ between the phases of a run."""

    plugins: PluginManager
    epochs: int
    lr: float
    index: int = 0


@dataclass(frozen=True)
class TrainingContext:
    """The objects and settings that are common to all phases of a run."""

    config: TrainConfig
    model: Classifier
    attack_runner: AttackRunner
    threat: Threat
    batch_size: int
    augment: Augmentation
    train_loader: Loader
    device_config: DeviceConfig
    distributed: DistributedContext
    trust_code: bool = False
    extra_data_filter: ExtraDataFilter = field(default_factory=ExtraDataFilter)

    @property
    def microbatch_size(self) -> int:
        """The image count of one forward pass."""
        return max(self.batch_size // (self.distributed.world_size * self.config.accumulate), 1)

    @cached_property
    def balances_classes(self) -> bool:
        return self.config.balance == "auto" and is_skewed(self.train_loader.images.labels)

    @property
    def updates_per_epoch(self) -> int:
        return len(self.train_loader) // self.batch_size

    def iterate_microbatch_indices(self, seeds: Seeds, start_update: int) -> Iterator[Indices]:
        """Shuffle the training images for one epoch, and drop the last, incomplete batch.

        Args:
            seeds: Determines the order.
            start_update: The number of batches to skip.

        Yields:
            The image indices of each of this rank's microbatches.
        """
        generator = seeds.create_numpy_generator()
        labels = self.train_loader.images.labels
        order = (
            sample_balanced_order(labels, generator) if self.balances_classes else generator.permutation(len(labels))
        )
        batches = order[: self.updates_per_epoch * self.batch_size].reshape(-1, self.batch_size)
        for batch in batches[start_update:]:
            rank_indices = np.array_split(batch, self.distributed.world_size)[self.distributed.rank]
            yield from np.array_split(rank_indices, self.config.accumulate)

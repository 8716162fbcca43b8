"""Keeps the held-out images of a run out of the additional training data that plugins open."""

from pathlib import Path

import numpy as np

from robustkit.data.identity_cache import identify_split
from robustkit.data.image_set import DatasetSplits, ImageSet
from robustkit.data.split_record import Role, SplitRecord


class ExtraDataFilter:
    """Filters additional data against `record`, and adds the images that pass to it as training images."""

    def __init__(self, record: SplitRecord | None = None) -> None:
        self._stored_record = self._record = record or SplitRecord.from_roles({})
        self._record_path: Path | None = None

    def select_images(self, dataset: DatasetSplits) -> ImageSet:
        """Return the training split of `dataset` without copies or near copies of validation and test images."""
        split = "train" if "train" in dataset.splits else next(iter(dataset.splits))
        identities = identify_split(dataset, split)
        is_usable = np.isin(self._record.find_roles(identities), (Role.TRAIN, Role.UNSEEN))
        self._record = self._record.add_training_images(identities.select_subset(is_usable))
        if self._record_path:
            self.record_to(self._record_path)
        return dataset.splits[split].select_subset(is_usable)

    def record_to(self, path: Path) -> None:
        """Keep the stored record at `path` up to date from now on."""
        self._record_path = path
        if len(self._record.roles) > len(self._stored_record.roles):
            self._record.write(path)
            self._stored_record = self._record

"""Reads the record of a run's images, and migrates that of format 1, which has only the held-out ids."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from robustkit.builders.data import open_dataset
from robustkit.config import layers
from robustkit.config.runs import Run
from robustkit.config.schema import IN_MEMORY
from robustkit.data.id_splits import contains_most_ids, create_id_mask
from robustkit.data.identity import Identities, concatenate_identities
from robustkit.data.identity_cache import identify_split
from robustkit.data.image_set import DatasetSplits
from robustkit.data.split_record import Role, SplitRecord
from robustkit.data.splits import ROLE_BY_SPLIT, get_source_splits
from robustkit.runtime.errors import UserError


def find_weights_run(weights: str | None) -> Run | None:
    """Return the run whose best or last weights are the file `weights`, if any."""
    if not weights:
        return None
    path = Path(weights).expanduser().resolve()
    run = Run(path.parent)
    return run if run.exists() and path in run.get_weight_paths() else None


def read_split_record(run: Run, dataset: DatasetSplits) -> SplitRecord:
    """Read the record of a run. The run directory is not modified.

    Args:
        run: A run of any supported format.
        dataset: The data of the current command. If the data of a run of format 1 has moved or was in memory, its
            ids are looked up here.

    Returns:
        The images of the run, and those that the runs from whose weights it started trained or validated on.

    Raises:
        UserError: The record is corrupt, or an image is unreadable.
    """
    return _read_record(run, lambda run, data: _migrate_dataset(run, data, dataset))


def read_in_memory_record(run: Run, identities: Identities, ids: Sequence[str]) -> SplitRecord:
    """Like `read_split_record`, for images in memory with these `identities` and `ids`."""

    def migrate_split(run: Run, data: str) -> SplitRecord:
        if training_dataset := _try_open_dataset(data):
            return _migrate_dataset(run, data, training_dataset)
        return _migrate_ids(run, {Role.TRAIN: identities}, ids, is_original=False)

    return _read_record(run, migrate_split)


def _read_record(run: Run, migrate_split: Callable[[Run, str], SplitRecord]) -> SplitRecord:
    if run.read_format_version() > 1:
        return SplitRecord.read(run.record_path)
    config = layers.read_toml(run.config_path)
    record = migrate_split(run, config["data"])
    ancestor = Run(Path(config["init"])) if config.get("init") else find_weights_run(config.get("weights"))
    if ancestor and ancestor != run and ancestor.exists():
        seen_images = [
            split_record.select_seen_images() for split_record in (record, _read_record(ancestor, migrate_split))
        ]
        held_out = {
            role: record.identities.select_subset(record.roles == role) for role in (Role.VALIDATION, Role.TEST)
        }
        is_seen = np.isin(held_out[Role.TEST].hashes, seen_images[1].hashes)
        held_out[Role.TEST] = held_out[Role.TEST].select_subset(~is_seen)
        record = SplitRecord.from_roles(held_out).add_training_images(concatenate_identities(seen_images))
    return replace(record, is_content_ordered=False)


def _try_open_dataset(data: str) -> DatasetSplits | None:
    with suppress(UserError):
        return open_dataset(data)
    return None


def _migrate_dataset(run: Run, data: str, dataset: DatasetSplits) -> SplitRecord:
    training_dataset = dataset if data == dataset.name != IN_MEMORY else _try_open_dataset(data)
    dataset = training_dataset or dataset
    if "train" not in dataset.splits and (dataset.is_partial or len(dataset.splits) > 1):
        return SplitRecord.from_roles({})
    sources = get_source_splits(dataset)
    identities = {ROLE_BY_SPLIT[split]: identify_split(dataset, source) for split, source in sources.items()}
    return _migrate_ids(run, identities, dataset.splits[sources["train"]].ids.tolist(), training_dataset is not None)


def _migrate_ids(
    run: Run, identities: dict[Role, Identities], training_ids: Sequence[str], is_original: bool
) -> SplitRecord:
    """Move the held-out ids from `identities[Role.TRAIN]` to their roles, unless this is not the run's data."""
    held_out_ids = run.read_json("split")
    if not (is_original or any(contains_most_ids(training_ids, ids) for ids in held_out_ids.values())):
        return SplitRecord.from_roles({})
    masks = {ROLE_BY_SPLIT[split]: create_id_mask(training_ids, ids) for split, ids in held_out_ids.items()}
    masks[Role.TRAIN] = ~create_id_mask(training_ids, [name for ids in held_out_ids.values() for name in ids])
    pool = identities[Role.TRAIN]
    return SplitRecord.from_roles(identities | {role: pool.select_subset(mask) for role, mask in masks.items()})

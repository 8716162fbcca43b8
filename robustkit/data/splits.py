"""Partitions a data set by content into training, validation and test images, with copies on one side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from robustkit.data.copies import find_scene_images, group_copies
from robustkit.data.id_splits import HeldOutIds, contains_most_ids, create_id_mask, sample_stratified_indices
from robustkit.data.identity import Identities, Mask, concatenate_identities
from robustkit.data.identity_cache import identify_split
from robustkit.data.image_set import DatasetSplits, ImageSet, Indices
from robustkit.data.sampling import interleave_classes, is_sorted_by_class
from robustkit.data.split_record import Role, SplitRecord
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds

TEST_FRACTION = 0.2
MAX_TEST_COUNT = 10_000
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_COUNT = 1000

_HOLDOUT_SIZES = {
    "test": (TEST_FRACTION, MAX_TEST_COUNT),
    "validation": (VALIDATION_FRACTION, MAX_VALIDATION_COUNT),
}
ROLE_BY_SPLIT = {"train": Role.TRAIN, "validation": Role.VALIDATION, "test": Role.TEST}


@dataclass(frozen=True)
class TrainingSplits:
    """The three splits of a training run."""

    train: ImageSet
    validation: ImageSet
    test: ImageSet
    held_out: HeldOutIds
    record: SplitRecord
    digest: str
    """A hash of the class names, and of the pixels and labels of each split. Names and order do not affect it."""
    origins: dict[str, str]
    """For the validation and test splits, a phrase that says where the images came from."""
    notes: tuple[str, ...]


def get_source_splits(dataset: DatasetSplits) -> dict[str, str]:
    """Map "train", and "validation" and "test" if the data set supplies them, to keys of `dataset.splits`.

    If `dataset` has only training and validation splits, as ImageNet does, its validation split becomes the test
    split and never selects a checkpoint.

    Raises:
        UserError: `dataset` has several splits but none for training.
    """
    if len(dataset.splits) == 1:
        return {"train": next(iter(dataset.splits))}
    if "train" not in dataset.splits:
        raise UserError(f"{dataset.name} has validation and test splits, but no train split.")
    if "test" not in dataset.splits:
        return {"train": "train", "test": "validation"}
    return {split: split for split in ROLE_BY_SPLIT if split in dataset.splits}


def split_dataset(
    dataset: DatasetSplits,
    split_seed: int,
    earlier_record: SplitRecord | None = None,
    format_1_ids: HeldOutIds | None = None,
) -> TrainingSplits:
    """Keep the splits of a data set without their copies of training images, and hold out the missing splits.

    Args:
        dataset: The data set to split.
        split_seed: Seeds the choice of the held-out images.
        earlier_record: The record of the run that is resumed or supplies the initial weights. Its held-out images
            are reused if most are present, and the images that it trained or validated on are never test images.
        format_1_ids: The held-out ids of a resumed run of format 1, whose splits and order are reproduced.

    Returns:
        The three splits, and their record.

    Raises:
        UserError: An image is unreadable, `dataset` has no training split, or too few images remain for a split.
    """
    splitter = _Splitter(dataset, earlier_record or SplitRecord.from_roles({}), is_format_1=format_1_ids is not None)
    if format_1_ids is None:
        splitter.drop_copies()
    for split in _HOLDOUT_SIZES:
        if split not in splitter.indices:
            splitter.hold_out(split, Seeds(split_seed).derive_seed(split), format_1_ids)
    return splitter.create_splits()


def order_by_content(labels: Indices, identities: Identities) -> Indices:
    """Return an order that depends only on pixels and labels, and whose prefixes have the classes in proportion."""
    return interleave_classes(labels, identities.hashes)


class _Splitter:
    """Assigns indices into the concatenated splits of a data set to the splits of a run."""

    def __init__(self, dataset: DatasetSplits, earlier_record: SplitRecord, is_format_1: bool) -> None:
        self._dataset, self._earlier_record = dataset, earlier_record
        self._is_content_based = not (dataset.is_immutable or is_format_1)
        sources = get_source_splits(dataset)
        self._images = {split: dataset.splits[source] for split, source in sources.items()}
        self._identities = concatenate_identities([identify_split(dataset, source) for source in sources.values()])
        self._labels = np.concatenate([images.labels for images in self._images.values()])
        sizes = list(map(len, self._images.values()))
        self._starts = dict(zip(sources, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True))
        self.indices = {split: self._starts[split] + np.arange(len(self._images[split])) for split in sources}
        self._origins = {split: f"the data's {source} split" for split, source in sources.items()}
        self._held_out_splits, self._notes = list[str](), list[str]()
        self._roles = earlier_record.find_roles(self._identities)
        self._groups = self._group_copies() if self._is_content_based else np.arange(len(self._labels))

    def _group_copies(self) -> Indices:
        groups = group_copies(self._identities)
        if (is_scene := find_scene_images(self._identities, groups, self._labels)).any():
            self._notes.append(
                f"{is_scene.sum():,} images resemble most of their class. Among them, only identical images count "
                "as copies."
            )
            self._identities.thumbnails[is_scene] = 0  # A blank thumbnail matches no other.
            groups = group_copies(self._identities)
        train_groups = groups[self.indices["train"]]
        if copy_count := len(train_groups) - len(np.unique(train_groups)):
            self._notes.append(f"{copy_count:,} images are copies or near copies of others, and stay in their split.")
        return groups

    def _find_copies(self, indices: Indices, originals: Indices | Mask) -> Mask:
        return np.isin(self._groups[indices], self._groups[originals])

    def drop_copies(self) -> None:
        """Remove the copies of training images from the supplied splits, and of test images from validation."""
        for split in (split for split in _HOLDOUT_SIZES if split in self.indices):
            indices = self.indices.pop(split)
            originals = np.concatenate([self.indices[name] for name in ("train", "test") if name in self.indices])
            is_copy = self._find_copies(indices, originals)
            if split == "test":
                is_copy |= self._roles[indices] < Role.TEST
            if is_copy.any():
                self._notes.append(
                    f"{is_copy.sum():,} of the {len(indices):,} images of {self._origins[split]} are left out as "
                    f"copies or near copies of {'training' if split == 'test' else 'training or test'} images."
                )
            if not is_copy.all():
                self.indices[split] = indices[~is_copy]

    def hold_out(self, split: str, seeds: Seeds, format_1_ids: HeldOutIds | None) -> None:
        """Move images from the training split to `split`."""
        pool, role = self.indices["train"], ROLE_BY_SPLIT[split]
        if format_1_ids is not None:
            is_selected, origin = self._select_by_id(pool, format_1_ids.get(split, ())), "held out by this run"
        else:
            is_eligible = ~self._find_copies(pool, self._roles < role)
            is_selected = is_eligible & self._find_copies(pool, self._roles == role)
            origin = "held out from the training images, as in the stored run"
            if not self._earlier_record.has_most_images(role, int(is_selected.sum())):
                # Validation on images that the initial weights were trained on affects no reported figure.
                is_eligible |= split == "validation" and not is_eligible.any()
                is_selected = self._sample_images(pool, is_eligible, split, seeds)
                origin = "held out from the training images"
        self.indices[split], self.indices["train"] = pool[is_selected], pool[~is_selected]
        self._origins[split] = origin
        self._held_out_splits.append(split)
        if (remaining_count := len(self.indices["train"])) < 2:
            raise UserError(
                f"{self._dataset.name} has too few distinct images: holding out the {split} split leaves "
                f"{remaining_count} for training, and the minimum is 2."
            )

    def _select_by_id(self, pool: Indices, ids: Sequence[str]) -> Mask:
        if not contains_most_ids(self._images["train"].ids, ids):
            raise UserError(
                f"Cannot resume: {self._dataset.name} no longer has the image names or rows that the run held out, "
                "and a run of format 1 identifies its images only by those. Restore the data set."
            )
        return create_id_mask(self._images["train"].ids, ids)[pool]

    def _sample_images(self, pool: Indices, is_eligible: Mask, split: str, seeds: Seeds) -> Mask:
        if not is_eligible.any():
            raise UserError(
                f"The initial weights were trained or validated on every image of {self._dataset.name}, so none is "
                "left for testing. Add a test split or new images to --data."
            )
        fraction, max_count = _HOLDOUT_SIZES[split]
        candidates = pool[is_eligible]
        sample_count = min(max(round(len(pool) * fraction), 1), max_count)
        if not self._is_content_based:
            sample_count = min(sample_count, len(candidates))
            return np.isin(pool, candidates[sample_stratified_indices(self._labels[candidates], sample_count, seeds)])
        return self._find_copies(pool, self._sample_groups(candidates, sample_count, seeds))

    def _sample_groups(self, candidates: Indices, image_count: int, seeds: Seeds) -> Indices:
        """Return one image of each chosen group. The groups total `image_count` images, as far as their sizes allow."""
        candidates = candidates[np.lexsort((self._labels[candidates], self._identities.hashes[candidates]))]
        _, first_indices, sizes = np.unique(self._groups[candidates], return_index=True, return_counts=True)
        leaders = candidates[first_indices]
        # Multiplication by an odd number permutes the hashes, so each seed gives another order.
        keys = self._identities.hashes[leaders] * (seeds.create_numpy_generator().integers(2**64, dtype=np.uint64) | 1)
        chosen_groups, size_list = [], sizes.tolist()
        for group in interleave_classes(self._labels[leaders], keys, sizes).tolist():
            if size_list[group] <= image_count:
                chosen_groups.append(group)
                image_count -= size_list[group]
        return leaders[chosen_groups or [int(sizes.argmin())]]

    def create_splits(self) -> TrainingSplits:
        digest, images, identities = xxhash.xxh3_128(ascii(self._dataset.classes).encode()), {}, {}
        for split, role in ROLE_BY_SPLIT.items():
            indices, source = self.indices[split], "train" if split in self._held_out_splits else split
            identities[role], labels = self._identities.select_subset(indices), self._labels[indices]
            order = order_by_content(labels, identities[role])
            digest.update(identities[role].hashes[order].tobytes() + labels[order].tobytes())
            # A shuffled test split keeps its order, so that its first images are those of published figures.
            if self._is_content_based and (source != "test" or is_sorted_by_class(labels)):
                indices = indices[order]
            images[split] = self._images[source].select_subset(indices - self._starts[source])
        return TrainingSplits(
            **images,
            held_out={split: images[split].ids.tolist() for split in self._held_out_splits},
            record=SplitRecord.from_roles(identities).add_training_images(self._earlier_record.select_seen_images()),
            digest=digest.hexdigest(),
            origins=self._origins,
            notes=tuple(self._notes),
        )

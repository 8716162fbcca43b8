"""Selects the images that an evaluation scores."""

from dataclasses import dataclass

import numpy as np

from robustkit.data.identity import Identities
from robustkit.data.identity_cache import identify_split
from robustkit.data.image_set import DatasetSplits, ImageSet, Indices
from robustkit.data.sampling import is_sorted_by_class
from robustkit.data.split_record import Role, SplitRecord
from robustkit.data.splits import order_by_content
from robustkit.runtime.errors import UserError

_ALWAYS_COMPARED_COUNT = 10_000
_COMPARED_PER_SCORED_IMAGE = 20
"""Together they bound the training images that are decoded to check the test split for a model without a run."""


@dataclass(frozen=True)
class Selection:
    """The images to score, and the reasons for the choice."""

    indices: Indices
    origin: str
    notes: tuple[str, ...] = ()


def select_evaluation_images(
    dataset: DatasetSplits, record: SplitRecord | None = None, limit: int | None = None
) -> tuple[ImageSet, Selection]:
    """Select the images of a data set that an evaluation scores.

    Args:
        dataset: Supplies its test split, or else its validation split, or else all of its images.
        record: The record of the run that trained the model, if any.
        limit: The maximum image count.

    Returns:
        At most `limit` images, and the selection to which `limit` was applied.

    Raises:
        UserError: An image is unreadable, or every labelled image is a training image.
    """
    split = next((name for name in ("test", "validation") if name in dataset.splits), next(iter(dataset.splits)))
    is_unsplit = len(dataset.splits) == 1 and not dataset.is_partial
    origin = "data without a test split" if is_unsplit else f"the data's {split} split"
    images, has_train_split = dataset.splits[split], split != "train" and "train" in dataset.splits
    if record:
        keeps_order = dataset.is_immutable or not record.is_content_ordered
        selection = select_unseen_images(identify_split(dataset, split), images.labels, record, origin, keeps_order)
        if has_train_split and not len(selection.indices):
            # `split_dataset` holds out test images if the test split has only copies.
            images, identities = dataset.splits["train"], identify_split(dataset, "train")
            selection = select_unseen_images(identities, images.labels, record, "the data's train split", keeps_order)
    elif has_train_split:
        selection = _drop_identical_images(dataset, split, origin, limit)
    elif split == "train" and dataset.has_unlabelled_split:
        raise UserError(
            f"The held-out split of {dataset.name} has no labels, which leaves only training images. Label it, or "
            "pass the training split alone as --data if the model was not trained on it."
        )
    else:
        selection = Selection(np.arange(len(images)), origin)
    require_images(selection, dataset.name)
    return images.select_subset(selection.indices).limit_size(limit), selection


def select_unseen_images(
    identities: Identities, labels: Indices, record: SplitRecord, origin: str, keeps_order: bool
) -> Selection:
    """Select the test images of `record` if `identities` is its data set, and otherwise all its unseen images."""
    roles = record.find_roles(identities)
    is_seen, is_test = roles < Role.TEST, roles == Role.TEST
    has_test_images = record.has_most_images(Role.TEST, int(is_test.sum()))
    is_training_data = has_test_images and 2 * is_seen.sum() > np.count_nonzero(record.roles < Role.TEST)
    indices = np.flatnonzero(is_test if is_training_data else ~is_seen)
    if has_test_images and not keeps_order and (is_training_data or is_sorted_by_class(labels[indices])):
        indices = indices[order_by_content(labels[indices], identities.select_subset(indices))]
    notes = []
    if is_seen.any():
        notes.append(
            f"{is_seen.sum():,} of {len(roles):,} images are left out: the model was trained or validated on them, "
            "or on copies or near copies of them."
        )
    if new_count := len(roles) - int(is_seen.sum()) - len(indices):
        notes.append(f"{new_count:,} images that were added after training are left out.")
    return Selection(indices, "the run's own test images" if is_training_data else origin, tuple(notes))


def require_images(selection: Selection, dataset_name: str) -> None:
    if not len(selection.indices):
        raise UserError(
            f"No test image is left in {dataset_name}: the remaining images were used in training or validation, or "
            "are copies of such images. Restore the test images, or select another data set with --data."
        )


def _drop_identical_images(dataset: DatasetSplits, split: str, origin: str, limit: int | None) -> Selection:
    """Leave out the exact copies of training images. Near copies stay, as they do in published figures."""
    image_count, training_count = len(dataset.splits[split]), len(dataset.splits["train"])
    scored_count = min(image_count, limit or image_count)
    if training_count > max(_ALWAYS_COMPARED_COUNT, _COMPARED_PER_SCORED_IMAGE * scored_count):
        note = f"The {training_count:,} images of the train split were not searched for copies of test images."
        return Selection(np.arange(image_count), origin, (note,))
    record = SplitRecord.from_roles({Role.TRAIN: identify_split(dataset, "train")})
    identities = identify_split(dataset, split)
    is_identical = np.isin(identities.hashes, record.identities.hashes)
    notes = []
    if is_identical.any():
        notes.append(f"{is_identical.sum():,} of {image_count:,} images are left out as copies of training images.")
    if near_count := np.count_nonzero(record.find_roles(identities)[~is_identical] == Role.TRAIN):
        notes.append(f"{near_count:,} near copies of training images are kept, as in published figures.")
    return Selection(np.flatnonzero(~is_identical), origin, tuple(notes))

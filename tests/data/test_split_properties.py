"""Splits depend on content only, and no training image is selected for testing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustkit import UserError
from robustkit.data import create_tensor_dataset
from robustkit.data.sampling import select_limited_indices
from robustkit.data.selection import select_evaluation_images
from robustkit.data.splits import split_dataset
from robustkit.testing import toy_images

IMAGES, LABELS = toy_images(80, (1, 8, 8))
INDEX_LISTS = st.lists(st.integers(0, 79), min_size=1, max_size=60)


def create_dataset(**indices_by_split):
    """Return a data set in which each image's id is its index into IMAGES."""
    datasets = {split: create_tensor_dataset(IMAGES[rows], LABELS[rows]) for split, rows in indices_by_split.items()}
    splits = {
        split: replace(dataset.splits["train"], ids=np.array(indices_by_split[split], object))
        for split, dataset in datasets.items()
    }
    return replace(datasets["train"], splits=splits)


def list_ids(splits):
    return [images.ids.tolist() for images in (splits.train, splits.validation, splits.test)]


@given(st.permutations([*range(40), *range(10)]), st.integers(0, 9))
def test_reordering_changes_neither_split_nor_order(indices, seed):
    expected, actual = (split_dataset(create_dataset(train=rows), seed) for rows in (sorted(indices), indices))
    assert (list_ids(actual), actual.digest) == (list_ids(expected), expected.digest)
    assert (
        select_evaluation_images(create_dataset(train=indices), expected.record)[0].ids.tolist()
        == list_ids(expected)[2]
    )


@given(st.lists(st.integers(40, 79)), st.permutations(range(40)))
def test_inserted_images_do_not_change_the_held_out_images(inserted, indices):
    first_splits = split_dataset(create_dataset(train=list(range(40))), 0)
    dataset = create_dataset(train=[*inserted, *indices])
    assert list_ids(split_dataset(dataset, 1, first_splits.record))[1:] == list_ids(first_splits)[1:]
    assert select_evaluation_images(dataset, first_splits.record)[0].ids.tolist() == list_ids(first_splits)[2]


@given(st.lists(st.fixed_dictionaries({"train": INDEX_LISTS}, optional={"test": INDEX_LISTS}), max_size=3), INDEX_LISTS)
def test_no_image_of_a_run_or_its_ancestors_is_a_test_image(generations, evaluated_indices):
    record, seen_ids = None, set()
    for index, indices_by_split in enumerate([{"train": []}, *generations]):
        new_indices = list(range(20 * index, 20 * index + 20))
        dataset = create_dataset(**indices_by_split | {"train": indices_by_split["train"] + new_indices})
        try:
            splits = split_dataset(dataset, index, record)
        except UserError:  # The ancestors saw every image.
            continue
        train_ids, validation_ids, test_ids = list_ids(splits)
        record, seen_ids = splits.record, seen_ids | {*train_ids, *validation_ids}
        assert test_ids
        assert seen_ids.isdisjoint(test_ids)
    dataset = create_dataset(train=evaluated_indices)
    if seen_ids.issuperset(evaluated_indices):
        with pytest.raises(UserError, match="used in training"):
            select_evaluation_images(dataset, record)
    else:
        assert seen_ids.isdisjoint(select_evaluation_images(dataset, record)[0].ids)


@given(st.integers(0, 39), st.integers(0, 63), st.booleans())
def test_any_pixel_or_label_changes_the_digest(index, pixel, changes_label):
    images, labels = IMAGES[:40].clone(), LABELS[:40].clone()
    first_splits = split_dataset(create_tensor_dataset(images, labels), 0)
    if changes_label:
        labels[index] = (labels[index] + 1) % 3
    else:
        images[index].view(-1)[pixel] += 1 / 4096
    assert split_dataset(create_tensor_dataset(images, labels), 0, first_splits.record).digest != first_splits.digest


def test_test_images_that_copy_training_images_are_counted_and_left_out():
    dataset = create_dataset(train=list(range(40)), test=list(range(35, 50)))
    splits = split_dataset(dataset, 0)
    assert splits.test.ids.tolist() == list(range(40, 50))
    assert splits.notes[0].startswith("5 of the 15 images")
    for record in (splits.record, None):
        images, selection = select_evaluation_images(dataset, record)
        assert images.ids.tolist() == list(range(40, 50))
        assert selection.notes[0].startswith("5 of 15 images are left out")


SORTED_LABELS = np.arange(10).repeat(100)


@pytest.mark.parametrize(
    "labels",
    [
        np.roll(SORTED_LABELS, 1),
        np.arange(10).repeat(50)[np.arange(1000) % 500],
        np.concatenate([np.arange(500) % 5, 5 + np.arange(500) % 5]),
    ],
    ids=["one row moved", "sorted shards", "disjoint shards"],
)
def test_limit_selects_classes_in_proportion(labels):
    assert np.bincount(labels[select_limited_indices(labels, 300)]).tolist() == [30] * 10


def test_limit_includes_rare_classes():
    labels = np.array([0] * 501 + [1] + [2] * 500)
    assert np.bincount(labels[select_limited_indices(labels, 7)]).tolist() == [3, 1, 3]


@pytest.mark.parametrize("limit", [1, 10, 300])
def test_limit_keeps_first_images_of_shuffled_data(limit):
    assert select_limited_indices(SORTED_LABELS[torch.randperm(1000)], limit).tolist() == list(range(limit))

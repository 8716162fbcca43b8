"""The conformance checks of data sources."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robustkit.data.decoding import ResizeCrop
from robustkit.data.image_set import SPLIT_NAMES, DatasetSplits, ImageSet, sample_indices_evenly
from robustkit.runtime.seeding import Seeds
from robustkit.testing.source_checks import SourceUnderTest, check_exclusivity, check_recognition

_SAMPLE_COUNT = 32
_COMPARISON_RESIZE = ResizeCrop((3, 16, 16))


def _open_dataset(
    source_under_test: SourceUnderTest, value: str | None = None, preferred_splits: Sequence[str] = (), seed: int = 0
) -> DatasetSplits:
    with Seeds(seed).seed_global_rng():
        dataset = source_under_test.call_hook(
            data=value or source_under_test.example, preferred_splits=preferred_splits, needs_labels=True
        )
    assert isinstance(dataset, DatasetSplits), f"The hook must return a DatasetSplits; got {type(dataset).__name__}."
    return dataset


def _read_sample(images: ImageSet, resize_crop: ResizeCrop = _COMPARISON_RESIZE) -> Tensor:
    return images.read_images(sample_indices_evenly(len(images), _SAMPLE_COUNT), resize_crop)


def _assert_same_splits(actual: DatasetSplits, expected: DatasetSplits, *, allow_partial: bool = False) -> None:
    """Assert that the classes, ids and labels are equal. No image is read."""
    assert actual.name == expected.name, f"`name` changed from {expected.name!r} to {actual.name!r}."
    assert actual.classes == expected.classes, "`classes` changed."
    splits, expected_splits = set(actual.splits), set(expected.splits)
    assert splits == expected_splits or (allow_partial and splits < expected_splits), (
        f"The splits changed from {sorted(expected_splits)} to {sorted(splits)}."
    )
    for split, images in actual.splits.items():
        assert np.array_equal(images.ids, expected.splits[split].ids), f"The ids of '{split}' changed."
        assert np.array_equal(images.labels, expected.splits[split].labels), f"The labels of '{split}' changed."


def check_labels(source_under_test: SourceUnderTest) -> None:
    """Require the source to return non-empty splits, distinct class names, and a valid label per image."""
    dataset = _open_dataset(source_under_test)
    class_count, split_names = len(dataset.classes), sorted(set(SPLIT_NAMES.values()))
    assert all(isinstance(name, str) for name in dataset.classes), "`classes` must contain only strings."
    assert len(set(dataset.classes)) == class_count, "`classes` contains duplicates."
    assert dataset.splits, "`splits` is empty."
    for split, images in dataset.splits.items():
        assert split in split_names, f"A split must be one of {split_names}; got {split!r}."
        assert len(images), f"The split '{split}' is empty. Omit it."
        assert images.labels.shape == (len(images),), (
            f"The split '{split}' has {len(images)} images, and labels of shape {images.labels.shape}."
        )
        invalid_labels = images.labels[(images.labels < 0) | (images.labels >= class_count)]
        assert not len(invalid_labels), f"Labels must be in [0, {class_count}); got {invalid_labels[0]} in '{split}'."


def check_ids(source_under_test: SourceUnderTest) -> None:
    """Require the source to assign different string ids to different images, across all splits."""
    first_occurrences: dict[str, tuple[ImageSet, int]] = {}
    for images in _open_dataset(source_under_test).splits.values():
        for index, image_id in enumerate(images.ids):
            assert isinstance(image_id, str), f"An id must be a string; got {image_id!r}."
            if image_id in first_occurrences:  # Content hashes repeat for identical images, which is valid.
                pixels, other_pixels = (
                    image_set.read_images(np.array([row]), _COMPARISON_RESIZE)
                    for image_set, row in ((images, index), first_occurrences[image_id])
                )
                assert torch.equal(pixels, other_pixels), f"Different images have the id {image_id!r}."
            first_occurrences.setdefault(image_id, (images, index))


def check_decoding(source_under_test: SourceUnderTest) -> None:
    """Require the source to read images at any requested shape, as uint8 or as floats in [0, 1]."""
    for images in _open_dataset(source_under_test).splits.values():
        for shape in (min(images.sample_shapes()), (3, 13, 18)):
            pixels = _read_sample(images, ResizeCrop(shape))
            expected_shape = (min(len(images), _SAMPLE_COUNT), *shape)
            assert pixels.shape == expected_shape, f"Expected the shape {expected_shape}; got {tuple(pixels.shape)}."
            if pixels.dtype != torch.uint8:
                assert pixels.dtype == torch.float32, f"Images must be uint8 or float32; got {pixels.dtype}."
                assert ((pixels >= 0) & (pixels <= 1)).all(), (
                    f"Float images must be in [0, 1]; got [{pixels.min():.3g}, {pixels.max():.3g}]."
                )


def check_stability(source_under_test: SourceUnderTest) -> None:
    """Require the source to return the same classes, ids, labels and pixels on every call, under any seed."""
    first_dataset, second_dataset = (_open_dataset(source_under_test, seed=seed) for seed in (0, 1))
    _assert_same_splits(second_dataset, first_dataset)
    for split, images in first_dataset.splits.items():
        assert torch.equal(_read_sample(images), _read_sample(second_dataset.splits[split])), (
            f"The pixels of '{split}' changed."
        )


def check_reopening(source_under_test: SourceUnderTest) -> None:
    """Require the source to return a `name` that opens the same data from another working directory."""
    expected = _open_dataset(source_under_test)
    with source_under_test.enter_empty_directory():
        source_under_test.assert_source_selected(expected.name)
        _assert_same_splits(_open_dataset(source_under_test, expected.name), expected)


def check_partial_splits(source_under_test: SourceUnderTest) -> None:
    """Require the source to omit splits only if `preferred_splits` allows it, and then set `is_partial`."""
    complete_dataset = _open_dataset(source_under_test)
    assert not complete_dataset.is_partial, "`is_partial` is set although `preferred_splits` is empty."
    preferred_splits = ("test", "validation")
    partial_dataset = _open_dataset(source_under_test, preferred_splits=preferred_splits)
    _assert_same_splits(partial_dataset, complete_dataset, allow_partial=partial_dataset.is_partial)
    required_splits = [split for split in preferred_splits if split in complete_dataset.splits][
        :1
    ] or complete_dataset.splits
    assert partial_dataset.splits.keys() >= set(required_splits), (
        f"Expected {list(required_splits)}; got {[*partial_dataset.splits]}."
    )


CHECKS = (
    check_recognition,
    check_exclusivity,
    check_labels,
    check_ids,
    check_decoding,
    check_stability,
    check_reopening,
    check_partial_splits,
)

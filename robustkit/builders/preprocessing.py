"""Chooses the input shape of a model, and how images are resized to it."""

from collections import Counter
from dataclasses import replace

from robustkit.config.schema import IN_MEMORY, Config
from robustkit.data.image_set import DatasetSplits, sample_indices_evenly
from robustkit.models.classifier import ModelSpec
from robustkit.models.definition import ModelDefinition
from robustkit.runtime.errors import UserError

_MAX_NATIVE_SIDE = 512
_SHAPE_SAMPLE_COUNT = 64
_MIN_LARGE_MAJORITY_SHARE = 0.9
"""The share that a size above the model's default needs. Photo collections often have a smaller majority."""
_NORMALIZATIONS = {"imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


def choose_preprocessing(
    config: Config, dataset: DatasetSplits, definition: ModelDefinition, *, is_size_unlimited: bool, has_new_head: bool
) -> tuple[ModelSpec, list[str]]:
    """Choose the image shape, the resizing and the normalisation. By default images keep the size of their majority.

    Args:
        config: Supplies `size`, `channels`, `pretrained`, `normalize`, `mean` and `std`.
        dataset: The images.
        definition: The preprocessing that the model expects.
        is_size_unlimited: Keep a size above 512 px too.
        has_new_head: The model is adapted to `dataset`, so images that need no reduction are not cropped.

    Returns:
        A spec without classes, and notes on the decisions.

    Raises:
        UserError: The requested normalisation does not fit the channel count.
    """
    always_crop, crop, notes = definition.always_crop and dataset.name != IN_MEMORY, definition.crop, []
    if definition.image_shape:
        channel_count, height, width = definition.image_shape
        shape = (config.channels or channel_count, config.size or height, config.size or width)
    else:
        shapes = [
            images.store.get_shape(int(row))
            for images in dataset.splits.values()
            for row in images.rows[sample_indices_evenly(len(images), _SHAPE_SAMPLE_COUNT)]
        ]
        channel_count = config.channels or (3 if config.pretrained else max(shape[0] for shape in shapes))
        size, image_count = Counter(shape[1:] for shape in shapes).most_common(1)[0]
        share = image_count / len(shapes)
        is_native = (is_size_unlimited or max(size) <= _MAX_NATIVE_SIDE) and (
            share > 0.5 if max(size) <= definition.size else share >= _MIN_LARGE_MAJORITY_SHARE
        )
        if config.size or config.pretrained or not is_native:
            side_length = config.size or definition.size
            shape = (channel_count, side_length, side_length)
        else:
            shape = (channel_count, *size)
            if share < 1:
                notes.append(f"Most images are {size[0]}×{size[1]}, so the others are resized to that size.")
        always_crop = always_crop and not has_new_head and (config.pretrained or shape[1:] == (definition.size,) * 2)
        if is_native and max(size) <= max(shape[1:]) and not always_crop:
            crop = 1.0
    mean, std = get_requested_normalization(config) or definition.get_normalization(shape[0])
    if len(mean) not in (0, 1, shape[0]):
        raise UserError(
            f"The normalisation has {len(mean)} values, but the images have {shape[0]} channel(s). "
            "Set mean and std to one value per channel, or change the images with --set channels=1 or 3."
        )
    spec = ModelSpec(definition.name, (), shape, crop, mean, std)
    spec.interpolation, spec.crop_mode, spec.always_crop = definition.interpolation, definition.crop_mode, always_crop
    return spec, notes


def get_requested_normalization(config: Config) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return the mean and the std that `config` sets, directly or through `normalize`."""
    if config.normalize:
        return _NORMALIZATIONS[config.normalize]
    return (config.mean, config.std) if config.mean and config.std else None


def adopt_preprocessing(definition: ModelDefinition, spec: ModelSpec) -> ModelDefinition:
    """Return `definition` with the image shape, the resizing and the normalisation of `spec`."""
    return replace(
        definition,
        image_shape=spec.image_shape,
        crop=spec.crop,
        mean=spec.mean,
        std=spec.std,
        interpolation=spec.interpolation,
        crop_mode=spec.crop_mode,
        always_crop=spec.always_crop,
    )

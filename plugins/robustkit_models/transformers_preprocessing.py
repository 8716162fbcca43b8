"""Translates an image processor of transformers to the preprocessing fields of a `ModelDefinition`."""

from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from robustkit import ModelDefinition, UserError
from robustkit.data import ResizeCrop, resize_and_crop
from robustkit_models.cropping import compute_crop_fraction

_MIN_SQUASHED_SIZE = 384
"""From this size upwards, a processor with `crop_pct` resizes both sides and does not crop."""
_MAX_MEAN_ERROR = 2 / 255


def adopt_image_processor(definition: ModelDefinition, processor: Any, channel_count: int) -> ModelDefinition:
    """Return `definition` with the resizing and the normalisation of `processor`.

    Raises:
        UserError: The result differs from `processor` on a test image, as it does for one that reverses the channels.
    """
    try:
        definition = _adopt_normalization(_adopt_resizing(definition, processor, channel_count), processor)
        _verify_preprocessing(definition, processor)
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        raise UserError(
            f"robustkit cannot reproduce the {type(processor).__name__} of '{definition.name}': {error}. "
            "Pass a factory whose module preprocesses images in [0, 1] and calls the model."
        ) from error
    return definition


def _adopt_resizing(definition: ModelDefinition, processor: Any, channel_count: int) -> ModelDefinition:
    definition = replace(definition, always_crop=True, interpolation=Image.Resampling(processor.resample).name.lower())
    side = processor.size.get("shortest_edge")
    resized_size = (side, side) if side else (processor.size["height"], processor.size["width"])
    crop_mode, output_size = "center_floor" if side else "squash", resized_size
    if getattr(processor, "do_center_crop", False):
        output_size = (processor.crop_size["height"], processor.crop_size["width"])
    crop = compute_crop_fraction(output_size[0], resized_size[0])
    if side and getattr(processor, "crop_pct", None):
        crop, crop_mode = (processor.crop_pct, crop_mode) if side < _MIN_SQUASHED_SIZE else (1.0, "squash")
    return replace(definition, image_shape=(channel_count, *output_size), crop=crop, crop_mode=crop_mode)


def _adopt_normalization(definition: ModelDefinition, processor: Any) -> ModelDefinition:
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (torch.tensor(values, dtype=torch.float64).flatten().div(scale).tolist() for values in (mean, std))
    return replace(definition, mean=tuple(mean), std=tuple(std))


def _verify_preprocessing(definition: ModelDefinition, processor: Any) -> None:
    assert definition.image_shape
    channel_count, height, width = definition.image_shape
    rows, columns = torch.linspace(0, 1, 2 * height).view(-1, 1), torch.linspace(0, 1, 3 * width)
    channels = torch.broadcast_tensors(rows, columns, 1 - rows * columns)[:channel_count]
    image = (torch.stack(channels) * 255).round().byte()
    inputs = processor(images=image, return_tensors="pt")["pixel_values"]
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (definition.mean, definition.std))
    pixels = resize_and_crop(
        image[None], ResizeCrop(definition.image_shape, definition.crop, "bilinear", definition.crop_mode)
    )
    if inputs.shape != pixels.shape:
        raise ValueError(f"it returns the shape {tuple(inputs.shape[1:])} instead of {definition.image_shape}")
    if (error := (inputs * std + mean - pixels).abs().mean()) > _MAX_MEAN_ERROR:
        raise ValueError(f"its pixels differ by {255 * error:.0f}/255 on average")

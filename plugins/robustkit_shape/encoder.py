"""Base classes of the shape encoders, with the fusion (eq. 5) and its loss stream (eq. 7)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, Update, View, hookimpl
from robustkit_shape import masks
from robustkit_shape.masks import FloatMap, GrayImage, Mask

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class EncoderOptions(Options):
    beta: NonNegativeFloat = 0.5
    """β, the strength of the fusion."""
    weight: NonNegativeFloat = 1.0
    """The weight of the stream's loss."""
    sigma: Annotated[float, Field(ge=0, le=0.25)] = 0.012
    """The blur's σ, as a fraction of the image's shorter side."""


class MaskOptions(EncoderOptions):
    tau: Annotated[float, Field(ge=0, le=1)] = 0.5
    """τ: a mask that covers more than this fraction of the image is inverted."""
    delta: Annotated[float, Field(ge=0, le=0.25)] = 0.03
    """δ, the distance for merging components, as a fraction of the shorter side. At least 2 px unless it is 0."""


def fuse(images: Tensor, maps: Tensor, beta: float = 0.5) -> Tensor:
    """Compute x ⊙ (1 + β·S) (eq. 5).

    Args:
        images: x, as NCHW.
        maps: S, of shape (N, 1, H, W), from an encoder's `maps`.
        beta: β, the strength of the fusion.

    Returns:
        The fused images. They are not clamped to [0, 1].
    """
    return images * (1 + beta * maps)


def convert_to_grayscale(images: Tensor) -> GrayImage:
    """Convert NCHW images in [0, 1] to 8-bit NHW luma."""
    color_channels = images.detach().float().unbind(1)
    weights = (
        _LUMA_WEIGHTS if len(color_channels) == len(_LUMA_WEIGHTS) else (1 / len(color_channels),) * len(color_channels)
    )
    luma = color_channels[0] * (255 * weights[0])
    for channel, weight in zip(color_channels[1:], weights[1:], strict=True):
        luma.add_(channel, alpha=255 * weight)
    return luma.round_().clamp_(0, 255).byte().contiguous().cpu().numpy()


class ShapeEncoder(Plugin, ABC):
    """A plugin that fuses a shape map of the clean image into the adversarial image, and trains on the result."""

    options: EncoderOptions
    stream_name: ClassVar[str]
    _map_futures: Mapping[Step, Future[Tensor]] = {}

    @abstractmethod
    def encode_image(self, blurred_image: GrayImage) -> FloatMap:
        """Return the shape map of one blurred image, with values in [-1, 1]."""

    def render_intermediate_panels(self, blurred_image: GrayImage) -> dict[str, Tensor]:
        """Return the encoder's intermediate results for `illustrate`, by caption."""
        return {}

    def blur_image(self, gray_image: GrayImage) -> GrayImage:
        return masks.blur_image(gray_image, self.options.sigma * min(gray_image.shape))

    def maps(self, images: Tensor) -> Tensor:
        """Compute one shape map per image, on the host and without a gradient.

        Args:
            images: Float NCHW images in [0, 1].

        Returns:
            Maps of shape (N, 1, H, W) with values in [-1, 1], with the device and dtype of `images`.
        """
        return self._encode_batch(convert_to_grayscale(images)).to(images)

    def _encode_batch(self, gray_images: GrayImage) -> Tensor:
        maps = np.empty(gray_images.shape, np.float32)
        for index, gray_image in enumerate(gray_images):
            maps[index] = self.encode_image(self.blur_image(gray_image))
        return torch.from_numpy(maps)[:, None]

    @hookimpl
    @contextmanager
    def around_update(self, update: Update) -> Iterator[None]:
        """Encode in a host thread while an accelerator runs the attack. Skipped on a CPU, where no core is idle."""
        with ThreadPoolExecutor(1) as executor:
            accelerator_steps = (step for step in update.steps if step.labels.device != torch.device("cpu"))
            self._map_futures = {
                step: executor.submit(self._encode_batch, convert_to_grayscale(step.clean))
                for step in accelerator_steps
            }
            yield
            self._map_futures = {}

    @hookimpl
    def input_transform(self) -> list[View]:
        def compute_fused_images(step: Step) -> Tensor:
            adversarial, future = step.adversarial, self._map_futures.get(step)
            maps = future.result().to(adversarial) if future else self.maps(step.clean)
            return fuse(adversarial, maps, self.options.beta)

        return [View(self.stream_name, compute_fused_images, capturable=False)]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        return [Stream.cross_entropy(self.stream_name, self.options.weight)]

    @hookimpl
    def illustrate(self, image: Tensor, brief: bool) -> dict[str, Tensor]:
        blurred_image, (shape_map,) = self.blur_image(convert_to_grayscale(image[None])[0]), self.maps(image[None])
        if brief:
            return {self.stream_name: shape_map[0]}
        fused_image = fuse(image, shape_map, self.options.beta)
        return {
            "Gaussian blur": torch.from_numpy(blurred_image)[None] / 255,
            **self.render_intermediate_panels(blurred_image),
            self.stream_name: shape_map[0],
            f"Clean + {self.stream_name}": fused_image,
            "Difference": (fused_image - image).mean(0),
        }


class MaskEncoder(ShapeEncoder):
    """A shape encoder whose map is a function of the principal object's mask."""

    options: MaskOptions

    @abstractmethod
    def encode_mask(self, mask: Mask) -> FloatMap:
        """Return the shape map of `mask`, which contains both foreground and background."""

    def compute_mask(self, blurred_image: GrayImage) -> Mask:
        # The centres of two pixels with one pixel between them are 2 apart.
        delta = self.options.delta and max(self.options.delta * min(blurred_image.shape), 2)
        foreground = masks.threshold_foreground(blurred_image, self.options.tau)
        return masks.fill_holes(masks.select_principal_object(foreground, delta))

    def encode_image(self, blurred_image: GrayImage) -> FloatMap:
        mask = self.compute_mask(blurred_image)
        return self.encode_mask(mask) if masks.has_boundary(mask) else np.zeros(mask.shape, np.float32)

    def render_intermediate_panels(self, blurred_image: GrayImage) -> dict[str, Tensor]:
        return {"Binary mask": torch.from_numpy(self.compute_mask(blurred_image))[None].float()}

"""Purifiers that add Gaussian noise to an image and denoise it with a diffusion model."""

import math
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from robustkit import NameOrPath, Number, Options, Plugin, UserError, hookimpl
from robustkit_purify.sampler import DiffusionModel, load_diffusion_model, resize_images


class DiffPureOptions(Options):
    model: NameOrPath = "google/ddpm-cifar10-32"
    """An unconditional pixel-space model of the diffusers library: its hub name or directory."""
    depth: PositiveInt = 100
    """The number of forward diffusion timesteps to apply."""
    steps: PositiveInt | None = None
    """The number of denoising steps. By default `depth`."""
    gradient_steps: PositiveInt = 5
    """The maximum number of denoising steps in a gradient pass (Lee and Kim, 2023). Scoring uses `steps`."""
    rounds: PositiveInt = 1
    """The number of rounds of noising and denoising."""


class GdmpOptions(DiffPureOptions):
    depth: PositiveInt = 36
    """The number of forward diffusion timesteps to apply."""
    gradient_steps: PositiveInt = 2
    """The maximum number of denoising steps per round in a gradient pass. Scoring uses `steps`."""
    rounds: PositiveInt = 4
    """The number of rounds of noising and denoising."""
    scale: NonNegativeFloat = 1000
    """The strength of the guidance towards the input."""
    eps: Annotated[Number, Field(gt=0)] = 8 / 255
    """The expected L∞ perturbation size. A larger value weakens the guidance."""


def compute_guidance(
    inputs: Tensor, diffusion: DiffusionModel, options: GdmpOptions, x: Tensor, alpha_bar: float, variance: float
) -> Tensor:
    """Compute −s·Σ·∇MSE(x_t, `inputs` noised to t), with s = scale·3·√((1 − ᾱ_t) / ᾱ_t) / 2ε.

    The step is clipped so that it does not overshoot the noised inputs.
    """
    s = options.scale * 3 * math.sqrt((1 - alpha_bar) / alpha_bar) / (2 * options.eps)
    return min(s * variance * 2 / x[0].numel(), 1) * (diffusion.add_noise(inputs, alpha_bar) - x)


class Purifier(nn.Module):
    """Differentiable diffusion purification. It is random in eval mode and the identity in training mode."""

    def __init__(self, options: DiffPureOptions) -> None:
        super().__init__()
        self.options = options
        max_depth = len(load_diffusion_model(options.model, torch.device("cpu")).alpha_bars) - 1
        if options.depth > max_depth:
            raise UserError(
                f"depth must be at most {max_depth}, the number of timesteps of {options.model}; got {options.depth}."
            )

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return images
        options, diffusion = self.options, load_diffusion_model(self.options.model, images.device)
        step_count = options.steps or options.depth
        if images.requires_grad and torch.is_grad_enabled():
            step_count = min(step_count, options.gradient_steps)
        x = inputs = diffusion.preprocess_images(images)
        guide = partial(compute_guidance, inputs, diffusion, options) if isinstance(options, GdmpOptions) else None
        for _ in range(options.rounds):
            x = diffusion.noise_and_denoise(x, options.depth, step_count, guide)
        return resize_images((x + 1) / 2, images.shape[1], images.shape[2:]).clamp(0, 1)


class DiffPure(Plugin):
    """Noises and denoises the input with a diffusion model, at test time (Nie et al., 2022)."""

    options: DiffPureOptions

    @hookimpl
    def input_transform(self) -> nn.Module:
        return Purifier(self.options)

    @hookimpl
    def illustrate(self, image: Tensor, brief: bool) -> dict[str, Tensor]:
        purified_images = Purifier(self.options).eval()(image.repeat(1 if brief else 3, 1, 1, 1))
        return {f"{type(self).__name__}, draw {index}": draw for index, draw in enumerate(purified_images, 1)}


class Gdmp(DiffPure):
    """Diffusion purification in several short rounds, guided towards the input (Wang et al., 2022)."""

    options: GdmpOptions

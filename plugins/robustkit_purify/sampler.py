"""The DDPM sampler of the diffusion purifiers: partial forward diffusion, then denoising (Ho et al., 2020)."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from robustkit import UserError

Guide = Callable[[Tensor, float, float], Tensor]
"""Maps x_t, ᾱ_t and the step's variance to a shift of the step's mean."""


@dataclass(frozen=True)
class DiffusionModel:
    """A denoising network with its noise schedule."""

    network: Any
    alpha_bars: list[float]
    """ᾱ_t, indexed by timestep t. ᾱ_0 is 1."""
    prediction_type: str
    """The network's output, as diffusers names it: `epsilon`, `sample` or `v_prediction`."""

    def predict_x0(self, x: Tensor, t: int) -> Tensor:
        """Return the network's estimate of x₀ from `x` at timestep `t`."""
        a, output = self.alpha_bars[t], self.network(x, t - 1).sample[:, : x.shape[1]].to(x.dtype)
        if self.prediction_type == "epsilon":
            return (x - math.sqrt(1 - a) * output) / math.sqrt(a)  # type: ignore[no-any-return]
        return output if self.prediction_type == "sample" else math.sqrt(a) * x - math.sqrt(1 - a) * output  # type: ignore[no-any-return]

    def add_noise(self, x0: Tensor, alpha_bar: float) -> Tensor:
        return math.sqrt(alpha_bar) * x0 + math.sqrt(1 - alpha_bar) * _draw_noise(x0)

    def noise_and_denoise(self, x0: Tensor, depth: int, step_count: int, guide: Guide | None = None) -> Tensor:
        """Diffuse `x0` forward, then denoise it.

        The backward pass recomputes every step, so memory holds the activations of only one network pass.

        Args:
            x0: NCHW images in [-1, 1].
            depth: The timestep to which `x0` is noised.
            step_count: The number of evenly spaced denoising steps. Values above `depth` are reduced to it.
            guide: The guidance added to every denoising step, if any.

        Returns:
            The denoised images, not clamped.
        """
        x, step_count = self.add_noise(x0, self.alpha_bars[depth]), min(step_count, depth)
        for t, s in pairwise(depth * index // step_count for index in range(step_count, -1, -1)):
            a_t, a_s = self.alpha_bars[t], self.alpha_bars[s]
            beta = 1 - a_t / a_s
            estimate = (
                checkpoint(self.predict_x0, x, t, use_reentrant=False) if x.requires_grad else self.predict_x0(x, t)
            )
            mean = (math.sqrt(a_s) * beta * estimate + math.sqrt(1 - beta) * (1 - a_s) * x) / (1 - a_t)
            variance = beta * (1 - a_s) / (1 - a_t)
            x = mean + math.sqrt(variance) * _draw_noise(x) + (guide(x, a_t, variance) if guide else 0)
        return x

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Convert `images` in [0, 1] to the network's size, channel count and range [-1, 1]."""
        size = self.network.config.sample_size or images.shape[2:]
        size = (size, size) if isinstance(size, int) else size
        return 2 * resize_images(images, self.network.config.in_channels, size) - 1


def _draw_noise(template: Tensor) -> Tensor:
    """Draw N(0, 1) noise that, unlike `randn_like`, is independent of the memory format of `template`."""
    return template.new_empty(template.shape).normal_()


def resize_images(images: Tensor, channel_count: int, size: tuple[int, ...]) -> Tensor:
    """Resize `images` bilinearly. If their channel count differs from `channel_count`, repeat the channel mean."""
    if images.shape[1] != channel_count:
        images = images.mean(1, keepdim=True).expand(-1, channel_count, -1, -1)
    if images.shape[2:] == tuple(size):
        return images
    # Antialiased interpolation has no backward pass on MPS. It is linear and separable, so two matmuls equal it.
    row_weights, column_weights = (
        _compute_resize_weights(input_size, output_size, images.device).to(images.dtype)
        for input_size, output_size in zip(images.shape[2:], size, strict=True)
    )
    with torch.autocast(images.device.type, enabled=False):
        return row_weights @ images @ column_weights.T


@cache
def _compute_resize_weights(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (output_size, input_size) matrix of antialiased bilinear interpolation along one axis."""
    with torch.inference_mode(False):
        identity = torch.eye(input_size, device="cpu")[None, None]
        return F.interpolate(identity, (output_size, input_size), mode="bilinear", antialias=True)[0, 0].to(device)


def _validate_ddpm(components: Mapping[str, Any], network: Mapping[str, Any], scheduler: Mapping[str, Any]) -> None:
    """Raise a ValueError unless the configs of a pipeline, its network and its scheduler describe a pixel DDPM."""
    if extra_names := sorted(
        name for name, value in components.items() if isinstance(value, list) and name not in ("unet", "scheduler")
    ):
        raise ValueError(f"it is a latent or conditional pipeline, with the components {', '.join(extra_names)}.")
    if not (scheduler.get("beta_schedule") or scheduler.get("trained_betas")):
        raise ValueError(f"its {scheduler.get('_class_name', 'scheduler')} has no discrete DDPM noise schedule.")
    if (prediction_type := scheduler.get("prediction_type", "epsilon")) not in ("epsilon", "sample", "v_prediction"):
        raise ValueError(f"its prediction_type is {prediction_type}, not epsilon, sample or v_prediction.")
    if network.get("time_embedding_type") == "fourier":
        raise ValueError("its network takes a continuous noise level, not a DDPM timestep.")
    if any(network.get(key) for key in ("num_class_embeds", "class_embed_type", "cross_attention_dim")):
        raise ValueError("its network is conditional.")
    if network.get("in_channels", 3) not in (1, 3):
        raise ValueError(f"its network takes {network['in_channels']} channels, not the 1 or 3 of an image.")


@cache
def load_diffusion_model(name: str, device: torch.device) -> DiffusionModel:
    """Load a frozen diffusion model, once per `name` and `device`.

    It is not a submodule of the classifier, so its weights are not trained, copied or saved with the classifier's.

    Args:
        name: The hub name or directory of an unconditional pixel-space diffusers model.
        device: The device for the network.

    Returns:
        The network and its noise schedule.

    Raises:
        UserError: If diffusers is not installed, or `name` cannot be loaded as such a model.
    """
    if not importlib.util.find_spec("diffusers"):
        raise UserError("Diffusion purifiers require the diffusers package. Install it: pip install diffusers")
    from diffusers.configuration_utils import ConfigMixin
    from diffusers.models.unets.unet_2d import UNet2DModel
    from diffusers.schedulers.scheduling_ddpm import DDPMScheduler

    class PipelineIndex(ConfigMixin):
        config_name = "model_index.json"  # type: ignore[assignment]

    def load_component(load: Callable[..., Any], subfolder: str, **kwargs: Any) -> Any:
        """Load from the pipeline's root, as in google/ddpm-cifar10-32, or else from `subfolder`."""
        try:
            return load(name, **kwargs)
        except OSError:
            return load(name, subfolder=subfolder, **kwargs)

    components: Any = {}
    with suppress(OSError):  # A network and a scheduler that were saved separately have no index.
        components = PipelineIndex.load_config(name)
    try:
        scheduler_config = load_component(DDPMScheduler.load_config, "scheduler")
        _validate_ddpm(components, load_component(UNet2DModel.load_config, "unet"), scheduler_config)
        scheduler: Any = DDPMScheduler.from_config(scheduler_config)
        with torch.random.fork_rng([]), torch.inference_mode(False):
            network = load_component(UNet2DModel.from_pretrained, "unet", low_cpu_mem_usage=False)
    except (OSError, ValueError, NotImplementedError) as error:
        source = "the directory" if Path(name).exists() else "the hub model"
        raise UserError(
            f"Cannot load {source} {name} as an unconditional pixel-space diffusion model: {error}"
        ) from error
    network = network.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
    return DiffusionModel(network, [1.0, *scheduler.alphas_cumprod.tolist()], scheduler.config.prediction_type)

"""ShapePuri's Global Appearance De-biasing (section 3.3), with the details of GIN (Ouyang et al., 2022)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Stream, View, hookimpl
from robustkit_gad.networks import NETWORKS

NetworkName = Literal["conv", "resnet2", "attention", "linear"]


def _blend_images(images: Tensor, network_outputs: Tensor, alpha: Tensor) -> Tensor:
    """Interpolate by `alpha`, then restore the Frobenius norm per image (eq. 6)."""
    mixed_images = torch.lerp(images, network_outputs, alpha)
    image_norms, mixed_norms = (
        torch.linalg.vector_norm(batch, dim=(1, 2, 3), keepdim=True) for batch in (images, mixed_images)
    )
    return mixed_images * (image_norms / (mixed_norms + 1e-5))  # type: ignore[no-any-return]


def debias(images: Tensor, net: NetworkName = "conv", slope: float = 0.01) -> Tensor:
    """Randomise the appearance of `images`, with an independent random network and α per image.

    Args:
        images: Float NCHW images.
        net: The architecture of the random network.
        slope: The negative slope of the network's LeakyReLU.

    Returns:
        Images with the shape and the per-image Frobenius norm of `images`. They are not clamped to [0, 1].
    """
    return _blend_images(images, NETWORKS[net](images, slope), images.new_empty(len(images), 1, 1, 1).uniform_())


class GadOptions(Options):
    net: NetworkName = "conv"
    """The architecture of the random network."""
    slope: NonNegativeFloat = 0.01
    """The negative slope of the network's LeakyReLU."""
    weight: NonNegativeFloat = 1.0
    """The weight of the clean loss stream, and that of the adversarial one."""


class Gad(Plugin):
    """ShapePuri's appearance streams: cross-entropy on clean and adversarial images after a random shallow network."""

    options: GadOptions
    capturable = True

    def _debias_images(self, images: Tensor) -> Tensor:
        return debias(images, self.options.net, self.options.slope)

    @hookimpl
    def input_transform(self) -> list[View]:
        # The kernel sizes are drawn on the host. These views launch few kernels and never synchronise.
        return [
            View("clean_gad", lambda step: self._debias_images(step.clean), capturable=False),
            View("adversarial_gad", lambda step: self._debias_images(step.adversarial), capturable=False),
        ]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        return [Stream.cross_entropy(view.name, self.options.weight) for view in self.input_transform()]

    @hookimpl
    def illustrate(self, image: Tensor, brief: bool) -> dict[str, Tensor]:
        if brief:
            return {"GAD": self._debias_images(image[None])[0]}
        return {f"GAD ({self.options.net}), draw {index}": self._debias_images(image[None])[0] for index in range(1, 8)}

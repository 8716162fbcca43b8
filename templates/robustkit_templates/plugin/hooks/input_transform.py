import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, View, hookimpl


class ExampleOptions(Options):
    sigma: NonNegativeFloat = 0.1
    """The standard deviation of the noise."""


class Example(Plugin):
    """Adds a cross-entropy term on images with Gaussian noise."""

    options: ExampleOptions

    @hookimpl
    def input_transform(self) -> list[View]:
        """Return views, which exist only in training. Return an nn.Module instead to apply it at inference too."""

        def add_noise(step: Step) -> Tensor:
            return (step.clean + self.options.sigma * torch.randn_like(step.clean)).clamp(0, 1)

        return [View("example", add_noise)]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        return [Stream.cross_entropy("example")]

"""Views and loss streams, which plugins declare."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from robustkit.hooks.contexts import Step


@dataclass(frozen=True)
class View:
    """A named transformation of a batch's images, computed on demand and at most once per step."""

    name: str
    make: Callable[[Step], Tensor]
    """Computes the NCHW images from the step."""
    at_inference: bool = False
    """True if such images also occur at inference. Only these views update BatchNorm's running statistics."""
    sets_attack_loss: bool = False
    """True if `make` passes `loss` to `step.attack`. An attack without that parameter is then rejected at startup."""
    capturable: bool = True
    """False if `make` must run eagerly although its plugin is capturable, because it uses the host or branches."""


@dataclass(frozen=True)
class Stream:
    """A loss term. `loss(step, *logits)` receives the logits of each of `views`, and returns a mean over images."""

    name: str
    views: tuple[str, ...]
    loss: Callable[..., Tensor]
    weight: float = 1.0
    activation_modules: tuple[nn.Module, ...] = ()
    """Modules whose outputs the loss reads, through `step.get_activation(view, module)`."""

    @classmethod
    def cross_entropy(cls, view: str, weight: float = 1.0) -> Stream:
        """Create a stream for the cross-entropy between the logits of a view and `step.targets`.

        Args:
            view: The view's name, which also names the stream.
            weight: The factor of this term in the total loss.

        Returns:
            The stream.
        """
        return cls(view, (view,), lambda step, logits: F.cross_entropy(logits, step.targets), weight)

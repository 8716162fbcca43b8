import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from robustkit import Attack, Options, Target, Threat, hookimpl


class ExampleOptions(Options):
    steps: PositiveInt = 10
    """The number of gradient steps."""


class Example(Attack):
    """Projected gradient ascent on the cross-entropy, with a decreasing step size."""

    options: ExampleOptions

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        def compute_loss(_candidates: Tensor, logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels, reduction="none")

        candidates = threat.random_start(images)
        for index in range(self.options.steps):
            _, gradient, _ = model.gradient(candidates, compute_loss)
            candidates = threat.step(candidates, gradient, 1 / (index + 1), images)
        return candidates

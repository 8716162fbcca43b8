import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, hookimpl


class ExampleOptions(Options):
    weight: NonNegativeFloat = 0.5
    """The weight of the loss."""


class Example(Plugin):
    """Penalises the squared difference between clean and adversarial logits (Kannan et al., 2018)."""

    options: ExampleOptions

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        def compute_pairing_loss(step: Step, clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
            return F.mse_loss(clean_logits, adversarial_logits)

        return [Stream("example", ("clean", "adversarial"), compute_pairing_loss, self.options.weight)]

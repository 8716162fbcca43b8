import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, View, hookimpl
from robustkit_training.divergence import add_initial_noise, kl


class TradesOptions(Options):
    beta: NonNegativeFloat = 6.0
    """β, the weight of the divergence."""


class Trades(Plugin):
    """CE(z(x), y) + β·KL(p(x)‖p(x′)), where x′ maximises that divergence (Zhang et al., 2019)."""

    options: TradesOptions
    objective = True
    capturable = True

    @hookimpl
    def input_transform(self) -> list[View]:
        def generate_examples(step: Step) -> Tensor:
            clean_logits = step.compute_attacked_logits(step.clean)
            # bf16 can round the initial noise to zero, and the divergence of equal logits has zero gradient.
            clean_logits += 1e-4 * torch.randn_like(clean_logits)
            return step.attack(step.clean, lambda _, logits: kl(clean_logits, logits), add_initial_noise(step.clean))

        return [View("adversarial", generate_examples, at_inference=True, sets_attack_loss=True)]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        def compute_divergence(_step: Step, clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
            return kl(clean_logits, adversarial_logits).mean()

        return [
            Stream.cross_entropy("clean"),
            Stream("trades", ("clean", "adversarial"), compute_divergence, self.options.beta),
        ]

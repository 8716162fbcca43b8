import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from robustkit import Options, Plugin, Step, Stream, View, hookimpl
from robustkit_training.divergence import add_initial_noise, kl


def boosted_cross_entropy(adversarial_logits: Tensor, labels: Tensor) -> Tensor:
    """Compute CE(z(x′), y) − log(1.0001 − max over k ≠ y of p_k(x′)).

    Args:
        adversarial_logits: z(x′), of shape (N, classes).
        labels: y, as class indices.

    Returns:
        The mean over images.
    """
    max_incorrect_probability = adversarial_logits.softmax(1).scatter(1, labels[:, None], 0).amax(1)
    return F.cross_entropy(adversarial_logits, labels) - (1.0001 - max_incorrect_probability).log().mean()


def weighted_divergence(clean_logits: Tensor, adversarial_logits: Tensor, labels: Tensor) -> Tensor:
    """Compute (1 − p_y(x))·KL(p(x)‖p(x′)).

    Args:
        clean_logits: The logits of p(x), of shape (N, classes).
        adversarial_logits: The logits of p(x′), of the same shape.
        labels: y, as class indices.

    Returns:
        The mean over images.
    """
    error_probability = 1 - clean_logits.softmax(1).gather(1, labels[:, None])[:, 0]
    return (error_probability * kl(clean_logits, adversarial_logits)).mean()


class MartOptions(Options):
    beta: NonNegativeFloat = 5.0
    """β, the weight of the divergence."""


class Mart(Plugin):
    """Misclassification-aware training: weights the divergence by the clean error probability (Wang et al., 2020)."""

    options: MartOptions
    objective = True
    capturable = True

    @hookimpl
    def input_transform(self) -> list[View]:
        def generate_examples(step: Step) -> Tensor:
            return step.attack(step.clean, start=add_initial_noise(step.clean))

        return [View("adversarial", generate_examples, at_inference=True)]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        def compute_divergence(step: Step, clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
            return weighted_divergence(clean_logits, adversarial_logits, step.labels)

        return [
            Stream("boosted", ("adversarial",), lambda step, logits: boosted_cross_entropy(logits, step.labels)),
            Stream("mart", ("clean", "adversarial"), compute_divergence, self.options.beta),
        ]

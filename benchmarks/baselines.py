"""The baselines: fp32 training loops with torchattacks' PGD-10, and pyautoattack's AutoAttack."""

from collections.abc import Callable

import numpy as np
import pyautoattack
import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn

from benchmarks.harness import DEVICE

UpdateFunction = Callable[[Tensor, Tensor], None]


def _compute_at_loss(model: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(examples), labels)


def _compute_trades_loss(model: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
    clean_logits, adversarial_logits = model(images), model(examples)
    return F.cross_entropy(clean_logits, labels) + 6 * F.kl_div(
        adversarial_logits.log_softmax(1), clean_logits.softmax(1), reduction="batchmean"
    )


def _compute_shapepuri_loss(model: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
    # Imported lazily, so that they do not add to the start-up time of `baseline_script`.
    from robustkit_gad import debias
    from tests.references import run_sdf_pipeline

    fields = torch.from_numpy(np.stack([run_sdf_pipeline(image) for image in images.cpu().numpy()]))[:, None].to(images)
    views = images, examples, examples * (1 + 0.5 * fields), debias(images), debias(examples)
    return sum(F.cross_entropy(model(view), labels) for view in views)


_LOSS_FUNCTIONS = {"at": _compute_at_loss, "trades": _compute_trades_loss, "sdf,gad": _compute_shapepuri_loss}


class MixedPrecisionModel(nn.Module):
    """Runs `model` with the two most common GPU optimisations: bf16 autocast and the channels-last layout."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.model(images.contiguous(memory_format=torch.channels_last)).float()


def create_baseline_update(model: nn.Module, method: str = "at") -> tuple[UpdateFunction, torch.optim.Optimizer]:
    """Set up PGD-10 training of `model` with SGD.

    Args:
        model: The model. It is moved to the device and put in training mode.
        method: `at`, `trades` or `sdf,gad`.

    Returns:
        A function that applies one update from images and labels, and its optimiser.
    """
    model.to(DEVICE).train()
    attack_class = torchattacks.TPGD if method == "trades" else torchattacks.PGD
    attack = attack_class(model, eps=8 / 255, alpha=2 / 255, steps=10)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)

    def apply_update(images: Tensor, labels: Tensor) -> None:
        loss = _LOSS_FUNCTIONS[method](model, images, attack(images, labels), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return apply_update, optimizer


def run_autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float, norm: str = "linf") -> set[int]:
    """Run standard AutoAttack, and return the indices of the images that remain correctly classified."""
    attack = pyautoattack.AutoAttack(model, device=images.device, eps=eps, norm=norm.capitalize(), seed=0)
    _, predictions = attack.run_standard_evaluation(images, labels)
    return set((predictions == labels).nonzero()[:, 0].tolist())

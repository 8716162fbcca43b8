import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustkit import Classifier, Options, Plugin, Stage, Stages, Step, Stream, hookimpl
from robustkit_features.layers import create_convolution_block


class FsrOptions(Options):
    stage: int | str = -1
    """The stage, by one-based index or module name. By default the last."""
    tau: PositiveFloat = 0.1
    """τ, the temperature of the mask."""
    separation: NonNegativeFloat = 1.0
    """The weight of the separation loss."""
    recalibration: NonNegativeFloat = 1.0
    """The weight of the recalibration loss."""
    hidden: PositiveInt = 64
    """The width of the separation and recalibration networks."""


class FsrUnit(nn.Module):
    """Separates features f into robust f⁺ = m·f and non-robust f⁻ = (1 − m)·f, and returns f⁺ + f̃.

    f̃ = f⁻ + (1 − m)·R(f⁻) is the recalibrated f⁻.

    Args:
        channel_count: The channel count of the NCHW features f.
        class_count: The output count of the auxiliary head.
        tau: τ, the temperature of the mask m.
        hidden: The width of the separation and recalibration networks.
    """

    def __init__(self, channel_count: int, class_count: int, tau: float = 0.1, hidden: int = 64) -> None:
        super().__init__()
        self.tau = tau
        self.separate = create_convolution_block(channel_count, hidden)
        self.recalibrate = create_convolution_block(channel_count, hidden)
        self.auxiliary = nn.Linear(channel_count, class_count)
        """In training mode, outputs the stacked logits of f⁺, f⁻ and f̃, which the loss streams read."""

    def forward(self, features: Tensor) -> Tensor:
        scores = self.separate(features)
        if self.training:  # The difference of two Gumbel variables is logistic.
            scores = scores + torch.rand(scores.shape, device=scores.device).logit_(1e-7).to(scores.dtype)
        mask = torch.sigmoid(scores / self.tau)
        robust, non_robust = mask * features, (1 - mask) * features
        recalibrated_features = non_robust + (1 - mask) * self.recalibrate(non_robust)
        if self.training:
            self.auxiliary(
                torch.stack([component.mean((2, 3)) for component in (robust, non_robust, recalibrated_features)])
            )
        return robust + recalibrated_features  # type: ignore[no-any-return]


class Fsr(Plugin):
    """Feature separation and recalibration: recalibrates the non-robust features (Kim et al., 2023)."""

    options: FsrOptions
    capturable = True

    @hookimpl
    def feature_hook(self, stages: Stages, num_classes: int) -> dict[Stage, nn.Module]:
        stage = stages[self.options.stage]
        return {stage: FsrUnit(stage.channels, num_classes, self.options.tau, self.options.hidden)}

    @hookimpl
    def loss_stream(self, model: Classifier) -> list[Stream]:
        (head,) = (unit.auxiliary for unit in model.modules() if isinstance(unit, FsrUnit))

        def compute_separation_loss(step: Step, logits: Tensor) -> Tensor:
            robust_logits, non_robust_logits, _ = step.get_activation("adversarial", head).float()
            top_incorrect_classes = logits.scatter(1, step.labels[:, None], -torch.inf).argmax(1)
            robust_loss = F.cross_entropy(robust_logits, step.labels)
            return robust_loss + F.cross_entropy(non_robust_logits, top_incorrect_classes)

        def compute_recalibration_loss(step: Step, _logits: Tensor) -> Tensor:
            *_, recalibrated_logits = step.get_activation("adversarial", head).float()
            return F.cross_entropy(recalibrated_logits, step.labels)

        return [
            Stream("fsr_separation", ("adversarial",), compute_separation_loss, self.options.separation, (head,)),
            Stream(
                "fsr_recalibration", ("adversarial",), compute_recalibration_loss, self.options.recalibration, (head,)
            ),
        ]

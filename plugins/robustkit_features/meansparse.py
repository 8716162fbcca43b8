from contextlib import ExitStack

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from robustkit import CommaSeparated, Options, Phase, Plugin, Stage, Stages, hookimpl, straight_through

_NORMALIZATION_TYPES = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


class MeanSparseOptions(Options):
    alpha: NonNegativeFloat = 0.2
    """α, the half-width of the interval that is replaced by the mean, in standard deviations."""
    stages: CommaSeparated[str] = ()
    """Stages by one-based index or module name. By default the normalisation layers or, if none, every stage."""
    straight_through: bool = True
    """Declare a straight-through gradient. The true gradient is zero inside the interval, which weakens attacks."""


class MeanSparseUnit(nn.Module):
    """Replaces a by μ wherever |a − μ| < α·σ, with per-channel μ and σ. It is the identity in training mode."""

    def __init__(self, channel_count: int, options: MeanSparseOptions) -> None:
        super().__init__()
        self.options = options
        self.moments = nn.BatchNorm2d(channel_count, affine=False)
        """Only its running statistics are used. Further training updates them, like those of the backbone."""
        self.mean_and_variance[1].zero_()

    @property
    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        assert self.moments.running_mean is not None
        assert self.moments.running_var is not None
        return self.moments.running_mean, self.moments.running_var

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self.moments(features.detach())
            return features
        mean, variance = (moment.view(-1, 1, 1) for moment in self.mean_and_variance)
        is_near_mean = (features.detach() - mean).abs() < self.options.alpha * variance.sqrt()
        sparse_features = torch.where(is_near_mean, mean.to(features.dtype), features)
        return straight_through(sparse_features, features) if self.options.straight_through else sparse_features


@torch.no_grad()
def _calibrate_units(phase: Phase, units: list[MeanSparseUnit]) -> None:
    """Estimate μ and σ in one pass over the training images. During the pass, zero variances disable the units."""
    moment_sums: dict[nn.Module, Tensor] = {}

    def accumulate_moments(unit: nn.Module, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)
        mean, variance = mean.cpu().double(), variance.cpu().double()
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        moment_sums[unit] = moment_sums.get(unit, 0) + len(inputs[0]) * moments

    with ExitStack() as stack:
        stack.callback(phase.model.train)
        for unit in units:
            stack.enter_context(unit.register_forward_pre_hook(accumulate_moments))
        for images, _ in phase.batches():
            phase.model.eval()(images)
    for unit in units:
        _, mean, mean_square = moment_sums[unit] / moment_sums[unit][0]
        for moment, value in zip(unit.mean_and_variance, (mean, (mean_square - mean**2).clamp_min(0)), strict=True):
            moment.copy_(value)


class MeanSparse(Plugin):
    """Replaces features near their channel's mean with that mean, without retraining (Amini et al., 2024)."""

    options: MeanSparseOptions
    priority = -20  # Calibrated before any plugin copies the model.
    capturable = True

    @hookimpl
    def feature_hook(self, stages: Stages) -> dict[Stage, nn.Module]:
        selected_stages = (
            [stages[key] for key in self.options.stages] or stages.find_by_type(_NORMALIZATION_TYPES) or list(stages)
        )
        all_stages = {stage.name: stage for stage in stages.find_by_type(nn.Module)}
        normalization_stages = stages.find_by_type(_NORMALIZATION_TYPES) if stages.version > 1 else []
        units: dict[Stage, nn.Module] = {}
        for stage in selected_stages:
            unit = MeanSparseUnit(stage.channels, self.options)
            # timm's fused layers compute act(drop(normalize(x))).
            if stage in normalization_stages and (drop_stage := all_stages.get(f"{stage.name}.drop")):
                # With this key, statistics that were estimated on one side of the activation never load on the other.
                unit.register_buffer("before_activation", torch.ones(()))
                units[drop_stage] = unit
            else:
                units[stage] = unit
        return units

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        units = [unit for unit in phase.model.modules() if isinstance(unit, MeanSparseUnit)]
        if not any(unit.mean_and_variance[1].any() for unit in units):
            _calibrate_units(phase, units)

"""Runs one attack at one budget, and builds its row of the result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robustkit.attacks.runner import AttackRunner, generate_examples
from robustkit.attacks.target import Target
from robustkit.attacks.threat import Threat
from robustkit.evaluation.chunks import AttackChunkResult
from robustkit.evaluation.protocols import EvaluationProtocol
from robustkit.evaluation.result import AttackRow, compute_wilson_interval, infer_access
from robustkit.evaluation.scoring import Scores

_NORM_ORDERS = {"l1": 1, "l2": 2, "linf": torch.inf}
_RELATIVE_NORM_TOLERANCE = 1e-6
_ABSOLUTE_NORM_TOLERANCE = 1e-7
"""The fp32 rounding error of a perturbation's norm, which projected examples have too."""


class AttackCost(NamedTuple):
    forward_passes: int
    backward_passes: int
    seconds: float


def _compute_norms(perturbations: Tensor, norm: str) -> Tensor:
    if norm == "l0":
        return (perturbations != 0).any(1).sum((1, 2)).float()
    norms: Tensor = torch.linalg.vector_norm(perturbations, _NORM_ORDERS[norm], dim=(1, 2, 3))
    return norms


@dataclass(frozen=True, eq=False)
class AttackRun:
    runner: AttackRunner
    threat: Threat
    protocol: EvaluationProtocol | None = None
    label: str = ""
    """The attack's name within `protocol`."""

    @property
    def norm(self) -> str:
        return self.runner.plugin.own_norm or self.threat.norm

    @property
    def is_transfer(self) -> bool:
        return bool(self.protocol and self.protocol.source_model)

    def is_bounded_by(self, threat: Threat) -> bool:
        """Return True if all examples of this run are projected into the budget of `threat`, or a smaller one."""
        return self.runner.plugin.is_bounded and self.threat.eps <= threat.eps

    def compute_feasible_mask(self, perturbations: Tensor, threat: Threat) -> Tensor:
        """Return, per image, whether this run's perturbation is within the budget of `threat`."""
        max_norm = threat.eps * (1 + _RELATIVE_NORM_TOLERANCE) + _ABSOLUTE_NORM_TOLERANCE
        return (threat.compute_norm(perturbations) <= max_norm) | self.is_bounded_by(threat)

    def run_attack(self, target: Target, images: Tensor, labels: Tensor) -> tuple[Tensor, AttackCost]:
        start_time = time.perf_counter()
        forward_count, backward_count = target.passes.forward, target.passes.backward
        examples = generate_examples(self.runner, target, images, labels, self.threat)
        seconds = time.perf_counter() - start_time
        pass_counts = target.passes
        return examples, AttackCost(pass_counts.forward - forward_count, pass_counts.backward - backward_count, seconds)

    def create_chunk_result(
        self, perturbations: Tensor, labels: Tensor, clean_scores: Scores, adversarial_scores: Scores, cost: AttackCost
    ) -> AttackChunkResult:
        is_correct = adversarial_scores.predictions == labels
        return AttackChunkResult(
            robust=adversarial_scores.accuracy.minimum(clean_scores.accuracy).cpu(),
            plain=is_correct.cpu(),
            sizes=_compute_norms(perturbations, self.norm)[(clean_scores.predictions == labels) & ~is_correct].cpu(),
            forward=cost.forward_passes,
            backward=cost.backward_passes,
            seconds=cost.seconds,
        )

    def build_row(self, chunks: Sequence[AttackChunkResult], in_headline: bool, is_differentiable: bool) -> AttackRow:
        """Aggregate this attack's chunk results into its entry of `Evaluation.attacks`."""
        scores = torch.cat([chunk["robust"] for chunk in chunks])
        norms = torch.cat([chunk["sizes"] for chunk in chunks])
        robust_accuracy = scores.double().mean().item()
        eps = self.threat.eps if self.runner.plugin.is_bounded else None
        backward_count = sum(chunk["backward"] for chunk in chunks)
        return {
            "name": self.runner.name,
            "options": self.runner.options,
            "access": "transfer" if self.is_transfer else infer_access(backward_count, eps, is_differentiable),
            "protocol": self.protocol.name if self.protocol else None,
            "norm": self.norm,
            "eps": eps,
            "in_headline": in_headline,
            "robust_accuracy": robust_accuracy,
            "robust_interval": compute_wilson_interval(robust_accuracy, len(scores)),
            "accuracy": torch.cat([chunk["plain"] for chunk in chunks]).double().mean().item(),
            "median_size": norms.median().item() if len(norms) else None,
            "forward_passes": sum(chunk["forward"] for chunk in chunks),
            "backward_passes": backward_count,
            "seconds": sum(chunk["seconds"] for chunk in chunks),
        }

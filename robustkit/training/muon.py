"""Muon (Jordan et al., 2024), with updates scaled to the RMS of AdamW's (Liu et al., 2025).

The implementations in torch and timm always multiply in bf16. On a CPU without bf16 instructions, that takes longer
than the model's forward and backward passes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5
_ADAMW_RMS = 0.2


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Orthogonalise approximately, by Newton–Schulz iteration.

    Args:
        matrices: One matrix or a batch of matrices.

    Returns:
        Matrices with the same shape and singular vectors, and with singular values near 1.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _QUINTIC_COEFFICIENTS
    iterate = matrices.reshape(-1, *matrices.shape[-2:])
    iterate = iterate / torch.linalg.matrix_norm(iterate, keepdim=True).clamp_min(1e-7)
    for _ in range(_ITERATION_COUNT):
        gram = iterate @ iterate.mT
        iterate = torch.baddbmm(iterate, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), iterate, beta=a)
    return iterate.view(matrices.shape)


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Return one row per output, with columns in memory order: column permutations commute with orthogonalisation."""
    return (weight.permute(0, 2, 3, 1) if _is_channels_last(weight) else weight).flatten(1)


def _view_as_weight(matrix: Tensor, weight: Tensor) -> Tensor:
    """Invert `_view_as_matrix`."""
    return matrix.as_strided(weight.shape, weight.stride()) if _is_channels_last(weight) else matrix.reshape_as(weight)


def _is_channels_last(weight: Tensor) -> bool:
    return weight.ndim == 4 and weight.is_contiguous(memory_format=torch.channels_last)


def _mixes_channels(weight: Tensor) -> bool:
    """Return False for biases, scales, depthwise filters and position embeddings."""
    return weight.ndim > 1 and min(weight.shape[:2]) > 1


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for weights that mix channels, and AdamW for all other parameters.

    Args:
        groups: Parameter groups, with their `lr` and `weight_decay`.
        betas: The momentum coefficient, and AdamW's second-moment coefficient.
        dtype: The data type of the Newton–Schulz iteration.
    """

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._betas, self._dtype = betas, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if matrices := list(filter(_mixes_channels, weights)):
                self._step_matrices(matrices, group["lr"], group["weight_decay"])
            adamw_weights = [weight for weight in weights if not _mixes_channels(weight)]
            self._step_adamw(adamw_weights, group["lr"], group["weight_decay"])

    def _step_matrices(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients: list[Any] = [weight.grad for weight in weights]
        beta, momenta = self._betas[0], [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        directions = torch._foreach_lerp(gradients, momenta, beta)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, self._compute_updates(directions), alpha=-lr)

    def _compute_updates(self, directions: Sequence[Tensor]) -> list[Tensor]:
        """Orthogonalise and scale each direction. Directions of equal shape and strides are batched."""
        groups: dict[object, list[int]] = defaultdict(list)
        for index, direction in enumerate(directions):
            groups[direction.shape, direction.stride()].append(index)
        updates = list(directions)
        for indices in groups.values():
            reference = directions[indices[0]]
            matrices = torch.stack([_view_as_matrix(directions[index]) for index in indices]).to(self._dtype)
            scaled_updates = orthogonalize_matrices(matrices).to(reference.dtype).contiguous()
            scaled_updates *= _ADAMW_RMS * math.sqrt(max(matrices.shape[1:]))
            for index, matrix in zip(indices, scaled_updates, strict=True):
                updates[index] = _view_as_weight(matrix, reference)
        return updates

    def _step_adamw(self, weights: Sequence[nn.Parameter], lr: float, weight_decay: float) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight] = {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            self.state[weight]["step"] = torch.tensor(0.0)
        means, squares, steps = ([self.state[weight][key] for weight in weights] for key in ("mean", "square", "step"))
        gradients: list[Any] = [weight.grad for weight in weights]
        options: dict[str, Any] = {"beta1": self._betas[0], "beta2": self._betas[1], "eps": 1e-8, "amsgrad": False}
        options |= {"lr": lr, "weight_decay": weight_decay, "maximize": False}
        adamw([*weights], gradients, means, squares, [], steps, **options)

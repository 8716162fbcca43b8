"""The Muon optimiser matches torch's implementations."""

import copy

import pytest
import torch
from torch import nn

from robustkit.training.muon import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalization_preserves_singular_vectors_and_equalizes_values(shape):
    matrix = torch.randn(shape)
    left_vectors, _, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    singular_matrix = left_vectors.T @ orthogonalize_matrices(1e-3 * matrix) @ right_vectors.T
    torch.testing.assert_close(singular_matrix, singular_matrix.diag().diag(), atol=1e-4, rtol=0)
    assert ((singular_matrix.diag() - 1).abs() < 0.35).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_match_torch_muon_and_adamw(dtype):
    filters = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    parameters = [
        nn.Parameter(weight) for weight in (filters, torch.randn(20, 6), torch.randn(8), torch.randn(8, 1, 3, 3))
    ]
    initial_parameters = copy.deepcopy(parameters)
    reference_parameters = [nn.Parameter(weight.detach().clone().reshape(len(weight), -1)) for weight in parameters]
    hyperparameters = {"lr": 0.02, "weight_decay": 0.5}
    optimizers = (
        Muon([{"params": parameters, **hyperparameters}], (0.9, 0.99), dtype),
        torch.optim.Muon(reference_parameters[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **hyperparameters),
        torch.optim.AdamW(reference_parameters[2:], betas=(0.9, 0.99), **hyperparameters),
    )
    for _ in range(4):
        for parameter, reference in zip(parameters, reference_parameters, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.reshape(reference.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for parameter, reference, initial_weight in zip(parameters, reference_parameters, initial_parameters, strict=True):
        # torch's Muon orthogonalises in bf16, hence the tolerance.
        torch.testing.assert_close(parameter, reference.view(parameter.shape), atol=1e-3, rtol=0)
        assert (parameter - initial_weight * 0.99**4).abs().max() > 1e-2

"""Test adversarial weight perturbation."""

import torch

from tests.plugins.comparisons import UpdateComparison, Y
from tests.references import compute_cross_entropy


def test_awp_applies_gradient_at_perturbed_weights():
    comparison = UpdateComparison(
        "at,awp", momentum=0, weight_decay=0, schedule="constant", lr=0.1, awp={"gamma": 0.05}
    )
    (x,), weights = comparison.get_views("adversarial"), list(comparison.reference_model.parameters())
    initial_weights = [weight.detach().clone() for weight in weights]
    for weight, weight_gradient in zip(
        weights, torch.autograd.grad(compute_cross_entropy(comparison.reference_model(x), Y), weights), strict=True
    ):
        if weight.ndim > 1:
            weight.data += 0.05 * weight.norm() * weight_gradient / weight_gradient.norm()
    gradients = torch.autograd.grad(compute_cross_entropy(comparison.reference_model(x), Y), weights)
    comparison.phase.apply_update(comparison.update)
    for actual, initial_weight, weight_gradient in zip(
        comparison.phase.model.parameters(), initial_weights, gradients, strict=True
    ):
        torch.testing.assert_close(actual.double(), initial_weight - 0.1 * weight_gradient, atol=1e-5, rtol=0)
    assert comparison.phase.model.backbone.layer1[1].num_batches_tracked == 1

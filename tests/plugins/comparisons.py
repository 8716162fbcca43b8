"""Helpers that compare a plugin with a reference in value and gradient."""

import copy

import pytest
import torch

from robustkit.testing import create_phase, toy_images

DATA = toy_images()
X, Y = DATA[0][:8], DATA[1][:8]
SETTINGS = {"batch_size": 8, "precision": "fp32", "device": "cpu", "eps": 0.05}


class UpdateComparison:
    """One training update on (X, Y), and a float64 copy of its model for computing the expected loss."""

    def __init__(self, plugins, **settings):
        self.phase = create_phase(DATA, plugins=plugins, **SETTINGS | settings)
        self.reference_model = copy.deepcopy(self.phase.model).double()
        self.update = self.phase.create_update([(X, Y)])

    def get_views(self, *names):
        return [self.update.steps[0].view(name).double() for name in names]

    def assert_loss_and_gradients(self, expected_loss, **stream_weights):
        """Assert that the weighted sum of the stream losses equals `expected_loss` in value and gradient."""
        losses = self.update.backward()
        expected_loss.backward()
        actual_loss = sum(loss * stream_weights.get(name, 1) for name, loss in losses.items())
        assert actual_loss == pytest.approx(expected_loss.item(), 1e-4), (actual_loss, expected_loss)
        for actual, expected in zip(self.phase.model.parameters(), self.reference_model.parameters(), strict=True):
            tolerance = 1e-3 * expected.grad.abs().max() + 1e-7
            torch.testing.assert_close(actual.grad.double(), expected.grad, rtol=0, atol=tolerance)


def assert_same_value_and_gradient(actual, expected, variable, tolerance):
    grad_output = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, variable, grad_output)[0] for output in (actual, expected)]
    torch.testing.assert_close([actual, gradients[0]], [expected, gradients[1]], atol=tolerance, rtol=0)

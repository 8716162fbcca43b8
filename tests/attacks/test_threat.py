"""Projection and step directions of `Threat`."""

import pyautoattack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustkit import Threat

NORMS = ["linf", "l2", "l1"]


@given(st.sampled_from(NORMS), st.floats(1e-3, 5), st.integers(0, 99))
def test_projection_is_feasible_and_idempotent(norm, eps, seed):
    torch.manual_seed(seed)
    threat, images = Threat(norm, eps), torch.rand(3, 2, 4, 5)
    projected_images = threat.project(images + torch.randn_like(images), images)
    assert threat.compute_norm(projected_images - images).max() <= eps + 1e-5
    assert 0 <= projected_images.min() <= projected_images.max() <= 1
    torch.testing.assert_close(threat.project(projected_images, images), projected_images)


def test_l1_projection_matches_pyautoattack():
    images, delta = torch.rand(4, 3, 6, 6), torch.randn(4, 3, 6, 6)
    expected = images + delta + pyautoattack.autopgd_base.L1_projection(images, delta, 5.0)
    torch.testing.assert_close(Threat("l1", 5).project(images + delta, images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", NORMS)
def test_direction_has_unit_norm_for_subnormal_gradients(norm):
    threat, images = Threat(norm, 1), torch.full((2, 1, 8, 8), 0.5)
    torch.testing.assert_close(
        threat.compute_norm(threat.direction(torch.randn_like(images) * 1e-38, images)), torch.ones(2)
    )

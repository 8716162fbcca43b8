"""Compare mask refinement and distance transforms with SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from robustkit_shape import masks
from robustkit_shape.encoder import convert_to_grayscale
from robustkit_shape.sdf import Sdf, compute_signed_distances
from tests import references


@st.composite
def draw_blob_mask(draw):
    shape = draw(st.tuples(st.integers(1, 70), st.integers(1, 70)))
    noise = ndimage.gaussian_filter(
        np.random.default_rng(draw(st.integers(0, 999))).random(shape), draw(st.floats(0, 3))
    )
    return noise > np.quantile(noise, draw(st.floats(0.05, 0.95)))


@given(draw_blob_mask())
def test_signed_distances_match_scipy(mask):
    np.testing.assert_allclose(
        compute_signed_distances(mask.astype(np.uint8)), references.compute_signed_distances(mask), atol=1e-4
    )


@pytest.mark.parametrize("image_size", [224, 512])
def test_signed_distances_match_scipy_on_large_masks(image_size):
    mask = np.hypot(*np.ogrid[-40 : image_size - 40, -70 : image_size - 70]) < 30
    np.testing.assert_allclose(
        compute_signed_distances(mask.astype(np.uint8)), references.compute_signed_distances(mask), atol=1e-4
    )


@given(draw_blob_mask(), st.floats(0, 6), st.sampled_from([0.3, 0.5, 0.9]))
def test_mask_refinement_matches_scipy(mask, delta, tau):
    if masks.has_boundary(mask):
        actual = masks.fill_holes(
            masks.select_principal_object(masks.threshold_foreground(mask.astype(np.uint8) * 200, tau), delta)
        )
        np.testing.assert_array_equal(actual, references.refine_mask(mask, tau, delta))


def test_compact_component_is_selected_over_larger_thin_component():
    mask = np.zeros((40, 90), np.uint8)
    mask[2:4, 2:88] = mask[20:30, 20:30] = 1
    assert masks.select_principal_object(mask, 2).sum() == 100


def test_distance_transform_is_independent_of_output_address():
    images = torch.rand(16, 3, 16, 16)
    mask = Sdf().compute_mask(Sdf().blur_image(convert_to_grayscale(images)[0]))
    assert len({field.tobytes() for field in [masks.compute_distance_transform(mask) for _ in range(50)]}) == 1

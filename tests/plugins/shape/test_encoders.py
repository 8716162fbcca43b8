"""Test the shape maps and their fusion into images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from robustkit_shape.encoder import fuse
from robustkit_shape.outlines import Contour, Edge, Skeleton
from robustkit_shape.sdf import Sdf
from tests import references

ENCODER_CLASSES = [Sdf, Edge, Contour, Skeleton]


def create_square_image(image_size=32, square_range=slice(10, 21)):
    image = torch.zeros(1, 3, image_size, image_size)
    image[..., square_range, square_range] = 1
    return image


def test_sdf_pipeline_matches_scipy():
    smooth_noise = ndimage.gaussian_filter(np.random.default_rng(1).random((3, 96, 128)), (0, 9, 9))
    image = ((smooth_noise - smooth_noise.min()) / np.ptp(smooth_noise)).astype(np.float32)
    actual = Sdf().maps(torch.from_numpy(image)[None])[0, 0].numpy()
    # The two blurs round differently, which moves a few boundary pixels.
    assert np.abs(actual - references.run_sdf_pipeline(image)).mean() < 0.01


def test_sdf_is_invariant_to_intensity_inversion():
    field = Sdf().maps(create_square_image())
    assert field[0, 0, 15, 15] > 0 > field[0, 0, 0, 0]
    assert field.abs().max() == 1
    assert torch.equal(field, Sdf().maps(1 - create_square_image()))


@pytest.mark.parametrize("encoder_class", ENCODER_CLASSES)
@pytest.mark.parametrize("intensity", [0, 0.4, 1])
def test_constant_image_has_zero_map(encoder_class, intensity):
    assert not encoder_class().maps(torch.full((2, 1, 9, 14), float(intensity))).any()


@pytest.mark.parametrize("encoder_class", ENCODER_CLASSES)
@given(shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40)))
def test_maps_have_expected_shape_and_range(encoder_class, shape):
    maps = encoder_class().maps(torch.rand(shape).contiguous(memory_format=torch.channels_last))
    assert maps.shape == (shape[0], 1, *shape[2:])
    assert maps.abs().max() <= 1


def test_outline_maps_match_square_geometry():
    is_foreground = create_square_image()[0, 0].numpy() > 0
    depth = references.compute_signed_distances(is_foreground)
    contour, edge, skeleton = (
        encoder_class(sigma=0).maps(create_square_image())[0, 0].numpy() > 0
        for encoder_class in (Contour, Edge, Skeleton)
    )
    np.testing.assert_array_equal(contour, is_foreground & ~ndimage.binary_erosion(is_foreground))
    assert edge.sum() >= 36
    assert np.abs(depth[edge]).max() < 2
    assert depth[skeleton].min() >= 4


def test_fusion_is_not_clamped():
    assert fuse(torch.tensor([1.0, 0.5]), torch.tensor([1.0, -1.0]), 0.5).tolist() == [1.5, 0.25]

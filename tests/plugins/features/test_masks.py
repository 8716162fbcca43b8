"""Test the distribution of DFM's random masks."""

import pytest
import torch

from robustkit_features import masks


@pytest.mark.parametrize(("r1", "r2"), [(0.01, 0.1), (0.5, 0.9), (0, 1), (1, 0), (0.3, 1)])
def test_masks_are_independent_with_expected_drop_rates(r1, r2):
    first_drop_mask, second_drop_mask = (
        1 - mask.double() for mask in masks.draw_masks(torch.empty(101, 33, 31, 29), r1, r2)
    )
    for is_dropped, probability in (
        (first_drop_mask, r1),
        (second_drop_mask, r2),
        (first_drop_mask * second_drop_mask, r1 * r2),
        (second_drop_mask[:, 1:] * second_drop_mask[:, :-1], r2**2),
        (first_drop_mask[1:] * first_drop_mask[:-1], r1**2),
    ):
        assert is_dropped.mean() == pytest.approx(
            probability, abs=6 * (probability * (1 - probability) / first_drop_mask.numel()) ** 0.5
        )


@pytest.mark.parametrize("devices_with_64_bit_draws", [("cpu",), ()])
def test_masks_compile_without_graph_breaks_and_keep_drop_rates(monkeypatch, devices_with_64_bit_draws):
    monkeypatch.setattr(masks, "_DEVICES_WITH_64_BIT_DRAWS", devices_with_64_bit_draws)
    draw_masks = torch.compile(masks.draw_masks, fullgraph=True, backend="aot_eager")
    first_drop_mask, second_drop_mask = (1 - mask for mask in draw_masks(torch.empty(40, 8, 25, 25), 0.2, 0.7))
    assert (
        first_drop_mask.mean(),
        second_drop_mask.mean(),
        (first_drop_mask * second_drop_mask).mean(),
    ) == pytest.approx((0.2, 0.7, 0.14), abs=0.005)

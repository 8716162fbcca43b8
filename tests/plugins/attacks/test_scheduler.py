"""A round attacks the candidates that its measured gains can reach, and only a sample of the others."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robustkit_attacks.verdict.scheduler import Scheduler


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 64), st.floats(-0.2, 0.6), st.floats(0, 0.5))
def test_round_attacks_each_reachable_candidate_once(candidate_count, batch_size, gain, min_gap):
    gaps, batches = torch.rand(candidate_count).masked_fill(torch.rand(candidate_count) < 0.2, torch.inf), []

    def attack(indices):
        batches.append(indices.tolist())
        return torch.full((len(indices),), gain)

    Scheduler(lambda: gaps, batch_size, gain_factor=2).run_round(attack, min_gap)
    attacked = [index for batch in batches for index in batch]
    reachable = set((gaps < max(2 * gain, min_gap)).nonzero()[:, 0].tolist())
    assert len(attacked) == len(set(attacked))
    assert reachable <= set(attacked)
    assert len(set(attacked) - reachable) <= 16
    assert gaps[attacked].isfinite().all()
    assert all(len(batch) <= batch_size for batch in batches)


def test_round_without_gains_ends_search():
    scheduler, batches = Scheduler(lambda: torch.rand(100) + 0.1, 128, gain_factor=2), []
    for _ in range(3):
        scheduler.run_round(lambda indices: batches.append(indices) or torch.zeros(len(indices)))
    assert len(batches) == 1

"""Spends a round of search only on the candidates that it can still misclassify.

A candidate's *gap* is its distance from misclassification, and its *gain* is the amount by which the round reduced that
distance. A round first attacks a sample of the candidates. It then continues in order of increasing gap, up to a
multiple of the largest gains that it has measured. So a round that gains nothing costs only its sample.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_GAIN_QUANTILE = 0.99


@dataclass
class Scheduler:
    """Runs successive rounds of one search.

    Attributes:
        get_gaps: Returns the current gap of every candidate, or inf if it needs no more search.
        batch_size: The maximum number of candidates per attack.
        gain_factor: The ratio of `max_gap` to the 99th percentile of the measured gains.
        sample_count: The size of a round's sample: half have the smallest gaps, and half are evenly spaced.
        max_gap: Candidates at or beyond this gap are not attacked. Each round updates it.
    """

    get_gaps: Callable[[], Tensor]
    batch_size: int
    gain_factor: float
    sample_count: int = 16
    max_gap: float = math.inf

    def run_round(self, attack: Callable[[Tensor], Tensor], min_gap: float = 0.0) -> None:
        """Run one round.

        Args:
            attack: Takes a batch of candidate indices, and returns their gains.
            min_gap: Candidates below this gap are attacked whatever the measured gains.
        """
        gaps, queue = self.get_gaps().clamp_min(0), self.get_gaps().argsort()
        queue = queue[gaps[queue] < max(self.max_gap, min_gap)]
        if not len(queue):
            return
        is_sampled = torch.arange(len(queue)) < self.sample_count // 2
        is_sampled[torch.linspace(0, len(queue) - 1, self.sample_count // 2 + 1).long()] = True
        is_sampled = is_sampled.to(queue.device)
        gains = [attack(indices) for indices in queue[is_sampled].split(self.batch_size)]
        queue = queue[~is_sampled]
        while True:
            high_gain = torch.cat(gains).nan_to_num(0.0).cpu().quantile(_GAIN_QUANTILE, interpolation="higher")
            self.max_gap = self.gain_factor * float(high_gain)
            is_reachable = self.get_gaps()[queue].clamp_min(0) < max(self.max_gap, min_gap)
            if not len(rows := is_reachable.nonzero()[: self.batch_size, 0]):
                return
            gains.append(attack(queue[rows]))
            queue = queue[int(rows[-1]) + 1 :]

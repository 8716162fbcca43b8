"""Learning-rate schedules and the ε warm-up."""

import pytest
import torch

from robustkit.config.schema import TrainConfig
from robustkit.testing import create_phase, toy_images
from robustkit.training.optimization import compute_lr_factor


@pytest.mark.parametrize(
    ("schedule", "create_scheduler"),
    [
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)),
        ("multistep", lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [20, 30], 0.5)),
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)),
    ],
)
def test_schedule_matches_torch_scheduler(schedule, create_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, config = create_scheduler(optimizer), TrainConfig(schedule=schedule, step_size=7, gamma=0.5)
    for index in range(40):
        assert compute_lr_factor(config, index, 40) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_one_cycle_schedule_rises_and_falls_linearly():
    factors = [compute_lr_factor(TrainConfig(schedule="onecycle", lr_warmup=0.4), index, 10) for index in range(10)]
    assert factors == pytest.approx([1 / 4, 2 / 4, 3 / 4, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])


def test_eps_warmup_increases_budget_linearly():
    data = toy_images()
    phase = create_phase(data, eps=0.08, eps_warmup=0.5, epochs=2, batch_size=8)
    steps = [phase.create_update([data], index).steps[0] for index in (0, 1, 3, 7)]
    assert [(step.adversarial - step.clean).abs().max() for step in steps] == pytest.approx(
        [0.02, 0.04, 0.08, 0.08], abs=1e-6
    )

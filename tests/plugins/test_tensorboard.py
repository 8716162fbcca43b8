import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import robustkit
from tests.helpers import QUICK_SETTINGS


def test_tensorboard_logs_loss_of_every_epoch(npz):
    training_result = robustkit.train(data=npz, plugins="natural,tensorboard", **QUICK_SETTINGS | {"epochs": 2})
    scalars = EventAccumulator(str(training_result.run / "tensorboard/phase 1")).Reload().Scalars("loss/clean")
    assert [scalar.value for scalar in scalars] == pytest.approx(
        [epoch["losses"]["clean"] for epoch in training_result.history]
    )

"""The error message for a failed allocation."""

import pytest
import torch

import robustkit
from robustkit import UserError
from tests.helpers import QUICK_SETTINGS, FunctionModule


def test_out_of_memory_error_names_settings_to_lower(toy_problem):
    model, *data = toy_problem
    allocating_model = torch.nn.Sequential(
        FunctionModule(lambda inputs: inputs + torch.zeros(2**58 if len(inputs) > 16 else 1)[0]), model
    )
    with pytest.raises(UserError, match="Out of memory. Lower --batch-size"):  # noqa: RUF043
        robustkit.evaluate(allocating_model, data, quiet=True)
    with pytest.raises(UserError, match="accumulate"):
        robustkit.train(model=allocating_model, data=tuple(data), **QUICK_SETTINGS | {"batch_size": 20})

"""Modules and factories that a user supplies as the model."""

from pathlib import Path

import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from tests.helpers import EPS, QUICK_SETTINGS, FunctionModule

FACTORY_SOURCE = """
from torch import nn
open("imported", "w").close()

def create_model(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, num_classes))
"""


def test_factory_stored_in_run_requires_trust_code(npz):
    Path("factory.py").write_text(FACTORY_SOURCE)
    run = robustkit.train(data=npz, model="factory.py:create_model", **QUICK_SETTINGS).run
    Path("imported").unlink()
    for use_run in (
        lambda: robustkit.load(run),
        lambda: robustkit.evaluate(run),
        lambda: robustkit.train(init=run),
        lambda: robustkit.train(config=run / "config.toml"),
        lambda: robustkit.train(out=run, resume=True),
        lambda: robustkit.train(data=npz, source=run),
    ):
        with pytest.raises(UserError, match="--trust-code"):
            use_run()
    assert not Path("imported").exists()
    assert robustkit.load(run, trust_code=True)(torch.rand(1, 3, 16, 16)).shape == (1, 3)


def squeeze_logits(model):
    return nn.Sequential(model, FunctionModule(torch.squeeze))


def remove_training_flag(model):
    """Imitate `torch.jit.freeze`, which not every release of torch has."""
    del (wrapper := nn.Sequential(model)).training
    return wrapper


@pytest.mark.parametrize("wrap_model", [squeeze_logits, remove_training_flag])
def test_wrapper_does_not_change_evaluation(toy_problem, wrap_model):
    model, images, labels = toy_problem
    settings = {"data": (images[20:26], labels[20:26]), "eps": EPS, "batch_size": 1, "quiet": True}
    actual = robustkit.evaluate(wrap_model(model), **settings)
    assert actual.per_image == robustkit.evaluate(model, **settings).per_image


def test_training_rejects_model_without_parameters(npz):
    with pytest.raises(UserError, match="no trainable parameters"):
        robustkit.train(model=FunctionModule(lambda images: images.mean((2, 3))), data=npz, **QUICK_SETTINGS)

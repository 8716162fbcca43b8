"""The figures of a model card belong to the exported model, and the export reproduces that model."""

from pathlib import Path

import pytest

import robustkit
from robustkit import UserError
from robustkit.config.runs import Run
from tests.helpers import QUICK_SETTINGS

FACTORY_SOURCE = """
import torch
from torch import nn
from card_transform import transform

class Network(nn.Linear):
    def __init__(self):
        super().__init__(768, 3)
        self.offset = torch.randn(3)

    def forward(self, images):
        return transform(self, super().forward(images.flatten(1)))
"""


def write_transform(expression):
    Path("card_transform.py").write_text(f"def transform(network, logits):\n    return {expression}\n")


def train_factory(npz, expression="logits", **settings):
    Path("factory.py").write_text(FACTORY_SOURCE)
    write_transform(expression)
    return robustkit.train(data=npz, model="factory.py:Network", plugins="natural", **QUICK_SETTINGS | settings)


def export_card(run):
    robustkit.export(run, "model.safetensors", force=True, trust_code=True)
    return Path("model.safetensors.md").read_text()


def test_card_shows_only_results_of_current_code(npz):
    training_result = train_factory(npz, test_images=4, test_attacks="fgsm")
    robustkit.evaluate(
        training_result, attacks="pgd", eps="3/255", limit=4, out="evaluation", trust_code=True, quiet=True
    )
    card = export_card(training_result)
    assert all(text in card for text in ("fgsm", "3/255", "| finished"))
    write_transform("-logits")
    assert robustkit.load(training_result, trust_code=True).fingerprint not in ("", training_result.model.fingerprint)
    card = export_card(training_result)
    assert "has no test results" in card
    assert "code differs" in card


def test_card_keeps_failed_gate_beside_later_pass(npz):
    training_result = train_factory(npz)
    for threshold in (1, 0):
        settings = {"eps": 0.5, "limit": 4, "trust_code": True, "quiet": True}
        result = robustkit.evaluate(training_result, fail_under=threshold, out=f"evaluation-{threshold}", **settings)
    card = export_card(training_result)
    assert all(f"| robust accuracy | L∞ ε = 0.5 | {required} |" in card for required in (100, 0))
    assert result.provenance["model_fingerprint"] in card


def test_card_states_unfinished_run(npz):
    run = Run(train_factory(npz, epochs=2).run)
    run.write_metrics(run.read_events("epoch")[:1])
    assert "at most epoch 1 of 2" in export_card(run.path)


def test_safetensors_export_rejects_state_outside_the_file(npz):
    with pytest.raises(UserError, match="exported logits differ"):
        export_card(train_factory(npz, "logits + network.offset"))


@pytest.mark.slow
def test_onnx_export_names_unsupported_operator(npz):
    training_result = train_factory(npz, "logits.mul(0.01).add(5).digamma()")
    with pytest.raises(UserError, match=r"(?s)ONNX cannot represent.*digamma"):
        robustkit.export(training_result, "model.onnx", trust_code=True)

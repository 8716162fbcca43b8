"""The conformance checks accept the first-party plugins, and each rejects a defective one."""

from pathlib import Path

import pytest
import torch
from torch import nn

from robustkit import Attack, Plugin, Stream, hookimpl
from robustkit.hooks import registry
from robustkit.testing import assert_conforms, check_plugin
from tests.helpers import ATTACKS, METHODS

ITERATION_OPTIONS = {"square": "queries", "verdict": "queries", "pixle": "restarts", "a3": "restarts"}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_first_party_methods_conform(get_required_options, name):
    if name == "adaad":  # The teacher must accept every image shape that the checks use.
        layers = "Flatten(), Unflatten(1, (1, -1)), AdaptiveAvgPool1d(3), Flatten()"
        Path("teacher.py").write_text(f"from torch.nn import *\ncreate_model = lambda: Sequential({layers})")
    assert_conforms(
        name, **{"adaad": {"teacher": "teacher.py:create_model"}} if name == "adaad" else get_required_options(name)
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "autoattack")) for name in ATTACKS]
)
def test_first_party_attacks_conform(name):
    name = "torchattacks:MIFGSM" if name == "torchattacks" else name
    fields = registry.load_plugin_class(name).get_options_class().model_fields
    assert_conforms(name, **{f"{name}.{key}": 3 for key in fields.keys() & {"steps", ITERATION_OPTIONS.get(name)}})


class CpuTensorLoss(Plugin):
    @hookimpl
    def loss_stream(self):
        return [Stream("custom", ("clean",), lambda step, logits: (logits * torch.ones(3)).mean())]


class UnsavedStateLoss(Plugin):
    @hookimpl
    def start_phase(self):
        self.call_count = 0

    @hookimpl
    def loss_stream(self):
        def compute_loss(step, logits):
            self.call_count += 1
            return logits.square().mean() / self.call_count

        return [Stream("custom", ("clean",), compute_loss)]


class UnseededAttack(Attack):
    norms = ("linf",)

    @hookimpl
    def attack(self, images, threat):
        generator = torch.Generator()
        generator.seed()
        return threat.project(torch.rand(images.shape, generator=generator).to(images), images)


class OverBudgetAttack(Attack):
    @hookimpl
    def attack(self, images, threat):
        return (images + 2 * threat.eps).clamp(0, 1)


class RgbOnlyTransform(Plugin):
    @hookimpl
    def input_transform(self):
        return nn.Conv2d(3, 3, 1)


@pytest.mark.parametrize(
    ("plugin_class", "expected_failure"),
    [
        (CpuTensorLoss, "devices"),
        (UnsavedStateLoss, "resume"),
        (UnseededAttack, "seeding"),
        (OverBudgetAttack, "budget"),
        (RgbOnlyTransform, "shapes"),
    ],
)
def test_defective_plugin_fails_only_expected_check(plugin_class, expected_failure):
    assert [check["name"] for check in check_plugin(plugin_class()) if not check["passed"]] == [expected_failure]

"""The modules of timm models to which the feature plugins attach."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.builders.plugin_modules import attach_plugins
from robustkit.hooks.registry import PluginManager
from robustkit.models.classifier import ModelSpec
from robustkit.runtime.seeding import Seeds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_modules"),
    [("mvitv2_tiny", ["stages.0", "stages.1", "stages.3"]), ("selecsls42b", ["features.3", "features.5", "head.3"])],
)
def test_dfm_attaches_to_stages_that_return_sequences(name, expected_modules):
    backbone = timm.create_model(name, **({"img_size": (64, 64)} if "vit" in name else {})).eval()
    model = robustkit.with_plugins(backbone, "dfm", (3, 64, 64))
    assert [hook.stage.name for hook in model.features["dfm"]] == expected_modules
    model(torch.rand(2, 3, 64, 64)).sum().backward()
    assert all(weight.grad is not None for weight in model.features.parameters())


def test_dfm_requires_module_names_for_parallel_branches():
    backbone = timm.create_model("crossvit_tiny_240").eval()
    with pytest.raises(UserError, match="parallel branches"):
        robustkit.with_plugins(backbone, "dfm", (3, 240, 240))


@pytest.mark.parametrize("training", [False, True])
def test_meansparse_precedes_fused_activation(training):
    images, results = torch.randn(4, 3, 2, 2, requires_grad=True), []
    for layers in ([BatchNormAct2d(3)], [nn.BatchNorm2d(3), nn.ReLU()]):
        model = robustkit.with_plugins(nn.Sequential(*layers, nn.Flatten()).train(training), "meansparse", (3, 2, 2))
        for moment, value in zip(model.get_plugin_modules("meansparse")[0].mean_and_variance, (0.1, 9), strict=True):
            moment.fill_(value)
        results.append((logits := model(images), torch.autograd.grad(logits.square().sum(), images)))
    torch.testing.assert_close(*results)


def test_format_1_spec_keeps_meansparse_after_fused_activation():
    backbone = nn.Sequential(BatchNormAct2d(3), nn.Flatten())
    stored_spec = robustkit.with_plugins(copy.deepcopy(backbone), "meansparse", (3, 2, 2)).spec.to_json()
    format_1_spec = {key: value for key, value in stored_spec.items() if key != "stage_version"}
    stage_names = []
    for spec in map(ModelSpec.from_json, (stored_spec, format_1_spec)):
        model = robustkit.Classifier(copy.deepcopy(backbone), replace(spec, plugins={}))
        attach_plugins(model, PluginManager.from_names(spec.plugins, spec.plugins), Seeds(0))
        stage_names.append(model.features["meansparse"][0].stage.name)
    assert stage_names == ["0.drop", "0"]

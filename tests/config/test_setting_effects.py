"""Every field of the schema changes an observable result, and is rejected in a context that makes it inert."""

import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import robustkit
from robustkit import UserError
from robustkit.config.applicability import find_inert_evaluation_settings, find_inert_training_settings
from robustkit.config.runs import Run
from robustkit.config.schema import EvalConfig, TrainConfig
from robustkit.evaluation.request import resolve_eval_config
from robustkit.testing import toy_images
from robustkit.training.request import resolve_train_config
from robustkit.training.trainer import Trainer
from tests.helpers import QUICK_SETTINGS, read_run_weights, save_npz

# A case is (context, value): a command with the context gives another result once the field has the value.
# `$NAME` stands for an entry of the fixture `paths`.
COMMON_CASES = {
    "data": ({}, "$other_data"),
    "eps": ({}, 0.3),
    "norm": ({"eps": 0.1}, "l2"),
    "source": ({}, "$run"),
    "limit": ({}, 12),
    "seed": ({}, 1),
    "precision": ({}, "bf16"),
}
TRAIN_CASES = COMMON_CASES | {
    "plugins": ({}, "trades"),
    "model": ({}, "small_cnn"),
    "weights": ({"model": "small_cnn", "optimizer": "sgd", "schedule": "cosine", "eps_warmup": 0}, "$weights"),
    "init": ({"model": "small_cnn", "schedule": "cosine", "augment": "none"}, "$run"),
    "batch_size": ({}, 4),
    "size": ({}, 12),
    "classes": ({}, "2,0,1"),
    "channels": ({}, 1),
    "normalize": ({}, "imagenet"),
    "mean": ({"mean": 0, "std": 1}, 0.5),
    "std": ({"mean": 0, "std": 1}, 0.5),
    "options": ({}, {"pgd": {"random_start": False}}),
    "attack": ({"pgd": None}, "fgsm"),
    "built_in_activation": ({}, "silu"),
    "epochs": ({}, 2),
    "lr": ({}, 0.02),
    "optimizer": ({}, "muon"),
    "momentum": ({}, 0.5),
    "beta2": ({"optimizer": "adamw"}, 0.5),
    "weight_decay": ({}, 0.1),
    "schedule": ({}, "constant"),
    "lr_warmup": ({}, 1),
    "step_size": ({"schedule": "step"}, 1),
    "milestones": ({"schedule": "multistep"}, [1]),
    "gamma": ({"schedule": "multistep"}, 0.5),
    "eps_warmup": ({}, 1),
    "head_warmup": ({}, 0.5),
    "accumulate": ({}, 2),
    "augment": ({}, "resized_crop"),
    "balance": ({"data": "$skewed_data", "limit": None}, "none"),
    "split_seed": ({}, 1),
    "validation_attack": ({}, "pgd"),
    "validate_every": ({"epochs": 2}, 2),
    "test_attacks": ({"test_images": 2, "test_attacks": "fgsm"}, "pgd"),
    "test_images": ({"test_images": 2, "test_attacks": "fgsm"}, 3),
    "compile": ({}, True),
    "checkpoint_seconds": ({}, 0),
    "phases": ({}, [{}, {}]),
}
UNTRAINED_MODEL = {"model": "$factory", "data": "$data"}
EVAL_CASES = COMMON_CASES | {
    "plugins": ({"draws": 1}, "jitter"),
    "model": ({"data": "$data"}, "$factory"),
    "weights": (UNTRAINED_MODEL, "$factory_weights"),
    "batch_size": ({}, 3),
    "size": (UNTRAINED_MODEL, 12),
    "channels": (UNTRAINED_MODEL, 1),
    "normalize": (UNTRAINED_MODEL, "imagenet"),
    "mean": (UNTRAINED_MODEL | {"mean": 0, "std": 1}, 0.5),
    "std": (UNTRAINED_MODEL | {"mean": 0, "std": 1}, 0.1),
    "options": ({}, {"pgd": {"random_start": False}}),
    "attacks": ({"pgd": None}, "fgsm"),
    "protocol": ({}, "dfm"),
    "protocol_attacks": ({"protocol": "dfm"}, "PGD-20"),
    "checkpoint": ({"model": "$diverged_run"}, "last"),
    "draws": ({"plugins": "jitter", "draws": 1}, 2),
    "classes": ({}, "2,0,1"),
    "labels": ({"model": "$diverged_run", "checkpoint": "last"}, "predicted"),
    "groups": ({}, {"first": "0,1"}),
    "fail_under": ({}, 0.5),
}
# These need a download or other hardware to take effect. Without it, the value must be rejected.
UNAVAILABLE_VALUES = {"pretrained": (True, "no pretrained weights"), "device": ("cuda:99", "cuda")}
# (config class, field, context): the context makes the field inert.
INERT_CASES = [
    (TrainConfig, "beta2", {}),
    (TrainConfig, "step_size", {"schedule": "multistep"}),
    (TrainConfig, "milestones", {}),
    (TrainConfig, "milestones", {"schedule": "step"}),
    (TrainConfig, "gamma", {"pretrained": True}),
    (TrainConfig, "test_attacks", {"test_images": 0}),
    (TrainConfig, "epochs", {"phases": [{"epochs": 5}]}),
    (TrainConfig, "lr", {"phases": [{"lr": 0.5}]}),
    (TrainConfig, "built_in_activation", {"weights": "$weights"}),
    (TrainConfig, "built_in_activation", {"model": "$factory"}),
    (TrainConfig, "split_seed", {"init": "$run"}),
    (EvalConfig, "protocol_attacks", {}),
    (EvalConfig, "checkpoint", {}),
]
CASES = {TrainConfig: TRAIN_CASES, EvalConfig: EVAL_CASES}
FACTORY_SOURCE = """
from torch import nn
def create(): return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.AdaptiveAvgPool1d(16), nn.Linear(16, 3))
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory, npz, run):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "factory.py").write_text(FACTORY_SOURCE)
    torch.save({"3.weight": torch.eye(3, 16), "3.bias": torch.zeros(3)}, directory / "factory.pt")
    images, labels = toy_images(90, seed=1)
    diverged_run = Run(directory / "run")
    shutil.copytree(run, diverged_run.path)
    save_file(
        {key: -value if value.ndim == 2 else value for key, value in read_run_weights(run).items()},
        diverged_run.get_weights_path("last"),
    )
    return {
        "$data": npz,
        "$other_data": save_npz(directory / "other.npz", images, labels),
        "$skewed_data": save_npz(directory / "skewed.npz", images, (labels == 0).long() * (torch.arange(90) % 2)),
        "$run": run,
        "$diverged_run": diverged_run.path,
        "$weights": run / "best.safetensors",
        "$factory": f"{directory}/factory.py:create",
        "$factory_weights": directory / "factory.pt",
    }


def substitute_paths(settings, paths):
    return {key: paths.get(value, value) if isinstance(value, str) else value for key, value in settings.items()}


@pytest.fixture
def calls(monkeypatch):
    """A list that records each compilation, checkpoint and pass through a linear layer."""
    calls, save_checkpoint = [], Trainer._save_checkpoint
    monkeypatch.setattr(torch, "compile", lambda function, **_: calls.append("compile") or function)
    monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self: calls.append("save") or save_checkpoint(self))
    with register_module_forward_hook(lambda module, *_: calls.append("pass") if type(module) is nn.Linear else None):
        yield calls


def observe_training(settings, paths):
    defaults = QUICK_SETTINGS | {"data": "$data", "model": "lenet", "limit": 16, "batch_size": 8, "plugins": "at"}
    defaults |= {"pgd": {"steps": 1}, "validation_attack": "fgsm", "eps": 0.1, "lr": 0.01}
    training_result = robustkit.train(**substitute_paths(defaults | settings, paths))
    weights = {key: tensor.sum().item() for key, tensor in read_run_weights(training_result).items()}
    return weights, training_result.evaluation and training_result.evaluation.samples


def observe_evaluation(settings, paths):
    defaults = {"model": "$run", "limit": 6, "attacks": "pgd", "pgd": {"steps": 1}, "eps": 0.1, "precision": "fp32"}
    settings = substitute_paths(defaults | settings, paths)
    result = robustkit.evaluate(**settings, save_adversarial="examples.safetensors", quiet=True)
    examples = {key: tensor.tolist() for key, tensor in load_file("examples.safetensors").items()}
    protocols = [protocol["by_attack"] for protocol in result.protocols]
    return examples, result.clean_accuracy, result.robust_accuracy, protocols, result.groups, result.gates


OBSERVERS = {TrainConfig: observe_training, EvalConfig: observe_evaluation}


def list_fields(selected_fields):
    return [
        pytest.param(config_class, field, id=f"{config_class.__name__}.{field}")
        for config_class in CASES
        for field in config_class.model_fields
        if field in selected_fields(config_class)
    ]


@pytest.mark.parametrize("config_class", CASES)
def test_every_field_has_case(config_class):
    assert config_class.model_fields.keys() == CASES[config_class].keys() | UNAVAILABLE_VALUES.keys()


def test_every_inert_field_has_case():
    inert_fields = {(TrainConfig, field) for field in find_inert_training_settings(TrainConfig(test_images=0))}
    inert_fields |= {(EvalConfig, field) for field in find_inert_evaluation_settings(EvalConfig(), has_run=False)}
    assert inert_fields <= {(config_class, field) for config_class, field, _ in INERT_CASES}


@pytest.fixture(scope="module")
def baselines():
    """The observation of each context, which many fields share."""
    return {}


@pytest.mark.slow
@pytest.mark.parametrize(("config_class", "field"), list_fields(CASES.get))
def test_non_default_value_changes_result(config_class, field, paths, calls, baselines):
    def observe_command(settings):
        calls.clear()
        return OBSERVERS[config_class](settings, paths), [*calls]

    context, value = CASES[config_class][field]
    if (key := (config_class, repr(context))) not in baselines:
        baselines[key] = observe_command(context)
        if not context:  # Otherwise any difference could be noise.
            assert observe_command(context) == baselines[key]
    assert observe_command(context | {field: value}) != baselines[key]


@pytest.mark.parametrize(("config_class", "field"), list_fields(lambda _: UNAVAILABLE_VALUES))
def test_unavailable_value_is_rejected(config_class, field, paths):
    value, message = UNAVAILABLE_VALUES[field]
    with pytest.raises(UserError, match=message):
        OBSERVERS[config_class]({"model": "lenet", "data": "$data", field: value}, paths)


@pytest.mark.parametrize(("config_class", "field", "context"), INERT_CASES)
def test_inert_setting_is_rejected(config_class, field, context, paths):
    settings = {
        key: str(value) if isinstance(value, Path) else value for key, value in substitute_paths(context, paths).items()
    }
    settings[field] = CASES[config_class][field][1]
    Path("settings.toml").write_text(f"# My settings\n{tomli_w.dumps(settings)}")
    commands = [lambda: resolve_eval_config(settings, None)]
    if config_class is TrainConfig:
        commands = [
            lambda: resolve_train_config(settings, None, None, None),
            lambda: resolve_train_config({}, "settings.toml", None, None),
        ]
    for command in commands:
        with pytest.raises(UserError, match=f"{field} has no effect"):
            command()

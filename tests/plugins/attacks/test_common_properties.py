"""Properties that every attack plugin must have."""

import copy

import pytest
import torch
from torch import nn

import robustkit
from robustkit import Target, Threat, UserError
from robustkit.builders.attacks import build_attack_runner
from robustkit.hooks.registry import load_plugin_class
from tests.helpers import ATTACKS, EPS, FunctionModule, train_toy_model
from tests.plugins.attacks.helpers import run_attack

ATTACK_NAMES = [*(name for name in ATTACKS if name != "torchattacks"), "torchattacks:MIFGSM", "torchattacks:PGDL2"]
QUICK_OPTIONS = {"steps": 5, "restarts": 2, "queries": 20, "max_iterations": 2}
BUDGETS = {"linf": EPS, "l2": 1.0, "l1": 10.0}


def get_quick_options(name):
    return {
        key: value
        for key, value in QUICK_OPTIONS.items()
        if key in load_plugin_class(name).get_options_class().model_fields
    }


def iterate_attack_norm_pairs():
    for name in ATTACK_NAMES:
        for norm in ("linf", "l2") if name == "autoattack" else BUDGETS:
            try:
                plugin = build_attack_runner(name, {}, norm).plugin
            except UserError:
                continue
            if plugin.is_bounded or norm == "linf":
                yield name, norm


@pytest.mark.parametrize(
    ("shape", "class_count", "image_count"),
    [((3, 12, 12), 4, 5), ((1, 24, 24), 10, 2), ((1, 11, 17), 2, 3), ((3, 13, 4), 3, 1)],
)
@pytest.mark.parametrize(("name", "norm"), list(iterate_attack_norm_pairs()))
def test_attack_returns_feasible_examples_and_preserves_inputs_and_model(name, norm, shape, class_count, image_count):
    model, images, labels = train_toy_model(shape, class_count)
    model, images, labels = copy.deepcopy(model).train(), images[18:][:image_count], labels[18:][:image_count]
    # AutoAttack has no step option, so use a budget at which it terminates early.
    threat = Threat(norm, BUDGETS[norm] * (6 if name == "autoattack" else 1))
    initial_state, original_images = copy.deepcopy(model.state_dict()), images.clone()

    examples = run_attack(name, model, images, labels, threat, **get_quick_options(name))

    assert examples.shape == images.shape
    assert examples.dtype == torch.float32
    assert 0 <= examples.min() <= examples.max() <= 1
    if build_attack_runner(name, {}, norm).plugin.is_bounded:
        assert threat.compute_norm(examples - images).max() <= threat.eps * (1 + 1e-4)
    assert torch.equal(images, original_images)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_attack_reduces_accuracy_deterministically(toy_problem, name):
    model, images, labels = toy_problem
    norm = "l2" if name.endswith("L2") else "linf"
    options = {"onepixel": {"pixels": 30}, "square": {"queries": 200}}.get(name, {})
    arguments = {"attacks": ["fgsm", name], "eps": BUDGETS[norm] * 2.5, "norm": norm, "options": {name: options}}
    rng_state = torch.get_rng_state()
    first_result, second_result = (
        robustkit.evaluate(model, (images[20:32], labels[20:32]), quiet=True, **arguments) for _ in "12"
    )
    assert first_result.attacks[-1]["robust_accuracy"] < first_result.clean_accuracy
    assert first_result.attacks[-1]["median_size"] == second_result.attacks[-1]["median_size"]
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("fill_value", [0.0, float("nan")])
@pytest.mark.parametrize("name", [name for name in ATTACK_NAMES if name not in ("autoattack", "torchattacks:PGDL2")])
def test_zero_or_nan_gradient_yields_valid_examples_and_fails_check(toy_problem, name, fill_value):
    def replace_gradient(images):
        if images.requires_grad:
            images = images.clone()
            images.register_hook(lambda gradient: torch.full_like(gradient, fill_value))
        return images

    model, images, labels = toy_problem
    options = {"options": {name: get_quick_options(name)}, "attacks": ["fgsm", name], "eps": 0.001, "quiet": True}
    result = robustkit.evaluate(
        nn.Sequential(FunctionModule(replace_gradient), model), (images[:2], labels[:2]), **options
    )
    assert result.robust_accuracy == 1
    assert "masked_gradients" in [check["name"] for check in result.checks if not check["passed"]]


def test_training_attacks_never_synchronize_with_device(toy_problem, monkeypatch):
    model, images, labels = toy_problem
    target = Target(model, images[:2])
    for method in ("item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "cpu"):
        monkeypatch.setattr(torch.Tensor, method, lambda *_, method=method: pytest.fail(f"called {method}"))
    for name in ("pgd", "fgsm", "fast-fgsm", "n-fgsm", "apgd2"):
        with target.freeze_model():
            build_attack_runner(name, {}, "linf", training=True)(target, images, labels, Threat("linf", EPS))
    assert target.passes.backward >= 15 * len(images)

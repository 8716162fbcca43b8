"""Strength, invariances and fallbacks of the `verdict` attack."""

import pyautoattack
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import robustkit
from robustkit_attacks.verdict import cascade
from robustkit_attacks.verdict.search_state import SearchState
from tests.helpers import EPS, FunctionModule
from tests.references import run_eot_attack


def evaluate_model(model, images, labels, eps=EPS, **settings):
    return robustkit.evaluate(model, (images, labels), eps=eps, quiet=True, **settings)


def get_failed_checks(result):
    return {check["name"] for check in result.checks if not check["passed"]}


@pytest.fixture(scope="module")
def expected_robust(toy_problem):
    """Return the per-image robustness of the unmodified model."""
    result = evaluate_model(*toy_problem)
    assert 0.1 < result.robust_accuracy < result.clean_accuracy - 0.1
    assert not get_failed_checks(result)
    return result.per_image["robust"]


@pytest.mark.parametrize("class_count", [2, 3, 10, 300])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_result_is_exact_for_linear_model(norm, class_count):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(108, class_count)), torch.rand(100, 3, 6, 6) / 2 + 0.25
    logits, weight = model(images).detach(), model[1].weight.detach()
    labels = logits.argmax(1)
    dual_norms = (weight[None] - weight[labels, None]).norm(1 if norm == "linf" else 2, 2)
    distances = ((logits.amax(1, keepdim=True) - logits) / dual_norms).nan_to_num(torch.inf).amin(1)
    eps = distances.quantile(0.5).item()
    assert evaluate_model(model, images, labels, eps, norm=norm).per_image["robust"] == (distances > eps).tolist()


def test_rising_targets_find_class_with_low_logit_and_large_gradient():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(400, 100)), torch.full((1, 1, 20, 20), 0.5)
    weight, signs = torch.zeros(100, 400), torch.randn(400).sign()
    weight[1:99, :200], weight[99] = 0.01 * signs[:200], signs
    model[1].weight.data, model[1].bias.data = weight, -weight.sum(1) / 2 - torch.linspace(0, 9, 100).sqrt()
    assert evaluate_model(model, images, torch.tensor([0]), 0.01).robust_accuracy == 0
    for rising_target_count in (0, 6):
        with robustkit.Target(model, images).freeze_model() as target:
            state = SearchState(target, images, torch.tensor([0]), 1)
            cascade.Cascade(state, robustkit.Threat("linf", 0.01), effort=1).run_rounds(9, rising_target_count)
        assert state.is_active.item() == (rising_target_count == 0)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 1.2)])
def test_verdict_succeeds_wherever_apgd_succeeds(toy_problem, norm, eps):
    model, images, labels = toy_problem
    reference = pyautoattack.AutoAttack(model, eps=eps, norm=norm.capitalize(), seed=0)
    reference.attacks_to_run, reference.apgd_targeted.n_target_classes = ["apgd-ce", "apgd-t"], 4
    is_reference_robust = model(reference.run_standard_evaluation(images, labels)[0]).argmax(1) == labels
    assert (torch.tensor(evaluate_model(*toy_problem, eps, norm=norm).per_image["robust"]) <= is_reference_robust).all()


@pytest.mark.parametrize(
    "settings", [{"batch_size": 1}, {"batch_size": 7}, {"precision": "bf16"}, {"precision": "fp32"}]
)
def test_result_is_independent_of_batch_size_and_precision(toy_problem, expected_robust, settings):
    assert evaluate_model(*toy_problem, **settings).per_image["robust"] == expected_robust


def test_result_is_independent_of_sharding(toy_problem, expected_robust):
    model, images, labels = toy_problem
    for shard_index in range(3):
        assert (
            evaluate_model(model, images[shard_index::3], labels[shard_index::3]).per_image["robust"]
            == expected_robust[shard_index::3]
        )


@pytest.mark.parametrize(
    ("output_transform", "expected_check"),
    [
        (lambda z: z * 1000, None),
        (lambda z: z / 1000, None),
        (lambda z: z + 3000, None),
        (lambda z: z.log_softmax(1), None),
        (lambda z: (z * 1000).softmax(1), "softmax_outputs"),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), "softmax_outputs"),
    ],
)
def test_result_is_invariant_to_output_transforms(toy_problem, expected_robust, output_transform, expected_check):
    model, *data = toy_problem
    result = evaluate_model(nn.Sequential(model, FunctionModule(output_transform)), *data)
    assert result.per_image["robust"] == expected_robust
    assert get_failed_checks(result) == {expected_check} - {None}


@pytest.mark.parametrize(
    "input_transform",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: x.mul(255).add_(0.5).floor_().div_(255),
        lambda x: (x * 255 + 0.5).to(torch.uint8) / 255,
        lambda x: (x + 0.002) // 0.004 * 0.004,
        lambda x: torch.from_numpy(x.detach().numpy().round(3)),
    ],
)
def test_input_quantization_is_bypassed_and_reported(toy_problem, expected_robust, input_transform):
    model, *data = toy_problem
    result = evaluate_model(nn.Sequential(FunctionModule(input_transform), model), *data)
    assert sum(result.per_image["robust"]) <= sum(expected_robust) + 1
    assert get_failed_checks(result) == {"masked_gradients"}


def test_declared_straight_through_gradient_is_used(toy_problem, expected_robust):
    model, *data = toy_problem
    input_transform = FunctionModule(
        lambda inputs: robustkit.straight_through(
            torch.bucketize(inputs.contiguous(), torch.arange(256) / 255) / 255, inputs
        )
    )
    result = evaluate_model(nn.Sequential(input_transform, model), *data)
    assert sum(result.per_image["robust"]) <= sum(expected_robust) + 1
    assert not get_failed_checks(result)


def test_true_gradient_is_used_when_surrogate_is_misleading(toy_problem, expected_robust):
    model, *data = toy_problem
    misleading_module = FunctionModule(lambda inputs: inputs - 3 * (inputs * 0.999).floor())
    assert (
        evaluate_model(nn.Sequential(misleading_module, model), *data, verdict={"queries": 1}).per_image["robust"]
        == expected_robust
    )


class DetachedInputModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images.detach())


class OpaqueModel(nn.Module):
    """Hides a model from autograd and from tracing, as another runtime would."""

    def __init__(self, model):
        super().__init__()
        self.run_model = model.forward

    def forward(self, images):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return self.run_model(images)


def convert_to_one_hot(logits):
    return nn.functional.one_hot(logits.argmax(1), logits.shape[1]).float()


@pytest.mark.parametrize(
    "disguise",
    [
        DetachedInputModel,
        lambda model: nn.Sequential(FunctionModule(lambda x: 2 * x.detach() - x), model),
        lambda model: nn.Sequential(model, FunctionModule(convert_to_one_hot)),
    ],
)
def test_disguise_does_not_change_result(toy_problem, expected_robust, disguise):
    model, *data = toy_problem
    result = evaluate_model(disguise(model), *data)
    assert result.per_image["robust"] == expected_robust
    assert result.threat["access"] == "white-box"
    assert "masked_gradients" in get_failed_checks(result)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), pytest.param("l2", 1.2, marks=pytest.mark.slow)])
def test_score_search_matches_square_on_opaque_model(toy_problem, norm, eps):
    model, *data = toy_problem
    result = evaluate_model(OpaqueModel(model), *data, eps, norm=norm, verdict={"queries": 2000})
    square_result = evaluate_model(model, *data, eps, norm=norm, attacks="square", square={"queries": 2000})
    assert result.robust_accuracy <= square_result.robust_accuracy + 0.05 < square_result.clean_accuracy - 0.2
    assert result.threat["access"] == "queries"
    assert "masked_gradients" in get_failed_checks(result)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_label_search_approaches_exact_radius_of_linear_model(norm):
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False)), torch.rand(40, 1, 4, 4) / 5 + 0.4
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    logits, weight = model(images).detach(), model[1].weight.detach()
    distances = logits.diff().abs()[:, 0] / (weight[0] - weight[1]).norm(1 if norm == "linf" else 2)
    opaque_model = nn.Sequential(OpaqueModel(model), FunctionModule(convert_to_one_hot))
    eps = distances.quantile(0.6).item()
    result = evaluate_model(opaque_model, images, logits.argmax(1), eps, norm=norm, verdict={"queries": 1000})
    is_robust = torch.tensor(result.per_image["robust"]).bool()
    assert not is_robust[distances < 0.9 * eps].any()
    assert is_robust[distances > eps].all()


def test_smoothed_gradient_finds_inactive_unit():
    """The plain gradient points away from the only misclassified corner, which an inactive unit detects."""
    signs = torch.randn(400).sign()
    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 3), nn.ReLU(), nn.Linear(3, 2, bias=False))
    model[1].weight.data = torch.stack([signs, -1e-3 * signs, 0 * signs])
    model[1].bias.data = torch.tensor([-30.0, 1, 500]) - model[1].weight.data.sum(1) / 2
    model[3].weight.data = torch.tensor([[0, 0, 0.005], [1, 1, 0]])
    data = torch.full((1, 1, 20, 20), 0.5), torch.tensor([0])
    assert evaluate_model(model, *data, 0.1, attacks="apgd").robust_accuracy == 1
    assert evaluate_model(model, *data, 0.1, verdict={"queries": 1}).robust_accuracy == 0


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model: lambda images: checkpoint(model, images, use_reentrant=False),
        lambda model: lambda images: model(images.double().relu().float()),
        lambda model: lambda images: torch.vmap(lambda image: model(image[None])[0])(images),
    ],
    ids=["checkpoint", "double", "vmap"],
)
def test_result_is_unchanged_by_code_that_tracing_may_not_support(toy_problem, expected_robust, wrap_model):
    model, images, labels = toy_problem
    wrapper = FunctionModule(wrap_model(model))
    wrapper.model = model
    assert evaluate_model(wrapper, images[:16], labels[:16]).per_image["robust"] == expected_robust[:16]


def test_convergence_check_fails_while_queries_still_succeed(toy_problem):
    model, *data = toy_problem
    assert "convergence" in get_failed_checks(
        evaluate_model(OpaqueModel(model), *data, 2 * EPS, verdict={"queries": 64})
    )


def test_short_search_does_not_fail_masked_gradients_check(toy_problem, monkeypatch):
    monkeypatch.setattr(cascade, "ROUNDS", (cascade.Round(step_count=2, initial_step_size=1e-2, max_gain=0),))
    result = evaluate_model(*toy_problem, EPS / 1000)
    assert "masked_gradients" not in get_failed_checks(result)
    assert result.forward_passes < 100 * result.samples


@pytest.mark.slow
def test_randomized_model_is_scored_on_independent_draws(toy_problem):
    model, images, labels = toy_problem
    noisy_model = nn.Sequential(FunctionModule(lambda inputs: inputs + 0.2 * torch.randn_like(inputs)), model)
    result = evaluate_model(noisy_model, images, labels, save_adversarial="examples.safetensors", draws=100)

    def compute_mean_accuracy(examples):
        return torch.stack([noisy_model(examples).argmax(1) == labels for _ in range(200)]).float().mean().item()

    assert result.randomized
    assert get_failed_checks(result) == {"randomness"}
    assert result.robust_accuracy == pytest.approx(
        compute_mean_accuracy(load_file("examples.safetensors")["images"]), abs=0.02
    )
    assert result.robust_accuracy < compute_mean_accuracy(run_eot_attack(noisy_model, images, labels, EPS)) + 0.02


def test_random_misclassifications_do_not_count_as_successes(toy_problem):
    model, images, labels = toy_problem
    flipping_model = nn.Sequential(
        model, FunctionModule(lambda outputs: torch.where(torch.rand(len(outputs), 1) < 0.1, -outputs, outputs))
    )
    assert evaluate_model(flipping_model, images[:10], labels[:10], 1e-4, draws=100).robust_accuracy == pytest.approx(
        0.9, abs=0.04
    )


def test_search_falls_back_to_fp32_when_bf16_fails(toy_problem, expected_robust):
    def require_fp32(logits):
        logits.detach().numpy()
        return logits

    model, *data = toy_problem
    assert (
        evaluate_model(nn.Sequential(model, FunctionModule(require_fp32)), *data, precision="bf16").per_image["robust"]
        == expected_robust
    )

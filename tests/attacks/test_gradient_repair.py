"""Models with a missing, non-finite or vanishing gradient get real examples, or a refusal."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import robustkit
from robustkit import Adversary, Target, UserError, create_untargeted_loss
from tests.helpers import EPS, FunctionModule


class CallWrapper(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, images):
        return self.call(self.model, images)


def evaluate_model(model, images, labels, **settings):
    return robustkit.evaluate(model, (images, labels), **{"eps": EPS, "quiet": True} | settings)


def compute_gradient(model, images, labels):
    with Target(model, images[:4]).freeze_model() as target:
        return target.gradient(images, create_untargeted_loss(labels))[1]


@pytest.fixture(scope="module")
def expected_result(toy_problem):
    return evaluate_model(*toy_problem)


@pytest.mark.parametrize(
    "call", [lambda model, x: checkpoint(model, x, use_reentrant=True), torch.no_grad()(lambda model, x: model(x))]
)
def test_checkpoint_and_no_grad_give_true_gradient(toy_problem, call):
    model, images, labels = toy_problem
    torch.testing.assert_close(
        compute_gradient(CallWrapper(model, call), images, labels), compute_gradient(*toy_problem)
    )
    assert "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize(
    "call", [lambda model, x: model(x.detach()), torch.inference_mode()(lambda model, x: model(x))]
)
def test_adversary_without_gradient_allows_only_queries(toy_problem, call):
    model, images, labels = toy_problem
    with pytest.raises(UserError, match="needs the gradient"):
        Adversary(CallWrapper(model, call), "pgd", eps=EPS)(images, labels)
    examples = Adversary(CallWrapper(model, call), "square", eps=2 * EPS, queries=20)(images, labels)
    assert (model(examples).argmax(1) == labels).sum() < (model(images).argmax(1) == labels).sum()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x.sqrt().square(),
        lambda x: torch.where(x > 2, x.log(), x),
        lambda x: x + 0 * (x / x.mean((1, 2, 3), keepdim=True)).sqrt(),  # The mean spreads NaN to every pixel.
    ],
)
def test_nan_does_not_hide_gradient_of_other_pixels(toy_problem, transform, norm):
    model, images, labels = toy_problem
    images = images.clamp_min(0.01)
    images[:, :, 0, 0] = 0
    singular_model, eps = nn.Sequential(FunctionModule(transform), model), {"linf": EPS, "l2": 1.0}[norm]
    actual, expected = (Adversary(net, "fgsm", eps=eps, norm=norm)(images, labels) for net in (singular_model, model))
    torch.testing.assert_close(actual[:, :, 1:], expected[:, :, 1:], rtol=0, atol=0.01)


def test_infinite_gradient_keeps_its_sign(toy_problem):
    model, images, labels = toy_problem
    images = images.clone()
    images[:, :, 0, 0] = 0
    actual = compute_gradient(nn.Sequential(FunctionModule(torch.sqrt), model), images, labels)
    assert actual.isfinite().all()
    assert torch.equal(actual.sign(), compute_gradient(model, images.sqrt(), labels).sign())


def test_verdict_result_is_unaffected_by_black_pixel(toy_problem):
    model, images, labels = toy_problem
    images = images.clone()
    images[:, :, 0, 0] = 0
    singular_model = nn.Sequential(FunctionModule(lambda inputs: inputs + 0 * inputs.sqrt()), model)
    assert evaluate_model(singular_model, images, labels).per_image == evaluate_model(model, images, labels).per_image


@pytest.mark.parametrize("mask_value", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_masked_classes_change_neither_result_nor_cost(toy_problem, expected_result, mask_value):
    model, *data = toy_problem
    result = evaluate_model(
        CallWrapper(model, lambda model, inputs: F.pad(model(inputs), (0, 20), value=mask_value)), *data
    )
    assert result.per_image == expected_result.per_image
    assert result.backward_passes <= 1.05 * expected_result.backward_passes


@pytest.mark.parametrize(
    "combine",
    [
        lambda z: (300 * z).softmax(1) + (400 * z).softmax(1),
        lambda z: 0.3 * (300 * z).softmax(1) + 0.7 * (400 * z).softmax(1),
        lambda z: torch.stack([300 * z, 400 * z]).softmax(2).mean(0).log(),
        lambda z: (torch.stack([300 * z, 400 * z], 1).softmax(2).sum(1) + 1e-12).log(),
    ],
)
def test_saturated_softmax_ensemble_is_attacked_in_log_space(toy_problem, expected_result, combine):
    model, *data = toy_problem
    result = evaluate_model(nn.Sequential(model, FunctionModule(combine)), *data, verdict={"queries": 1})
    assert result.per_image["robust"] == expected_result.per_image["robust"]


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
def test_dynamically_quantized_model_is_attacked_through_float_weights(toy_problem, expected_result):
    model, *data = toy_problem
    quantized_model = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model), {nn.Linear})
    result = evaluate_model(quantized_model, *data, verdict={"queries": 1})
    assert result.robust_accuracy == pytest.approx(expected_result.robust_accuracy, abs=0.03)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "verdict"])
@pytest.mark.parametrize("convert_output", [lambda z: z, torch.squeeze, lambda z: (1000 * z).sigmoid()])
def test_adversary_attacks_single_logit(attack, convert_output):
    linear, images = nn.Linear(48, 1, bias=False), torch.rand(6, 3, 4, 4) / 2 + 0.25
    model = nn.Sequential(nn.Flatten(), linear, FunctionModule(convert_output))
    labels = (linear(images.flatten(1))[:, 0] > 0).long()
    examples = Adversary(model, attack, eps=0.25)(images, labels)
    assert torch.equal((linear(examples.flatten(1))[:, 0] > 0).long(), 1 - labels)


def test_custom_loss_receives_single_logit():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 1)), torch.full((2, 3, 4, 4), 0.5)

    def compute_loss(_, logits):
        return F.binary_cross_entropy_with_logits(logits, torch.zeros(2, 1), reduction="none")

    examples = Adversary(model, "fgsm", eps=0.25)(images, torch.tensor([0, 0]), compute_loss)
    torch.testing.assert_close(examples, images + 0.25 * model[1].weight.sign().view(3, 4, 4))

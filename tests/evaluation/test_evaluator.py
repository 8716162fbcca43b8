import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustkit
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import EPS, FunctionModule


def test_robust_accuracy_is_per_image_worst_case():
    class BrightenAttack(robustkit.Attack):
        sign = 1

        @robustkit.hookimpl
        def attack(self, images, threat):
            return images + self.sign * threat.eps

    class DarkenAttack(BrightenAttack):
        sign = -1

    model = FunctionModule(lambda inputs: (inputs.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-1.0, 1.0]))
    levels = torch.tensor([0.1, 0.45, 0.55, 0.9])
    images = levels.view(4, 1, 1, 1).expand(4, 1, 8, 8)
    result = run_quiet_evaluation(
        model, images, (levels > 0.5).long(), eps=0.1, attacks=[BrightenAttack(), DarkenAttack()]
    )
    assert [row["robust_accuracy"] for row in result.attacks] == [0.75, 0.75]
    assert (result.robust_accuracy, result.per_image["robust"]) == (0.5, [1, 0, 0, 1])


def test_robust_accuracy_excludes_examples_outside_budget(toy_problem):
    result = run_quiet_evaluation(*toy_problem, eps=EPS, attacks="ddn")
    default_row, ddn_row = result.attacks
    assert (ddn_row["in_headline"], ddn_row["eps"], ddn_row["norm"], ddn_row["robust_accuracy"]) == (
        True,  # Some of its examples are within the budget.
        None,
        "l2",
        0,
    )
    assert ddn_row["median_size"] > 0
    assert result.robust_accuracy == default_row["robust_accuracy"] > 0


def test_multiple_eps_values_produce_accuracy_curve(toy_problem):
    result = run_quiet_evaluation(*toy_problem, eps=[EPS, 0, "80/255"])
    assert [point["eps"] for point in result.curve] == [0, EPS, 80 / 255]
    assert [point["robust_accuracy"] for point in result.curve] == [result.clean_accuracy, result.robust_accuracy, 0]
    assert result.robust_accuracy == run_quiet_evaluation(*toy_problem, eps=EPS).robust_accuracy


@pytest.mark.parametrize("grad_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_evaluate_preserves_model_and_rng_state_in_any_grad_context(toy_problem, grad_context):
    model, images, labels = toy_problem
    expected = run_quiet_evaluation(*toy_problem, eps=EPS).per_image
    model = copy.deepcopy(model).train()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def assert_state_unchanged():
        assert [module.training for module in model] == [True, True, False, True, True]
        assert [weight.requires_grad for weight in model[0].parameters()] == [True, False]
        assert (model[0].weight.grad == 1).all()
        assert model[4].weight.grad is None
        assert "forward" not in vars(model[0])
        torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
        assert torch.equal(torch.get_rng_state(), random_state)

    with grad_context():
        assert (
            run_quiet_evaluation(model, DataLoader(TensorDataset(images + 0, labels + 0), 9), eps=EPS).per_image
            == expected
        )
    assert_state_unchanged()
    remaining_calls = list(range(20))
    with grad_context(), pytest.raises(IndexError):
        run_quiet_evaluation(
            nn.Sequential(model, FunctionModule(lambda outputs: outputs + 0 * remaining_calls.pop())),
            images,
            labels,
            eps=EPS,
        )
    assert_state_unchanged()


def test_pass_counts_are_per_image(toy_problem):
    (row,) = run_quiet_evaluation(*toy_problem, eps=EPS, attacks="pgd", pgd={"steps": 7}).attacks
    assert (row["forward_passes"], row["backward_passes"]) == (8 * 40, 7 * 40)


@pytest.mark.parametrize("robust_count", [0, 1, 9])
def test_any_robust_count_works_with_single_image_final_batch(toy_problem, robust_count):
    model, images, _ = toy_problem
    labels = model(images[:9]).argmax(1)
    labels[robust_count:] = (labels[robust_count:] + 1) % 5
    result = run_quiet_evaluation(model, images[:9], labels, eps=1e-6, batch_size=4, attacks="verdict,pgd")
    assert result.per_image["robust"] == [1] * robust_count + [0] * (9 - robust_count)

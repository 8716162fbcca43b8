import json

import pytest
import torch
from torch import nn

import robustkit
from robustkit.cli.output import print_evaluation
from robustkit.evaluation.result import Evaluation
from robustkit.evaluation.subsets import compute_group_accuracies
from robustkit.reports import tables
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import EPS, FunctionModule

BRIGHTNESS_MODEL = FunctionModule(lambda x: (x.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-1.0, 1.0]))
MARGINS = torch.tensor([0.02, 0.07, 0.15, 0.3])
BRIGHTNESS_DATA = (0.5 + MARGINS).view(4, 1, 1, 1).expand(4, 1, 8, 8), torch.ones(4, dtype=torch.long)


class IdentityAttack(robustkit.Attack):
    @robustkit.hookimpl
    def attack(self, images):
        return images


class MinimalAttack(robustkit.Attack):
    @robustkit.hookimpl
    def attack(self, images, threat):
        return torch.full_like(images, 0.49) if threat.eps != 0.05 else images


class UnboundedAttack(robustkit.Attack):
    own_norm = "l2"

    @robustkit.hookimpl
    def attack(self, images):
        return torch.full_like(images, 0.49)


@pytest.mark.parametrize(("norm", "scale"), [("linf", 1), ("l2", 8), ("l1", 64)])
def test_unbounded_examples_count_at_each_eps_that_contains_them(norm, scale):
    budgets = [scale * eps for eps in (0.1, 0.01, 0.05, 0.2)]
    attacks = [IdentityAttack(), UnboundedAttack()]
    result = run_quiet_evaluation(BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, norm=norm, eps=budgets, attacks=attacks)
    assert [point["robust_accuracy"] for point in result.curve] == [1, 0.75, 0.5, 0.25]
    assert result.per_image["robust"] == [0, 0, 1, 1]
    assert len(result.headline_attacks) == 2


def test_attack_without_feasible_success_is_not_in_headline():
    result = run_quiet_evaluation(
        BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, eps=0.01, attacks=[IdentityAttack(), UnboundedAttack()]
    )
    assert ([row["in_headline"] for row in result.attacks], result.robust_accuracy) == ([True, False], 1)


def test_examples_from_larger_budget_count_at_smaller_eps():
    result = run_quiet_evaluation(BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, eps=[0.05, 0.2], attacks=[MinimalAttack()])
    assert [row["robust_accuracy"] for row in result.attacks] == [1, 0.25]
    assert result.robust_accuracy == 0.75


def test_ddn_examples_within_l2_budget_lower_robust_accuracy(toy_problem):
    model, images, labels = toy_problem
    settings = {"norm": "l2", "eps": 1.0, "ddn": {"steps": 30}}
    result = run_quiet_evaluation(*toy_problem, attacks=[IdentityAttack(), "ddn"], **settings)
    examples = robustkit.Adversary(model, "ddn", norm="l2", eps=1.0, steps=30)(images, labels)
    is_broken = (model(examples).argmax(1) != labels) & ((examples - images).flatten(1).norm(dim=1) <= 1.0)
    assert 0 < result.robust_accuracy == (~is_broken).double().mean().item() < result.clean_accuracy


@pytest.mark.parametrize(
    ("has_gradient", "attacks", "row_access", "access"),
    [
        (True, "square", ["queries"], "queries"),
        (True, "square,fgsm", ["queries", "white-box"], "white-box"),
        (False, "fgsm", ["queries"], "queries"),
        (False, "verdict", ["queries"], "queries"),
    ],
)
def test_access_is_measured(capsys, has_gradient, attacks, row_access, access):
    model = (
        BRIGHTNESS_MODEL if has_gradient else FunctionModule(lambda inputs: BRIGHTNESS_MODEL.function(inputs.detach()))
    )
    options = {name: {"queries": 5} for name in ("square", "verdict") if name in attacks}
    result = run_quiet_evaluation(model, *BRIGHTNESS_DATA, eps=0.1, attacks=attacks, **options)
    assert [row["access"] for row in result.attacks] == row_access
    assert (result.to_json()["threat"]["access"], result.is_worst_case) == (access, False)
    print_evaluation(result)
    assert ("white-box" in capsys.readouterr().out) == (access == "white-box")


def test_stored_result_without_measured_access_is_relabelled():
    result = run_quiet_evaluation(BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, eps=0.1, attacks="square", square={"queries": 5})
    stored_result = json.loads(json.dumps(result.to_json()).replace('"access": "queries"', '"access": "white-box"'))
    del stored_result["is_worst_case"], stored_result["headline_attacks"]
    assert Evaluation.from_json(stored_result).threat["access"] == "queries"


def test_result_without_default_attack_names_its_attacks(capsys):
    result = run_quiet_evaluation(
        BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, eps=[0.1, 0.2], attacks="fgsm", groups={"all": "1"}
    )
    assert (result.to_json()["headline_attacks"], result.to_json()["is_worst_case"]) == (["fgsm"], False)
    print_evaluation(result)
    assert "white-box, L∞ ε = 0.1, under fgsm only" in capsys.readouterr().out
    for table in (*tables.build_evaluation_tables({"model": result}), tables.build_curve_table(result)):
        assert "fgsm" in table.format_csv()
        assert "worst case" not in table.caption


def test_result_with_default_attack_is_worst_case():
    result = run_quiet_evaluation(BRIGHTNESS_MODEL, *BRIGHTNESS_DATA, eps=0.1, verdict={"queries": 5})
    assert result.is_worst_case
    assert tables.format_conditions(result) == "white-box, L∞ ε = 0.1"
    assert "white-box worst case" in tables.build_summary_table({"model": result}).caption


@pytest.mark.parametrize("attacks", ["fgsm", "fgsm,pgd"])
def test_randomized_model_rows_and_headline_share_draws(toy_problem, attacks):
    model, *data = toy_problem
    noisy_model = nn.Sequential(model, FunctionModule(lambda logits: logits + 3 * torch.randn_like(logits)))
    result = run_quiet_evaluation(noisy_model, *data, eps=[EPS, 0, 0.01], attacks=attacks, draws=4)
    columns = [scores for name, scores in result.per_image.items() if name.startswith("robust:")]
    assert result.per_image["robust"] == [min(scores) for scores in zip(*columns, strict=True)]
    assert result.robust_accuracy <= min(row["robust_accuracy"] for row in result.attacks if row["in_headline"])
    assert all(map(float.__le__, result.per_image["robust"], result.per_image["clean"]))
    accuracies = [point["robust_accuracy"] for point in result.curve]
    assert result.clean_accuracy == accuracies[0] >= accuracies[1] >= accuracies[2]


def test_tensor_operation_count_is_independent_of_class_count():
    class CallCounter(torch.overrides.TorchFunctionMode):
        call_count = 0

        def __torch_function__(self, function, _types, args=(), kwargs=None):
            self.call_count += 1
            return function(*args, **(kwargs or {}))

    def count_calls(class_count):
        labels = torch.arange(2 * class_count) % class_count
        scores = (torch.arange(2 * class_count) < class_count).float()
        with CallCounter() as counter:
            subsets = compute_group_accuracies({str(i): [i] for i in range(class_count)}, labels, scores, scores)
        assert {(subset["samples"], subset["robust_accuracy"]) for subset in subsets.values()} == {(2, 0.5)}
        return counter.call_count

    assert count_calls(10) == count_calls(100)

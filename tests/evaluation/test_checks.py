import copy

import torch
from torch import nn

import robustkit
from tests.evaluation.helpers import get_failed_checks, run_quiet_evaluation
from tests.helpers import EPS, FunctionModule


def test_constant_predictor_fails_invalidating_checks(toy_problem):
    model, *data = toy_problem
    constant_model = nn.Sequential(model, FunctionModule(lambda outputs: outputs.tanh() / 10 + torch.eye(5)[0]))
    result = run_quiet_evaluation(constant_model, *data, eps=EPS, verdict={"queries": 10})
    assert get_failed_checks(result) >= {"constant_predictor", "chance_accuracy", "unbounded_attack"}


def test_truncated_attack_fails_convergence_check(toy_problem):
    assert "convergence" in get_failed_checks(
        run_quiet_evaluation(*toy_problem, eps=0.3, attacks="pgd", pgd={"steps": 3, "step": 0.1})
    )
    assert "convergence" not in get_failed_checks(run_quiet_evaluation(*toy_problem, eps=0.3, attacks="pgd"))


def test_randomness_check_warns_of_non_adaptive_attack(toy_problem):
    result = run_quiet_evaluation(*toy_problem, eps=EPS, attacks="fgsm", plugins="jitter")
    assert result.randomized
    assert "likely too high" in next(check["message"] for check in result.checks if check["name"] == "randomness")


def test_transfer_check_fails_when_transfer_outperforms_white_box(run):
    model = robustkit.load(run)
    reversed_gradient = copy.deepcopy(model)
    reversed_gradient.front["reversed_gradient"] = FunctionModule(lambda inputs: 2 * inputs.detach() - inputs)
    result = run_quiet_evaluation(reversed_gradient, eps=0.3, attacks="fgsm", source=run)
    (protocol,) = result.protocols
    assert [row["access"] for row in result.attacks] == ["white-box", "transfer"]
    assert (result.threat["access"], protocol["threat"]["access"]) == ("white-box", "transfer")
    assert result.robust_accuracy <= protocol["accuracy"] < result.attacks[0]["accuracy"]
    assert "transfer" in get_failed_checks(result)
    assert "transfer" not in get_failed_checks(run_quiet_evaluation(model, eps=0.3, source=run))


def test_permuted_labels_fail_chance_accuracy_check(toy_problem):
    model, images, labels = toy_problem
    result = run_quiet_evaluation(model, images, (labels + 1) % 5, eps=0)
    assert [check["name"] for check in result.checks if not check["passed"]] == ["chance_accuracy"]

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

import robustkit
from robustkit import Evaluation, UserError
from robustkit.cli.output import print_evaluation
from robustkit.evaluation.gates import apply_gates, is_conclusive
from robustkit.evaluation.request import resolve_eval_config
from robustkit.reports.gates import describe_gate
from tests.evaluation.helpers import run_quiet_evaluation
from tests.reports.helpers import create_brightness_model, create_uniform_images

# At ε = 0.1: 19 of 20 images are correct, 14 are robust, and 4 of the 10 in class 1 are robust.
LEVELS = [0.2] * 10 + [0.45] + [0.55] * 5 + [0.8] * 4
LABELS = torch.arange(20) // 10


def evaluate_with_gates(fail_under, **settings):
    settings = {"eps": 0.1, "verdict": {"queries": 5}, "fail_under": fail_under} | settings
    return run_quiet_evaluation(create_brightness_model(), create_uniform_images(LEVELS), LABELS, **settings)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, {"robust": 0}),
        ("0.45", {"robust": 0.45}),
        ("9/20, clean = 0.9", {"robust": 0.45, "clean": 0.9}),
        ({"worst_class": "0.2"}, {"worst_class": 0.2}),
    ],
)
def test_thresholds_are_parsed(value, expected):
    assert resolve_eval_config({"fail_under": value}, None).fail_under == expected


@pytest.mark.parametrize("value", ["", "45", "45%", "0,45", "nan", -1, "robust=", "worst=0.2", "clean=1,clean=0", {}])
def test_invalid_thresholds_are_rejected(value):
    with pytest.raises(UserError, match="fail_under"):
        resolve_eval_config({"fail_under": value}, None)


def test_each_gate_compares_its_own_figure(capsys):
    result = evaluate_with_gates("robust=0.7,clean=0.96,worst_class=0.05", attacks="fgsm")
    keys = ("name", "value", "samples", "class_name", "passed", "is_conclusive")
    assert [[gate[key] for key in keys] for gate in result.gates] == [
        ["robust", 0.7, 20, None, True, False],
        ["clean", 0.95, 20, None, False, False],
        ["worst_class", 0.4, 10, "1", True, True],
    ]
    assert (result.passed, result.is_worst_case, apply_gates(result, None).passed) == (False, True, None)
    print_evaluation(result)
    output = capsys.readouterr().out
    assert "FAIL: 1 of 3 gates failed, but on too few images to be sure" in output
    assert "Too few images (20): the true figure could be below 70%." in output
    close_gate = result.gates[0] | {"value": 0.6996}
    assert describe_gate(result, close_gate) == "Robust accuracy is 69.960%; the gate requires 70%."


@pytest.mark.parametrize(
    ("check_name", "expected"),
    [("chance_accuracy", [False, False]), ("unbounded_attack", [False, True]), ("convergence", [True, True])],
)
def test_failed_check_invalidates_only_affected_gates(check_name, expected):
    result = evaluate_with_gates(None)
    result.checks[:] = [{"name": check_name, "passed": False, "message": ""}]
    assert [gate["passed"] for gate in apply_gates(result, {"robust": 0, "clean": 0}).gates] == expected


@settings(max_examples=100)
@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from([0.01, 0.2, 0.45, 0.5, 0.9, 1]))
def test_conclusiveness_matches_exact_binomial_interval(correct_count, error_count, threshold):
    if count := correct_count + error_count:
        low, high = binomtest(correct_count, count).proportion_ci(method="exact")
        assert is_conclusive([(correct_count / count, count)], threshold) == (not low <= threshold <= high)


def test_worst_class_conclusiveness_covers_every_class():
    assert not is_conclusive([(0.6, 1000), (1, 2)], 0.5)
    assert is_conclusive([(0.1, 10)], 0.5)
    assert not is_conclusive([(0.1, 10)] + [(0.6, 10)] * 99, 0.5)


def test_resume_replaces_gates_and_refuses_to_drop_them():
    first_result = evaluate_with_gates(None, out="out")
    for threshold, expected in ((0.9, False), (0.5, True)):
        result = evaluate_with_gates(threshold, out="out", resume=True)
        assert (result.passed, result.seconds) == (expected, first_result.seconds)
        assert Evaluation.open(Path("out")).passed == expected
    with pytest.raises(UserError, match="fail_under was"):
        evaluate_with_gates(None, out="out", resume=True)


def test_cli_names_failed_gate(run_cli, run):
    result = run_cli(
        "eval", run, "--eps", 0.9, "--fail-under", "clean=0.5", "--fail-under", "worst_class=0.2", "--json"
    )
    assert (result.code, [gate["passed"] for gate in json.loads(result.out)["gates"]]) == (1, [True, False])
    assert "Worst-class robust accuracy 0.0000 is below --fail-under worst_class=0.2." in result.err


def test_sweep_applies_gates_of_config_file(run_cli, npz):
    Path("sweep.toml").write_text('epochs = 0\ntest_attacks = "fgsm"\neps = 0.9\n[eval.fail_under]\nrobust = 0.5\n')
    result = run_cli("ablate", "--config", "sweep.toml", "--data", npz, "--model", "lenet", "--limit", 4)
    assert (result.code, "FAIL: 1 of 1 gate failed" in result.out, "worst case" in result.out) == (1, True, True)
    assert "FAIL: 1 of 1 gate" in robustkit.report("runs/ablations", "report.html", images=False).read_text()

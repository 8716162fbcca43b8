import json
from pathlib import Path

import pytest
from scipy.stats import binomtest

from robustkit import UserError
from robustkit.evaluation.result import compute_wilson_interval
from tests.evaluation.helpers import run_quiet_evaluation


@pytest.mark.parametrize(("correct_count", "sample_count"), [(0, 1), (1, 1), (289, 1000), (7, 7), (0, 30)])
def test_wilson_interval_matches_scipy(correct_count, sample_count):
    assert compute_wilson_interval(correct_count / sample_count, sample_count) == pytest.approx(
        binomtest(correct_count, sample_count).proportion_ci(method="wilson"), abs=1e-6
    )


def test_output_directory_contains_class_group_and_image_results(run):
    result = run_quiet_evaluation(run, groups={"low": "0,1"}, out="report")
    stored_result = json.loads(Path("report/evaluation.json").read_text())
    rows = [json.loads(line) for line in Path("report/images.jsonl").read_text().splitlines()]
    group_scores = [row["robust"] for row in rows if row["label"] < 2]
    assert (stored_result["groups"]["low"]["samples"], stored_result["groups"]["low"]["robust_accuracy"]) == (
        len(group_scores),
        sum(group_scores) / len(group_scores),
    )
    assert sum(subset["samples"] for subset in stored_result["per_class"].values()) == len(rows) == result.samples
    with pytest.raises(UserError, match="never overwritten"):
        run_quiet_evaluation(run, out="report")

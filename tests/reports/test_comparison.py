import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel

import robustkit
from tests.evaluation.helpers import run_quiet_evaluation
from tests.reports.helpers import create_brightness_model, create_uniform_images

LEVELS = torch.linspace(0.2, 0.9, 200)
LABELS = (LEVELS > 0.5).long()


def evaluate_subset(out, indices=slice(None), threshold=0.5, labels=LABELS, **settings):
    data = create_uniform_images(LEVELS[indices]), labels[indices]
    settings = {"eps": 0.1, "attacks": "fgsm", "out": out} | settings
    return run_quiet_evaluation(create_brightness_model(threshold), *data, **settings)


def read_comparison(before="before", after="after"):
    path = robustkit.report([before, after], "comparison.csv", table="comparison")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_difference_is_paired_by_content_and_matches_t_interval():
    before = evaluate_subset("before", threshold=0.75).per_image["robust"]
    evaluate_subset("after", torch.randperm(200))
    after = evaluate_subset(None).per_image["robust"]
    row = read_comparison()[0]
    expected_interval = 100 * np.array(ttest_rel(after, before).confidence_interval())
    assert [float(row["difference low"]), float(row["difference high"])] == pytest.approx(expected_interval, abs=0.1)
    differences = np.subtract(after, before)
    assert (float(row["images gained"]), float(row["images lost"])) == (sum(differences > 0), sum(differences < 0))
    assert (row["conclusion"], read_comparison("after", "before")[0]["conclusion"]) == ("better", "worse")


def test_subset_is_compared_on_its_distinct_images(run_cli):
    evaluate_subset("before")
    evaluate_subset("after", [0, 0, 80, 100, 199], attacks="pgd")
    result = run_cli("report", "before", "after", "--out", "report.md")
    assert result.out == "report.md\n"
    for text in ("the same 4 images", "evaluated on 200 and 5 images", "no clear difference", "The attacks differ"):
        assert text in result.err
        assert text in Path("report.md").read_text()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"indices": slice(50, 200)}, "The images differ: 50 are in both, of 100 and 150."),
        ({"eps": 0.05}, "The threats differ: L∞ ε = 0.1 and L∞ ε = 0.05."),
        ({"labels": 1 - LABELS}, "The same images have different labels."),
        ({"labels": LABELS.roll(1)}, "The same images have different labels."),
    ],
)
def test_mismatch_is_explained(settings, reason):
    evaluate_subset("before", slice(100))
    evaluate_subset("after", **settings)
    (row,) = read_comparison()
    assert row["reason"].startswith(reason)


def test_run_is_not_compared(run, evaluations):
    (row,) = read_comparison(run, evaluations / "after")
    assert "is a training run" in row["reason"]

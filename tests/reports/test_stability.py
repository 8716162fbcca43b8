"""A figure on images that are labelled with the model's own predictions is never called an accuracy."""

import base64
import re
from pathlib import Path

import pytest
import torch

import robustkit
from robustkit.cli.output import print_evaluation
from robustkit.evaluation.gates import list_gate_failures
from tests.evaluation.helpers import get_failed_checks, run_quiet_evaluation
from tests.reports.helpers import create_brightness_model, create_uniform_images


def evaluate_unlabelled(levels=(0.2, 0.45, 0.55, 0.8), **settings):
    data = create_uniform_images(levels), (torch.tensor(levels) > 0.5).long()
    return run_quiet_evaluation(
        create_brightness_model(), *data, labels="predicted", eps=[0.1, 0.2], verdict={"queries": 5}, **settings
    )


def test_no_output_calls_stability_an_accuracy(capsys):
    for out in ("first", "second"):
        result = evaluate_unlabelled(fail_under="0.9,worst_class=0.1", groups={"all": "0,1"}, out=out)
    assert (result.labels, result.to_json()["stability"], get_failed_checks(result)) == ("predicted", 0.5, set())
    print_evaluation(result)
    texts = [capsys.readouterr().out, *list_gate_failures(result)]
    for suffix in (".html", ".md", ".tex", ".csv"):
        texts.append(robustkit.report(["first", "second"], f"report{suffix}").read_text())
    charts = re.findall(r"svg\+xml;base64,([^\"]+)", Path("report.html").read_text())
    for text in (*texts, *(base64.b64decode(chart).decode() for chart in charts)):
        assert "stability" in text.lower()
        assert not re.search("(?i)accurac", text)


def test_stability_among_different_classes_is_not_compared():
    evaluate_unlabelled(out="first")
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(3))
    images = create_uniform_images((0.2, 0.45, 0.55, 0.8))
    model(images)
    robustkit.evaluate(model, images, labels="predicted", eps=[0.1, 0.2], out="second", quiet=True)
    robustkit.report(["first", "second"], out="report.md")
    assert "among 2 and 3 classes" in Path("report.md").read_text()


def test_constant_prediction_fails_gate():
    result = evaluate_unlabelled((0.7, 0.8, 0.9), fail_under=0.5)
    assert (result.stability, result.passed, get_failed_checks(result)) == (1, False, {"constant_predictor"})
    assert "accuracy" not in list_gate_failures(result)[0]


def test_clean_gate_is_rejected():
    with pytest.raises(robustkit.UserError, match="requires labelled images"):
        evaluate_unlabelled(fail_under="clean=0.9")

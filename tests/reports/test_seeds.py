import csv
import json
import shutil
from pathlib import Path

import pytest
from matplotlib.axes import Axes

import robustkit
from robustkit.sweeps.result import Sweep
from tests.helpers import ROOT


@pytest.fixture
def sweep():
    """Return a sweep of one cell with two seeds, whose robust accuracies under `pgd` are 10% and 20%."""
    directory = Path(shutil.copytree(ROOT / "tests/stored/format-1", "sweep"))
    (sweep_path,), (first_evaluation,) = directory.glob("sweep-*.json"), directory.glob("evaluations/*")
    content = json.loads(sweep_path.read_text())
    seed_directories = content["rows"][0]["work"]
    seed_directories.append([seed_directories[0][0], "second"])
    sweep_path.write_text(json.dumps(content))
    for evaluation, accuracy in (
        (shutil.copytree(first_evaluation, first_evaluation.with_name("second")), 0.2),
        (first_evaluation, 0.1),
    ):
        stored_result = json.loads((evaluation / "evaluation.json").read_text())
        stored_result["robust_accuracy"] = stored_result["curve"][0]["robust_accuracy"] = accuracy
        stored_result["attacks"][0]["name"] = "pgd"
        stored_result["checks"][0] |= {"passed": accuracy == 0.1, "message": f"Result at {accuracy}."}
        (evaluation / "evaluation.json").write_text(json.dumps(stored_result))
    return directory


def test_page_shows_mean_and_deviation_in_cards_and_charts(sweep, monkeypatch):
    calls, draw_error_bars = [], Axes.errorbar

    def record_call(axes, x_value, y_value, y_errors, *args, **kwargs):
        calls.append((y_value, y_errors, kwargs["label"]))
        return draw_error_bars(axes, x_value, y_value, y_errors, *args, **kwargs)

    monkeypatch.setattr(Axes, "errorbar", record_call)
    page = robustkit.report(sweep, "report.html", images=False).read_text()
    assert "<strong>15.0 ± 7.1%</strong><small>white-box, L∞ ε = 0.1, under pgd only; mean ± SD over 2 seeds" in page
    assert '<li class="failed">Result at 0.2.' in page
    assert "worst case" not in page
    (point, point_errors, label), (curve, curve_errors, _) = calls[:2]
    assert [point, point_errors[0][0], *curve, *curve_errors] == pytest.approx([15, 7.07, 25, 15, 0, 7.07], abs=0.01)
    assert "pgd" in label


def test_sweep_json_names_attacks(sweep):
    (row,) = Sweep.open(next(sweep.glob("sweep-*.json"))).to_json()["rows"]
    assert (row["headline_attacks"], row["is_worst_case"]) == (["pgd"], False)


@pytest.mark.parametrize(("table", "expected"), [("sweep", [15]), ("summary", [10, 20])])
def test_tables_include_every_seed_and_name_attacks(sweep, table, expected):
    rows = csv.DictReader(robustkit.report(sweep, "table.csv", table=table).read_text().splitlines())
    assert [(float(row["robust"]), row["attacks"]) for row in rows] == [(value, "pgd") for value in expected]

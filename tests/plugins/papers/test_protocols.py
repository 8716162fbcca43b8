import pytest

import robustkit
from robustkit import UserError
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import QUICK_SETTINGS


def test_shapepuri_protocol_attacks_initial_model(run):
    fine_tuned = robustkit.train(init=run, plugins="sdf,gad", **QUICK_SETTINGS)
    result = run_quiet_evaluation(fine_tuned, protocol="shapepuri", limit=4)
    assert result.protocols[0]["source"] == str(run)
    assert [(row["access"], row["options"].get("steps")) for row in result.attacks[1:]] == [
        ("transfer", 100),
        ("transfer", 40),
    ]
    with pytest.raises(UserError, match="--source"):
        run_quiet_evaluation(run, protocol="shapepuri")


def test_dfm_protocol_reports_default_attacks_separately(run):
    result = run_quiet_evaluation(run, protocol="dfm", limit=3)
    assert [row["name"] for row in result.attacks if row["protocol"] == "dfm"] == ["pgd", "ddn", "cw", "sta", "fab"]
    assert result.protocols[0]["accuracy"] >= result.robust_accuracy

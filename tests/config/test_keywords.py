"""The keywords of `train`, `evaluate` and `ablate` match the schema and are type-checked."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import pytest

import robustkit
from robustkit.config.runs import Run
from robustkit.config.schema import EvalConfig, TrainConfig
from tests.helpers import QUICK_SETTINGS, ROOT

COMMON_KEYWORDS = {"out", "trust_code", "quiet", "plugin_options"}

USER_SCRIPT = """\
from pathlib import Path

import robustkit

trained = robustkit.train(plugins="sdf,gad", eps="8/255", sdf={"beta": 0.3})
robustkit.train(plugins=["at", Path("idea.py")], init=trained, attack={"steps": 3}, phases=[{"lr": 0.1}])
robustkit.evaluate(trained, eps=["4/255", 8 / 255], attacks="pgd", pgd={"steps": 5}, groups={"pets": "cat,dog"})
robustkit.ablate(plugins="at", vary={"pgd.steps": [1, 2]}, eval={"limit": 100}, protocol="dfm", epochs=1)
robustkit.train(epoch=3)  # error
robustkit.train(epochs="x")  # error
robustkit.train(optimizer="adam")  # error
robustkit.evaluate(trained, limt=3)  # error
robustkit.evaluate(trained, epochs=3)  # error
robustkit.evaluate(trained, limit="x")  # error
robustkit.ablate(epoch=3)  # error
robustkit.ablate(seeds="x")  # error
"""


@pytest.mark.parametrize(
    ("name", "config_classes", "other_keywords"),
    [
        ("train", [TrainConfig], "config recipe resume"),
        ("evaluate", [EvalConfig], "save_adversarial force resume distributed"),
        ("ablate", [TrainConfig, EvalConfig], "config recipe subsets vary seeds rows eval shard dry_run"),
    ],
)
def test_declared_keywords_equal_schema_fields(name, config_classes, other_keywords):
    parameters = inspect.signature(getattr(robustkit, name)).parameters
    field_names = {field for config_class in config_classes for field in config_class.model_fields}
    assert parameters.keys() == field_names | COMMON_KEYWORDS | set(other_keywords.split())
    # Any other default would override the config file and the stored run.
    assert {parameters[field].default for field in field_names} <= {None, inspect.Parameter.empty}


def test_mypy_rejects_only_invalid_calls(monkeypatch):
    Path("script.py").write_text(USER_SCRIPT)
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Without site-packages mypy skips torch, whose analysis takes a minute and affects none of these calls.
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    process = subprocess.run([sys.executable, "-m", "mypy", *flags, "script.py"], capture_output=True, text=True)
    rejected_lines = set(map(int, re.findall(r"^script\.py:(\d+): error", process.stdout, re.MULTILINE)))
    expected_lines = {line for line, code in enumerate(USER_SCRIPT.splitlines(), 1) if code.endswith("# error")}
    assert rejected_lines == expected_lines, process.stdout + process.stderr


def test_plugin_options_accept_mappings_and_dotted_keys(npz):
    options = {"sdf": MappingProxyType({"beta": 0.3}), "attack.steps": 1}
    training_result = robustkit.train(data=npz, plugins="sdf", eps="8/255", **options, **QUICK_SETTINGS | {"epochs": 0})
    stored_settings = Run.open(training_result).read_config()
    assert (stored_settings["eps"], stored_settings["sdf"]["beta"], stored_settings["pgd"]["steps"]) == (
        8 / 255,
        0.3,
        1,
    )


@pytest.mark.parametrize(("keyword", "message"), [("epoch", "Did you mean 'epochs'"), ("earlier_phases", "Unknown")])
def test_unknown_keyword_raises_user_error(keyword, message):
    with pytest.raises(robustkit.UserError, match=message):
        robustkit.train(**{keyword: 3})

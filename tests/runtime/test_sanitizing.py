"""Tests that reports and exports contain no local directories, and that no output contains control characters."""

import base64
import re
import sys
from pathlib import Path

import pytest

import robustkit
from robustkit.runtime.sanitizing import redact_settings, redact_text
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, ROOT, save_image_directory

USER_NAME = "alice smith"
CLASS_NAMES = ["red\x1b[31m", "bell\x07", "csi\x9b"]
FACTORY_SOURCE = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(768, 3)
    def forward(self, images):
        return super().forward(images.flatten(1))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Return a user's directory with data, a factory, a run, an evaluation, and a sweep whose last cell failed."""
    home = tmp_path_factory.mktemp("users") / USER_NAME
    data = [save_image_directory(home / parent / "photos", *toy_images(30), CLASS_NAMES) for parent in ("old", "new")]
    (home / "nets.py").write_text(FACTORY_SOURCE)
    settings = QUICK_SETTINGS | {
        "model": f"{home}/nets.py:Net",
        "plugins": "natural",
        "test_attacks": "fgsm",
        "test_images": 4,
    }
    run = robustkit.train(data=data[0], out=home / "run", **settings)
    robustkit.evaluate(run, source=run.run, attacks="fgsm", out=home / "evaluation", trust_code=True, quiet=True)
    vary = {"data": list(map(str, data)), "lr": [0.01, 1e30]}
    sweep = robustkit.ablate(vary=vary, out=home / "sweep", **settings | {"epochs": 4})
    assert USER_NAME in sweep.rows[-1].errors[0]
    return home


def assert_text_sanitized(text):
    assert not [private_text for private_text in (*USER_NAME.split(), str(ROOT), sys.prefix) if private_text in text]
    assert not re.search("[\x07\x1b\x9b]", text)


@pytest.mark.parametrize("suffix", [".html", ".md", ".tex", ".csv"])
def test_report_is_sanitized(home, suffix):
    report_inputs = [home / name for name in ("run", "evaluation", "sweep")]
    text = robustkit.report(report_inputs, f"report{suffix}").read_text()
    charts = [base64.b64decode(chart).decode() for chart in re.findall(r"svg\+xml;base64,([^\"]+)", text)]
    assert_text_sanitized("".join([re.sub(r"base64,[^\"]+", "", text), *charts]))
    assert "data=photos, lr=0.01 (2)" in text
    assert "not finite" in text
    if suffix != ".html":
        class_table = robustkit.report(report_inputs, f"classes{suffix}", table="classes").read_text()
        assert_text_sanitized(class_table)
        assert "x1b" in class_table


@pytest.mark.parametrize("suffix", [".safetensors", ".pt2", ".onnx"])
def test_export_is_sanitized(home, suffix):
    path = robustkit.export(home / "run", f"model{suffix}", trust_code=True)
    assert not [
        private_text
        for private_text in (USER_NAME, str(ROOT), sys.prefix)
        if private_text.encode() in path.read_bytes()
    ]
    assert_text_sanitized(model_card := Path(f"{path}.md").read_text())
    assert "nets.py:Net" in model_card


def test_no_images_flag_omits_gallery(run_cli, home):
    for name, flags in {"with.html": [], "without.html": ["--no-images"]}.items():
        assert run_cli("report", home / "run", home / "evaluation", "--trust-code", "--out", name, *flags).code == 0
    assert "image/png" in Path("with.html").read_text()
    assert "image/png" not in Path("without.html").read_text()


@pytest.mark.parametrize(("group", "exit_code"), [(f"groups.{CLASS_NAMES[0]}={CLASS_NAMES[1]}", 0), ("groups.a=b", 2)])
def test_cli_output_escapes_control_characters(run_cli, home, group, exit_code):
    result = run_cli("eval", home / "run", "--trust-code", "--attacks", "fgsm", "--set", group)
    assert result.code == exit_code
    assert "\x1b" not in result.out + result.err
    assert r"red\x1b[31m" in result.out + result.err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /home/o'brien/My Photos/a.png: truncated", "Cannot read a.png: truncated"),
        ("copied /a/b/c to '/d/e/f'", "copied c to 'f'"),
        ("data=/home/bob, eps=8/255", "data=~, eps=8/255"),
        ("source=~bob/runs/first/", "source=first"),
        (r"made on C:\Users\bob\run", "made on run"),
        ("hf:org/name at 8/255, runs/a/b and https://example.org/a/b", None),
    ],
)
def test_redact_text_reduces_only_absolute_paths(text, expected):
    assert redact_text(text) == (expected or text)


def test_redact_settings_handles_any_directory_name():
    assert redact_settings({"a": [{"code": "/x, y: z/bob/idea.py:Idea"}], "b": 1}) == {
        "a": [{"code": "idea.py:Idea"}],
        "b": 1,
    }

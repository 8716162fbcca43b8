"""Tests how `scripts/robustkit` sets up `.venv`, using a stub project without dependencies."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import ROOT

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "probe"
version = "1"
scripts.robustkit = "probe:main"
optional-dependencies = {torchattacks = [], diffusion = [], onnx = [], tensorboard = [], dev = ["iniconfig"]}
"""
PROBE_SOURCE = """
import importlib.util, json, sys
def main():
    has_dev = bool(importlib.util.find_spec("iniconfig"))
    print(json.dumps({"python": "%d.%d" % sys.version_info[:2], "dev": has_dev, "file": __file__}))
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "a checkout/scripts")
    for name, text in {
        ".python-version": PYTHON_VERSION,
        "pyproject.toml": PYPROJECT,
        "probe.py": PROBE_SOURCE,
    }.items():
        (tmp_path / "a checkout" / name).write_text(text)
    return tmp_path / "a checkout"


def run_script(checkout, **environment):
    command = [checkout / "scripts/robustkit"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def assert_script_succeeds(checkout, *, has_dev=False):
    """Assert that the script runs the stub project from `checkout`, and return its stderr."""
    process = run_script(checkout)
    assert process.returncode == 0, process.stderr
    expected = {"python": PYTHON_VERSION, "dev": has_dev, "file": str(checkout / "probe.py")}
    assert json.loads(process.stdout) == expected
    return process.stderr


@pytest.mark.slow
def test_concurrent_first_runs_install_once_without_dev_tools(checkout):
    with ThreadPoolExecutor() as pool:
        messages = list(pool.map(assert_script_succeeds, [checkout] * 3))
    assert sum("Installing robustkit" in message for message in messages) == 1
    subprocess.run(["bash", "-c", "source scripts/setup; activate_venv dev"], cwd=checkout, check=True)
    assert assert_script_succeeds(checkout, has_dev=True) == ""


@pytest.mark.slow
def test_broken_venv_is_rebuilt_and_other_files_are_kept(checkout):
    assert_script_succeeds(checkout)
    (checkout / ".venv/notes.txt").write_text("user data")

    (checkout / ".venv/bin/python").unlink()
    (checkout / ".venv/bin/python").write_text("#!/bin/sh\necho 3.11\n")
    (checkout / ".venv/bin/python").chmod(0o755)
    assert_script_succeeds(checkout)

    (checkout / ".venv/robustkit-setup.json").write_text("")  # Simulate an interrupted installation.
    (checkout / ".venv/bin/robustkit").write_text("truncated")
    assert_script_succeeds(checkout)

    assert_script_succeeds(moved_checkout := checkout.rename(checkout.with_name("moved")))
    assert (moved_checkout / ".venv/notes.txt").read_text() == "user data"


@pytest.fixture
def failing_uv_path(tmp_path):
    """Return a PATH whose uv always fails."""
    (tmp_path / "uv").symlink_to(shutil.which("false"))
    return f"{tmp_path}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("file_names", "expected_message"),
    [(["lib/notes.txt"], "not a virtual environment"), (["lib/a.py", "pyvenv.cfg"], f"python{PYTHON_VERSION} on PATH")],
)
def test_failed_setup_reports_cause_and_deletes_nothing(checkout, failing_uv_path, file_names, expected_message):
    (checkout / ".venv/lib").mkdir(parents=True)
    for name in file_names:
        Path(checkout, ".venv", name).write_text("user data")
    process = run_script(checkout, PATH=failing_uv_path)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_message in process.stderr
    assert {Path(checkout, ".venv", name).read_text() for name in file_names} == {"user data"}

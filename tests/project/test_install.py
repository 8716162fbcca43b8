"""Installs the package in a new environment, and runs it outside the checkout."""

import json
import site
import venv
from pathlib import Path
from typing import get_args

import pytest

from robustkit.cli.plugins import TemplateName
from tests.helpers import ROOT, run_python


def create_environment(requirement):
    """Install `requirement` in a venv that reuses the current dependencies (gigabytes), but not editable installs."""
    venv.create("env", symlinks=True)
    executable = Path("env/bin/python").absolute()
    site_packages = Path(
        run_python("-c", "import site; print(site.getsitepackages()[0])", executable=executable).strip()
    )
    run_python("-m", "pip", "--python", executable, "install", "--no-deps", requirement)
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return executable


def build_wheel():
    run_python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", "dist", ROOT)
    return next(Path("dist").glob("robustkit_torch-*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize("get_requirement", [build_wheel, lambda: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_installed_package_trains_on_default_data(get_requirement):
    executable = create_environment(get_requirement())
    module_paths = run_python(
        "-c",
        "import robustkit, robustkit_gad; print(robustkit.__file__, robustkit_gad.__file__)",
        executable=executable,
    )
    assert all(Path(file).is_relative_to(Path("env").absolute()) for file in module_paths.split())
    command = executable.with_name("robustkit")
    assert (
        json.loads(run_python("train", "--plugins", "sdf,gad", "--json", executable=command))["clean_accuracy"] >= 0.9
    )
    assert "trades" in run_python("recipes", executable=command)


@pytest.mark.slow
def test_generated_packages_install_and_run(npz):
    executable = create_environment(build_wheel())
    command, hooks = executable.with_name("robustkit"), get_args(TemplateName)
    for hook in hooks:
        run_python("plugins", "new", f"my-{hook}", "--hook", hook, "--out", hook, executable=command)
    run_python("-m", "pip", "--python", executable, "install", "--no-deps", *(f"./{hook}" for hook in hooks))
    for hook in hooks:
        assert "2 passed" in run_python("-m", "pytest", f"{hook}/tests", executable=executable)

    def run_command(arguments):
        return json.loads(run_python(*arguments.split(), "--json", executable=command))

    assert {f"my-{hook}" for hook in hooks} <= {entry["name"] for entry in run_command("plugins list")}
    flags = f"--plugins my-input-transform,my-feature-hook,my-loss-stream --data {npz} --epochs 1"
    training_result = run_command(f"train {flags} --set my-loss-stream.weight=2 --out run")
    assert {"my-input-transform", "my-loss-stream"} < training_result["history"][0]["losses"].keys()
    assert run_command("eval run --attacks my-attack --set my-attack.steps=3")["attacks"][0]["options"] == {"steps": 3}
    sweep = run_command(f"ablate {flags} --vary my-feature-hook.stages=1,2+3")
    assert [row["status"] for row in sweep["rows"]] == ["done", "done"]

    for module, class_name in (("data_source", "MyDataSourceSource"), ("model_source", "MyModelSourceSource")):
        code = f"import pathlib, robustkit_my_{module} as m; m.{class_name}().create_example(pathlib.Path())"
        run_python("-c", code, executable=executable)
    run_command("train --data sample.my-data-source --epochs 1")
    assert run_command("eval --model sample.my-model-source --data digits --attacks fgsm --limit 8")["samples"] == 8

    run_python("-m", "pip", "--python", executable, "uninstall", "--yes", "robustkit_my_feature_hook")
    with pytest.raises(AssertionError, match=r"robustkit_my_feature_hook==0\.1\.0"):
        run_command("eval run")

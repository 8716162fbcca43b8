"""`robustkit plugins new` and its templates. tests/project/test_install.py installs the packages with pip."""

import runpy
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from robustkit.cli.plugins import TemplateName
from robustkit.config.shipped import get_template_path
from tests.hooks.helpers import copy_template

HOOKS = sorted(path.stem for path in get_template_path("plugin", "hooks").glob("*.py"))


def test_hook_flag_accepts_every_template():
    assert sorted(name.replace("-", "_") for name in get_args(TemplateName)) == HOOKS


@pytest.mark.parametrize("hook", HOOKS)
def test_templates_conform(run_cli, hook):
    assert all(check["passed"] for check in run_cli("plugins", "check", copy_template(hook), "--json").json)


@pytest.mark.parametrize("name", ["sdf", "My Idea", "shape", "epochs", "npz", "timm"])
def test_invalid_or_reserved_name_is_rejected(run_cli, name):
    assert run_cli("plugins", "new", name, "--hook", "attack").code == 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("hook", "expected_group", "flag"),
    [("data-source", "robustkit.data_sources", "--data"), ("model-source", "robustkit.model_sources", "--model")],
)
def test_generated_source_package_passes_its_tests(run_cli, install_package, tmp_path, hook, expected_group, flag):
    assert run_cli("plugins", "new", "my-format", "--hook", hook).code == 0
    entry_points = tomllib.loads(Path("my-format/pyproject.toml").read_text())["project"]["entry-points"]
    assert entry_points == {expected_group: {"my-format": "robustkit_my_format:MyFormatSource"}}
    assert f"robustkit train {flag} sample.my-format" in Path("my-format/README.md").read_text()

    module_path = "my-format/robustkit_my_format/__init__.py"
    install_package("robustkit_my_format", "my-format", Path(module_path).read_text(), expected_group, "MyFormatSource")
    tests = runpy.run_path("my-format/tests/test_plugin.py")
    tests["test_source_passes_conformance_checks"]()
    tests["test_malformed_file_raises_user_error"](tmp_path)
    assert tests["MyFormatSource"]().create_example(Path()) == "sample.my-format"
    assert run_cli("plugins", "check", module_path).code == 0  # The file must not conflict with its installed copy.

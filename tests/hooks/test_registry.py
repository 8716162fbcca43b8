"""Installed plugin packages that are broken, conflicting or missing."""

import pytest

import robustkit
from robustkit import UserError
from robustkit.runtime.entry_points import clear_entry_point_cache
from tests.helpers import QUICK_SETTINGS
from tests.hooks.helpers import read_template


def test_import_error_affects_only_commands_that_name_plugin(run_cli, install_package, run):
    install_package("outdated", "legacy", "from robustkit import NoSuchThing")
    assert run_cli("eval", run, "--attacks", "fgsm").code == 0
    assert [entry["name"] for entry in run_cli("plugins", "list", "--json").json if entry["error"]] == ["legacy"]
    assert "'legacy' of outdated 1.2 fails to import" in run_cli("train", "--plugins", "legacy").err


def test_duplicate_name_error_lists_both_packages(run_cli, install_package):
    install_package("duplicate", "sdf", "")
    message = run_cli("train", "--plugins", "sdf").err
    assert all(text in message for text in ("duplicate 1.2", "robustkit-torch", "both"))


def test_missing_plugin_error_names_package_and_version(install_package, npz):
    metadata_directory = install_package("gates", "gate", read_template("feature_hook"))
    training_result = robustkit.train(data=npz, plugins="gate", **QUICK_SETTINGS)
    (metadata_directory / "entry_points.txt").unlink()
    clear_entry_point_cache()
    for function in (robustkit.load, robustkit.evaluate):
        with pytest.raises(UserError, match=r"gates==1\.2"):
            function(training_result)

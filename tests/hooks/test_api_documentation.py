"""docs/plugins.md and docs/sources.md cover the API that plugins use."""

import ast
import re
from dataclasses import fields

import pytest
from torch import nn

import robustkit
import robustkit.data
from robustkit import ModelDefinition, Target
from robustkit.attacks.counters import AttackDiagnostics
from robustkit.attacks.probing import ModelProperties
from robustkit.testing import data_source_checks, model_source_checks, plugin_checks, toy_images
from tests.helpers import ROOT


def list_documented_names(page, heading=""):
    """Return the identifiers in inline code: on all of `page`, or in its section `heading`."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))


def test_target_members_that_plugins_use_are_documented():
    target = Target(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), toy_images(2)[0])
    members = {name for name in set(dir(target)) - set(dir(nn.Module())) if not name.startswith("_")}
    trees = (ast.parse(path.read_text()) for path in (ROOT / "plugins").rglob("*.py"))
    attributes = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert {"gradient", "traits"} <= members & attributes <= list_documented_names("plugins.md", "Writing an attack")


@pytest.mark.parametrize(
    ("dataclass", "page"),
    [
        (ModelProperties, "plugins.md"),
        (AttackDiagnostics, "plugins.md"),
        (robustkit.View, "plugins.md"),
        (robustkit.Stream, "plugins.md"),
        (ModelDefinition, "sources.md"),
        (robustkit.data.DatasetSplits, "sources.md"),
    ],
)
def test_dataclass_fields_are_documented(dataclass, page):
    assert {field.name for field in fields(dataclass)} <= list_documented_names(page)


def test_exported_plugin_api_is_documented():
    imports = re.findall(r"^from \.(\S+) import (\w+)", (ROOT / "robustkit/__init__.pyi").read_text(), re.MULTILINE)
    packages = ("attacks", "hooks", "models", "config", "runtime")
    names = {name for module, name in imports if module.startswith(packages)}
    assert {"Target"} < names <= list_documented_names("plugins.md") | list_documented_names("sources.md")


def test_exported_data_api_is_documented():
    assert set(robustkit.data.__all__) <= list_documented_names("sources.md")


@pytest.mark.parametrize(
    ("module", "page"),
    [(plugin_checks, "plugins.md"), (data_source_checks, "sources.md"), (model_source_checks, "sources.md")],
)
def test_conformance_checks_are_documented(module, page):
    names = {name.removeprefix("check_") for name in vars(module) if name.startswith("check_")}
    assert names
    assert names <= list_documented_names(page, "Conformance")

"""Rules of the layout that import-linter's contracts in pyproject.toml cannot express."""

import ast
import re

import pytest

import robustkit
import robustkit.data
from robustkit.reports import analysis
from robustkit.runtime.entry_points import PROTOCOL_GROUP, list_entry_points
from tests.helpers import ROOT

CORE_FILES = sorted(path for path in (ROOT / "robustkit").rglob("*") if path.suffix in (".py", ".pyi"))
PLUGIN_AND_PAPER_NAMES = {*list_entry_points(), *list_entry_points(PROTOCOL_GROUP)}
ENGLISH_WORDS = {"at", "edge", "extra", "square"}
"""Plugin names that are also ordinary words. They are forbidden only as string literals."""


def find_names(source):
    """Return the plugin and paper names in the identifiers, strings and comments of `source`."""
    words = set(re.findall(r"[a-z0-9]+", source.lower())) | set(re.findall(r"[a-z0-9-]+", source.lower()))
    literals = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    return PLUGIN_AND_PAPER_NAMES & ((words - ENGLISH_WORDS) | (literals - {"square"}))  # A key of Muon's stored state.


def iterate_imports(directory):
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)


def test_core_has_at_most_three_top_level_modules():
    assert len([path for path in CORE_FILES if path.parent.name == "robustkit"]) <= 3


def test_core_contains_no_plugin_or_paper_name():
    names_by_file = {str(path.relative_to(ROOT)): find_names(path.read_text()) for path in CORE_FILES}
    assert len(names_by_file) > 50
    assert not {file: names for file, names in names_by_file.items() if names}


@pytest.mark.parametrize("source", ['name = "at"', "# As in ShapePuri.", "dfm_block = 1", '"--attack n-fgsm"'])
def test_name_search_detects_literals_comments_and_identifiers(source):
    assert find_names(source)


def test_plugins_import_only_the_public_api():
    imports = {(module, name) for module, name in iterate_imports("plugins") if module.partition(".")[0] == "robustkit"}
    assert imports
    public_modules = (robustkit, robustkit.data, analysis)
    assert imports <= {(module.__name__, name) for module in public_modules for name in module.__all__}


def test_import_contracts_cover_every_plugin_package():
    pyproject = (ROOT / "pyproject.toml").read_text().partition("[tool.importlinter]")[2]
    for package in (ROOT / "plugins").glob("robustkit_*"):
        assert len(re.findall(rf"\b{package.name}\b", pyproject)) == 2, package.name

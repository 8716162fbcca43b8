"""The docs are complete, and their examples work."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import robustkit
from robustkit.cli import app
from robustkit.config.schema import EvalConfig, TrainConfig
from robustkit.hooks import registry
from robustkit.runtime.entry_points import list_entry_points
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match("(scripts/)?robustkit ", line)]


def read_inline_code_words(*pages):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`[^`\n]+`", " ".join(map(Path.read_text, pages))))))


def list_leaf_commands(command):
    return (
        [leaf for subcommand in command.commands.values() for leaf in list_leaf_commands(subcommand)]
        if hasattr(command, "commands")
        else [command]
    )


@pytest.mark.parametrize("hook", registry.HOOK_NAMES)
def test_hooks_are_documented_with_arguments(hook):
    code = getattr(registry.Hooks, hook).__code__
    assert f"`{hook}({', '.join(code.co_varnames[1 : code.co_argcount])})`" in (ROOT / "docs/plugins.md").read_text()


def test_plugins_and_options_are_documented():
    options = {
        key for name in list_entry_points() for key in registry.load_plugin_class(name).get_options_class().model_fields
    }
    assert not {*list_entry_points(), *options} - read_inline_code_words(*PAGES)


def test_reference_lists_commands_flags_and_settings():
    commands = list_leaf_commands(typer.main.get_command(app))
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    names = {command.name for command in commands}
    assert not {*flags, *names, *TrainConfig.model_fields, *EvalConfig.model_fields} - read_inline_code_words(
        ROOT / "docs/reference.md"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_examples_run_and_commands_parse(page, npz):
    namespace = {"__name__": __name__}
    for code in read_code_blocks(page, "python"):
        exec(code, namespace)
    for text in read_code_blocks(page, "toml"):
        Path("example.toml").write_text(text)
        assert robustkit.ablate(config="example.toml", dry_run=True, data=npz, model="small_cnn").rows
    for arguments in read_commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        command.make_context("robustkit", arguments)


def test_quickstart_commands_succeed(run_cli):
    assert [run_cli(*arguments).code for arguments in read_commands(ROOT / "docs/quickstart.md")] == [0] * 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

"""`robustkit plugins` and its subcommands."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from robustkit.cli import flags, output

app = typer.Typer(help="List, create and check plugins.", rich_markup_mode=None)

TemplateName = Literal["input-transform", "feature-hook", "loss-stream", "attack", "data-source", "model-source"]


@app.callback(invoke_without_command=True)
def run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_plugins()


@app.command("list")
def list_plugins(as_json: flags.Json = False) -> None:
    """List the installed plugins with their options, and the data and model sources."""
    from robustkit.hooks import catalog

    with output.redirect_stdout_to_stderr():
        plugins, sources = catalog.describe_installed_plugins(), catalog.describe_installed_sources()
    if as_json:
        output.print_json([*plugins, *sources])
        return
    plugin_rows = (
        (plugin["name"], plugin["kind"], plugin["error"] or plugin["summary"], ", ".join(plugin["options"]))
        for plugin in plugins
    )
    output.print_rows(("plugin", "kind", "summary", "options"), plugin_rows)
    print("\nSources are selected by the value of --data or --model, not by --plugins.")
    source_rows = (
        (source["name"], source["kind"], source["error"] or source["summary"], source["syntax"] or "")
        for source in sources
    )
    output.print_rows(("source", "kind", "summary", "values"), source_rows)


@app.command("new")
def create_package(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The plugin's name, such as my-idea.")],
    hook: Annotated[TemplateName, typer.Option(help="The hook that it implements.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new directory. By default, ./NAME.")] = None,
) -> None:
    """Write a working plugin package, with tests and a README."""
    from robustkit.cli.scaffold import write_package

    directory = write_package(name, hook, out or Path(name))
    print(f"Wrote {directory}. Install it: pip install --editable {shlex.quote(str(directory))}")


@app.command("check")
def run_conformance_checks(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An installed plugin or source, or a .py file.")],
    assignments: flags.Assignments = None,
    as_json: flags.Json = False,
) -> None:
    """Run the conformance checks. The exit code is 1 if one fails. A source may need --set example=VALUE."""
    overrides = flags.collect_overrides({}, assignments)
    from robustkit.testing import check_plugin

    with output.redirect_stdout_to_stderr():
        checks = check_plugin(name, **overrides)
    if as_json:
        output.print_json(checks)
    else:
        rows = ((check["name"], "passed" if check["passed"] else "FAILED", check["message"]) for check in checks)
        output.print_rows(("check", "result", "description"), rows)
    if not all(check["passed"] for check in checks):
        raise typer.Exit(1)

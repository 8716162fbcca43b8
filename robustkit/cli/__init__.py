"""The `robustkit` command: a thin layer over the library. `--help` imports neither torch nor pydantic."""

import io
import sys

import typer

from robustkit.cli import ablate, evaluate, export, plugins, recipes, report, show, train
from robustkit.runtime.errors import UserError
from robustkit.runtime.sanitizing import escape_control_characters

app = typer.Typer(
    help="Train image classifiers to withstand adversarial attacks, and measure truthfully how robust they are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.run_command)
app.command("eval")(evaluate.run_command)
app.command("ablate")(ablate.run_command)
app.command("report")(report.run_command)
app.command("show")(show.run_command)
app.command("export")(export.run_command)
app.command("recipes")(recipes.run_command)
app.add_typer(plugins.app, name="plugins")


def main(arguments: list[str] | None = None) -> None:
    """Run the CLI on `arguments`, or on `sys.argv`. A UserError or an OSError is printed and exits with code 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # An encoding such as cp1252 has no ε.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="robustkit")
    except (UserError, OSError) as error:
        message = "\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])
        print(escape_control_characters(message), file=sys.stderr)
        sys.exit(2)

"""`robustkit recipes`."""

from robustkit.cli import flags, output
from robustkit.config.recipes import list_recipe_files, read_recipe_summary


def run_command(as_json: flags.Json = False) -> None:
    """List the shipped config files that --recipe accepts."""
    recipes = [
        {"name": name, "summary": read_recipe_summary(path), "file": str(path)}
        for name, path in list_recipe_files().items()
    ]
    if as_json:
        output.print_json(recipes)
    else:
        output.print_rows(("recipe", "summary"), ((recipe["name"], recipe["summary"]) for recipe in recipes))

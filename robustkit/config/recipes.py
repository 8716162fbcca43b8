"""Recipes: config files that ship with robustkit. The first line of a recipe is a comment that summarises it."""

from pathlib import Path
from typing import Any

from robustkit.config.shipped import get_template_path
from robustkit.runtime.errors import UserError, format_suggestion


def list_recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_template_path("recipes").glob("*.toml"))}


def get_recipe_file(name: str) -> Path:
    """Return the path of the recipe `name`.

    Raises:
        UserError: No recipe has that name.
    """
    if name not in (recipe_files := list_recipe_files()):
        raise UserError(f"There is no recipe named '{name}'. {format_suggestion(name, recipe_files)}")
    return recipe_files[name]


def read_recipe_summary(path: Path) -> str:
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def read_settings(path: Path) -> dict[str, Any]:
    """Read a recipe or a config file, including the recipe that it extends."""
    from robustkit.config import layers  # Deferred: it imports pydantic, and `--help` imports this module.

    return resolve_extends(layers.read_toml(path))


def resolve_extends(settings: dict[str, Any]) -> dict[str, Any]:
    """Merge `settings` over the recipe named by their `extends` key, and remove that key."""
    from robustkit.config import layers
    from robustkit.config.schema import DEFAULT_NORM

    base = read_settings(get_recipe_file(str(settings["extends"]))) if "extends" in settings else {}
    merged_settings = layers.merge_layers(base, {key: value for key, value in settings.items() if key != "extends"})
    if "eps" in settings and "norm" not in settings and merged_settings.get("norm") == DEFAULT_NORM:
        del merged_settings["norm"]  # As without `extends`, an `eps` that states no norm applies under any `--norm`.
    return merged_settings

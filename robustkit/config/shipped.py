"""Files that ship in `robustkit_templates`, and the default names that they supply. `--help` imports this module."""

import tomllib
from pathlib import Path

import robustkit_templates


def get_template_path(*path_components: str) -> Path:
    """Return the path of a file or directory in `robustkit_templates`."""
    return Path(robustkit_templates.__file__).parent.joinpath(*path_components)


_DEFAULTS = tomllib.loads(get_template_path("defaults.toml").read_text(encoding="utf-8"))

DEFAULT_DATA: str = _DEFAULTS["data"]
DEFAULT_MODEL: str = _DEFAULTS["model"]
DEFAULT_ATTACK: str = _DEFAULTS["attack"]
ONE_STEP_ATTACK: str = _DEFAULTS["one_step_attack"]
BASELINE_PLUGINS: list[str] = _DEFAULTS["baseline_plugins"]
FIGURE_PLUGINS: list[str] = _DEFAULTS["figure_plugins"]
EVALUATION_ATTACKS: dict[str, list[str]] = _DEFAULTS["evaluation_attacks"]
"""The default attacks of `evaluate`, by norm."""
HANDWRITING_EPS: dict[str, dict[str, float]] = {name: table["eps"] for name, table in _DEFAULTS["handwriting"].items()}
"""The default perturbation budgets of the handwriting data sets, by name and norm."""
HANDWRITING_BATCH_SIZES: dict[str, int] = {
    name: table["batch_size"] for name, table in _DEFAULTS["handwriting"].items() if "batch_size" in table
}

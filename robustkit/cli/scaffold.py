"""`robustkit plugins new`: writes a plugin package from the templates."""

import importlib.util
import re
from pathlib import Path
from string import Template

from robustkit.config.schema import EvalConfig, TrainConfig
from robustkit.config.shipped import get_template_path
from robustkit.hooks.registry import SOURCE_FLAGS
from robustkit.hooks.sources import SOURCE_CLASSES
from robustkit.runtime import outputs
from robustkit.runtime.entry_points import PLUGIN_GROUP, list_entry_points
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import write_text

_SOURCE_GROUPS = {base_class.hook: base_class.group for base_class in SOURCE_CLASSES}


def write_package(name: str, hook: str, output_directory: Path) -> Path:
    """Write an installable package with one plugin, its tests and a README.

    Args:
        name: The plugin's entry-point name. A source recognises files with the suffix `.name`.
        hook: The hook that it implements, such as `loss-stream`.
        output_directory: A directory that is empty or does not exist.

    Returns:
        The absolute path of `output_directory`.

    Raises:
        UserError: `name` is invalid or in use, or `output_directory` is not empty.
    """
    module, hook = f"robustkit_{name.replace('-', '_')}", hook.replace("-", "_")
    _validate_name(name, module)
    output_directory = output_directory.expanduser().resolve()
    outputs.require_writable(output_directory, outputs.is_unused_directory)

    is_source = hook in _SOURCE_GROUPS
    class_name = re.sub("[-_]", "", name.title()) + ("Source" if is_source else "Plugin")
    code = _read_template("hooks", f"{hook}.py").replace("Example", class_name)
    code = code.replace('"example"', f'"{name}"').replace('".example"', f'".{name}"')
    write_text(output_directory / module / "__init__.py", code)

    fields = {
        "name": name,
        "module": module,
        "class_name": class_name,
        "hook": hook,
        "group": _SOURCE_GROUPS.get(hook, PLUGIN_GROUP),
        "usage": _format_usage(name, hook),
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "source_README.md" if is_source else "README.md",
        "tests/test_plugin.py": "test_source.py" if is_source else "test_plugin.py",
    }
    for relative_path, template in templates.items():
        text = Template(_read_template(f"{template}.template")).substitute(fields)
        write_text(output_directory / relative_path, text)
    return output_directory


def _validate_name(name: str, module: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UserError(f"NAME must consist of lowercase letters, digits and hyphens, as in my-idea; got '{name}'.")
    reserved_names = {
        *(key for group in (PLUGIN_GROUP, *_SOURCE_GROUPS.values()) for key in list_entry_points(group)),
        *TrainConfig.model_fields,
        *EvalConfig.model_fields,
        *dir(dict),
        *("torch", "train", "eval", "sweep", "none"),
    }
    if name in reserved_names or importlib.util.find_spec(module):
        raise UserError(f"The name '{name}' is already used by a plugin, a package or a setting. Choose another.")


def _read_template(*path_segments: str) -> str:
    return get_template_path("plugin", *path_segments).read_text(encoding="utf-8")


def _format_usage(name: str, hook: str) -> str:
    if hook in SOURCE_FLAGS:
        return f"train {SOURCE_FLAGS[hook]} sample.{name}"
    return f"eval RUN --attacks {name}" if hook == "attack" else f"train --plugins {name}"

"""Plugins that are not installed: a Python file, or an object passed to the Python API."""

import inspect
import re
from pathlib import Path

from pydantic.alias_generators import to_snake

from robustkit.config.schema import CODE_KEY, IN_MEMORY
from robustkit.hooks.plugin import Plugin
from robustkit.runtime import user_code
from robustkit.runtime.errors import UserError, format_suggestion


def derive_plugin_name(reference: str | Plugin) -> str:
    """Return the name of a plugin file or object: `my_idea` for `./my_idea.py`, `ideas.py:MyIdea` and `MyIdea()`."""
    if isinstance(reference, Plugin):
        return to_snake(type(reference).__name__)
    file, class_name = user_code.split_file_spec(reference)
    return to_snake(class_name) if class_name else re.sub(r"[^\w-]", "_", Path(file).stem)


def import_plugin_class(name: str, code: object) -> type[Plugin]:
    """Import the class of a plugin that is not installed.

    Args:
        name: The plugin's name, for error messages.
        code: A plugin object, `file.py:ClassName`, or `file.py` if it defines one plugin class without subclasses.

    Returns:
        The class.

    Raises:
        UserError: `code` cannot be imported, or does not identify exactly one plugin class.
    """
    if isinstance(code, Plugin):
        return type(code)
    if code == IN_MEMORY:
        raise UserError(f"The plugin '{name}' was an object in memory. Pass an instance of its class in `plugins`.")
    if not (isinstance(code, str) and user_code.is_python_file(code)):
        raise UserError(f"{name}.{CODE_KEY} must name a Python file; got {code!r}.")
    file, class_name = user_code.split_file_spec(code)
    module = user_code.import_module(code)
    defined_classes = {
        key: member
        for key, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Plugin) and member.__module__ == module.__name__
    }
    if class_name in defined_classes:
        return defined_classes[class_name]
    if class_name:
        suggestion = format_suggestion(class_name, defined_classes)
        raise UserError(f"{file} defines no plugin class '{class_name}'. {suggestion}")
    if not defined_classes:
        raise UserError(f"{file} defines 0 plugin classes. Define a subclass of robustkit.Plugin in it.")
    classes = set(defined_classes.values())
    leaf_classes = {plugin_class for plugin_class in classes if classes.isdisjoint(plugin_class.__subclasses__())}
    if len(leaf_classes) > 1:
        raise UserError(
            f"{file} defines {len(leaf_classes)} plugin classes. Select one, as in {file}:{min(defined_classes)}."
        )
    return leaf_classes.pop()

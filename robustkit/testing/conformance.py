"""Runs the conformance checks. A check is a function `check_NAME` whose docstring states the requirement."""

import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from robustkit.evaluation.result import Check
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.sources import SOURCE_CLASSES, DataSource, Source, load_source
from robustkit.hooks.unpackaged import derive_plugin_name, import_plugin_class
from robustkit.runtime import user_code
from robustkit.runtime.entry_points import list_entry_points
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.testing import data_source_checks, model_source_checks, plugin_checks
from robustkit.testing.source_checks import prepare_source
from robustkit.training.learned_modules import get_package_name


def check_plugin(plugin: str | PathLike | Plugin, **settings: Any) -> list[Check]:
    """Run the conformance checks on a plugin, a data source or a model source.

    The checks of a source change the process's working directory while they run.

    Args:
        plugin: An installed name, a Python file or an object.
        **settings: For a plugin, its options as `train` accepts them. For a source, `example`: a value that it
            recognises, by default the result of its `create_example`. If an installed name is ambiguous, `hook`
            selects the source: `data_source` or `model_source`.

    Returns:
        The name, the result and a message of each check.

    Raises:
        UserError: `plugin` cannot be loaded, `settings` are invalid, or a source has no example.
    """
    reference = plugin if isinstance(plugin, Plugin) else os.fspath(plugin)
    # A dict under this key is the options of a plugin that is named "hook".
    hook = settings.pop("hook") if isinstance(settings.get("hook"), str) else None
    source, name = _find_source(reference, hook)
    with TemporaryDirectory() as directory:
        if source is None:
            plugin_under_test = plugin_checks.PluginUnderTest.from_reference(reference, settings, Path(directory))
            return _run_checks(
                plugin_checks.select_checks(plugin_under_test.instance), plugin_under_test, plugin_under_test.instance
            )
        if unknown_keys := sorted(settings.keys() - {"example"}):
            raise UserError(f"The checks of a source accept only `example` and `hook`; got {', '.join(unknown_keys)}.")
        checks = data_source_checks.CHECKS if isinstance(source, DataSource) else model_source_checks.CHECKS
        with prepare_source(source, name, settings.get("example"), Path(directory)) as source_under_test:
            return _run_checks(checks, source_under_test, source)


def assert_conforms(plugin: str | PathLike | Plugin, **settings: Any) -> None:
    """Assert that a plugin or a source passes every conformance check.

    Args:
        plugin: An installed name, a Python file or an object.
        **settings: As for `check_plugin`.

    Raises:
        AssertionError: A check fails. The message lists all that do.
        UserError: `check_plugin` raises it.
    """
    if failures := [check for check in check_plugin(plugin, **settings) if not check["passed"]]:
        raise AssertionError("\n".join(f"{check['name']}: {check['message']}" for check in failures))


def _find_source(reference: str | Plugin, hook: str | None) -> tuple[Source | None, str | None]:
    """Return the source that `reference` denotes, or None, and its name if `reference` is an installed name."""
    if isinstance(reference, Plugin):
        return reference if isinstance(reference, Source) else None, None
    if user_code.is_python_file(reference):
        plugin_class = import_plugin_class(derive_plugin_name(reference), reference)
        return plugin_class() if issubclass(plugin_class, Source) else None, None
    base_classes = {base.hook: base for base in SOURCE_CLASSES if reference in list_entry_points(base.group)}
    if hook is None and (not base_classes or reference in list_entry_points()):
        return None, None
    if hook is None and len(base_classes) > 1:
        raise UserError(f"'{reference}' names two sources. Select one with --set hook={' or '.join(base_classes)}.")
    if (hook := hook or next(iter(base_classes))) not in base_classes:
        raise UserError(f"No installed source named '{reference}' implements the hook '{hook}'.")
    return load_source(reference, base_classes[hook]), reference


def _run_checks[T](checks: Iterable[Callable[[T], None]], plugin_under_test: T, plugin: Plugin) -> list[Check]:
    """Run each check. An exception that several checks raise is described only in the first."""
    results = []
    first_check_by_error: dict[object, str] = {}
    for check in checks:
        name, requirement = check.__name__.removeprefix("check_"), check.__doc__ or ""
        try:
            check(plugin_under_test)
        except Exception as error:
            location = _locate_error(error, plugin)
            # The message of one defect may vary with the image shape, so the plugin's line identifies it.
            first_check = first_check_by_error.setdefault((type(error), location or str(error)), name)
            detail = f"{type(error).__name__}{location}: {error}"
            if first_check != name:
                detail = f"It fails with the same exception as '{first_check}'."
            results.append(Check(name=name, passed=False, message=f"{requirement} {detail}"))
        else:
            results.append(Check(name=name, passed=True, message=requirement))
    return results


def _locate_error(error: BaseException, plugin: Plugin) -> str:
    """Return " at FILE:LINE" for the innermost frame in the package of `plugin`, or "" if there is none."""
    package = get_package_name(type(plugin).__module__)
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if get_package_name(frame.f_globals.get("__name__", "")) == package:
            return f" at {frame.f_code.co_filename}:{line_number}"
    return _locate_error(error.__cause__, plugin) if error.__cause__ else ""

"""Plugins that open values of `--data` and `--model`, and the rule that selects one for a value."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

from robustkit.hooks.plugin import Plugin
from robustkit.hooks.registry import PluginManager
from robustkit.hooks.unpackaged import derive_plugin_name
from robustkit.runtime.entry_points import (
    DATA_SOURCE_GROUP,
    MODEL_SOURCE_GROUP,
    format_package,
    get_entry_point,
    list_entry_points,
    load_entry_point,
)
from robustkit.runtime.errors import UserError


class Source(Plugin):
    """The base class of `DataSource` and `ModelSource`.

    Every installed source is imported to resolve a value, so import slow dependencies inside its methods.
    """

    group: ClassVar[str]
    """The entry-point group."""
    hook: ClassVar[str]
    """The name of the hook that it must implement."""
    syntax: ClassVar[str] = ""
    """The values that it recognises, as error messages list them: "a .xyz file"."""
    is_fallback: ClassVar[bool] = False
    """True if it is consulted only for values that no regular source recognises."""

    def recognizes(self, value: str) -> bool:
        """Test a value by its scheme, suffix or contents. It runs for every value, so it must be fast.

        Args:
            value: A value of `--data` or `--model`, as the user typed it.

        Returns:
            True if this source opens `value`.
        """
        raise NotImplementedError

    def list_names(self) -> Iterable[str]:
        """Return the fixed names that it recognises, from which a misspelt value gets a suggestion."""
        return ()

    def create_example(self, directory: Path) -> str | None:
        """Create a small input for the conformance checks.

        Args:
            directory: An empty temporary directory for any files.

        Returns:
            A value that this source recognises, or None if the caller must supply one.
        """
        return None


class DataSource(Source):
    """A plugin that implements the `data_source` hook."""

    group = DATA_SOURCE_GROUP
    hook = "data_source"


class ModelSource(Source):
    """A plugin that implements the `model_source` hook."""

    group = MODEL_SOURCE_GROUP
    hook = "model_source"

    def implies_pretrained(self, value: str, for_training: bool) -> bool:
        """Choose the default of `--pretrained` for a command without `--weights`.

        Args:
            value: A value of `--model` that this source recognises.
            for_training: True for a training, and False for an evaluation.

        Returns:
            True if `value` alone selects pretrained weights.
        """
        return False


SOURCE_CLASSES = (DataSource, ModelSource)

_registered_sources: ContextVar[tuple[tuple[str, Source], ...]] = ContextVar("registered_sources", default=())


def load_source(name: str, base_class: type[Source]) -> Source:
    """Instantiate an installed source.

    Args:
        name: Its entry-point name.
        base_class: `DataSource` or `ModelSource`.

    Returns:
        A new instance.

    Raises:
        UserError: It cannot be imported or instantiated, or does not implement the interface of `base_class`.
    """
    source_class = load_entry_point(name, base_class.group)
    origin = f"Plugin '{name}' of {format_package(get_entry_point(name, base_class.group))}"
    if not (isinstance(source_class, type) and issubclass(source_class, base_class)):
        raise UserError(f"{origin} is not a subclass of robustkit.{base_class.__name__}.")
    _validate_interface(source_class, origin)
    try:
        return source_class()
    except Exception as error:
        raise UserError(f"{origin} cannot be instantiated: {error}") from error


def _validate_interface(source_class: type[Source], origin: str) -> None:
    if not hasattr(source_class, source_class.hook) or source_class.recognizes is Source.recognizes:
        raise UserError(f"{origin} must implement both `recognizes` and the hook `{source_class.hook}`.")


@contextmanager
def register_source(source: Source, name: str | None = None) -> Iterator[str]:
    """Treat a source as installed within a `with` block, in the current thread.

    Args:
        source: The source.
        name: Its name. It replaces an installed source of that name. By default, the name of an installed source with
            the same class name, or else its class name in snake case.

    Yields:
        The name.

    Raises:
        UserError: `source` lacks `recognizes` or its hook.
    """
    class_name = type(source).__qualname__
    entry_points_by_name = list_entry_points(source.group).items()
    installed_names = (key for key, candidates in entry_points_by_name if candidates[0].attr == class_name)
    name = name or next(installed_names, None) or derive_plugin_name(source)
    _validate_interface(type(source), f"The source '{name}'")
    token = _registered_sources.set((*_registered_sources.get(), (name, source)))
    try:
        yield name
    finally:
        _registered_sources.reset(token)


class SourceRegistry:
    """The available sources of one base class. A source that fails is skipped with a warning, so the others still work.

    Args:
        base_class: `DataSource` or `ModelSource`.
    """

    def __init__(self, base_class: type[Source]) -> None:
        self._base_class = base_class
        self.sources: dict[str, Source] = {}
        for name in list_entry_points(base_class.group):
            try:
                self.sources[name] = load_source(name, base_class)
            except UserError as error:
                warnings.warn(f"Skipping a source. {error}", stacklevel=1)
        self.sources |= {name: source for name, source in _registered_sources.get() if isinstance(source, base_class)}

    def find_source(self, value: str) -> str | None:
        """Select the source for a value: a regular source if one recognises it, or else a fallback.

        Args:
            value: A value of `--data` or `--model`.

        Returns:
            The source's name, or None if no source recognises `value`.

        Raises:
            UserError: Several regular sources, or several fallbacks, recognise `value`.
        """
        for is_fallback in (False, True):
            names = list(self._iterate_matches(value, is_fallback))
            if len(names) > 1:
                source_list = " and ".join(map(self._format_source, names))
                raise UserError(f"More than one source recognises '{value}': {source_list}. Uninstall all but one.")
            if names:
                return names[0]
        return None

    def _iterate_matches(self, value: str, is_fallback: bool) -> Iterator[str]:
        for name, source in self.sources.items():
            try:
                if source.is_fallback == is_fallback and source.recognizes(value):
                    yield name
            except UserError:
                raise
            except Exception as error:
                warnings.warn(f"Skipping the source '{name}', which fails on '{value}': {error!r}", stacklevel=1)

    def _format_source(self, name: str) -> str:
        packages = ", ".join(map(format_package, list_entry_points(self._base_class.group).get(name, ())))
        return f"'{name}' of {packages or type(self.sources[name]).__module__}"

    def call_hook(self, name: str, **arguments: object) -> Any:
        """Call the hook of the source `name` with `arguments`, and return its result."""
        return PluginManager({name: self.sources[name]}).call_hook(name, self._base_class.hook, **arguments)

    def list_names(self) -> list[str]:
        """Return the fixed names of all sources."""
        names: list[str] = []
        for name, source in self.sources.items():
            try:
                names += source.list_names()
            except Exception as error:
                warnings.warn(f"Skipping the source '{name}', whose list_names fails: {error!r}", stacklevel=1)
        return names

    def format_syntax(self) -> str:
        """Return the values that the sources recognise, as a list for an error message."""
        return "; ".join(source.syntax for source in self.sources.values() if source.syntax)

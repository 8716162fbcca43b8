"""The conformance checks that data sources and model sources have in common."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from robustkit.hooks.registry import PluginManager
from robustkit.hooks.sources import DataSource, ModelSource, Source, SourceRegistry, register_source
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike


@dataclass(frozen=True)
class SourceUnderTest:
    """A registered source and a value that it should recognise."""

    source: Source
    name: str
    example: str
    registry: SourceRegistry
    temporary_directory: Path

    def create_directory(self) -> Path:
        return Path(mkdtemp(dir=self.temporary_directory))

    def enter_empty_directory(self) -> AbstractContextManager[None]:
        return chdir(self.create_directory())

    def call_hook(self, **arguments: object) -> Any:
        return self.registry.call_hook(self.name, **arguments)

    def assert_source_selected(self, value: str) -> None:
        """Assert that the registry selects this source, and no other, for `value`."""
        selected_name = self.registry.find_source(value)
        assert selected_name == self.name, f"The source for {value!r} must be {self.name!r}; got {selected_name!r}."


@contextmanager
def prepare_source(
    source: Source, name: str | None, example: PathLike | None, temporary_directory: Path
) -> Iterator[SourceUnderTest]:
    """Register a source, and enter the working directory to which its example is relative.

    An example path is made relative, so that a source that does not return an absolute `name` fails to reopen it.

    Args:
        source: The source.
        name: Its installed name, if it is known.
        example: A value that it recognises. By default, the result of `source.create_example`.
        temporary_directory: An absolute directory for the files of all checks.

    Yields:
        The argument of the checks.

    Raises:
        UserError: The source's hooks are invalid, or there is no example.
    """
    with register_source(source, name) as name:
        PluginManager({name: source})  # Validates the hook implementations.
        working_directory = Path.cwd()
        if example is None:
            working_directory = Path(mkdtemp(dir=temporary_directory))
            with chdir(working_directory):
                example = source.create_example(Path())
        if example is None:
            raise UserError(
                f"The checks of the source '{name}' need a value that it recognises. Pass --set example=VALUE "
                "(example=VALUE in Python), or implement `create_example`."
            )
        example = os.fspath(example)
        if (path := Path(example)).is_absolute() and path.exists():
            working_directory, example = path.parent, f"./{path.name}"
        registry = SourceRegistry(DataSource if isinstance(source, DataSource) else ModelSource)
        with chdir(working_directory):
            yield SourceUnderTest(source, name, example, registry, temporary_directory)


def check_recognition(source_under_test: SourceUnderTest) -> None:
    """Require the source to recognise the example, and no unrelated value."""
    source_under_test.assert_source_selected(source_under_test.example)
    with source_under_test.enter_empty_directory():
        Path("file.unrelated").write_text("unrelated", encoding="utf-8")
        Path("unrelated-directory").mkdir()
        values = ["unrelated-name", "unrelated-scheme:a/b", "unrelated.py:create", "file.unrelated", "absent.unrelated"]
        # Only a fallback may accept every directory: a regular source would override the fallbacks that do.
        values += [] if source_under_test.source.is_fallback else ["unrelated-directory"]
        recognized_values = list(filter(source_under_test.source.recognizes, values))
    assert not recognized_values, f"`recognizes` is true for the unrelated values {recognized_values}."


def check_exclusivity(source_under_test: SourceUnderTest) -> None:
    """Require the source to recognise no value of another installed source."""
    for name, other_source in source_under_test.registry.sources.items():
        # A regular source takes precedence over a fallback, so only sources of equal precedence can conflict.
        if name == source_under_test.name or other_source.is_fallback != source_under_test.source.is_fallback:
            continue
        with source_under_test.enter_empty_directory():
            for value in _create_recognized_values(other_source):
                assert not source_under_test.source.recognizes(value), f"The source '{name}' also recognises {value!r}."


def _create_recognized_values(source: Source) -> list[str]:
    """Return values that `source` recognises, and create their files in the working directory.

    The candidates are its fixed names, its example, a directory, and each word of `syntax` as a value and as a suffix.
    """
    words = re.findall(r"[^\s,;]+", source.syntax)
    files = [f"file.{word.lstrip('.')}" for word in words if re.fullmatch(r"[\w.-]+", word)]
    for file in files:
        Path(file).touch()
    Path("empty").mkdir()
    candidates = [*words, *files, "empty"]
    # A defect of `source` must not fail the source under test.
    with suppress(Exception):
        candidates += source.list_names()
    with suppress(Exception):
        candidates += filter(None, [source.create_example(Path(mkdtemp(dir=".")))])
    values = []
    for candidate in candidates:
        with suppress(Exception):
            values += [candidate] if source.recognizes(candidate) else []
    return values

"""Imports user-specified factories and plugin files. Code that only a stored run names requires `trust_code`."""

import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.import_graph import find_imported_files, find_module_files
from robustkit.runtime.parsing import parse_list

_FACTORY_PATTERN = re.compile(r"(?P<location>.+\.py|[\w.]+):(?P<name>\w+)", re.DOTALL)
_FILE_PATTERN = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w+))?", re.DOTALL)
_NON_FACTORY_KEYS = ("plugins", "attack", "phases", "test_attacks", "validation_attack", "model", "source")
"""Under these settings `a:b` may be a plugin's variant or a model source's scheme. `import_module` still checks it."""


def is_factory(spec: str) -> bool:
    """Return True if `spec` has the form `file.py:name` or `module:name`."""
    return _FACTORY_PATTERN.fullmatch(spec) is not None


def is_python_file(spec: str) -> bool:
    """Return True if `spec` has the form `file.py` or `file.py:name`."""
    return _FILE_PATTERN.fullmatch(spec) is not None


def split_file_spec(spec: str) -> tuple[str, str | None]:
    """Split `file.py:name` into the file path and the name, which is None for a bare `file.py`."""
    match = _FILE_PATTERN.fullmatch(spec)
    assert match is not None
    return match["file"], match["name"]


def resolve_code_spec(spec: str) -> str:
    """Return `spec` with an absolute file path. Return it unchanged if it does not name a Python file."""
    if not is_python_file(spec):
        return spec
    file, name = split_file_spec(spec)
    path = Path(file).expanduser()
    return f"{path.parent.resolve() / path.name}{f':{name}' if name else ''}"


def hash_code(spec: str) -> str:
    """Hash the source of a factory or plugin file and of the user modules that it imports, without running any of it.

    Args:
        spec: `file.py`, `file.py:name` or `module:name`.

    Returns:
        A digest of `name` and the files' contents, not of their paths. Installed libraries that the code imports
        are excluded. Code that cannot be found contributes nothing; importing it reports the error.
    """
    name = split_file_spec(spec)[1] if is_python_file(spec) else spec.rpartition(":")[2]
    return hashlib.sha256(repr((name, list(_hash_source_files(spec).values()))).encode()).hexdigest()


def _locate_code(spec: str) -> tuple[str, str]:
    """Return the file or module that `spec` names, and the directory that Python would add to `sys.path` for it."""
    if is_python_file(spec):
        file = split_file_spec(spec)[0]
        return file, str(Path(file).expanduser().resolve().parent)
    return spec.rpartition(":")[0], str(Path.cwd())


def _hash_source_files(spec: str) -> dict[Path, str]:
    location, directory = _locate_code(spec)
    search_path = [*(entry for entry in sys.path if entry not in _user_directories), directory]
    importlib.invalidate_caches()
    if is_python_file(spec):
        entry_files = [Path(location).expanduser()]
    else:
        entry_files = list(find_module_files(location, search_path).values())
    try:
        files = [file for entry_file in entry_files for file in find_imported_files(entry_file, search_path)]
        return {file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    except OSError:
        return {}


_user_directories: set[str] = set()
"""The entries of `sys.path` that were added for user code, or by it."""
_imported_digests: dict[Path, str] = {}
"""The digest of each user file when `import_module` last imported code that depends on it."""


def _unload_stale_modules(digests: Mapping[Path, str]) -> None:
    """Unload the user modules of code that was edited, or whose module names another directory's files occupy."""
    names = {path.parent.name if path.stem == "__init__" else path.stem for path in digests}
    directories = {path.parent for path in digests}
    stale_files = {
        path for path in _imported_digests if path.parent not in directories and {path.stem, path.parent.name} & names
    }
    if any(_imported_digests.get(path, digest) != digest for path, digest in digests.items()):
        stale_files |= digests.keys()
    for name, module in list(sys.modules.items()) if stale_files else ():
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and not name.startswith(("robustkit", "_robustkit_user_", "__main__")) and Path(file) in stale_files:
            del sys.modules[name]
    for path in stale_files:
        _imported_digests.pop(path, None)
    _imported_digests.update(digests)


def import_module(spec: str) -> ModuleType:
    """Import the module of `file.py`, `file.py:name` or `module:name`. All user code is imported here.

    Raises:
        UserError: The import fails, or a stored run may have supplied `spec` and is not trusted.
    """
    _require_consent(spec)
    location, directory = _locate_code(spec)
    _unload_stale_modules(digests := _hash_source_files(spec))
    # As `python file.py` and `python -m` do, so that sibling modules can be imported. It precedes other user code.
    base_path = [entry for entry in sys.path if entry not in _user_directories]
    sys.path[:] = dict.fromkeys([*base_path, directory, *sys.path])
    try:
        if is_python_file(spec):
            return _import_file(Path(location).expanduser(), tuple(digests.values()))
        return importlib.import_module(location)
    except (ImportError, OSError, SyntaxError) as error:
        raise UserError(f"Cannot import {location}: {error}") from error
    finally:
        _user_directories.update(set(sys.path) - set(base_path))


def import_factory(spec: str) -> Callable[..., Any]:
    """Import and return the callable that `spec`, of the form `file.py:name` or `module:name`, refers to.

    Raises:
        UserError: `import_module` fails, or the module has no callable of that name.
    """
    location, _, name = spec.rpartition(":")
    module = import_module(spec)
    if not callable(factory := getattr(module, name, None)):
        public_names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{location} has no function or class '{name}'. {format_suggestion(name, public_names)}")
    return factory  # type: ignore[no-any-return]


_module_cache: dict[tuple[Path, tuple[str, ...]], ModuleType] = {}


def _import_file(path: Path, digests: tuple[str, ...]) -> ModuleType:
    """Import `path`, cached by the `digests` of its sources, so that code edited during a session is executed again."""
    resolved_path, source = path.resolve(), path.read_bytes()
    if (key := (resolved_path, digests)) not in _module_cache:
        spec = importlib.util.spec_from_file_location(f"_robustkit_user_{len(_module_cache)}", path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(source, path, "exec"), vars(module))
        _module_cache[key] = module
    return _module_cache[key]


@dataclass(frozen=True)
class Consent:
    """The code that the current command may import."""

    specs: frozenset[str] = frozenset()
    """The code specs that the user passed explicitly."""
    trust_code: bool = False
    stored_origin: Path | None = None
    """A stored run that the command has read. From then on any setting may derive from it, so only `specs` may run."""


_consent: ContextVar[Consent | None] = ContextVar("consent", default=None)


def get_consent() -> Consent:
    """Return the current command's consent, or an empty one outside any command."""
    return _consent.get() or Consent()


@contextmanager
def use_consent(consent: Consent) -> Iterator[None]:
    """Set the current consent for the duration of a `with` block."""
    token = _consent.set(consent)
    try:
        yield
    finally:
        _consent.reset(token)


def guard_imports[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function that reads stored runs. Its arguments, and `trust_code`, are the user's consent."""

    @functools.wraps(function)
    def call_with_consent(*args: P.args, **kwargs: P.kwargs) -> R:
        outer_consent = get_consent()
        with use_consent(replace(outer_consent, trust_code=outer_consent.trust_code or bool(kwargs.get("trust_code")))):
            if outer_consent.stored_origin is None:  # Otherwise the calling command may be passing on stored settings.
                allow_code([args, kwargs])
            return function(*args, **kwargs)

    return call_with_consent


def allow_code(user_settings: object) -> None:
    """Allow the current command to import the code that `user_settings` names.

    Args:
        user_settings: Strings, paths or plugins, in nested containers. Each operand of `a.py+b.py` is allowed too.
    """
    if consent := _consent.get():
        texts = {text.removeprefix("subsets:") for text in iterate_strings(user_settings)}
        specs = {spec for text in texts for spec in (text, *text.split("+"))}
        _consent.set(replace(consent, specs=consent.specs | set(map(resolve_code_spec, specs))))


def mark_origin_untrusted(origin: Path, stored_settings: Mapping[str, Any] | None = None) -> None:
    """Record that the current command has read a stored run, so that later imports require consent.

    Args:
        origin: The path of the run, for error messages.
        stored_settings: Settings read from the run. The code specs in them are checked now, rather than when a later
            phase imports them.

    Raises:
        UserError: `stored_settings` names code that the user has not allowed.
    """
    if consent := _consent.get():
        _consent.set(replace(consent, stored_origin=origin))
    for key, value in (stored_settings or {}).items():
        for spec in iterate_strings(value) if key != "data" else ():
            if is_python_file(spec) or (is_factory(spec) and key not in _NON_FACTORY_KEYS):
                _require_consent(spec)


def _require_consent(spec: str) -> None:
    consent = get_consent()
    if consent.stored_origin and not consent.trust_code and resolve_code_spec(spec) not in consent.specs:
        raise UserError(
            f"The run {consent.stored_origin} would import and run the code {spec}. "
            "If you trust it, pass --trust-code (trust_code=True in Python)."
        )


def iterate_strings(value: object) -> Iterator[str]:
    """Yield every string and path nested in `value`, and the items of each comma-separated string."""
    if isinstance(value, str):
        yield from {value, *parse_list(value)}
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(options := getattr(value, "options", None), BaseModel):  # A plugin object.
        yield from iterate_strings(dict(options))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_strings(item)

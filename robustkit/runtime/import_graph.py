"""Finds the user modules that a Python file imports, by parsing it. Nothing is executed."""

import ast
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}


def find_module_files(name: str, search_path: Sequence[str]) -> dict[str, Path]:
    """Locate the module `name` and its parent packages without importing them.

    Args:
        name: An absolute module name. Trailing components that are not modules are ignored.
        search_path: The directories to search instead of `sys.path`.

    Returns:
        The file of each module, by name, outermost first. Namespace packages have none.
    """
    files, components = {}, name.split(".")
    for depth, component in enumerate(components, 1):
        spec = PathFinder.find_spec(component, search_path) or (_find_editable_spec(component) if depth == 1 else None)
        if spec is None:
            break
        if spec.origin and spec.has_location:
            files[".".join(components[:depth])] = Path(spec.origin)
        # A namespace package's own list would be recomputed from `sys.path`.
        search_path = (
            list(spec.submodule_search_locations or ())
            if spec.origin
            else [str(Path(directory, component)) for directory in search_path]
        )
    return files


def _find_editable_spec(name: str) -> ModuleSpec | None:
    """Ask the import hooks other than `PathFinder`, with which setuptools implements editable installs."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PathFinder)
    return next(filter(None, specs), None)


def is_library_file(path: Path) -> bool:
    """Return True if `path` belongs to an installed package or to robustkit."""
    return not _LIBRARY_DIRECTORIES.isdisjoint(path.parts) or path.is_relative_to(Path(__file__).parents[1])


def find_imported_files(entry_file: Path, search_path: Sequence[str]) -> list[Path]:
    """List `entry_file` and the user files that it imports, transitively.

    Code may extend `sys.path` or run a file by its path, so the ancestors of `entry_file` are searched too, as are
    the directories and `.py` files that string literals name.

    Args:
        entry_file: A Python source file.
        search_path: The directories that are searched first for an absolute import.

    Returns:
        Resolved paths, in an order that depends only on the files' contents.

    Raises:
        OSError: A file cannot be read.
    """
    files = [entry_file.resolve()]
    directories = [*search_path, *map(str, files[0].parents[:3])]
    for file in files:  # The list grows during the iteration.
        names, literals = _parse_references(file.read_bytes()) if file.suffix == ".py" else ((), ())
        paths = [base / literal for literal in literals for base in file.parents[:2]]
        # Before Python 3.14, the methods of Path raise on a literal that is too long to be a path.
        directories += map(str, filter(os.path.isdir, paths))
        imported = [path for path in filter(os.path.isfile, paths) if path.suffix == ".py"]
        for level, name in names:
            roots = [str(parent) for parent in file.parents[level - 1 : level]] if level else directories
            imported += find_module_files(name, roots).values()
        files += dict.fromkeys(
            path for path in map(Path.resolve, imported) if path not in files and not is_library_file(path)
        )
    return files


@functools.lru_cache(maxsize=1024)
def _parse_references(source: bytes) -> tuple[tuple[tuple[int, str], ...], tuple[str, ...]]:
    """Return the (relative level, name) of each import in `source`, and its string literals that may be code paths."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # The import reports it.
        return (), ()
    names = [
        (level, name)
        for node in nodes
        for level, name in _iterate_imports(node)
        if level or name.partition(".")[0] not in sys.stdlib_module_names
    ]
    extends_path = b"sys.path" in source
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    literals = (text for text in strings if extends_path or text.endswith(".py"))
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(literals))


def _iterate_imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    match node:
        case ast.Import(names=aliases):
            yield from ((0, alias.name) for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            yield from ((level, f"{module}.{alias.name}" if module else alias.name) for alias in aliases)
            if level and not module:
                yield level, "__init__"
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            yield 0, name

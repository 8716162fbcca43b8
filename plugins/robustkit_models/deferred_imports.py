"""Imports a library without a slow dependency that it rarely calls."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any


class _DeferredName:
    """Stands for a module or a function, which is imported when it is called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> "_DeferredName":
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return _DeferredName(f"{self._name}.{attribute}")

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return resolve_name(self._name)(*arguments, **keywords)


@contextmanager
def defer_imports(*module_names: str) -> Iterator[None]:
    """Within this context, bind imports of the modules that are not loaded yet to proxies for their functions."""
    proxies: dict[str, Any] = {name: _DeferredName(name) for name in module_names if name not in sys.modules}
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for name in proxies:
            del sys.modules[name]

"""Hashes everything that determines a task's result, so that equal tasks run once and stale tasks run again."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from robustkit.builders.data import open_dataset
from robustkit.builders.split_records import find_weights_run
from robustkit.config.runs import Run
from robustkit.config.shipped import HANDWRITING_EPS
from robustkit.data.files import walk_visible_files
from robustkit.data.identity_cache import identify_split
from robustkit.data.image_set import DatasetSplits
from robustkit.hooks.plugin import Plugin
from robustkit.runtime import user_code


class TaskHasher:
    """Computes task keys, hashing each input path and plugin package once.

    Paths under `store` are not hashed: they are task directories, whose names are already keys.
    """

    def __init__(self, store: Path, open_data: Callable[[str], DatasetSplits] = open_dataset) -> None:
        self._store, self._digests = store, dict[object, str]()
        self._hash_data = cache(lambda data: _hash_dataset(open_data(data)))

    def compute_key(self, settings: Mapping[str, Any], plugins: Mapping[str, Plugin]) -> str:
        """Hash `settings`, the files that they name, the source code of `plugins` and robustkit's version."""
        # The path of any input other than these two stays in the key, because loading a run reopens it.
        settings = dict(settings)
        if data := settings.get("data"):  # The name of a handwriting data set selects defaults.
            settings["data"] = self._hash_data(data), data in HANDWRITING_EPS and data
        if weights := settings.get("weights"):  # Weights inside a run bring that run's split.
            settings["weights"] = self._hash_input(weights) or weights, find_weights_run(weights) is not None
        inputs = {value: digest for value in user_code.iterate_strings(settings) if (digest := self._hash_input(value))}
        code = {name: self._hash_plugin_package(type(plugin)) for name, plugin in plugins.items()}
        key_json = json.dumps([version("robustkit-torch"), settings, inputs, code], sort_keys=True, default=str)
        # Without the store's path, keys remain valid when the store is moved.
        return _hash_bytes(key_json.replace(json.dumps(str(self._store))[1:-1], "").encode())

    def _hash_input(self, value: str) -> str:
        """Return a digest if `value` is code or an absolute path outside the store, otherwise an empty string."""
        if value not in self._digests:
            path = Path(value)
            if user_code.is_python_file(value) or user_code.is_factory(value):
                self._digests[value] = user_code.hash_code(value)
            else:
                is_external = path.is_absolute() and path.exists() and not path.is_relative_to(self._store)
                self._digests[value] = self._hash_path(path) if is_external else ""
        return self._digests[value]

    def _hash_path(self, path: Path) -> str:
        """Hash the content of a file, of a directory's files, or of the weights and the code of a run's model."""
        if (run := Run(path)).exists():
            model = run.read_json("run")["model"]
            model_inputs = sorted(user_code.iterate_strings([model["architecture"], model["plugins"]]))
            inputs = [model, *map(self._hash_input, [str(run.get_weights_path("best")), *model_inputs])]
            return _hash_bytes(json.dumps(inputs, sort_keys=True).encode())
        files = walk_visible_files(path, skipped={self._store, Path("runs").resolve()}) if path.is_dir() else [path]
        digests = sorted((str(file.relative_to(path)), _hash_file(file)) for file in files if file.is_file())
        return _hash_bytes(repr(digests).encode())

    def _hash_plugin_package(self, plugin_class: type[Plugin]) -> str:
        """Hash the package's source, which may be edited between sweeps. Without source files the digest is random."""
        package = sys.modules[plugin_class.__module__.partition(".")[0]]
        if package not in self._digests:
            directories, module_file = getattr(package, "__path__", ()), getattr(package, "__file__", None)
            sources = sorted(path for directory in directories for path in Path(directory).rglob("*.py"))
            sources = sources or [Path(module_file or "")]
            has_sources = all(path.is_file() for path in sources)
            content = b"".join(map(Path.read_bytes, sources)) if has_sources else os.urandom(16)
            if has_sources and not directories:  # A script or a single module may import other user modules.
                content += user_code.hash_code(str(module_file)).encode()
            self._digests[package] = _hash_bytes(content)
        return self._digests[package]


def _hash_dataset(dataset: DatasetSplits) -> str:
    """Hash the class names, and the pixels and labels of each split. File names and order do not affect it."""
    digest = xxhash.xxh3_128(ascii((dataset.classes, dataset.has_class_indices)).encode())
    for split, images in sorted(dataset.splits.items()):
        hashes = identify_split(dataset, split).hashes
        order = np.lexsort((images.labels, hashes))
        digest.update(split.encode() + hashes[order].tobytes() + images.labels[order].tobytes())
    return digest.hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

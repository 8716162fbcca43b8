"""Records which model a saved evaluation measured, so that a model card can find the evaluations of its model."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from robustkit.evaluation.result import EVALUATION_FILE
from robustkit.models.classifier import Classifier
from robustkit.models.weights import hash_weights
from robustkit.runtime.files import write_text

_DIGEST_FILE = "model.sha256"


def hash_model(model: Classifier) -> str:
    """Hash the weights and the spec, which holds the classes, preprocessing, plugin options and code fingerprint."""
    description = json.dumps([hash_weights(model), model.spec.to_json()], sort_keys=True, default=str)
    return hashlib.sha256(description.encode()).hexdigest()


def write_model_digest(digest: str, directory: Path) -> None:
    """Record in the evaluation directory `directory` that it measured the model whose `hash_model` is `digest`."""
    write_text(directory / _DIGEST_FILE, digest)


def find_evaluations(model: Classifier, parent_directories: Iterable[Path]) -> list[Path]:
    """List the finished evaluations of `model` among the children of `parent_directories`, oldest first."""
    digest = hash_model(model).encode()
    directories = {
        path.parent.resolve()
        for parent in parent_directories
        for path in parent.glob(f"*/{_DIGEST_FILE}")
        if os.access(path, os.R_OK) and path.with_name(EVALUATION_FILE).is_file() and path.read_bytes() == digest
    }
    return sorted(directories, key=lambda directory: (directory / EVALUATION_FILE).stat().st_mtime_ns)

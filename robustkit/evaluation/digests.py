"""Hashes the inputs of an evaluation, so that it resumes only with the same ones."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
import xxhash

from robustkit.evaluation.samples import Samples
from robustkit.models.classifier import Classifier
from robustkit.models.modes import run_in_eval_mode
from robustkit.models.weights import hash_weights

_READ_BATCH_SIZE = 16
_PROBE_IMAGE_COUNT = 2


def hash_inputs(model: Classifier, samples: Samples, is_in_memory: bool, weight_files: Sequence[Path]) -> str:
    """Hash the pixels and labels that the model receives, and its classes, weights and code.

    Args:
        model: The evaluated model.
        samples: The test images, which must be readable more than once.
        is_in_memory: The model has no source file, so its outputs on the first images stand for its code.
        weight_files: The weights of other models that the attacks use. Missing files are skipped.

    Returns:
        A SHA-256 hex digest.
    """
    image_hash, label_hash, outputs = xxhash.xxh3_128(), xxhash.xxh3_128(), None
    for start_index, (images, labels) in samples.iterate_chunks(_READ_BATCH_SIZE, torch.device("cpu")):
        image_hash.update(images.numpy().data)
        label_hash.update(labels.numpy().tobytes())
        if is_in_memory and not start_index:
            # Rounded, so that the order of summation rarely matters.
            outputs = run_in_eval_mode(model, images[:_PROBE_IMAGE_COUNT]).bfloat16().tolist()
    file_hashes = [hash_file(path) for path in weight_files if path.is_file()]
    model_inputs = hash_weights(model), model.fingerprint, tuple(samples.classes), model.spec.plugins, outputs
    return _hash_repr((model_inputs, file_hashes, samples.shape, image_hash.digest(), label_hash.digest()))


def hash_format_1_inputs(model: Classifier, samples: Samples) -> list[str]:
    """Return the digests that an evaluation of format 1 can have stored. They cover no pixels or labels."""
    weights_hash = hash_weights(model)
    return [_hash_repr((weights_hash + suffix, samples.ids, samples.count)) for suffix in ("", model.fingerprint)]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()

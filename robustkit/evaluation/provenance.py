"""Records when an evaluation ran, with which software, and on which model and images."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import torch
from torch import Tensor

from robustkit.config.runs import collect_versions
from robustkit.data.identity import identify_batch, identify_rows
from robustkit.data.image_set import ImageSet
from robustkit.evaluation.model_digest import hash_model
from robustkit.evaluation.result import Evaluation, Provenance
from robustkit.evaluation.samples import Samples
from robustkit.models.classifier import Classifier


def hash_chunk_images(samples: Samples, start_index: int, images: Tensor) -> Tensor:
    """Return the content hash of each image of a chunk, as int64.

    The images of a data set are hashed at their own size, so the hash does not depend on the model's preprocessing.
    """
    if isinstance(source := samples.source, ImageSet):
        identities = identify_rows(source.store, source.rows[start_index : start_index + len(images)])
    else:
        identities = identify_batch(images)
    return torch.from_numpy(identities.hashes.view(np.int64))


def create_provenance(result: Evaluation, model: Classifier) -> Provenance:
    """Describe the evaluation `result` of `model`, which has just finished."""
    image_hashes = result.per_image.get("hash")
    labels = [result.classes[label] if result.labels == "given" else "" for label in result.per_image["label"]]
    return Provenance(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={name: version for name, version in collect_versions({}).items() if name != "plugins"},
        model_fingerprint=hash_model(model),
        data_fingerprint=_hash_labelled_images(image_hashes, labels) if image_hashes else None,
        image_shape=list(model.spec.image_shape),
    )


def _hash_labelled_images(image_hashes: Sequence[str], labels: Sequence[str]) -> str:
    return hashlib.sha256(ascii(sorted(zip(image_hashes, labels, strict=True))).encode()).hexdigest()

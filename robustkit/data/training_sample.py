"""A sample of the hashes of a run's training images, which its weights files carry in their metadata."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from robustkit.data.split_record import SplitRecord

METADATA_KEY = "training_hashes"
_SAMPLE_SIZE = 4096


def create_sample_metadata(record_path: Path) -> dict[str, str]:
    """Return metadata with the smallest hashes of a run's training and validation images, or none without a record."""
    if not record_path.exists():
        return {}
    hashes = SplitRecord.read(record_path).select_seen_images().hashes[:_SAMPLE_SIZE]
    return {METADATA_KEY: hashes.astype(">u8").tobytes().hex()}


def estimate_seen_fraction(metadata: Mapping[str, str], hashes: NDArray[np.uint64]) -> float:
    """Estimate the fraction of `hashes` that belong to training images.

    The sample is complete up to its largest hash, so the hashes in that range are an unbiased subset to test.
    """
    sample = np.frombuffer(bytes.fromhex(metadata[METADATA_KEY]), ">u8").astype(np.uint64)
    testable_hashes = hashes[hashes <= sample.max(initial=0)]
    return float(np.isin(testable_hashes, sample).mean()) if len(testable_hashes) else 0.0

"""Writes IDX files."""

import gzip
import struct

import numpy as np


def save_idx(path, values):
    values = np.asarray(values, np.uint8)
    content = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def save_idx_split(directory, prefix, pixels, labels, suffix=""):
    save_idx(directory / f"{prefix}-images-idx{pixels.ndim}-ubyte{suffix}", pixels)
    if labels is not None:
        save_idx(directory / f"{prefix}-labels-idx1-ubyte{suffix}", labels)
    return directory

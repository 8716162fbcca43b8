"""Properties that hold across data formats."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robustkit
from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit.data import limits
from tests.data.samples import IMAGES, LABELS, read_sorted_samples
from tests.helpers import EPS, convert_to_uint8, save_image_directory, save_npz
from tests.plugins.data.idx_files import save_idx_split
from tests.plugins.data.parquet_files import save_parquet


def test_formats_yield_identical_samples(tmp_path):
    paths = [
        save_npz(tmp_path / "set.npz", IMAGES, LABELS),
        save_image_directory(tmp_path / "directories", IMAGES, LABELS),
        save_parquet(tmp_path / "parquet/train-0.parquet", IMAGES, LABELS),
    ]
    expected, *actual = (read_sorted_samples(open_dataset(str(path)).splits["train"]) for path in paths)
    assert actual == [expected, expected]


def test_excessive_expansion_ratio_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "_MAX_UNCHECKED_BYTES", 2**20)
    np.savez_compressed("zeros.npz", images=np.zeros((2000, 32, 32, 3), np.uint8), labels=np.zeros(2000))
    assert zipfile.is_zipfile("zeros.npz")
    pq.write_table(pa.table({"img": [bytes(2**22)] * 2, "label": [0, 1]}), "zeros.parquet", compression="zstd")
    for file_name in ("zeros.npz", "zeros.parquet"):
        with pytest.raises(UserError, match="would decompress"):
            open_dataset(file_name)


def test_directory_table_and_idx_give_equal_clean_and_robust_accuracy(tmp_path, toy_problem):
    model, images, labels = toy_problem
    directory = save_image_directory(tmp_path / "directories", images, labels)
    table = tmp_path / "labels.csv"
    rows = [f"directories\\{'abcde'[label]}\\{index}.png;{'abcde'[label]}" for index, label in enumerate(labels)]
    table.write_text("\n".join(["File;Label", *rows]), "utf-8-sig")
    idx_directory = save_idx_split(tmp_path / "idx", "t10k", convert_to_uint8(images), labels, ".gz")
    results = [robustkit.evaluate(model, data, eps=EPS, quiet=True) for data in (directory, table, idx_directory)]
    expected, *actual = ((result.samples, result.clean_accuracy, result.robust_accuracy) for result in results)
    assert results[0].headline_attacks == ["verdict"]
    assert 0 < expected[2] < expected[1]
    assert actual == [expected, expected]

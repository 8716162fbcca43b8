"""Local parquet files, and the scratch files that their images are unpacked to."""

import gc
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robustkit import UserError
from robustkit.builders.data import open_dataset
from robustkit_data.row_group_cache import RowGroupCache
from tests.data.samples import IMAGES, LABELS, read_sorted_samples
from tests.helpers import run_python
from tests.plugins.data.parquet_files import create_table, save_parquet


@pytest.fixture
def table():
    return create_table(IMAGES, LABELS)


@pytest.fixture
def parquet_directory():
    return str(save_parquet(Path("dataset/a.parquet"), IMAGES, LABELS))


def test_list_labels_must_have_one_element(table):
    labels = [[label] for label in LABELS.tolist()]
    pq.write_table(pa.table({"img": table["img"], "labels": labels}), "one.parquet")
    assert open_dataset("one.parquet").splits["train"].labels.tolist() == LABELS.tolist()
    pq.write_table(pa.table({"img": table["img"], "labels": [*labels[:-1], [0, 2]]}), "two.parquet")
    with pytest.raises(UserError, match=r"two\.parquet must contain one class per image; row 29 has \[0, 2\]"):
        open_dataset("two.parquet")


@pytest.mark.parametrize("section", ["images", "labels", "footer", "metadata"])
def test_corrupt_parquet_error_names_file(table, section):
    path = Path("corrupt.parquet")
    pq.write_table(table.replace_schema_metadata({"huggingface": "{"}) if section == "metadata" else table, path)
    content, metadata = bytearray(path.read_bytes()), pq.read_metadata(path)
    offsets = {
        "images": 4,
        "labels": metadata.row_group(0).column(2).data_page_offset,
        "footer": len(content) - 8 - metadata.serialized_size,
    }
    if section in offsets:
        content[offsets[section] : offsets[section] + 16] = b"\xff" * 16
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot read the parquet file .*corrupt\.parquet"):
        read_sorted_samples(open_dataset(str(path)).splits["train"])


def test_scratch_files_are_shared_until_last_reader_is_collected(parquet_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first_reader, second_reader = (open_dataset(parquet_directory).splits["train"] for _ in range(2))
    expected = read_sorted_samples(first_reader)
    monkeypatch.delattr(RowGroupCache, "_unpack_group")
    assert read_sorted_samples(second_reader) == expected
    del first_reader
    gc.collect()
    assert read_sorted_samples(second_reader) == expected
    assert len(list(tmp_path.rglob("*.images"))) == 5
    del second_reader
    gc.collect()
    assert not list(tmp_path.rglob("*.images"))


def test_scratch_files_of_killed_process_are_removed(parquet_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_python("-c", "import os, robustkit.data.scratch as s; lease = s.ScratchDirectory('stale'); os._exit(0)")
    assert list(tmp_path.rglob("stale"))
    read_sorted_samples(open_dataset(parquet_directory).splits["train"])
    assert not list(tmp_path.rglob("stale"))

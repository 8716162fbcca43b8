"""Reads the graph and the tensors of a `.pt2` archive as data.

`torch.export.load` unpickles objects, evaluates expressions and loads shared libraries from the archive.
"""

import json
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.data import check_expansion_ratio

_SCHEMA_MAJOR_VERSION = 8
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
"""The members of `ScalarType` in `torch._export.serde.schema`."""
Json = dict[str, Any]


class UnsupportedProgramError(Exception):
    """The program holds something other than tensors and built-in operators."""


@dataclass(frozen=True)
class Archive:
    """The contents of a file from `torch.export.save`."""

    graph_module: Json
    """The serialised graph and its signature."""
    tensors: dict[str, Tensor]
    """The parameters, buffers and constants on the CPU, by qualified name."""
    extra_files: dict[str, str]


def read_archive(path: Path) -> Archive:
    """Read an archive of torch 2.9 or later.

    Raises:
        UnsupportedProgramError: The archive has another format, or holds pickled weights.
        zipfile.BadZipFile: It is truncated or corrupt.
    """
    with zipfile.ZipFile(path) as file:
        check_expansion_ratio(path, path.stat().st_size, sum(entry.file_size for entry in file.infolist()))
        entries = {name.partition("/")[2]: name for name in file.namelist()}

        def read_entry(name: str) -> bytes:
            if name not in entries:
                raise UnsupportedProgramError(f"it has no entry {name}")
            return file.read(entries[name])

        program = json.loads(read_entry("models/model.json"))
        if program["schema_version"]["major"] != _SCHEMA_MAJOR_VERSION:
            raise UnsupportedProgramError(f"it has the schema version {program['schema_version']['major']}")
        if read_entry("byteorder").decode() != sys.byteorder:
            raise UnsupportedProgramError("it has another byte order")
        tensors = {}
        for kind in ("weights", "constants"):
            for name, entry in json.loads(read_entry(f"data/{kind}/model_{kind}_config.json"))["config"].items():
                if entry["use_pickle"]:
                    raise UnsupportedProgramError(f"{name} is a pickled object")
                tensor = _decode_tensor(read_entry(f"data/{kind}/{entry['path_name']}"), entry["tensor_meta"])
                tensors[name] = nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
        extra_names = [name for name in entries if name.startswith("extra/")]
        extra_files = {name.removeprefix("extra/"): read_entry(name).decode() for name in extra_names}
    return Archive(program["graph_module"], tensors, extra_files)


def _decode_tensor(content: bytes, meta: Json) -> Tensor:
    dtype = DTYPES[meta["dtype"]]
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    values = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return values.as_strided(sizes, strides, meta["storage_offset"]["as_int"])

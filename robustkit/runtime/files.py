"""Reads files, and writes them atomically. `outputs` decides which paths may be written."""

import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from robustkit.runtime.errors import UserError

PathLike = str | os.PathLike[str]


def _get_temporary_prefix(path: Path) -> str:
    return f".robustkit-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"


def is_temporary(path: Path) -> bool:
    """Return True if `path` is named like a temporary file of `write_atomically`."""
    return re.fullmatch(r"\.robustkit-[0-9a-f]{8}-[0-9a-f]{8}\.partial", path.name) is not None


def find_temporaries(path: Path) -> Iterator[Path]:
    """Yield the temporary files that killed or running writers of `path` have created."""
    return path.parent.glob(f"{_get_temporary_prefix(path)}*")


def sync_file(path: Path) -> None:
    """Flush the content of `path` to disk."""
    with path.open("rb+") as file:
        os.fsync(file)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, flush that file to disk and rename it to `path`.

    Args:
        path: The destination. Its parent directories are created if needed.

    Raises:
        UserError: The disk is full or the quota is exceeded.
    """
    temporary_path = path.with_name(f"{_get_temporary_prefix(path)}{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk is full, so {path} could not be written. Previously saved files are intact: "
            "free some disk space, and run the command again (with --resume, if it has that flag)."
        ) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def encode_text(text: str) -> bytes:
    """Encode as UTF-8, escaping the surrogates that undecodable file names contain."""
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, encode_text(text))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. For a `.jsonl` file, return a list with one value per line.

    Raises:
        UserError: The file cannot be read or parsed.
    """
    try:
        content = path.read_bytes()
        return list(map(json.loads, content.splitlines())) if path.suffix == ".jsonl" else json.loads(content)
    except (OSError, ValueError) as error:
        raise UserError(f"{path.parent} is corrupt: cannot read {path.name} ({error}).") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Parse the JSON file `path`, and raise a `UserError` unless it contains an object."""
    if not isinstance(content := read_json(path), dict):
        raise UserError(
            f"{path.parent} is corrupt: {path.name} must contain a JSON object; got {type(content).__name__}."
        )
    return content


def write_state(path: Path, state: object) -> None:
    """Save `state`, which may contain tensors and built-in types, atomically with `torch.save`."""
    import torch

    # Serialise to a buffer first, because torch reports a full disk as an internal error.
    torch.save(state, buffer := io.BytesIO())
    write_bytes(path, buffer.getbuffer())


def read_state(path: Path) -> Any:
    """Load a `torch.save` file onto the CPU with `weights_only=True`.

    Raises:
        UserError: The file is unreadable, or contains pickled objects other than tensors and built-in types.
    """
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is corrupt, or contains pickled Python objects, which could run code. "
            "Only tensors and built-in types are loaded."
        ) from error

"""Streams adversarial examples to a safetensors file, since they may not fit in memory."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from robustkit.data.stores import Shape
from robustkit.evaluation.digests import hash_file
from robustkit.runtime import files
from robustkit.runtime.errors import UserError
from robustkit.runtime.outputs import OutputFile

_DIGEST_FILE = "examples.sha256"
_HEADER_BYTES = 504  # The format lets spaces pad the header, so it is reserved before the count is known.


@contextmanager
def open_examples_writer(path: Path, shape: Shape) -> Iterator[Callable[[Tensor, Tensor], None]]:
    """Yield a function that appends images and labels to `path`, the temporary path of an `OutputFile`."""
    label_batches: list[Tensor] = []
    with path.open("wb") as file:
        data_offset = file.seek(8 + _HEADER_BYTES)

        def write_examples(images: Tensor, labels: Tensor) -> None:
            file.write(images.cpu().contiguous().numpy().astype("<f4", copy=False).data)
            label_batches.append(labels.cpu())

        yield write_examples
        labels, labels_offset = torch.cat(label_batches), file.tell() - data_offset
        file.write(labels.numpy().astype("<i8").data)
        header = {
            "images": {"dtype": "F32", "shape": [len(labels), *shape], "data_offsets": [0, labels_offset]},
            "labels": {
                "dtype": "I64",
                "shape": [len(labels)],
                "data_offsets": [labels_offset, file.tell() - data_offset],
            },
        }
        file.seek(0)
        file.write(_HEADER_BYTES.to_bytes(8, "little") + json.dumps(header).encode().ljust(_HEADER_BYTES))


def record_examples_file(path: Path, evaluation_directory: Path) -> None:
    """Store the digest of `path` with the evaluation that wrote it."""
    files.write_text(evaluation_directory / _DIGEST_FILE, hash_file(path))


def is_recorded_examples_file(path: Path, evaluation_directory: Path) -> bool:
    """Return True if `path` has the examples that the evaluation in `evaluation_directory` wrote."""
    digest_file = evaluation_directory / _DIGEST_FILE
    return path.is_file() and digest_file.is_file() and digest_file.read_text() == hash_file(path)


def create_examples_output(path: Path, force: bool, inputs: Sequence[Path]) -> OutputFile:
    """Validate the path of `save_adversarial`.

    Args:
        path: The output file.
        force: Allow replacing a file that robustkit did not write.
        inputs: Files that must not be replaced, even with `force`.

    Returns:
        The output file, which is not written yet.

    Raises:
        UserError: The suffix is not `.safetensors`, or the file cannot be replaced.
    """
    if path.suffix != ".safetensors":
        raise UserError(f"--save-adversarial must end in .safetensors; got {path}.")
    return OutputFile(path, force, inputs)

"""The result of one chunk of images, and its storage for resuming. The keys are part of the stored format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from robustkit.runtime.errors import UserError
from robustkit.runtime.files import read_state, write_state


class AttackChunkResult(TypedDict):
    robust: Tensor
    """Per image: the minimum of the clean and the adversarial accuracy."""
    plain: Tensor
    """Per image: True if the adversarial example is classified correctly in the first draw."""
    sizes: Tensor
    """The norms of the perturbations that changed a correct prediction to an incorrect one."""
    forward: int
    backward: int
    seconds: float


class ChunkResult(TypedDict):
    columns: dict[str | float, Tensor]
    """Per-image values. The key of a robust accuracy column is its eps."""
    rows: list[AttackChunkResult]
    """One entry per `AttackRun`."""
    counts: dict[str, float]
    """The fields of `PassCounts` and `AttackDiagnostics`, and durations in seconds."""
    probes: dict[str, int]
    """The fields of `ProbeResults`."""
    traits: dict[str, Any]
    """The fields of `ModelProperties`."""
    gallery: dict[str, Tensor]
    """The chunk's candidates for the gallery."""
    examples: Tensor | None


def is_chunk_file(path: Path) -> bool:
    return re.fullmatch(r"\d{12}\.pt", path.name) is not None


def is_digest_file(path: Path) -> bool:
    return re.fullmatch(rb"[0-9a-f]{64}", path.read_bytes()) is not None


@dataclass(frozen=True)
class ChunkStore:
    """Stores the chunk results of an unfinished evaluation, one file per chunk."""

    directory: Path
    input_digest: str
    """The SHA-256 digest of the model, the images and the labels."""
    format_1_digests: Sequence[str] = ()
    """The digests that the same inputs had in format 1."""

    @property
    def digest_file(self) -> Path:
        return self.directory.with_name("subject.sha256")

    def validate_input_digest(self) -> None:
        """Raise `UserError` if the stored digest differs from `input_digest`."""
        if self.digest_file.read_text() not in (self.input_digest, *self.format_1_digests):
            raise UserError(
                f"Cannot resume {self.directory.parent}: the model's weights or code, or the images, labels or classes "
                "have changed. Choose another --out."
            )

    def load_chunks(self, requires_examples: bool) -> Iterator[ChunkResult]:
        """Yield the stored chunk results in image order."""
        for chunk in map(read_state, sorted(filter(is_chunk_file, self.directory.glob("*")))):
            if requires_examples and chunk["examples"] is None:
                raise UserError(f"Cannot resume {self.directory.parent}: it was started without --save-adversarial.")
            yield chunk

    def save_chunk(self, start_index: int, chunk: ChunkResult) -> None:
        write_state(self.directory / f"{start_index:012}.pt", chunk)

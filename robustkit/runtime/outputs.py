"""Decides which paths robustkit may write or remove. Every command's output goes through `may_modify`."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from robustkit.runtime import files
from robustkit.runtime.errors import UserError

LOCK_FILE = ".robustkit.lock"

OwnershipTest = Callable[[Path], bool]
"""Returns True if robustkit created the existing file or directory. It may raise on content that it cannot parse."""


def may_modify(path: Path, is_owned: OwnershipTest, *, force: bool = False) -> bool:
    """Return whether `path` may be created, replaced, removed or, if it is a directory, written into.

    Args:
        path: The file or directory. robustkit creates no symbolic links, so it never owns a link to a file.
        is_owned: Recognises robustkit's output at an existing `path`.
        force: Allow any file. It never applies to a directory.
    """
    if not os.path.lexists(path) or (force and not path.is_dir()):
        return True
    try:
        return (path.is_dir() or (path.is_file() and not path.is_symlink())) and is_owned(path)
    except (OSError, ValueError):
        return False


def require_writable(path: Path, is_owned: OwnershipTest, *, force: bool = False, advice: str = "") -> None:
    """Check that both `may_modify` and the file system's permissions allow writing `path`.

    Args:
        path: The file or directory. It need not exist.
        is_owned: Recognises robustkit's output at an existing `path`.
        force: Allow any file. It never applies to a directory.
        advice: The text that follows "never overwritten" in the message. The default suggests another `--out`.

    Raises:
        UserError: `path` belongs to the user, or its nearest existing directory is not writable.
    """
    if not may_modify(path, is_owned, force=force):
        error_reason = "already contains files, which are" if path.is_dir() else "exists, and is"
        raise UserError(f"{path} {error_reason} never overwritten{advice or '. Choose another --out'}.")
    directory = path if path.is_dir() else next(filter(os.path.lexists, path.absolute().parents))
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise UserError(f"Cannot write {path}: {directory} is not a writable directory.")


def remove_owned_files(paths: Iterable[Path], is_owned: OwnershipTest) -> int:
    """Remove the files among `paths` that `is_owned` accepts, and return their count."""
    removable_paths = [path for path in paths if path.is_file() and may_modify(path, is_owned)]
    for path in removable_paths:
        path.unlink(missing_ok=True)
    return len(removable_paths)


def remove_owned_directory(directory: Path, is_owned: OwnershipTest) -> None:
    """Remove the temporary and owned files in `directory`, then the directory itself if that leaves it empty."""
    if remove_owned_files(directory.glob("*"), lambda path: files.is_temporary(path) or is_owned(path)):
        with suppress(OSError):
            directory.rmdir()


def is_unused_directory(directory: Path, initial_files: Mapping[str, OwnershipTest] | None = None) -> bool:
    """Return True if `directory` is empty, or its last writer was killed after writing only `initial_files`.

    Args:
        directory: An existing directory. Temporary files in it are ignored.
        initial_files: An ownership test for each file name that a command writes before it has any result.
    """
    entries = list(directory.iterdir())
    ownership_tests = {LOCK_FILE: _is_empty_file, **(initial_files or {})} if directory / LOCK_FILE in entries else {}
    return all(may_modify(path, ownership_tests.get(path.name, files.is_temporary)) for path in entries)


def generate_output_directory_path(*labels: str) -> Path:
    """Return a path under `runs`, named by the time and `labels`. A random suffix separates concurrent commands."""
    components = [time.strftime("%Y%m%d-%H%M%S"), *(Path(label).stem for label in labels), os.urandom(3).hex()]
    return Path("runs", "-".join(components))


@contextmanager
def lock_output_directory(directory: Path, is_owned: OwnershipTest) -> Iterator[None]:
    """Create `directory` if needed, lock it exclusively, and remove stale temporary files from it.

    The operating system releases the lock if the process is killed.

    Args:
        directory: The output directory.
        is_owned: Returns True if the existing `directory` may be written into.

    Raises:
        UserError: `require_writable` rejects `directory`, or another process holds the lock.
    """
    require_writable(directory, is_owned)
    require_writable(directory / LOCK_FILE, _is_empty_file)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing {directory}. Wait for it, or choose another --out.") from None
    with lock:
        require_writable(directory, is_owned)  # Another process may have written to it before the lock was acquired.
        remove_owned_files(directory.iterdir(), files.is_temporary)
        yield


@dataclass(frozen=True)
class OutputFile:
    """An output file at a user-specified path. The constructor validates the path, so call it before any work."""

    path: Path
    force: bool = False
    inputs: Sequence[Path] = ()
    """Files that the command reads, which even `force` does not replace."""
    output_type: str = "output"
    """Only an output of the same type is replaced without `force`."""
    is_replaceable: bool = True
    """False if even an earlier output of this type needs `force`."""

    def __post_init__(self) -> None:
        if self.path.exists() and any(path.exists() and path.samefile(self.path) for path in self.inputs):
            raise UserError(f"{self.path} is an input of this command. Choose another --out or --save-adversarial.")
        self._require_writable()

    def _require_writable(self) -> None:
        advice = "" if self.path.is_dir() else " without --force (force=True in Python). Or choose another name"
        require_writable(self.path, self._has_receipt, force=self.force, advice=advice)

    def _has_receipt(self, path: Path) -> bool:
        """Return True if robustkit wrote the current content of `path`. An edit by the user invalidates the receipt."""
        return self.is_replaceable and _get_receipt_path(self.output_type, path, path).exists()

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path, which replaces `path` if the block succeeds."""
        with files.write_atomically(self.path) as temporary_path:
            yield temporary_path
            self._require_writable()  # The user may have created the file during a long command.
            # Without a writable state directory, the only loss is that the next overwrite needs --force.
            with suppress(OSError):
                receipt = _get_receipt_path(self.output_type, self.path, temporary_path)
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()


def write_outputs(contents: Iterable[tuple[OutputFile, bytes]]) -> None:
    """Write several output files atomically. No file is replaced until all are flushed to disk.

    Args:
        contents: Pairs of an output file and its content. The first file is replaced last.
    """
    with ExitStack() as stack:
        for output, content in contents:
            temporary_path = stack.enter_context(output.write_atomically())
            temporary_path.write_bytes(content)
            files.sync_file(temporary_path)


def _is_empty_file(path: Path) -> bool:
    return path.read_bytes() == b""


def _get_receipt_path(output_type: str, path: Path, content_path: Path) -> Path:
    """Return the path of the receipt: an empty marker file, named by a hash of an output's path and content.

    Receipts are stored in the user's state directory, because formats such as CSV have no field for a signature.
    """
    with content_path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(os.fsencode(path.parent.resolve() / path.name))
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state_directory / "robustkit" / "outputs" / f"{output_type}-{digest.hexdigest()}"

"""Temporary directories that one user's processes on a node share."""

import os
import stat
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from robustkit.runtime import outputs
from robustkit.runtime.errors import UserError

_ROOT_LOCK = "root.lock"
_LEASE_SUFFIX = ".lease"
_CLEANUP_TIMEOUT_SECONDS = 2


class ScratchDirectory:
    """A lease on the directory `name`, which is deleted when the last lease on it is garbage-collected.

    A lease is a file lock, so it ends with its process. The directories of killed processes are deleted when any
    lease is next acquired or released.

    Args:
        name: The base name of the directory. Processes of one user that pass the same name get the same directory.

    Attributes:
        path: The directory, under `robustkit-scratch-UID` in the temporary directory. Create only files in it.

    Raises:
        UserError: `robustkit-scratch-UID` is not a directory that belongs to this user.
    """

    def __init__(self, name: str) -> None:
        root = _create_root()
        self.path = root / name
        with FileLock(root / _ROOT_LOCK):
            _remove_unleased_directories(root)
            self.path.mkdir(exist_ok=True)
            lease = FileLock(self.path / f"{uuid.uuid4().hex}{_LEASE_SUFFIX}", thread_local=False)
            lease.acquire()
        weakref.finalize(self, _release_lease, lease, root, os.getpid())


def _create_root() -> Path:
    # Windows has no user ids, and a temporary directory per user.
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    root = Path(tempfile.gettempdir(), f"robustkit-scratch-{user_id}")
    root.mkdir(mode=0o700, exist_ok=True)
    root_stat = root.lstat()
    if not stat.S_ISDIR(root_stat.st_mode) or root_stat.st_uid != user_id:
        raise UserError(f"{root} is not a directory that this user owns. Remove it, or set TMPDIR.")
    return root


def _release_lease(lease: BaseFileLock, root: Path, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked child must not release its parent's lock.
        lease.release()
        # The timeout prevents a deadlock if garbage collection runs this while the same thread holds the root lock.
        with suppress(OSError), FileLock(root / _ROOT_LOCK, _CLEANUP_TIMEOUT_SECONDS):
            _remove_unleased_directories(root)


def _remove_unleased_directories(root: Path) -> None:
    """Remove every file of each unleased directory: `root` is private to robustkit, and is only one level deep."""
    for directory in (path for path in root.iterdir() if path.is_dir() and not path.is_symlink()):
        if not any(map(_is_locked, directory.glob(f"*{_LEASE_SUFFIX}"))):
            outputs.remove_owned_directory(directory, lambda _: True)


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True

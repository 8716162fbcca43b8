"""A subprocess that decodes images: the parent's handle and the child's request loop.

`multiprocessing` is unsuitable: `spawn` and `forkserver` re-run a script that has no `__main__` guard, and `fork` is
unsafe in a process with threads. The child exits at EOF on stdin, so it never outlives the parent.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from robustkit.data.decoding import DecodeError, ImageLocation

_PIPE_BYTES = 2**20


class DecoderProcess:
    """The parent's handle on one child process, which serves one request at a time."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C must reach only the parent, which may still need images to finish a step.
        )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._requests, self._responses = self._process.stdin, self._process.stdout
        if sys.platform == "linux":
            import fcntl

            # Each read of the pipe reacquires the GIL, so a larger pipe competes less with the training thread.
            with suppress(OSError):
                fcntl.fcntl(self._responses, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def map_images[T](self, decode: Callable[[ImageLocation], T], locations: Sequence[ImageLocation]) -> list[T] | None:
        """Apply the picklable function `decode` to each image. Return None if any of them is unreadable.

        Raises:
            OSError, EOFError, pickle.UnpicklingError: The process has exited.
        """
        self._requests.write(pickle.dumps((decode, locations)))
        self._requests.flush()
        results: list[T] | None = pickle.load(self._responses)
        return results

    def terminate(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


def serve_requests() -> None:
    """Read pickled requests from stdin and write the decoded pixels to stdout, until EOF."""
    # A scheduler may send SIGTERM to every process, and the parent still needs images to finish its step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(EOFError, OSError, pickle.UnpicklingError), os.fdopen(sys.stdout.fileno(), "wb") as responses:
        while True:
            decode, locations = pickle.load(sys.stdin.buffer)
            try:
                results = list(map(decode, locations))
            except (DecodeError, MemoryError):
                results = None
            pickle.dump(results, responses)
            responses.flush()


if __name__ == "__main__":
    serve_requests()

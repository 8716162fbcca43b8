"""Defers SIGINT and SIGTERM until a checkpoint is written."""

import signal
import threading
from typing import Any, Self

_DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """A context that records SIGINT and SIGTERM, and raises the recorded signal on a normal exit.

    Signals that the process ignores stay ignored. Outside the main thread, no handler is installed.
    """

    def __init__(self) -> None:
        self.pending_signal = 0
        """The number of the recorded signal, or 0."""
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._record_signal)
                for signal_number in _DEFERRED_SIGNALS
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
            }
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if self.pending_signal and exception_type is None:
            signal.raise_signal(self.pending_signal)

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == self.pending_signal == signal.SIGINT:  # A second SIGINT is not deferred.
            raise KeyboardInterrupt
        self.pending_signal = signal_number

    def raise_signal(self, signal_number: int) -> None:
        """Deliver `signal_number` to its previous handler. If that handler returns, continue to defer signals."""
        self.pending_signal = signal_number
        self.__exit__(None)
        self.pending_signal = 0
        self.__enter__()

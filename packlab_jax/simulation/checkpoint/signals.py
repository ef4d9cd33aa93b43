"""Deferring Ctrl-C and SIGTERM until a checkpoint has been saved."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

# A second Ctrl-C within this time is ignored: a launcher may forward one that also came directly.
_DUPLICATE_SECONDS = 1.0
_SIGACTION_BYTES = 512  # more than any system's `struct sigaction`


class SignalDeferrer:
    """Records each signal, for its owner to `deliver_signal` later."""

    def __init__(self) -> None:
        self._pending_signals: set[int] = set()
        self._arrival_time = 0.0  # of the earliest pending signal
        self._original_handlers: dict[int, Any] = {}

    @property
    def pending_signal(self) -> int:
        """The next signal to deliver, or 0 for none.

        SIGTERM comes after SIGINT, so that a caller who catches `KeyboardInterrupt` still exits.
        """
        return min(self._pending_signals, default=0)

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer signals within this block, except a second Ctrl-C. Only the main thread can."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            stack.callback(self._deliver_pending_signals)  # even if the block raises
            for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
                handler = signal.getsignal(number)
                if handler in (signal.SIG_IGN, None):
                    continue
                self._original_handlers[number] = handler
                stack.enter_context(_preserve_native_handler(number))
                stack.callback(signal.signal, number, handler)
                signal.signal(number, self._record_signal)
            yield

    def deliver_signal(self, number: int) -> None:
        """Call the original handler of signal `number`, or exit as its default action would."""
        self._pending_signals.discard(number)
        handler = self._original_handlers.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, None)

    def _deliver_pending_signals(self) -> None:
        if self.pending_signal:
            try:
                self.deliver_signal(self.pending_signal)
            finally:
                self._deliver_pending_signals()

    def _record_signal(self, number: int, _frame: Any) -> None:
        if not self._pending_signals:
            self._arrival_time = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._arrival_time + _DUPLICATE_SECONDS:
            self.deliver_signal(number)
            return
        self._pending_signals.add(number)


@contextlib.contextmanager
def _preserve_native_handler(number: int) -> Iterator[None]:
    """Restore a handler that C code has set, as `jax.distributed` does; `signal` cannot see it."""
    if os.name != "posix":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    try:
        yield
    finally:
        sigaction(number, action, None)

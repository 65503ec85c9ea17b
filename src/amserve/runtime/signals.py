"""Deferral of signal exceptions in code that must not be interrupted: writes and gRPC calls."""

# The wrappers in `signal` would add 20% to the latency of a small write.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM)


class DeferredSignals:
    """Context manager that defers the first exception from a signal handler to the block's end.

    A second exception propagates immediately. Outside the main thread it has no effect.

    Args:
        on_signal: Called when an exception is deferred, to make the block finish early.
    """

    __slots__ = ("_deferred_error", "_handlers", "_on_signal")

    def __init__(self, on_signal: Callable[[], object] | None = None) -> None:
        self._on_signal = on_signal
        self._handlers: dict[int, Any] = {}
        self._deferred_error: BaseException | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _SIGNALS:
                if callable(handler := _signal.getsignal(signal_number)):
                    self._handlers[signal_number] = handler
                    _signal.signal(signal_number, self._handle_signal)

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for signal_number, handler in self._handlers.items():
            if _signal.getsignal(signal_number) == self._handle_signal:  # not replaced since
                _signal.signal(signal_number, handler)
        if self._deferred_error and error_type is not type(self._deferred_error):
            raise self._deferred_error

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        try:
            self._handlers[signal_number](signal_number, frame)
        except BaseException as error:
            if self._deferred_error:
                raise
            self._deferred_error = error
            if self._on_signal:
                self._on_signal()

"""A readers-writer lock whose uncontended read costs two set operations."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

# Ctrl-C can interrupt the last reader between deregistering and notifying, so the writer polls.
_POLL_SECONDS = 0.1


class ReadWriteLock:
    """`run_shared` holds the lock for reading, and a `with` block holds it for writing.

    A reader registers itself and then reads `has_writer`; a writer sets `has_writer` and then
    checks for readers. The GIL orders these steps, so at least one of them sees the other.

    Attributes:
        has_writer: Whether a writer holds the lock or is waiting for readers to leave.
    """

    def __init__(self) -> None:
        self.has_writer = False
        self._readers: set[object] = set()
        self._writer_lock = threading.Lock()
        self._reader_exits: SimpleQueue[None] = SimpleQueue()

    def run_shared[A, T](self, function: Callable[[A], T], argument: A) -> T:
        """Return `function(argument)`, called with the lock held for reading."""
        # Not a context manager: Ctrl-C at the call of `__exit__` would leak the token.
        token, readers = object(), self._readers
        try:
            readers.add(token)
            if self.has_writer:
                readers.discard(token)
                self._reader_exits.put(None)
                with self._writer_lock:
                    readers.add(token)
            return function(argument)
        finally:
            readers.discard(token)
            if self.has_writer:
                self._reader_exits.put(None)

    def acquire_shared(self, token: object, blocking: bool = True) -> bool:
        """Hold the lock for reading until `release_shared(token)`, which any thread may call.

        Args:
            token: Identifies this reader.
            blocking: Whether to wait for a writer.

        Returns:
            Whether the lock was acquired.
        """
        if not self._writer_lock.acquire(blocking):
            return False
        self._readers.add(token)
        self._writer_lock.release()
        return True

    def release_shared(self, token: object) -> None:
        """End the read of `token`, if there is one."""
        self._readers.discard(token)
        if self.has_writer:
            self._reader_exits.put(None)

    def __enter__(self) -> None:
        self._writer_lock.acquire()
        self.has_writer = True
        if not self._readers:
            return
        try:
            self._reader_exits = SimpleQueue()
            while self._readers:
                with suppress(Empty):
                    self._reader_exits.get(timeout=_POLL_SECONDS)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.has_writer = False
        self._writer_lock.release()

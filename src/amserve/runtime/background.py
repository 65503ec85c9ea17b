"""Overlapping a long read or copy with other work."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MIN_BACKGROUND_BYTES = 4 << 20  # less takes about as long as starting a thread and waiting for it


@contextmanager
def run_in_background(task: Callable[[], object], byte_count: int) -> Iterator[None]:
    """Run `task`, which processes `byte_count` bytes, before or during the block.

    The block ends only when `task` has. An error of `task` replaces one of the block.
    """
    if byte_count < _MIN_BACKGROUND_BYTES:
        task()
        yield
        return
    with ThreadPoolExecutor(1, "amserve-load") as executor:
        future = executor.submit(task)
        try:
            yield
        finally:
            future.result()

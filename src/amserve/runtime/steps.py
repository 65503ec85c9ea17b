"""Computations that run a few short steps at a time, so that many writes can share their cost."""

from collections.abc import Generator, Iterator

# Yields between steps, and returns the result.
type Steps[Result] = Generator[None, None, Result]


def slice_blocks(count: int, block_size: int) -> Iterator[slice]:
    """Yield the slices of at most `block_size` items that cover `count` items."""
    return (slice(start, min(start + block_size, count)) for start in range(0, count, block_size))


def run_steps[Result](steps: Steps[Result]) -> Result:
    """Run all remaining `steps`, and return their result."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result

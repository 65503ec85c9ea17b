"""Arrays that pass between a channel and a file without being held in memory whole."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Large enough to amortize a system call, and small enough to copy in a millisecond with the GIL.
CHUNK_BYTES = 4 << 20


class ChunkedArray:
    """A read-only array that is produced in chunks. `np.asarray` materializes it.

    Args:
        dtype: The element type.
        shape: The shape, with at least one dimension.
        iter_chunks: Yields arrays of consecutive whole rows, each of about `CHUNK_BYTES`. It may
            be called repeatedly and from any thread, and must always yield the same data.
    """

    def __init__(
        self,
        dtype: DTypeLike,
        shape: tuple[int, ...],
        iter_chunks: Callable[[], Iterable[NDArray[Any]]],
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = shape
        self.ndim = len(shape)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.iter_chunks = iter_chunks

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array, start = np.empty(self.shape, dtype or self.dtype), 0
        for chunk in self.iter_chunks():
            array[start : start + len(chunk)] = chunk
            start += len(chunk)
        return array

    def as_array(self) -> NDArray[Any]:
        """Return this object, typed so that it can be an item of `Arrays`."""
        return cast("NDArray[Any]", self)


def iter_chunks(array: NDArray[Any] | ChunkedArray) -> Iterable[NDArray[Any]]:
    """Return the chunks of a `ChunkedArray`, or an ordinary array as its only chunk."""
    return array.iter_chunks() if isinstance(array, ChunkedArray) else (array,)

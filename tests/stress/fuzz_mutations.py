"""Structure-aware mutations. An archive is mutated after decoding, so its checksum stays valid."""

import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.storage.archive import ArrayArchive

_INTEGERS = (0, 1, -1, 2, 3, 7, 15, 16, 17, 63, 64, 65, 255, 257, 4096, 1 << 16, 1 << 20)
_INTEGERS += ((1 << 31) - 2, 1 << 31, -(1 << 31), 1 << 32, (1 << 63) - 1, -(1 << 63))
_FLOATS = (0.5, -0.5, 1e-45, 1e-20, 1e9, 9e14, -1e29, 3e38, 1e99, 1e300)
_NUMBERS = (*_INTEGERS, *_FLOATS, np.nan, np.inf, -np.inf)
_JSON_VALUES = (*_INTEGERS, *_FLOATS, None, True, False, "", "a", "x" * 5000, 1 << 300, [], {}, [0])
_DTYPES = ("u1", "i1", "<u2", "<i4", "<i8", "<f2", "<f4", "<f8", "?")
_SPAN_LENGTHS = (1, 1, 1, 0, 4)


class DataProvider:
    """Decodes the fuzzer input `data` into choices. Reads past its end return zero."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def draw_int(self, bound: int) -> int:
        """Return an integer in [0, `bound`), or 0 if `bound` is 0."""
        start = self._offset
        self._offset += 1 if bound <= 256 else 3
        return int.from_bytes(self._data[start : self._offset], "little") % max(bound, 1)

    def draw_item[T](self, items: Sequence[T]) -> T:
        return items[self.draw_int(len(items))]


def mutate_archive(archive: ArrayArchive, provider: DataProvider) -> ArrayArchive:
    """Return a copy of `archive` with one to three mutations of its arrays or JSON document."""
    document, arrays = json.loads(archive.document), dict(archive.arrays)
    for _ in range(1 + provider.draw_int(3)):
        if provider.draw_int(3) and arrays:
            name = provider.draw_item(sorted(arrays))
            if provider.draw_int(16):
                arrays[name] = _mutate_array(arrays[name], provider)
            else:
                del arrays[name]
        else:
            _mutate_document(document, provider)
    return ArrayArchive(json.dumps(document).encode(), {n: a.copy() for n, a in arrays.items()})


def mutate_bytes(data: bytes, provider: DataProvider, max_offset: int) -> bytes:
    """Return `data` with one to three replacements, insertions or deletions before `max_offset`."""
    mutated = bytearray(data)
    for _ in range(1 + provider.draw_int(3)):
        offset = provider.draw_int(min(len(mutated), max_offset))
        replacement = bytes([provider.draw_int(256)] * provider.draw_item(_SPAN_LENGTHS))
        mutated[offset : offset + provider.draw_item(_SPAN_LENGTHS)] = replacement
    return bytes(mutated)


@np.errstate(all="ignore")
def _mutate_array(array: NDArray[Any], provider: DataProvider) -> NDArray[Any]:
    mutation = provider.draw_int(12)
    if mutation == 0:
        return array.astype(provider.draw_item(_DTYPES))
    if mutation == 1:
        return provider.draw_item((array.reshape(-1), array[None], array.T))
    if mutation <= 3 and array.ndim:
        shape, axis = list(array.shape), provider.draw_int(array.ndim)
        shape[axis] = provider.draw_item((0, 1, max(shape[axis] - 1, 0), shape[axis] + 1))
        return np.resize(array, shape)
    flat = array.flatten()
    start, value = provider.draw_int(len(flat)), np.array(provider.draw_item(_NUMBERS))
    if mutation == 4:
        flat = (flat * value).astype(array.dtype)
    elif mutation == 5 and len(flat):
        flat[start] = flat[provider.draw_int(len(flat))]
    else:
        stop = start + provider.draw_item((1, 1, 2, 80, len(flat)))
        flat[start:stop] = value.astype(flat.dtype)
    return flat.reshape(array.shape)


def _mutate_document(document: dict[str, Any], provider: DataProvider) -> None:
    locations = list(_walk_json(document))
    container, key = provider.draw_item(locations)
    mutation = provider.draw_int(8)
    if mutation == 0:
        del container[key]
    elif mutation == 1:
        source, source_key = provider.draw_item(locations)
        container[key] = copy.deepcopy(source[source_key])
    elif mutation == 2 and isinstance(container, list):
        container.append(container[key])
    elif mutation == 3 and type(container[key]) is int:
        container[key] += provider.draw_item((-1, 1))
    else:
        container[key] = copy.deepcopy(provider.draw_item(_JSON_VALUES))


def _walk_json(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) for every dict item and the first three items of every list."""
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 3)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _walk_json(node[key])

"""Posting lists of ascending row indices that grow in place in one arena.

All arrays are C-contiguous uint32:

- `arena`, (arena_size,): the row indices of all lists.
- `spans`, (list_count, 2): each list's (start, stop) in the arena, as readers see it.
- `extents`, (list_count, 3): each list's (start, stop, limit), as the writer sees it. The writer
  modifies only parts of the arena outside every span, so it runs concurrently with readers.
- `codes`, (new_row_count, code_size): each new row's list ids. An id ≥ list_count is padding.
- `row_map`, int32: one more than the new index of each old row. A row is dropped if that is 0, or
  if it is past the end.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memmove, memset

from amserve.kernels.shorts cimport prefetch
from amserve.kernels.sparse_keys cimport TOMBSTONE, Entry

cnp.import_array()

cdef struct Extent:
    uint32_t start, stop, limit

cdef enum:
    PREFETCH_DISTANCE = 32  # in list ids
    READ_PADDING = 32  # readers copy whole vectors, which may pass the end of a list
    MIN_PURGE_SIZE = 128  # a list of this length drops its tombstones when it is relocated


cdef inline uint32_t* get_word_pointer(cnp.ndarray array) noexcept:
    return NULL if array is None else <uint32_t*>array.data


def count_codes(cnp.ndarray extents, cnp.ndarray codes):
    """Add the number of rows that `codes` has for each unallocated list to its `limit`."""
    cdef Extent* lists = <Extent*>extents.data
    cdef const uint32_t* list_ids = get_word_pointer(codes)
    cdef Py_ssize_t list_id, list_count = extents.shape[0], id_count = codes.size
    with nogil:
        for list_id in list_ids[:id_count]:
            if list_id < list_count:
                lists[list_id].limit += 1


cdef inline Py_ssize_t copy_list(
    uint32_t* out, const uint32_t* arena, const uint32_t* span, const int32_t* row_map,
    Py_ssize_t map_size,
) noexcept nogil:
    """Write the mapped rows of `span` to `out`, which needs one spare word, and count them."""
    cdef Py_ssize_t length = 0
    cdef uint32_t row
    for row in arena[span[0]:span[1]]:
        if row < map_size:
            out[length] = row_map[row] - 1
            length += row_map[row] > 0
    return length


cdef inline Py_ssize_t get_limit(Py_ssize_t start, Py_ssize_t length) noexcept nogil:
    """Return the limit of a new list at `start`, with 25% more capacity than `length`."""
    return start + length + length // 4 + 2


def allocate_lists(
    cnp.ndarray extents, cnp.ndarray arena, Py_ssize_t used, cnp.ndarray old_spans=None,
    cnp.ndarray old_arena=None, cnp.ndarray row_map=None,
):
    """Copy the old lists into `arena` from `used` on, with capacity for the counted codes.

    `extents` and `old_spans` may be ranges of lists that start at the same id. Returns the new
    `used`.
    """
    cdef Extent* lists = <Extent*>extents.data
    cdef uint32_t* rows = get_word_pointer(arena)
    cdef const uint32_t* old_bounds = get_word_pointer(old_spans)
    cdef const uint32_t* old_rows = get_word_pointer(old_arena)
    cdef const int32_t* new_rows = <int32_t*>get_word_pointer(row_map)
    cdef Py_ssize_t i, length, list_count = extents.shape[0]
    cdef Py_ssize_t old_list_count = 0 if old_spans is None else old_spans.shape[0]
    cdef Py_ssize_t map_size = 0 if row_map is None else row_map.shape[0]
    with nogil:
        for i in range(list_count):
            length = 0
            if i < old_list_count:
                length = copy_list(rows + used, old_rows, old_bounds + 2 * i, new_rows, map_size)
            lists[i].start, lists[i].stop = used, used + length
            # Otherwise the first rows, which scatter over all lists, would fault in every page.
            memset(rows + used + length, 0, lists[i].limit * sizeof(uint32_t))
            used = lists[i].limit = get_limit(used, length + lists[i].limit)
    return used


def pack_lists(
    cnp.ndarray spans, cnp.ndarray arena, cnp.ndarray row_map, cnp.ndarray lengths,
    cnp.ndarray packed_rows,
):
    """Concatenate the mapped lists of `spans` in `packed_rows`, and write their `lengths`.

    `packed_rows` must be zeroed and have one spare word. Its unused words remain zero.
    """
    cdef const uint32_t* bounds = get_word_pointer(spans)
    cdef const uint32_t* rows = get_word_pointer(arena)
    cdef const int32_t* new_rows = <int32_t*>row_map.data
    cdef uint32_t* counts = get_word_pointer(lengths)
    cdef uint32_t* out = get_word_pointer(packed_rows)
    cdef Py_ssize_t i, list_count = spans.shape[0], map_size = row_map.shape[0]
    with nogil:
        for i in range(list_count):
            counts[i] = copy_list(out, rows, bounds + 2 * i, new_rows, map_size)
            out += counts[i]
        out[0] = 0


def unpack_lists(
    cnp.ndarray extents, cnp.ndarray arena, cnp.ndarray lengths, cnp.ndarray list_counts,
    uint8_t max_list_count,
):
    """Allocate the first lists from untrusted output of `pack_lists` at the start of `arena`.

    The lists of these `lengths` must fit in `arena`. `list_counts` is a zeroed uint8 for each row.
    Returns the number of arena words in use, or −1 unless the rows of every list ascend and exist,
    and no row is in more than `max_list_count` lists.
    """
    cdef Extent* lists = <Extent*>extents.data
    cdef uint32_t* rows = get_word_pointer(arena)
    cdef const uint32_t* counts = get_word_pointer(lengths)
    cdef const uint32_t* source = rows
    cdef uint8_t* memberships = <uint8_t*>list_counts.data
    cdef Py_ssize_t i, row, previous_row, used = 0
    cdef Py_ssize_t list_count = lengths.shape[0], row_count = list_counts.shape[0]
    with nogil:
        for i in range(list_count):
            previous_row = -1
            for row in source[:counts[i]]:
                if not previous_row < row < row_count or memberships[row] == max_list_count:
                    with gil:
                        return -1
                memberships[row] += 1
                previous_row = row
            source += counts[i]
            lists[i] = Extent(used, used + counts[i], get_limit(used, counts[i]))
            used = lists[i].limit
        for i in reversed(range(list_count)):  # every list moves up
            source -= counts[i]
            memmove(rows + lists[i].start, source, counts[i] * sizeof(uint32_t))
    return used


def append_rows(
    cnp.ndarray extents, cnp.ndarray arena, Py_ssize_t used, cnp.ndarray codes,
    Py_ssize_t first_row, cnp.ndarray entries,
):
    """Append row first_row + i to the lists codes[i], relocating each full list to offset `used`.

    `entries` holds an `Entry` for each row. Returns the new `used`, or −1 if the arena is full.
    """
    cdef Extent* lists = <Extent*>extents.data
    cdef Extent* extent
    cdef uint32_t* rows = get_word_pointer(arena)
    cdef const uint32_t* list_ids = get_word_pointer(codes)
    cdef const Entry* records = <Entry*>entries.data
    cdef Py_ssize_t i, offset, length, new_start, row = first_row, column = 0
    cdef Py_ssize_t list_count = extents.shape[0], capacity = arena.shape[0] - READ_PADDING
    cdef Py_ssize_t code_size = codes.shape[1], id_count = codes.size
    with nogil:
        for i in range(-2 * PREFETCH_DISTANCE, id_count):
            offset = i + 2 * PREFETCH_DISTANCE
            if offset < id_count and list_ids[offset] < list_count:
                prefetch(lists + list_ids[offset])
            offset = i + PREFETCH_DISTANCE
            if 0 <= offset < id_count and list_ids[offset] < list_count:
                prefetch(rows + lists[list_ids[offset]].stop)
            if i < 0:
                continue
            if list_ids[i] < list_count:
                extent = lists + list_ids[i]
                if extent.stop == extent.limit:
                    length, new_start = extent.stop - extent.start, used
                    if used + length + length // 2 + 4 > capacity:
                        used = -1
                        break
                    for offset in range(extent.start, extent.stop):
                        rows[used] = rows[offset]
                        used += length < MIN_PURGE_SIZE or records[rows[offset]].scope != TOMBSTONE
                    extent.start, extent.stop = new_start, used
                    used = extent.limit = used + (used - new_start) // 2 + 4
                rows[extent.stop] = row
                extent.stop += 1
            column += 1
            if column == code_size:
                row, column = row + 1, 0
    return used


def publish_spans(cnp.ndarray extents, cnp.ndarray spans, cnp.ndarray codes):
    """Copy (start, stop) of each list in `codes` from `extents` to `spans`."""
    cdef const Extent* lists = <Extent*>extents.data
    cdef uint32_t* bounds = get_word_pointer(spans)
    cdef const uint32_t* list_ids = get_word_pointer(codes)
    cdef Py_ssize_t list_id, list_count = extents.shape[0]
    for list_id in list_ids[:codes.size]:
        if list_id < list_count:
            bounds[2 * list_id], bounds[2 * list_id + 1] = lists[list_id].start, lists[list_id].stop


def revert_extents(cnp.ndarray extents, cnp.ndarray spans, cnp.ndarray codes):
    """Undo `append_rows` for `codes` that were not published."""
    cdef Extent* lists = <Extent*>extents.data
    cdef const uint32_t* bounds = get_word_pointer(spans)
    cdef const uint32_t* list_ids = get_word_pointer(codes)
    cdef Py_ssize_t list_id, list_count = extents.shape[0]
    for list_id in list_ids[:codes.size]:
        if list_id < list_count:
            if lists[list_id].start != bounds[2 * list_id]:  # relocation lost its limit
                lists[list_id].limit = bounds[2 * list_id + 1]
            lists[list_id].start, lists[list_id].stop = bounds[2 * list_id], bounds[2 * list_id + 1]

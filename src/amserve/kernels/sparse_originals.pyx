"""Random-access storage of float32 rows, on the heap or in a file. Callers serialise all calls."""

cimport numpy as cnp
from cpython cimport array
from libc.errno cimport EINTR, EIO, errno
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy
from posix.fcntl cimport O_CLOEXEC, O_RDWR, open
from posix.unistd cimport close, pread, pwrite

from amserve.kernels.arrays cimport allocate_matrix, get_index_pointer

import os

cnp.import_array()

cdef enum:
    MAX_SEGMENTS = 32  # covers every int32 row index
    FIRST_SEGMENT_ROWS = 8


cdef inline Py_ssize_t get_first_row(Py_ssize_t segment) noexcept nogil:
    return (<Py_ssize_t>FIRST_SEGMENT_ROWS << segment) - FIRST_SEGMENT_ROWS


def choose_locations(
    array.array free_locations, Py_ssize_t reused_count, Py_ssize_t row_count, int64_t first_new
):
    """Return `row_count` locations: the last `reused_count` free ones, then `first_new` on."""
    cdef cnp.npy_intp i, length = row_count
    cdef cnp.ndarray locations = cnp.PyArray_EMPTY(1, &length, cnp.NPY_INT64, 0)
    cdef int64_t* out = get_index_pointer(locations)
    cdef Py_ssize_t first_reused = len(free_locations) - reused_count
    for i in range(reused_count):
        out[i] = free_locations.data.as_ints[first_reused + i]
    for i in range(reused_count, row_count):
        out[i] = first_new + i - reused_count
    return locations


def assign_locations(
    cnp.ndarray location_by_slot, array.array free_locations, cnp.ndarray removed_slots,
    cnp.ndarray slots, cnp.ndarray locations,
):
    """Free the int32 location_by_slot[removed_slots], then set those of `slots` to `locations`."""
    cdef int32_t* by_slot = <int32_t*>location_by_slot.data
    cdef Py_ssize_t i
    for i in range(removed_slots.shape[0]):
        free_locations.append(by_slot[get_index_pointer(removed_slots)[i]])
    for i in range(slots.shape[0]):
        by_slot[get_index_pointer(slots)[i]] = get_index_pointer(locations)[i]


cdef class RowBuffer:
    """Rows of length `dim` on the heap. Row indices are int64 arrays of shape (n,).

    Each segment is twice as large as the previous one, so growing copies nothing.
    `allocate(shape, dtype)` returns an array whose pages become resident on first write.
    """

    cdef object allocate
    cdef list segments
    cdef char* segment_data[MAX_SEGMENTS]
    cdef Py_ssize_t dim, segment_count
    cdef Py_ssize_t row_count  # rows that may be resident
    cdef readonly Py_ssize_t heap_row_bytes

    def __init__(self, Py_ssize_t dim, allocate):
        self.dim, self.allocate, self.heap_row_bytes = dim, allocate, 4 * dim
        self.segments = []

    def write_rows(self, cnp.ndarray indices, cnp.ndarray rows, Py_ssize_t row_count):
        """Grow to `row_count` rows, and store `rows` (n, dim) at `indices`."""
        while row_count > get_first_row(self.segment_count):
            self.allocate_segment(self.segment_count, 0)
        self.row_count = max(self.row_count, row_count)
        self.transfer_rows(indices, rows, True)

    def read_rows(self, cnp.ndarray indices):
        """Return the (n, dim) rows at `indices`."""
        cdef cnp.ndarray rows = allocate_matrix(indices.shape[0], self.dim, cnp.NPY_FLOAT32)
        self.transfer_rows(indices, rows, False)
        return rows

    def truncate_rows(self, Py_ssize_t row_count):
        """Discard every row from `row_count` on."""
        cdef Py_ssize_t segment = self.segment_count - 1
        if 2 * row_count < self.row_count:
            while row_count < get_first_row(segment):
                segment -= 1
            self.allocate_segment(segment, row_count - get_first_row(segment))
            self.row_count = row_count

    cdef allocate_segment(self, Py_ssize_t segment, Py_ssize_t kept_count):
        """Make `segment` the last one, in new memory that keeps its first `kept_count` rows."""
        cdef Py_ssize_t capacity = <Py_ssize_t>FIRST_SEGMENT_ROWS << segment
        cdef cnp.ndarray buffer = self.allocate((capacity, self.heap_row_bytes), "u1")
        cdef char* data = buffer.data
        if kept_count:
            with nogil:
                memcpy(data, self.segment_data[segment], kept_count * self.heap_row_bytes)
        self.segments[segment:] = [buffer]
        self.segment_data[segment], self.segment_count = data, segment + 1

    cdef inline char* get_row(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t segment = self.segment_count - 1
        while row < get_first_row(segment):
            segment -= 1
        return self.segment_data[segment] + (row - get_first_row(segment)) * self.heap_row_bytes

    cdef transfer_rows(self, cnp.ndarray indices, cnp.ndarray rows, bint is_write):
        cdef const int64_t* index_data = get_index_pointer(indices)
        cdef Py_ssize_t count = indices.shape[0]
        cdef char* row_data = rows.data
        if count == 1:  # much faster than reacquiring a contended GIL
            self.copy_rows(index_data, row_data, count, is_write)
            return
        with nogil:
            self.copy_rows(index_data, row_data, count, is_write)

    cdef void copy_rows(
        self, const int64_t* indices, char* rows, Py_ssize_t count, bint is_write
    ) noexcept nogil:
        cdef Py_ssize_t i, size = self.heap_row_bytes
        for i in range(count):
            if is_write:
                memcpy(self.get_row(indices[i]), rows + i * size, size)
            else:
                memcpy(rows + i * size, self.get_row(indices[i]), size)


cdef class RowFile(RowBuffer):
    """Rows in the existing file `path`, with a checksum of each on the heap.

    The file is open only during a call, so it holds no descriptor. It is not mapped, so a full or
    failing disk raises OSError instead of SIGBUS. It is never synced, so only the checksums reveal
    a failed writeback.
    """

    cdef bytes path

    def __init__(self, Py_ssize_t dim, allocate, bytes path):
        super().__init__(dim, allocate)
        self.heap_row_bytes, self.path = sizeof(uint32_t), path

    def truncate_rows(self, Py_ssize_t row_count):
        os.truncate(self.path, 4 * self.dim * row_count)
        super().truncate_rows(row_count)

    cdef transfer_rows(self, cnp.ndarray indices, cnp.ndarray rows, bint is_write):
        cdef const int64_t* index_data = get_index_pointer(indices)
        cdef uint32_t* words = <uint32_t*>rows.data
        cdef const char* path = self.path
        cdef Py_ssize_t i, start = 0, stop, count = indices.shape[0], dim = self.dim
        cdef int descriptor, error
        cdef uint32_t checksum
        with nogil:
            descriptor = open(path, O_RDWR | O_CLOEXEC)
            error = errno if descriptor < 0 else 0
            while start < count and not error:
                stop = start + 1  # consecutive indices share a system call
                while stop < count and index_data[stop] == index_data[stop - 1] + 1:
                    stop += 1
                error = transfer_bytes(
                    descriptor, <char*>(words + start * dim), 4 * dim * (stop - start),
                    4 * dim * index_data[start], is_write,
                )
                start = stop
            if descriptor >= 0:
                close(descriptor)
            for i in range(0 if error else count):
                checksum = compute_checksum(words + i * dim, dim)
                if is_write:
                    (<uint32_t*>self.get_row(index_data[i]))[0] = checksum
                elif (<uint32_t*>self.get_row(index_data[i]))[0] != checksum:
                    error = EIO
        if error:
            raise OSError(error, os.strerror(error))


cdef int transfer_bytes(
    int descriptor, char* data, Py_ssize_t size, int64_t offset, bint is_write
) noexcept nogil:
    """Write or read data[:size] at `offset`. Return 0 or an errno."""
    cdef Py_ssize_t count
    while size:
        if is_write:
            count = pwrite(descriptor, data, size, offset)
        else:
            count = pread(descriptor, data, size, offset)
        if count > 0:
            data, size, offset = data + count, size - count, offset + count
        elif count == 0 or errno != EINTR:
            return errno if count else EIO
    return 0


cdef inline uint32_t compute_checksum(const uint32_t* words, Py_ssize_t length) noexcept nogil:
    """Return a sum with odd weights, which detects every change of one word."""
    cdef uint32_t total = 0, i
    for i in range(<uint32_t>length):
        total += (words[i] ^ (words[i] >> 16)) * (2 * i + 1)
    return total

"""Expansion of a Roaring bitmap to a plain bit array, which a search tests in one instruction.

The input has the portable format of https://github.com/RoaringBitmap/RoaringFormatSpec. Its dense
containers are already bit arrays, so the expansion copies them without visiting their members.
"""

cimport numpy as cnp
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

cnp.import_array()

cdef enum:
    COOKIE_WITH_RUNS = 12347
    MIN_CONTAINERS_WITH_OFFSETS = 4  # if there are runs; otherwise offsets are always present
    MAX_ARRAY_CARDINALITY = 4096
    CONTAINER_BYTES = 8192


cdef inline Py_ssize_t read_uint16(const uint8_t* data, Py_ssize_t index) noexcept:
    return data[2 * index] | data[2 * index + 1] << 8


cdef inline void set_run(uint8_t* bits, Py_ssize_t first, Py_ssize_t last) noexcept:
    cdef uint8_t head = 0xFF << (first & 7), tail = 0xFF >> (7 - (last & 7))
    if first >> 3 == last >> 3:
        bits[first >> 3] |= head & tail
    else:
        bits[first >> 3] |= head
        memset(bits + (first >> 3) + 1, 0xFF, (last >> 3) - (first >> 3) - 1)
        bits[last >> 3] |= tail


def expand_bitmap(bytes serialized, Py_ssize_t bit_count):
    """Return a uint8 array in which bit `n % 8` of byte `n // 8` is set for each member n.

    Args:
        serialized: The output of `BitMap.serialize`, which is trusted.
        bit_count: Exclusive upper bound on the members. It is rounded up to a multiple of 64.
    """
    cdef cnp.npy_intp byte_count = (bit_count + 63) // 64 * 8
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(1, &byte_count, cnp.NPY_UINT8, 0)
    cdef const uint8_t* data = serialized
    cdef const uint8_t* run_flags = data + 4
    cdef const uint8_t* headers = data + 8
    cdef uint8_t* bits
    cdef bint has_runs = read_uint16(data, 0) == COOKIE_WITH_RUNS
    cdef Py_ssize_t container_count = read_uint16(data, 2), container, offset, count, i, member
    if has_runs:
        container_count = read_uint16(data, 1) + 1
        headers = run_flags + (container_count + 7) // 8
    data = headers + 4 * container_count
    if not has_runs or container_count >= MIN_CONTAINERS_WITH_OFFSETS:
        data += 4 * container_count

    for container in range(container_count):
        offset = read_uint16(headers, 2 * container) * CONTAINER_BYTES
        count = read_uint16(headers, 2 * container + 1) + 1
        bits = <uint8_t*>cnp.PyArray_DATA(result) + offset
        if has_runs and run_flags[container >> 3] >> (container & 7) & 1:
            count = read_uint16(data, 0)
            for i in range(count):
                member = read_uint16(data, 2 * i + 1)
                set_run(bits, member, member + read_uint16(data, 2 * i + 2))
            data += 2 + 4 * count
        elif count > MAX_ARRAY_CARDINALITY:
            memcpy(bits, data, min(<Py_ssize_t>CONTAINER_BYTES, byte_count - offset))
            data += CONTAINER_BYTES
        else:
            for i in range(count):
                member = read_uint16(data, i)
                bits[member >> 3] |= 1 << (member & 7)
            data += 2 * count
    return result

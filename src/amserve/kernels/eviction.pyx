"""The order in which entries are evicted, as linked lists: one for the channel and one per scope.

No method releases the GIL or calls Python code, so concurrent readers may call `touch`.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t

from amserve.kernels.arrays cimport get_index_pointer

cnp.import_array()


# Links hold a slot plus 1, so that zeroed memory is an empty list.
cdef struct Node:
    int32_t[2] older, newer  # in the channel's list, and in the scope's
    int32_t scope, size


cdef struct Queue:
    int32_t oldest, newest
    int64_t count, size


cdef cnp.ndarray grow_buffer(cnp.ndarray buffer, Py_ssize_t byte_count):
    if byte_count <= buffer.shape[0]:
        return buffer
    grown = np.zeros(byte_count + byte_count // 4, np.uint8)
    grown[: buffer.shape[0]] = buffer
    return grown


@cython.final
cdef class EvictionOrder:
    """Slots with their sizes in bytes, next victim first. A `scope` is a code, or -1 for all."""

    cdef cnp.ndarray node_buffer, queue_buffer
    cdef Node* nodes  # by slot plus 1
    cdef Queue* queues  # by scope plus 1

    def __init__(self):
        self.node_buffer = self.queue_buffer = np.zeros(0, np.uint8)
        self.reserve(0, 0)

    @property
    def nbytes(self):
        return self.node_buffer.shape[0] + self.queue_buffer.shape[0]

    cdef int reserve(self, Py_ssize_t slot, Py_ssize_t scope) except -1:
        self.node_buffer = grow_buffer(self.node_buffer, (slot + 2) * sizeof(Node))
        self.nodes = <Node*>self.node_buffer.data
        self.queue_buffer = grow_buffer(self.queue_buffer, (scope + 2) * sizeof(Queue))
        self.queues = <Queue*>self.queue_buffer.data
        return 0

    cdef Queue get_queue(self, Py_ssize_t scope) noexcept:
        if (scope + 2) * <Py_ssize_t>sizeof(Queue) > self.queue_buffer.shape[0]:
            return Queue(0, 0, 0, 0)
        return self.queues[scope + 1]

    cdef void link(self, int32_t index) noexcept:
        cdef Node* node = self.nodes + index
        cdef Queue* queue
        cdef int level
        for level in range(2):
            queue = self.queues + level * (node.scope + 1)
            node.older[level], node.newer[level] = queue.newest, 0
            if queue.newest:
                self.nodes[queue.newest].newer[level] = index
            else:
                queue.oldest = index
            queue.newest = index
            queue.count += 1
            queue.size += node.size

    cdef void unlink(self, int32_t index) noexcept:
        cdef Node* node = self.nodes + index
        cdef Queue* queue
        cdef int level
        for level in range(2):
            queue = self.queues + level * (node.scope + 1)
            if node.older[level]:
                self.nodes[node.older[level]].newer[level] = node.newer[level]
            else:
                queue.oldest = node.newer[level]
            if node.newer[level]:
                self.nodes[node.newer[level]].older[level] = node.older[level]
            else:
                queue.newest = node.older[level]
            queue.count -= 1
            queue.size -= node.size

    def add(self, list slots, list scopes, list sizes):
        """Append absent slots, in order. Must not overlap any other call."""
        cdef Py_ssize_t i, slot
        if slots:
            self.reserve(max(slots), max(scopes))
        for i, slot in enumerate(slots):
            self.nodes[slot + 1].scope, self.nodes[slot + 1].size = scopes[i], sizes[i]
            self.link(slot + 1)

    def remove(self, list slots):
        """Remove slots that are present."""
        cdef Py_ssize_t slot
        for slot in slots:
            self.unlink(slot + 1)

    def set_sizes(self, list slots, list sizes):
        """Change the sizes of slots that are present, and keep their order."""
        cdef Py_ssize_t i, slot, delta
        for i, slot in enumerate(slots):
            delta = sizes[i] - self.nodes[slot + 1].size
            self.nodes[slot + 1].size += delta
            self.queues[0].size += delta
            self.queues[self.nodes[slot + 1].scope + 1].size += delta

    def touch(self, cnp.ndarray slots, cnp.ndarray mask):
        """Move the int64 `slots`, which are present wherever the boolean `mask` is set, last."""
        cdef const int64_t* slot_data = get_index_pointer(slots)
        cdef const uint8_t* is_set = <uint8_t*>cnp.PyArray_DATA(mask)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(slots)):
            if is_set[i]:
                self.unlink(slot_data[i] + 1)
                self.link(slot_data[i] + 1)

    def measure(self, Py_ssize_t scope, set excluded):
        """Return the count and the total size of the slots of `scope` that are not `excluded`."""
        cdef Queue queue = self.get_queue(scope)
        cdef Py_ssize_t slot
        for slot in excluded:
            if scope < 0 or self.nodes[slot + 1].scope == scope:
                queue.count -= 1
                queue.size -= self.nodes[slot + 1].size
        return queue.count, queue.size

    def list_victims(
        self, Py_ssize_t scope, int64_t count, int64_t size, int64_t overhead, set excluded
    ):
        """Return the first slots of `scope` that are not `excluded`, as far as there are any.

        They are at least `count`, and their sizes, each plus `overhead`, sum to at least `size`.
        """
        cdef list slots = []
        cdef int32_t index = self.get_queue(scope).oldest
        while index and (len(slots) < count or size > 0):
            if index - 1 not in excluded:
                slots.append(index - 1)
                size -= self.nodes[index].size + overhead
            index = self.nodes[index].newer[scope >= 0]
        return slots

# Index structures over entry slots: hash chains, an expiry tree and a free-index allocator.

cdef enum:
    SLOTS_PER_LEAF = 16  # of `ExpiryTree`


cdef struct Link:
    int32_t older, newer  # adjacent slots in the list, or -1


@cython.final
cdef class SlotHashTable:
    """A hash table whose buckets are intrusive doubly linked lists of slots, newest first.

    Args:
        slot_count: Number of slots.
        max_buckets: Upper bound on the number of buckets, which is a power of two.
    """

    cdef cnp.ndarray link_array, head_array
    cdef Link* links
    cdef int32_t* heads
    cdef int bucket_bits

    def __init__(self, Py_ssize_t slot_count, max_buckets):
        self.bucket_bits = max(max_buckets.bit_length() - 1, 0)
        self.link_array = np.empty(slot_count * sizeof(Link), np.uint8)
        self.head_array = np.full(1 << self.bucket_bits, -1, np.int32)
        self.links, self.heads = <Link*>self.link_array.data, <int32_t*>self.head_array.data

    cdef inline int32_t* get_head(self, int64_t digest) noexcept nogil:
        """Return a pointer to the newest slot, or -1, in the bucket of `digest`."""
        return self.heads + ((<uint64_t>digest * GOLDEN_RATIO) >> 32 >> (32 - self.bucket_bits))

    cdef inline void add_slot(self, int32_t slot, int64_t digest) noexcept nogil:
        """Insert `slot`, which must be in no list, at the head of the bucket of `digest`."""
        cdef int32_t* head = self.get_head(digest)
        self.links[slot] = Link(head[0], -1)
        if head[0] >= 0:
            self.links[head[0]].newer = slot
        head[0] = slot

    cdef inline void remove_slot(self, int32_t slot, int64_t digest) noexcept nogil:
        """Unlink `slot`, which must have been added with `digest`."""
        cdef Link link = self.links[slot]
        if link.older >= 0:
            self.links[link.older].newer = link.newer
        if link.newer >= 0:
            self.links[link.newer].older = link.older
        else:
            self.get_head(digest)[0] = link.older


@cython.final
cdef class ExpiryTree:
    """Expiry times in seconds of `slot_count` slots, under a segment tree of their minima."""

    cdef cnp.ndarray time_array, node_array
    cdef double* times
    cdef double* nodes  # heap order: the root is at index 1, and the leaves are last
    cdef Py_ssize_t leaf_count

    def __init__(self, slot_count):
        self.leaf_count = 1 << (slot_count // SLOTS_PER_LEAF).bit_length()
        self.time_array = np.full(slot_count + SLOTS_PER_LEAF, np.inf)
        self.node_array = np.full(2 * self.leaf_count, np.inf)
        self.times = get_double_pointer(self.time_array)
        self.nodes = get_double_pointer(self.node_array)

    cdef void set_time(self, Py_ssize_t slot, double time) noexcept nogil:
        """Set the expiry `time` of `slot`; infinity means never."""
        cdef Py_ssize_t i, first_slot = slot - slot % SLOTS_PER_LEAF
        cdef Py_ssize_t node = self.leaf_count + slot // SLOTS_PER_LEAF
        if self.times[slot] == time:
            return
        self.times[slot] = time
        for i in range(first_slot, first_slot + SLOTS_PER_LEAF):
            time = min(time, self.times[i])
        while node and self.nodes[node] != time:
            self.nodes[node] = time
            time = min(time, self.nodes[node ^ 1])
            node >>= 1

    cdef Py_ssize_t find_expired(self, Py_ssize_t slot, double now) noexcept nogil:
        """Return the lowest slot ≥ `slot` whose expiry time is at most `now`, or -1."""
        cdef Py_ssize_t node = self.leaf_count + slot // SLOTS_PER_LEAF, first_slot
        while node < 2 * self.leaf_count:
            if self.nodes[node] <= now:
                while node < self.leaf_count:
                    node = 2 * node + (self.nodes[2 * node] > now)
                first_slot = (node - self.leaf_count) * SLOTS_PER_LEAF
                for slot in range(max(slot, first_slot), first_slot + SLOTS_PER_LEAF):
                    if self.times[slot] <= now:
                        return slot
            while node & 1:
                node >>= 1
            if not node:
                break
            node += 1
        return -1


@cython.final
cdef class IndexAllocator:
    """Allocates the lowest free indices, so the result depends only on which are in use."""

    cdef bytearray in_use
    cdef Py_ssize_t search_start  # every lower index is in use

    def __init__(self):
        self.in_use = bytearray()

    def find_free(self, Py_ssize_t count, Py_ssize_t start=0):
        """Return the lowest `count` free indices ≥ `start`, without allocating them."""
        cdef const char* flags = self.in_use
        cdef const char* free_flag
        cdef Py_ssize_t size = len(self.in_use), index = max(start, self.search_start)
        cdef list indices = []
        while len(indices) < count:
            if index < size:
                free_flag = <const char*>memchr(flags + index, 0, size - index)
                index = free_flag - flags if free_flag else size
            if not (indices or start):
                self.search_start = index
            indices.append(index)
            index += 1
        return indices

    def update(self, list released, list allocated):
        """Mark the indices in `released` as free, then those in `allocated` as in use."""
        cdef Py_ssize_t index
        for index in released:
            self.in_use[index] = 0
            self.search_start = min(self.search_start, index)
        for index in allocated:
            if index >= len(self.in_use):
                self.in_use += bytes(index + index // 8 + 1 - len(self.in_use))
            self.in_use[index] = 1

"""The columns of a channel's entry table, indexed by id, key, scope, age and expiry time.

Dicts would take several times the memory, and each NumPy call on one row costs a microsecond.
Callers guarantee that slots are below `size`, and free for `put` or in use for `clear`.
"""

import sys

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport INFINITY, NAN, ceil, log, pow
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memchr

from amserve.kernels.arrays cimport get_double_pointer, get_index_pointer

cdef extern from "Python.h":
    int PyUnicode_KIND(object)

cnp.import_array()

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15
cdef uint64_t HASH_SEED = <uint64_t>hash(__name__)  # randomised per process
cdef Py_ssize_t STR_HEADER_BYTES = sys.getsizeof(""), BYTES_HEADER_BYTES = sys.getsizeof(b"")
cdef Py_ssize_t INT_BYTES = sys.getsizeof(1 << 32)
# Following one link of a chain costs about as much as scanning this many consecutive slots.
cdef Py_ssize_t SLOTS_PER_LINK = 32
# A large edit lets other threads run after this many rows, which take about a millisecond.
cdef Py_ssize_t ROWS_PER_GIL_RELEASE = 4096
cdef double GROWTH_FACTOR = 1.25

# The parts of a table. Each grows at other sizes than the rest, so that no write copies them all.
cdef enum:
    IDS, LABELS, PAYLOADS, SCOPE_CODES, KEY_DIGESTS, ID_DIGESTS, CREATED
    BY_ID, BY_KEY, BY_SCOPE, BY_AGE, EXPIRY_TREE, PART_COUNT

include "slot_lists.pxi"


cdef inline void release_gil_periodically(Py_ssize_t row) noexcept:
    if row and row % ROWS_PER_GIL_RELEASE == 0:
        with nogil:
            pass


cdef int64_t hash_id(int64_t scope, entry_id) except? -1:
    """Return a seeded hash. Python's own is the identity on integers, which invites collisions."""
    cdef int overflow = 0
    cdef uint64_t bits
    if isinstance(entry_id, str):
        return hash(entry_id) ^ scope
    bits = <uint64_t>PyLong_AsLongLongAndOverflow(entry_id, &overflow)
    if overflow:
        return hash(hex(entry_id)) ^ scope
    bits = (bits ^ HASH_SEED) * GOLDEN_RATIO
    return <int64_t>((bits ^ (bits >> 32)) * (HASH_SEED | 1)) ^ scope


cdef Py_ssize_t get_object_bytes(item) except -1:
    if not item:
        return 0
    if isinstance(item, str):
        return STR_HEADER_BYTES + len(<str>item) * PyUnicode_KIND(item)
    return BYTES_HEADER_BYTES + len(item) if isinstance(item, bytes) else INT_BYTES


cdef Py_ssize_t set_item(cnp.ndarray column, Py_ssize_t slot, item) except? -1:
    """Set one item of an object array, and return the change in bytes."""
    cdef PyObject** pointer = <PyObject**>cnp.PyArray_DATA(column) + slot
    cdef PyObject* old_item = pointer[0]
    cdef Py_ssize_t delta = get_object_bytes(item) - get_object_bytes(<object>old_item)
    Py_INCREF(item)
    pointer[0] = <PyObject*>item
    Py_XDECREF(old_item)
    return delta


cdef Py_ssize_t choose_capacity(Py_ssize_t slot_count, int part) noexcept:
    """Round `slot_count` up to a geometric series whose phase depends on `part`."""
    cdef double phase = <double>part / <int>PART_COUNT
    cdef double exponent = ceil(log(slot_count) / log(GROWTH_FACTOR) - phase) + phase
    return max(<Py_ssize_t>pow(GROWTH_FACTOR, exponent), slot_count)


def measure_objects(list ids, list labels, list payloads):
    """Return the bytes of each entry's id, label and payload. The lists are parallel."""
    cdef Py_ssize_t i
    return [
        get_object_bytes(ids[i]) + get_object_bytes(labels[i]) + get_object_bytes(payloads[i])
        for i in range(len(ids))
    ]


@cython.final
cdef class EntryColumns:
    """A table of `size` slots or more. `scope` arguments are codes, and times are Unix times."""

    cdef readonly cnp.ndarray ids, labels, payloads, scope_codes, expires, key_digests, created
    cdef readonly Py_ssize_t size, count, object_bytes
    cdef list arrays  # by part, up to CREATED. The attributes are views of `size` items.
    cdef Py_ssize_t[PART_COUNT] capacities
    cdef int32_t* scope_data  # -1 marks a free slot
    cdef int64_t* id_digest_data
    cdef int64_t* key_digest_data
    cdef SlotHashTable by_id, by_key, by_scope, by_age
    cdef ExpiryTree expiry_tree
    cdef int32_t oldest_slot

    def __init__(self, Py_ssize_t size):
        self.oldest_slot = -1
        dtypes = object, object, object, np.int32, np.int64, np.int64, np.float64
        self.arrays = [np.empty(0, dtype) for dtype in dtypes]
        self.reserve(max(size, 1))

    def reserve(self, Py_ssize_t slot_count):
        """Make `size` at least `slot_count`. May overlap reads, but not a write."""
        cdef int part
        try:
            for part in range(PART_COUNT):
                if self.capacities[part] < slot_count:
                    self.grow_part(part, choose_capacity(slot_count, part))
        finally:  # even if memory runs out, since some arrays may have been replaced
            self.update_views(min([self.capacities[part] for part in range(PART_COUNT)]))

    cdef int update_views(self, Py_ssize_t size) except -1:
        self.size, self.expires = size, self.expiry_tree.time_array[:size]
        views = [array[:size] for array in self.arrays]
        self.ids, self.labels, self.payloads = views[IDS], views[LABELS], views[PAYLOADS]
        self.scope_codes, self.key_digests = views[SCOPE_CODES], views[KEY_DIGESTS]
        self.created = views[CREATED]
        return 0

    cdef int grow_part(self, int part, Py_ssize_t capacity) except -1:
        cdef ExpiryTree tree
        cdef Py_ssize_t slot
        if part == BY_ID:
            self.by_id = self.build_hash_table(part, capacity, 2 * capacity)
        elif part == BY_KEY:
            self.by_key = self.build_hash_table(part, capacity, 2 * capacity)
        elif part == BY_SCOPE:
            self.by_scope = self.build_hash_table(part, capacity, capacity // 4)
        elif part == BY_AGE:
            self.by_age = self.build_hash_table(part, capacity, 1)
        elif part == EXPIRY_TREE:
            tree = ExpiryTree(capacity)
            with nogil:
                for slot in range(self.size):
                    tree.set_time(slot, self.expiry_tree.times[slot])
            self.expiry_tree = tree
        else:
            array = np.empty(capacity, self.arrays[part].dtype)
            array[: self.size] = self.arrays[part][: self.size]
            if part == SCOPE_CODES:
                array[self.size :] = -1
            self.arrays[part] = array
            self.scope_data = <int32_t*>cnp.PyArray_DATA(self.arrays[SCOPE_CODES])
            self.key_digest_data = get_index_pointer(self.arrays[KEY_DIGESTS])
            self.id_digest_data = get_index_pointer(self.arrays[ID_DIGESTS])
        self.capacities[part] = capacity
        return 0

    cdef SlotHashTable build_hash_table(self, int part, Py_ssize_t capacity, max_buckets):
        cdef SlotHashTable table = SlotHashTable(capacity, max_buckets)
        cdef int32_t slot = self.oldest_slot
        with nogil:
            while slot >= 0:
                if part == BY_ID:
                    table.add_slot(slot, self.id_digest_data[slot])
                elif part == BY_KEY:
                    table.add_slot(slot, self.key_digest_data[slot] ^ self.scope_data[slot])
                else:
                    table.add_slot(slot, self.scope_data[slot])
                slot = self.by_age.links[slot].newer
        return table

    @property
    def next_expiry(self):
        return self.expiry_tree.nodes[1]

    cdef void index_slot(
        self, int32_t slot, int32_t scope, int64_t id_digest, int64_t digest, double expires
    ) noexcept nogil:
        self.scope_data[slot], self.id_digest_data[slot] = scope, id_digest
        self.key_digest_data[slot] = digest
        self.by_id.add_slot(slot, id_digest)
        self.by_key.add_slot(slot, digest ^ scope)
        self.by_scope.add_slot(slot, scope)
        self.by_age.add_slot(slot, 0)
        self.expiry_tree.set_time(slot, expires)
        if not self.count:
            self.oldest_slot = slot
        self.count += 1

    cdef int set_objects(self, Py_ssize_t slot, entry_id, label, payload) except -1:
        self.object_bytes += set_item(self.ids, slot, entry_id)
        self.object_bytes += set_item(self.labels, slot, label)
        self.object_bytes += set_item(self.payloads, slot, payload)
        return 0

    def put(
        self, list slots, list ids, list labels, list payloads, list scope_codes, list expires,
        list key_digests, list created=None,
    ):
        """Insert entries into free slots. The lists are parallel, oldest entry first."""
        cdef Py_ssize_t i
        cdef int32_t slot, scope
        cdef double* created_data = get_double_pointer(self.created)
        for i in range(len(slots)):
            release_gil_periodically(i)
            slot, scope = slots[i], scope_codes[i]
            self.set_objects(slot, ids[i], labels[i], payloads[i])
            self.index_slot(slot, scope, hash_id(scope, ids[i]), key_digests[i], expires[i])
            created_data[slot] = NAN if created is None else created[i]

    def load(
        self, cnp.ndarray slots, list ids, list labels, list payloads, cnp.ndarray scope_codes,
        cnp.ndarray expires, cnp.ndarray key_digests, cnp.ndarray created,
    ):
        """Like `put` into an empty table, from int64 and float64 arrays.

        Each hash table is built in a pass of its own, in which its cache misses overlap.
        """
        cdef const int64_t* slot_data = get_index_pointer(slots)
        cdef const double* times = get_double_pointer(expires)
        cdef Py_ssize_t i
        cdef int32_t slot
        cdef int part
        self.scope_codes[slots], self.key_digests[slots] = scope_codes, key_digests
        self.created[slots] = created
        for i in range(len(ids)):
            release_gil_periodically(i)
            slot = slot_data[i]
            self.set_objects(slot, ids[i], labels[i], payloads[i])
            self.id_digest_data[slot] = hash_id(self.scope_data[slot], ids[i])
            self.by_age.add_slot(slot, 0)
            self.expiry_tree.set_time(slot, times[i])
        self.count, self.oldest_slot = len(ids), slot_data[0] if ids else -1
        for part in range(BY_ID, BY_AGE):
            self.grow_part(part, self.capacities[part])

    def update(self, list slots, list labels, list payloads, list expires):
        """Replace these fields of the entries in `slots`, which keep their age."""
        cdef Py_ssize_t i, slot
        for i, slot in enumerate(slots):
            release_gil_periodically(i)
            self.object_bytes += set_item(self.labels, slot, labels[i])
            self.object_bytes += set_item(self.payloads, slot, payloads[i])
            self.expiry_tree.set_time(slot, expires[i])

    def clear(self, list slots):
        """Remove the entries in `slots`."""
        cdef Py_ssize_t i
        cdef int32_t slot, scope
        for i, slot in enumerate(slots):
            release_gil_periodically(i)
            scope, self.scope_data[slot] = self.scope_data[slot], -1
            self.set_objects(slot, None, None, None)
            if slot == self.oldest_slot:
                self.oldest_slot = self.by_age.links[slot].newer
            self.by_id.remove_slot(slot, self.id_digest_data[slot])
            self.by_key.remove_slot(slot, self.key_digest_data[slot] ^ scope)
            self.by_scope.remove_slot(slot, scope)
            self.by_age.remove_slot(slot, 0)
            self.expiry_tree.set_time(slot, INFINITY)
            self.count -= 1

    def find_id(self, int64_t scope, entry_id):
        """Return the slot of `entry_id` in `scope`, expired or not, or -1."""
        cdef int64_t digest = hash_id(scope, entry_id)
        cdef PyObject** ids = <PyObject**>cnp.PyArray_DATA(self.ids)
        cdef int32_t slot = self.by_id.get_head(digest)[0]
        while slot >= 0 and not (
            self.id_digest_data[slot] == digest
            and self.scope_data[slot] == scope
            and <object>ids[slot] == entry_id
        ):
            slot = self.by_id.links[slot].older
        return slot

    def find_key(self, int64_t scope, int64_t digest, excluded, double now):
        """Return the newest unexpired slot with this key digest that is not `excluded`, or -1."""
        cdef int32_t slot = self.by_key.get_head(digest ^ scope)[0]
        while slot >= 0 and not (
            self.key_digest_data[slot] == digest
            and self.is_live(slot, scope, now)
            and slot not in excluded
        ):
            slot = self.by_key.links[slot].older
        return slot

    cdef inline bint is_live(self, Py_ssize_t slot, int64_t scope, double now) noexcept:
        return self.scope_data[slot] == scope and self.expiry_tree.times[slot] > now

    def get_slots_by_age(self):
        """Return every slot in use, oldest first. Must not overlap a write."""
        cdef cnp.ndarray slots = np.empty(self.count, np.int64)
        cdef int64_t* slot_data = get_index_pointer(slots)
        cdef int32_t slot = self.oldest_slot
        cdef Py_ssize_t i
        with nogil:
            for i in range(self.count):
                slot_data[i], slot = slot, self.by_age.links[slot].newer
        return slots

    def list_expired(self, double now):
        """Return the slots that have expired by `now`, in ascending order."""
        cdef list slots = []
        cdef Py_ssize_t slot = self.expiry_tree.find_expired(0, now)
        while slot >= 0:
            slots.append(slot)
            slot = self.expiry_tree.find_expired(slot + 1, now)
        return slots

    def count_expired(self, double now, scope=None):
        """Return the number of entries that have expired by `now`, in `scope` or in all."""
        cdef Py_ssize_t count = 0, slot = self.expiry_tree.find_expired(0, now)
        cdef int64_t code = scope or 0
        while slot >= 0:
            count += scope is None or self.scope_data[slot] == code
            slot = self.expiry_tree.find_expired(slot + 1, now)
        return count

    def scan_scope(
        self, int64_t scope, Py_ssize_t entry_count, cursor, Py_ssize_t limit, double now
    ):
        """Return the lowest `limit` unexpired slots of a scope's `entry_count`, from `cursor`."""
        cdef list slots = []
        cdef Py_ssize_t slot, first_slot = min(max(cursor, 0), self.size)
        if not entry_count:
            return slots
        if <double>entry_count * SLOTS_PER_LINK < self.size * min(1.0, <double>limit / entry_count):
            slot = self.by_scope.get_head(scope)[0]
            while slot >= 0:
                if slot >= first_slot and self.is_live(slot, scope, now):
                    slots.append(slot)
                slot = self.by_scope.links[slot].older
            return sorted(slots)[:limit]
        for slot in range(first_slot, self.size):
            if self.is_live(slot, scope, now):
                slots.append(slot)
                if len(slots) == limit:
                    break
        return slots

    def scan_all_scopes(self, cursor, Py_ssize_t limit, double now):
        """Return the lowest `limit` unexpired slots from `cursor` on."""
        cdef list slots = []
        cdef Py_ssize_t slot, first_slot = min(max(cursor, 0), self.size)
        for slot in range(first_slot, self.size):
            if self.scope_data[slot] >= 0 and self.expiry_tree.times[slot] > now:
                slots.append(slot)
                if len(slots) == limit:
                    break
        return slots

    def compute_scope_deltas(self, list removed_slots, list added_codes):
        """Return the change in each scope's entry count, by code, that an edit would make."""
        cdef dict deltas = {}
        cdef Py_ssize_t slot
        for scope in added_codes:
            deltas[scope] = deltas.get(scope, 0) + 1
        for slot in removed_slots:
            scope = self.scope_data[slot]
            deltas[scope] = deltas.get(scope, 0) - 1
        return deltas

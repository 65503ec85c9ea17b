"""The metadata of a channel's entries, and the inverted index that evaluates filters on it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pyroaring import BitMap

from amserve.api.filters import RANGE_OPERATORS, Condition, Filter, decode_metadata, parse_filter
from amserve.engine.range_index import Interval, Item, RangeIndex
from amserve.kernels.bitmaps import expand_bitmap
from amserve.memories.base import Commit, SlotFilter

# A scope code, a field that exists, or a field with a string or a boolean. Numbers are in a
# `RangeIndex`, so true never matches 1.
type Term = int | str | tuple[str, str | bool]

ALL_SCOPES = -1
# Heap use of a text, a term, a bitmap, a bitmap's member, a number, and a numeric field.
_TEXT_BYTES, _TERM_BYTES, _BITMAP_BYTES, _MEMBER_BYTES = 56, 260, 250, 4
_NUMBER_BYTES, _RANGE_INDEX_BYTES = 160, 700
# Cached filters may use this much for each slot, which holds up to 64 of them.
_CACHE_BYTES_PER_SLOT, _CACHED_FILTER_BYTES = 8, 600


def estimate_metadata_bytes(text: str | None) -> int:
    """Return the memory that `text` and its share of the index use, without parsing it."""
    if text is None:
        return 0
    value_count = text.count('":') + text.count('","')
    return _measure_text(text) + len(text) + value_count * _NUMBER_BYTES


def _measure_text(text: str) -> int:
    return _TEXT_BYTES + len(text) * (1 if text.isascii() else 4)


def _measure_term(term: Term) -> int:
    names = term if isinstance(term, tuple) else (term,)
    return _TERM_BYTES + sum([len(name) for name in names if isinstance(name, str)])


class _Postings:
    """The index entries of some rows: slots by term, and sorted items by numeric field."""

    def __init__(
        self, slots: list[int], scope_codes: Iterable[int], texts: Iterable[str | None]
    ) -> None:
        self.slots_by_term = terms = defaultdict[Term, list[int]](list)
        self.items_by_field = numbers = defaultdict[str, list[Item]](list)
        self.text_count = self.nbytes = 0
        slots_by_text = defaultdict[str, list[int]](list)
        for slot, scope_code, text in zip(slots, scope_codes, texts, strict=True):
            terms[scope_code].append(slot)
            if text is not None:
                slots_by_text[text].append(slot)
        if slots:
            terms[ALL_SCOPES] = slots
        for text, text_slots in slots_by_text.items():
            self.text_count += len(text_slots)
            self.nbytes += _measure_text(text) * len(text_slots)
            for field, value in decode_metadata(text).items():
                terms[field] += text_slots
                if type(value) is list:
                    for item in set(value):
                        terms[field, item] += text_slots
                elif type(value) is str or type(value) is bool:
                    terms[field, value] += text_slots
                else:
                    numbers[field] += [(value, slot) for slot in text_slots]
        self.nbytes += _MEMBER_BYTES * sum(map(len, terms.values()))
        for items in numbers.values():
            items.sort()
            self.nbytes += _NUMBER_BYTES * len(items)


class MetadataIndex:
    """Every entry of a channel, by scope and by metadata. Reads may run concurrently.

    Attributes:
        texts: The JSON text or None of each slot.
        text_count: The number of entries that have metadata.
    """

    def __init__(self) -> None:
        self.texts: list[str | None] = []
        self.text_count = 0
        self._postings: dict[Term, int | BitMap] = {}  # a single slot needs no bitmap
        self._ranges: dict[str, RangeIndex] = {}
        self._index_bytes = 0
        self._cached_filters: dict[tuple[str, int], SlotFilter] = {}
        self._cache_bytes = 0

    @property
    def nbytes(self) -> int:
        slot_bytes = len(self.texts) * (8 + _CACHE_BYTES_PER_SLOT)
        return self._index_bytes + slot_bytes + len(self._ranges) * _RANGE_INDEX_BYTES

    def select_slots(self, where: str, scope_code: int) -> BitMap:
        """Return the slots of a scope, or of `ALL_SCOPES`, that pass. It must not be modified."""
        return self._evaluate(parse_filter(where), self._find_term(scope_code))

    def compile_filter(self, where: str, scope_code: int) -> SlotFilter:
        """Return `select_slots` in the form for a recall. It is cached until the next write."""
        if (slot_filter := self._cached_filters.get((where, scope_code))) is None:
            slots = self.select_slots(where, scope_code)
            slot_filter = SlotFilter(expand_bitmap(slots.serialize(), len(self.texts)), len(slots))
            byte_count = _CACHED_FILTER_BYTES + len(where) + len(slot_filter.bits)
            if byte_count <= (max_bytes := _CACHE_BYTES_PER_SLOT * len(self.texts)):
                if self._cache_bytes + byte_count > max_bytes:
                    self._cached_filters, self._cache_bytes = {}, 0
                self._cached_filters[where, scope_code] = slot_filter
                self._cache_bytes += byte_count
        return slot_filter

    def stage_rows(
        self,
        removed_slots: list[int],
        removed_scope_codes: list[int],
        slots: list[int],
        scope_codes: list[int],
        texts: Sequence[str | None],
    ) -> Commit:
        """Return the commit that removes some entries and then adds others. Safe during reads."""
        removed_texts = map(self.texts.__getitem__, removed_slots)
        removed = removed_slots and _Postings(removed_slots, removed_scope_codes, removed_texts)
        added = slots and _Postings(slots, scope_codes, texts)

        def commit() -> None:
            self._cached_filters, self._cache_bytes = {}, 0
            if removed:
                self._remove_postings(removed)
                for slot in removed_slots:
                    self.texts[slot] = None
            if added:
                self._add_postings(added)
                self.texts += [None] * (max(slots) + 1 - len(self.texts))
                for slot, text in zip(slots, texts, strict=True):
                    self.texts[slot] = text

        return commit

    def _add_postings(self, added: _Postings) -> None:
        postings, byte_count = self._postings, added.nbytes
        for term, slots in added.slots_by_term.items():
            if type(posting := postings.get(term)) is BitMap:
                posting.update(slots)
                continue
            if posting is None:
                byte_count += _measure_term(term)
            else:
                slots = [posting, *slots]  # type: ignore[list-item]
            postings[term] = BitMap(slots, optimize=False) if len(slots) > 1 else slots[0]
            byte_count += _BITMAP_BYTES * (len(slots) > 1)
        for field, items in added.items_by_field.items():
            if field not in self._ranges:
                self._ranges[field] = RangeIndex()
            self._ranges[field].insert(items)
        self.text_count += added.text_count
        self._index_bytes += byte_count

    def _remove_postings(self, removed: _Postings) -> None:
        postings, byte_count = self._postings, removed.nbytes
        for term, slots in removed.slots_by_term.items():
            if type(posting := postings[term]) is BitMap:
                posting -= BitMap(slots, optimize=False)
                if posting:
                    continue
                byte_count += _BITMAP_BYTES
            del postings[term]
            byte_count += _measure_term(term)
        for field, items in removed.items_by_field.items():
            if len(items) == len(self._ranges[field]):
                del self._ranges[field]
            else:
                self._ranges[field].remove(items)
        self.text_count -= removed.text_count
        self._index_bytes -= byte_count

    def _find_term(self, term: Term) -> BitMap:
        posting = self._postings.get(term)
        if isinstance(posting, BitMap):
            return posting
        return BitMap() if posting is None else BitMap([posting])

    def _evaluate(self, tree: Filter, candidates: BitMap) -> BitMap:
        """Return the subset of `candidates` that passes `tree`."""
        if isinstance(tree, Condition):
            return self._evaluate_all([tree], candidates)
        if tree.operator == "$or":
            return _unite_bitmaps([self._evaluate(child, candidates) for child in tree.children])
        return self._evaluate_all(tree.children, candidates)

    def _evaluate_all(self, trees: Iterable[Filter], candidates: BitMap) -> BitMap:
        # The bounds on one field form one interval, which may be far smaller than either side.
        intervals: dict[str, Interval] = {}
        for tree in trees:
            if not isinstance(tree, Condition):
                candidates = self._evaluate(tree, candidates)
                continue
            field, operator, operand = tree
            if operator in RANGE_OPERATORS:
                low, high = intervals.get(field, (None, None))
                bound = operand, math.inf if operator in ("$gt", "$lte") else -1
                if operator in ("$gt", "$gte"):
                    intervals[field] = max(bound, low or bound), high
                else:
                    intervals[field] = low, min(bound, high or bound)
                continue
            if operator == "$exists":
                matches, is_negated = self._find_term(field), not operand
            else:
                values = operand if type(operand) is tuple else (operand,)
                matches, is_negated = self._find_values(field, values), operator in ("$ne", "$nin")
            candidates = candidates - matches if is_negated else candidates & matches
        for field, interval in intervals.items():
            if field not in self._ranges:
                return BitMap()
            candidates = candidates & self._ranges[field].find_range(interval)
        return candidates

    def _find_values(self, field: str, values: Iterable[str | float]) -> BitMap:
        bitmaps: list[BitMap] = []
        for value in values:
            if isinstance(value, str | bool):
                bitmaps.append(self._find_term((field, value)))
            elif field in self._ranges:
                self._ranges[field].collect((value, -1), (value, math.inf), bitmaps)
        return _unite_bitmaps(bitmaps)


def passes_without_metadata(where: str) -> bool:
    """Return whether an entry that has no metadata passes the filter `where`."""
    return bool(MetadataIndex()._evaluate(parse_filter(where), BitMap([0])))


def _unite_bitmaps(bitmaps: list[BitMap]) -> BitMap:
    return bitmaps[0] if len(bitmaps) == 1 else BitMap().union(*bitmaps)

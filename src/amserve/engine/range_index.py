"""An index of one numeric field: a B+ tree in which every node has a bitmap of its slots.

A range is the union of O(log n) nodes, however many distinct values it spans. Values are Python
numbers, so integers and floats compare exactly.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator

import msgspec
from pyroaring import BitMap

# A value and its slot. A bound has -1 or infinity as its slot, and so equals no item.
type Item = tuple[float, float]
# A lower and an upper bound. None is unbounded.
type Interval = tuple[Item | None, Item | None]

# A range visits the items of two leaves one by one, and unites about this many nodes per level.
_MAX_LEAF_ITEMS, _MAX_CHILDREN = 128, 16
# Writes update the results of this many recent ranges, which costs less than a new union.
_MAX_CACHED_RANGES = 8


class _Node(msgspec.Struct, gc=False):
    """`keys` has the items of a leaf, or a lower bound for each child. The first is not used."""

    keys: list[Item]
    children: list[_Node] | None
    slots: BitMap


class RangeIndex:
    """The items of one field. A slot has at most one."""

    def __init__(self) -> None:
        self._root = _build_node([], None)
        self._cached_ranges: dict[Interval, BitMap] = {}

    def __len__(self) -> int:
        return len(self._root.slots)

    def insert(self, items: list[Item]) -> None:
        """Add the sorted `items`, whose slots are absent."""
        nodes = _insert_items(self._root, items)
        while len(nodes) > 1:
            nodes = _split_node(_build_node([node.keys[0] for node in nodes], nodes))
        self._root = nodes[0]
        for interval, slots in self._cached_ranges.items():
            if inside := _slice_items(items, *interval):
                slots |= _build_bitmap(inside)

    def remove(self, items: list[Item]) -> None:
        """Remove the sorted `items`, which are present. An emptied index must be discarded."""
        _remove_items(self._root, items)
        for interval, slots in self._cached_ranges.items():
            if inside := _slice_items(items, *interval):
                slots -= _build_bitmap(inside)

    def find_range(self, interval: Interval) -> BitMap:
        """Return the slots in `interval`, valid until the next write. Do not modify them."""
        if (slots := self._cached_ranges.get(interval)) is None:
            bitmaps: list[BitMap] = []
            self.collect(*interval, bitmaps)
            # Concurrent readers may lose each other's entries, but never see a changing dict.
            kept_ranges = list(self._cached_ranges.items())[1 - _MAX_CACHED_RANGES :]
            slots = BitMap().union(*bitmaps) if bitmaps else BitMap()
            self._cached_ranges = dict([*kept_ranges, (interval, slots)])
        return slots

    def collect(self, low: Item | None, high: Item | None, bitmaps: list[BitMap]) -> None:
        """Append bitmaps of the slots between the bounds to `bitmaps`."""
        _collect_range(self._root, low, high, bitmaps)


def _slice_items(items: list[Item], low: Item | None, high: Item | None) -> list[Item]:
    return items[bisect_left(items, low) if low else 0 : bisect_left(items, high) if high else None]


def _build_bitmap(items: list[Item]) -> BitMap:
    return BitMap([slot for _, slot in items], optimize=False)  # type: ignore[misc]


def _build_node(keys: list[Item], children: list[_Node] | None) -> _Node:
    if children is None:
        return _Node(keys, None, _build_bitmap(keys))
    return _Node(keys, children, BitMap().union(*[child.slots for child in children]))


def _split_node(node: _Node) -> list[_Node]:
    """Return `node`, or nodes of about equal size in its place if it is too large."""
    keys, children = node.keys, node.children
    part_count = -(-len(keys) // (_MAX_CHILDREN if children else _MAX_LEAF_ITEMS))
    if part_count <= 1:
        return [node]
    size = -(-len(keys) // part_count)
    return [
        _build_node(keys[start : start + size], children and children[start : start + size])
        for start in range(0, len(keys), size)
    ]


def _partition_items(node: _Node, items: list[Item]) -> Iterator[tuple[int, list[Item]]]:
    """Yield the index of each child that covers any of `items`, with those, last child first."""
    stop = len(items)
    while stop:
        index = bisect_right(node.keys, items[stop - 1], 1) - 1
        start = bisect_left(items, node.keys[index], 0, stop - 1) if index else 0
        yield index, items[start:stop]
        stop = start


def _insert_items(node: _Node, items: list[Item]) -> list[_Node]:
    node.slots.update([slot for _, slot in items])  # type: ignore[misc]
    if (children := node.children) is None and len(items) == 1:
        insort(node.keys, items[0])
    elif children is None:
        node.keys = sorted(node.keys + items)  # merges two runs
    else:
        for index, part in _partition_items(node, items):
            if len(nodes := _insert_items(children[index], part)) > 1:
                children[index : index + 1] = nodes
                node.keys[index + 1 : index + 1] = [sibling.keys[0] for sibling in nodes[1:]]
    return _split_node(node)


def _remove_items(node: _Node, items: list[Item]) -> None:
    node.slots -= _build_bitmap(items)
    if (children := node.children) is None:
        for item in items:
            del node.keys[bisect_left(node.keys, item)]
    else:
        for index, part in _partition_items(node, items):
            _remove_items(children[index], part)
            if not children[index].keys:
                del children[index], node.keys[index]


def _collect_range(node: _Node, low: Item | None, high: Item | None, bitmaps: list[BitMap]) -> None:
    keys, children = node.keys, node.children
    if low is None and high is None:
        bitmaps.append(node.slots)
    elif children is None:
        bitmaps.append(_build_bitmap(_slice_items(keys, low, high)))
    else:
        first = bisect_left(keys, low, 1) - 1 if low else 0
        last = bisect_left(keys, high, 1) - 1 if high else len(keys) - 1
        if first == last:
            _collect_range(children[first], low, high, bitmaps)
        elif first < last:
            _collect_range(children[first], low, None, bitmaps)
            bitmaps += [child.slots for child in children[first + 1 : last]]
            _collect_range(children[last], None, high, bitmaps)

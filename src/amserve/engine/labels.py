"""The mapping between a channel's learnt labels and the integer codes that its memory uses."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from amserve.api.errors import CapacityExceeded
from amserve.api.limits import MAX_LABELS
from amserve.api.messages import Identifier
from amserve.arrays import Indices
from amserve.kernels.columns import IndexAllocator
from amserve.kernels.rows import look_up_codes
from amserve.memories.base import Commit

# An object header, a list item and a dict entry.
_LABEL_BYTES = 150


def _estimate_bytes(labels: Iterable[Identifier]) -> int:
    return sum(_LABEL_BYTES + (len(label) if isinstance(label, str) else 0) for label in labels)


class LabelEncoder:
    """Assigns the lowest free code to a new label, and frees the code of an unused one.

    A label is *unused* if no entry has it and it has not been trained. It is never exported, and
    its code is freed by the next write that reuses codes, before that write assigns any. So a
    state that is loaded from a checkpoint assigns the same codes as the one that was saved.

    Args:
        is_trained: Returns whether the memory has trained the label with a given code.
        labels: The label of each code, or None for a free code.
        entry_labels: The label of each entry, if the memory holds the codes of entries' labels.

    Attributes:
        labels: The label of each code, or None for a free code.
        nbytes: Estimated memory use.
    """

    def __init__(
        self,
        is_trained: Callable[[int], bool],
        labels: Sequence[Identifier | None] = (),
        entry_labels: Iterable[Identifier] = (),
    ) -> None:
        self.labels = list(labels)
        self._is_trained = is_trained
        self._codes = {label: code for code, label in enumerate(labels) if label is not None}
        self._allocator = IndexAllocator()
        self._allocator.update([], list(self._codes.values()))
        self._entry_counts = Counter(entry_labels)
        self._unused_labels = self._find_unused(self._codes)
        self.nbytes = _estimate_bytes(self._codes)

    @property
    def label_count(self) -> int:
        """The number of labels in use."""
        return len(self._codes) - len(self._unused_labels)

    def find_code(self, label: Identifier) -> int | None:
        """Return the code of `label`, or None unless it is in use."""
        return None if label in self._unused_labels else self._codes.get(label)

    def remove_label(self, label: Identifier) -> None:
        """Free the code of `label`, if it has one. The memory and the entries must not use it."""
        if label in self._codes:
            self._unused_labels.discard(label)
            self._replace_labels([label], {})

    def rename_label(self, label: Identifier, new_label: Identifier) -> None:
        """Give the code of `label`, which is in use, to `new_label`, which is not."""
        self.remove_label(new_label)
        self._replace_labels([label], {new_label: self._codes[label]})
        if label in self._entry_counts:
            self._entry_counts[new_label] = self._entry_counts.pop(label)

    def export_labels(self) -> list[Identifier | None]:
        """Return a copy of `labels`, with None in place of the unused ones."""
        labels = self.labels.copy()
        for label in self._unused_labels:
            labels[self._codes[label]] = None
        return labels

    def estimate_growth(self, labels: Iterable[Any]) -> int:
        """Return the bytes that the unknown ones among `labels` would add."""
        new_labels = set(labels).difference(self._codes)
        return _estimate_bytes(new_labels) if new_labels else 0

    def find_trained_codes(self, labels: Sequence[Identifier]) -> Indices | None:
        """Return the code of each of `labels`, or None if training them would change the codes."""
        return None if self._unused_labels else look_up_codes(self._codes, labels)

    def stage_train_labels(
        self, labels: Sequence[Identifier], reuse_codes: bool
    ) -> tuple[Indices, Commit | None]:
        """Return the code of each of `labels`, and a commit to run after the memory's, if any.

        Args:
            labels: The label of each training row.
            reuse_codes: Whether to free the codes of unused labels.
        """
        if (codes := self.find_trained_codes(labels)) is not None:
            return codes, None
        return self._stage_codes(labels, set(self._unused_labels if reuse_codes else ()), {})

    def stage_entry_labels(
        self, labels: Sequence[Identifier], removed_labels: Sequence[Identifier], reuse_codes: bool
    ) -> tuple[Indices, Commit]:
        """Return the code of each of `labels`, and a commit to run after the memory's.

        Args:
            labels: The label of each added entry.
            removed_labels: The label of each removed entry.
            reuse_codes: Whether to free the codes of unused labels, those of this write included.
        """
        deltas = Counter(labels)
        deltas.subtract(removed_labels)
        freed_labels = set()
        if reuse_codes:
            freed_labels = self._unused_labels | {
                label
                for label, delta in deltas.items()
                if not self._entry_counts[label] + delta
                and not self._is_trained(self._codes[label])
            }
        return self._stage_codes(labels, freed_labels, deltas)

    def _stage_codes(
        self,
        labels: Sequence[Identifier],
        freed_labels: set[Identifier],
        count_deltas: dict[Identifier, int],
    ) -> tuple[Indices, Commit]:
        codes = self._codes
        new_labels = [
            label for label in dict.fromkeys(labels) if label not in codes or label in freed_labels
        ]
        if len(codes) - len(freed_labels) + len(new_labels) > MAX_LABELS:
            raise CapacityExceeded(
                f"a channel learns at most {MAX_LABELS:,} labels",
                argument="labels",
                limit=MAX_LABELS,
            )
        free_codes = self._allocator.find_free(len(new_labels))
        free_codes += map(codes.__getitem__, freed_labels)
        new_codes = dict(zip(new_labels, sorted(free_codes), strict=False))

        def commit() -> None:
            self._replace_labels(freed_labels, new_codes)
            for label, delta in count_deltas.items():
                self._entry_counts[label] += delta
                if not self._entry_counts[label]:
                    del self._entry_counts[label]
            candidates = (*self._unused_labels, *new_codes, *count_deltas)
            self._unused_labels = self._find_unused(filter(codes.__contains__, candidates))

        row_codes = list(map(new_codes.get, labels, map(codes.get, labels), strict=True))
        return np.array(row_codes, np.int64), commit

    def _replace_labels(
        self, freed_labels: Collection[Identifier], new_codes: dict[Identifier, int]
    ) -> None:
        freed_codes = list(map(self._codes.pop, freed_labels))
        self._allocator.update(freed_codes, list(new_codes.values()))
        self.labels += [None] * (max(new_codes.values(), default=-1) + 1 - len(self.labels))
        for code in freed_codes:
            self.labels[code] = None
        for label, code in new_codes.items():
            self.labels[code] = label
        self._codes |= new_codes
        self.nbytes += _estimate_bytes(new_codes) - _estimate_bytes(freed_labels)

    def _find_unused(self, labels: Iterable[Identifier]) -> set[Identifier]:
        return {
            label
            for label in labels
            if label not in self._entry_counts and not self._is_trained(self._codes[label])
        }

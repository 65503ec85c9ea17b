"""The result types of the public API, and their construction from responses."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from amserve.api.filters import Metadata, decode_metadata
from amserve.api.messages import EntriesResponse, Identifier, RecallResponse
from amserve.arrays import Floats


class Recall(msgspec.Struct, eq=False, gc=False):
    """The result of `Channel.recall`.

    Shapes are for a batch of cues. A single cue drops the first axis, and `k` inserts an axis of
    length k after it, best match first.

    Attributes:
        values: float32, shape (cues, value_dim), or None if the channel has no value_dim. On a
            miss, NaN if the kind returns stored values; a kind that estimates still estimates.
        labels: List of labels, with None for a miss.
        ids: List of entry ids, with None for a miss.
        payloads: List of bytes, with None for a miss.
        scores: float32, shape (cues,), from -1 to 1.
        found: bool, shape (cues,). False for a miss.
        metadata: List of dicts, with None for a miss or an entry without metadata.
        probabilities: float32, shaped like `scores`: the calibrated probability that each label is
            right. None unless the channel was trained with labels.
    """

    values: Any
    labels: Any
    ids: Any
    payloads: Any
    scores: Any
    found: Any
    metadata: Any = None
    probabilities: Any = None

    def __bool__(self) -> bool:
        """Return `found`. With several results, NumPy raises ValueError."""
        return bool(self.found)


class Entry(msgspec.Struct, eq=False, gc=False):
    """A stored entry. Fields that were not stored are None.

    Attributes:
        id: Unique within the entry's scope.
        key: float32, shape (key_dim,).
        value: float32, shape (value_dim,).
        label: A string or an integer.
        payload: Opaque bytes.
        expires_at: Unix time in seconds.
        scope: The entry's scope, or None for the default scope.
        metadata: The fields that `where` filters on.
        created_at: Unix time at which it was stored, or None if release 0.1.0 stored it.
    """

    id: Identifier
    key: Floats
    value: Floats | None
    label: Identifier | None
    payload: bytes | None
    expires_at: float | None
    scope: Identifier | None = None
    metadata: Metadata | None = None
    created_at: float | None = None


def build_recall_result(response: RecallResponse, is_single: bool, k: int | None) -> Recall:
    """Reshape `response`: `is_single` drops the cue axis, and `k` adds an axis of length k."""
    values, scores, found = response.values, response.scores, response.found
    labels, ids, payloads = response.labels, response.ids, response.payloads
    texts, probabilities = response.metadata, response.probabilities
    if is_single and k is None:
        return Recall(
            None if values is None else values[0],
            labels[0],
            ids[0],
            payloads[0],
            scores[0],
            found.item(),
            decode_metadata(texts[0]) if texts and texts[0] else None,
            None if probabilities is None else probabilities[0],
        )
    metadata = _decode_metadata_column(texts, len(ids))
    if is_single or k is None:
        return Recall(values, labels, ids, payloads, scores, found, metadata, probabilities)
    starts, shape = range(0, len(ids), k), (len(ids) // k, k)
    return Recall(
        None if values is None else values.reshape(*shape, values.shape[1]),
        [labels[start : start + k] for start in starts],
        [ids[start : start + k] for start in starts],
        [payloads[start : start + k] for start in starts],
        scores.reshape(shape),
        found.reshape(shape),
        [metadata[start : start + k] for start in starts],
        None if probabilities is None else probabilities.reshape(shape),
    )


def _decode_metadata_column(texts: list[str | None] | None, row_count: int) -> list[Any]:
    if texts is None:
        return [None] * row_count
    return [decode_metadata(text) if text else None for text in texts]


def build_entries(response: EntriesResponse) -> list[Entry]:
    """Return one `Entry` per row of `response`."""
    values: Sequence[Floats | None] = [None] * response.row_count
    if response.values is not None:
        rows = zip(response.values, np.isnan(response.values[:, 0]).tolist(), strict=True)
        values = [None if is_missing else value for value, is_missing in rows]
    expiry_times = [None if time == np.inf else time for time in response.expires.tolist()]
    columns = response.ids, response.keys, values, response.labels, response.payloads, expiry_times
    scopes = response.scopes or [None] * response.row_count
    metadata = _decode_metadata_column(response.metadata, response.row_count)
    created = np.full(response.row_count, np.nan) if response.created is None else response.created
    creation_times = [time if time == time else None for time in created.tolist()]
    return list(map(Entry, *columns, scopes, metadata, creation_times, strict=False))


def build_get_result(response: EntriesResponse, ids: list[Identifier], is_single: bool) -> Any:
    """Return the `Entry` or None for each of `ids`, or the only one if `is_single`."""
    entries_by_id = {entry.id: entry for entry in build_entries(response)}
    entries = [entries_by_id.get(entry_id) for entry_id in ids]
    return entries[0] if is_single else entries

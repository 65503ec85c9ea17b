"""The channels and the writes of the fault suites: every kind, every size class and every verb."""

import numpy as np
from numpy.random import Generator

from amserve.api import messages
from tests.support import kinds
from tests.support.kinds import KEY_DIM, VALUE_DIM, Case
from tests.support.reference_model import IDS, SCOPES, build_create_request, generate_write
from tests.support.vectors import generate_unit_rows

_CACHE_OPTIONS = {"kind": "sparse", "max_entries": 10, "max_entries_per_scope": 6}
CASES = kinds.CASES | {
    "sparse-fifo": Case(_CACHE_OPTIONS | {"key_storage": "int8"}, "store ttl scope"),
    "sparse-indexed": Case({"kind": "sparse"}, "store ttl scope"),
    "total-growing": Case({"kind": "total", "value_dim": VALUE_DIM}, "store train"),
    "chain-growing": Case({"kind": "chain"}, "store train ttl scope"),
    "table": Case(
        {"kind": "elm", "width": 128, "categorical": [KEY_DIM - 1], "missing": "impute"}, "train"
    ),
}
# Its victims depend on reads, so `ReferenceModel` cannot predict them.
LRU_CASES = {"sparse-lru": Case(_CACHE_OPTIONS | {"eviction": "lru"}, "store ttl scope")}
ALL_CASES = CASES | LRU_CASES
# The sizes of the initial stores, which take a channel past the size at which it starts to index.
# The overwrites of "sparse-indexed" leave an incremental refit in progress.
_INITIAL_STORES = {
    "sparse-indexed": (300, 300, 290, 12),
    "total-growing": (100,),
    "chain-growing": (1100,),
}
_FIRST_BULK_ID, _MAX_BULK_ROWS, _GROUP_COUNT = 100, 20, 30
# Fills a block of a learner within a few writes.
_BULK_TRAIN_ROWS = 200
_LABELS = (0, 1, 2, "label 0.0", "label 1.0", "label 2.1", "renamed")


def build_setup_requests(name: str, channel: str = "") -> list[messages.MutationRequest]:
    """Return the requests that create and fill the case `name`, as `channel` or under its name."""
    rng, channel = np.random.default_rng(0), channel or name
    stores = [_build_bulk_store(rng, name, channel, size) for size in _INITIAL_STORES.get(name, ())]
    return [build_create_request(channel, ALL_CASES[name]), *stores]


def generate_valid_write(rng: Generator, name: str, channel: str = "") -> messages.WriteRequest:
    """Return a random write that no state of the case `name` rejects."""
    case, channel = ALL_CASES[name], channel or name
    if name in _INITIAL_STORES and rng.random() < 0.4:
        return _build_bulk_store(rng, name, channel, int(rng.integers(1, _MAX_BULK_ROWS)))
    request = generate_write(rng, channel, case)
    if isinstance(request, messages.TrainRequest):
        if rng.random() < 0.1:
            keys = generate_unit_rows(_BULK_TRAIN_ROWS, KEY_DIM, rng.integers(1 << 60))
            request = messages.TrainRequest(channel, keys, **case.build_train_targets(keys))
        if "categorical" in case.options:
            request.keys[:, -1] = rng.integers(20, size=request.row_count)
            request.keys[rng.random(request.row_count) < 0.2, -2] = np.nan
    return request


def generate_any_write(rng: Generator, name: str, channel: str = "") -> messages.WriteRequest:
    """Like `generate_valid_write`, but also with commands, which the state may reject."""
    if rng.random() < 0.8:
        return generate_valid_write(rng, name, channel)
    return (commands := list_commands(rng, name, channel or name))[rng.integers(len(commands))]


def list_commands(rng: Generator, name: str, channel: str) -> list[messages.WriteRequest]:
    """Return a random request for each change of options or labels that the case `name` takes."""
    case = ALL_CASES[name]
    scope = SCOPES[rng.integers(2)] if case.supports("scope") else None
    min_score = rng.random() if rng.random() < 0.8 else None
    commands = [messages.ConfigureRequest(channel, {"min_score": min_score}, scope)]
    if "max_entries" in case.options:
        limits = {"max_entries": int(rng.integers(4, 12))}
        commands.append(messages.ConfigureRequest(channel, limits, scope))
    has_labels = not case.has_values or "train-labels" in case.features
    if has_labels:
        label, new_label = (_LABELS[index] for index in rng.permutation(len(_LABELS))[:2])
        commands.append(messages.DropLabelRequest(channel, label))
        commands.append(messages.RenameLabelRequest(channel, label, new_label))
    if has_labels or case.supports("store"):
        # One cue that expects every answer, so the outcome does not depend on the order of scores.
        argument, expected = ("labels", _LABELS) if has_labels else ("ids", IDS)
        cues = np.tile(generate_unit_rows(1, KEY_DIM, 5), (4 * len(expected), 1))
        cues[:, -1] = 0
        columns = {argument: list(expected) * 4}
        commands.append(
            messages.CalibrateRequest(channel, cues, **columns, max_error=0.99, scope=scope)
        )
    return commands


def _build_bulk_store(
    rng: Generator, name: str, channel: str, row_count: int
) -> messages.StoreRequest:
    """Return a store that inserts or overwrites `row_count` of the case's initial ids."""
    case, keys = CASES[name], generate_unit_rows(row_count, KEY_DIM, rng.integers(1 << 60))
    ids = (_FIRST_BULK_ID + rng.permutation(_INITIAL_STORES[name][0])[:row_count]).tolist()
    request = messages.StoreRequest(channel, keys, ids=ids, **case.build_store_targets(row_count))
    if case.options["kind"] == "sparse":
        request.metadata = [f'{{"group":{entry_id % _GROUP_COUNT}}}' for entry_id in ids]
    return request

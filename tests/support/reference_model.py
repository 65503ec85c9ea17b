"""A client-side record of acknowledged writes, and the channel state that they imply."""

import os
from contextlib import closing
from typing import NamedTuple

import msgspec
import numpy as np

from amserve.api import messages, results
from amserve.api.errors import AlreadyExists, CapacityExceeded, InvalidArgument, Unavailable
from amserve.client.backup import restore_backup
from amserve.engine.embedded import EmbeddedEngine
from tests.support.kinds import KEY_DIM
from tests.support.vectors import generate_unit_rows

SCOPES = (None, "tenant")
IDS = [*range(6), *"abcdef"]
_UNRELATED_CUES = generate_unit_rows(8, KEY_DIM, seed=77)
_KEYS_WITHOUT_IDS = generate_unit_rows(2, KEY_DIM, seed=78)
# A group of writes is solved jointly, to the tolerance that `store` guarantees.
_TOLERANCE = 0.01
# These kinds scale a trained score by the estimated threshold, and a chain ranks entries by it.
_GROUP_DEPENDENT_NUMBERS = {"total": ("cue scores",), "chain": ("cue scores", "cue values")}
# These are invalid without a known label or a right answer.
_CONDITIONAL_VERBS = ("calibrate", "drop_label", "rename_label")


def build_create_request(name, case):
    options = {"key_dim": KEY_DIM, **case.options}
    return messages.CreateRequest(
        name, options.pop("kind", None), options.pop("preset", None), options
    )


def generate_write(rng, name, case):
    """Return a random write to entries or weights. A scope never exceeds 14 entries."""
    row_count = int(rng.integers(1, 4))
    keys = generate_unit_rows(row_count, KEY_DIM, rng.integers(1 << 60))
    if case.supports("train") and (not case.supports("store") or rng.random() < 0.4):
        return messages.TrainRequest(
            name, keys, **case.build_train_targets(keys), errors=rng.random() < 0.2
        )
    scope = SCOPES[rng.integers(2)] if case.supports("scope") else None
    ids = [IDS[index] for index in rng.permutation(len(IDS))[:row_count]]
    metadata = [f'{{"group":{rng.integers(3)}}}' for _ in ids]
    has_metadata = case.options["kind"] == "sparse"
    if rng.random() < 0.15:
        payloads = [rng.bytes(8) for _ in ids]
        commands = [
            messages.UpdateRequest(name, ids, None, payloads, scope=scope),
            *[messages.DropScopeRequest(name, "tenant")] * case.supports("scope"),
            *[messages.UpdateRequest(name, ids, metadata=metadata, scope=scope)] * has_metadata,
            *[messages.DeleteRequest(name, [], scope, metadata[0])] * has_metadata,
        ]
        return commands[rng.integers(len(commands))]
    if rng.random() < 0.25:
        return messages.DeleteRequest(name, ids, scope)
    if rng.random() < 0.2:
        keys, ids = _KEYS_WITHOUT_IDS[:row_count], None
    return messages.StoreRequest(
        name,
        keys,
        **case.build_store_targets(len(keys), int(rng.integers(4))),
        payloads=[rng.bytes(rng.integers(300)) for _ in keys],
        ids=ids,
        ttl=np.full(len(keys), 1e9) if case.supports("ttl") and rng.random() < 0.5 else None,
        scope=scope,
        metadata=metadata[: len(keys)] if has_metadata else None,
    )


class ChannelView(NamedTuple):
    """The observable state of a channel."""

    position: int
    entries: dict
    answers: list  # the ids, labels and payloads that stored keys recall
    numbers: np.ndarray  # scores and values, for stored keys and for other cues
    options: dict
    thresholds: dict  # by scope
    number_names: list  # "key scores", "key values", "cue scores" or "cue values" for each number
    ignored_names: tuple = ()  # those that an expected view does not predict

    @classmethod
    def capture(cls, backend, name):
        info = backend.execute(messages.InfoRequest(name)).info
        entries, answers, numbers, names = {}, [], [], []
        for scope in SCOPES if info["kind"] == "sparse" or _has_tenant(backend, info) else [None]:
            stored = sorted(
                _scan_entries(backend, name, scope) if info["entries"] else (), key=_get_sort_key
            )
            for entry in stored:
                value = None if entry.value is None else entry.value.tobytes()
                attributes = (entry.label, entry.payload, entry.expires_at is None)
                attributes += (entry.metadata,) if entry.metadata else ()
                entries[scope, entry.id] = (entry.key.tobytes(), value, *attributes)
            cues = np.vstack([*(entry.key for entry in stored), _UNRELATED_CUES])
            cues[len(stored) :, info["options"].get("categorical") or []] = 1
            response = backend.execute(
                messages.RecallRequest(name, cues, min_score=-1, scope=scope)
            )
            answers += list(zip(response.ids, response.labels, response.payloads, strict=True))[
                : len(stored)
            ]
            for column in ("scores", "values"):
                if (array := getattr(response, column)) is not None:
                    numbers += array.ravel().tolist()
                    names += [f"key {column}"] * array[: len(stored)].size
                    names += [f"cue {column}"] * array[len(stored) :].size
        thresholds = {
            scope: backend.execute(messages.InfoRequest(name, scope)).info["min_score"]
            for scope in SCOPES
        }
        options = info["options"] | {"min_score": None}  # a calibrated one is inexact
        return cls(
            info["position"], entries, answers, np.array(numbers), options, thresholds, names
        )

    def assert_same(self, expected, tolerance=_TOLERANCE):
        assert self.position == expected.position, (self.position, expected.position)
        assert self.entries == expected.entries, "the entries differ"
        assert self.answers == expected.answers, "the recall results of stored keys differ"
        assert self.options == expected.options, (self.options, expected.options)
        for scope, min_score in expected.thresholds.items():
            assert abs(self.thresholds[scope] - min_score) <= tolerance, "the thresholds differ"
        is_compared = ~np.isin(expected.number_names, expected.ignored_names)
        actual_numbers, expected_numbers = self.numbers[is_compared], expected.numbers[is_compared]
        np.testing.assert_allclose(actual_numbers, expected_numbers, tolerance, tolerance)


def _has_tenant(backend, info):
    request = messages.ListScopesRequest(info["name"])
    return info["entries"] and "tenant" in backend.execute(request).scopes


def _get_sort_key(entry):
    return repr(entry.id)


def _scan_entries(backend, name, scope):
    cursor = None
    while cursor != 0:
        page = backend.execute(messages.ScanRequest(name, cursor or 0, scope=scope))
        yield from results.build_entries(page)
        cursor = page.cursor


class ReferenceModel:
    """Replays acknowledged writes one at a time, in position order, into an in-memory engine.

    With `is_concurrent`, it does not predict the results that depend on how writes are grouped.
    """

    def __init__(self, is_concurrent=False):
        self._is_concurrent = is_concurrent
        self.acknowledged = []
        self.unacknowledged = []  # writes whose outcome is unknown
        self._replayed_count = 0
        self._oracle = EmbeddedEngine()

    def send_request(self, backend, request, snapshot=None, alias=None):
        """Execute a write and return whether it was acknowledged.

        A restore needs `snapshot`. If `alias` is given, the write is sent to that name instead.
        """
        request.request_id = request.request_id or os.urandom(8).hex()
        try:
            sent = msgspec.structs.replace(request, channel=alias) if alias else request
            response = _execute_request(backend, sent, snapshot)
        except Unavailable:
            self.unacknowledged.append((request, snapshot))
        except AlreadyExists, CapacityExceeded:
            pass
        except InvalidArgument:
            if request.verb not in _CONDITIONAL_VERBS:
                raise
        else:
            self.acknowledged.append((response, request, snapshot))
            return True
        return False

    def send_requests(self, backend, requests):
        """Execute `requests` in order until one is not acknowledged; return whether all were."""
        return all(self.send_request(backend, request) for request in requests)

    def retry_unacknowledged(self, backend):
        """Resend the writes whose outcome is unknown. Each must be applied exactly once."""
        pending, self.unacknowledged = self.unacknowledged, []
        for request, snapshot in pending:
            self.send_request(backend, request, snapshot)
        assert not self.unacknowledged

    def copy(self):
        other = ReferenceModel(self._is_concurrent)
        other.acknowledged, other.unacknowledged = (
            self.acknowledged.copy(),
            self.unacknowledged.copy(),
        )
        return other

    def get_expected_view(self, name):
        new_writes, self._replayed_count = (
            self.acknowledged[self._replayed_count :],
            len(self.acknowledged),
        )
        for response, request, snapshot in sorted(new_writes, key=lambda write: write[0].position):
            request = msgspec.structs.replace(request, request_id="", retry_age=0.0)
            if isinstance(request, messages.StoreRequest) and request.ids is None:
                request.ids = response.ids
            replayed = _execute_request(self._oracle, request, snapshot)
            # A lost write duplicates a position, and a write applied twice skips one.
            assert replayed.position == response.position, (
                request.channel,
                response.position,
                replayed.position,
            )
            assert (replayed.deleted, replayed.updated) == (response.deleted, response.updated)
        view, state = ChannelView.capture(self._oracle, name), self._oracle.get_channel(name).state
        for scope in SCOPES:
            if state.options.min_score is state.get_scope_settings(scope).min_score is None:
                del view.thresholds[scope]  # an estimate depends on how the writes were grouped
        ignored_names = _GROUP_DEPENDENT_NUMBERS.get(state.kind, ()) if self._is_concurrent else ()
        return view._replace(ignored_names=ignored_names)

    def verify(self, backend):
        """Assert that the idle database holds exactly the acknowledged writes."""
        listing = backend.execute(messages.ListChannelsRequest(""))
        for name in listing.names:
            ChannelView.capture(backend, name).assert_same(self.get_expected_view(name))
        names = {request.channel for _, request, _ in self.acknowledged}
        assert {*listing.names, *listing.aliases} == names
        assert listing == self._oracle.execute(messages.ListChannelsRequest(""))

    def verify_backup(self, directory):
        """Assert that the backup in `directory` holds exactly the acknowledged writes."""
        with closing(EmbeddedEngine()) as engine:
            for name in restore_backup(engine, directory, replace=False):
                view, expected = ChannelView.capture(engine, name), self.get_expected_view(name)
                view._replace(position=expected.position).assert_same(expected)
            listing = engine.execute(messages.ListChannelsRequest(""))
        assert listing == self._oracle.execute(messages.ListChannelsRequest(""))


def _execute_request(backend, request, snapshot):
    return backend.restore(request, snapshot) if snapshot else backend.execute(request)

"""The synchronous `Channel`, which is thread-safe."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from numpy.typing import ArrayLike

from amserve.api import frames, inputs, messages, results
from amserve.api.errors import AmserveError
from amserve.api.inputs import Durations, Identifiers, Payloads, TrainArguments, Where
from amserve.api.messages import Identifier
from amserve.api.paths import StrPath, resolve_user_path
from amserve.api.results import Entry, Recall
from amserve.api.scalars import to_flag
from amserve.client.backend import Backend
from amserve.client.channel_base import DEFAULT_STREAM_WINDOW, ChannelBase


class Channel(ChannelBase[Backend]):
    """A named associative memory.

    Keys and cues are a batch of shape (rows, key_dim) or one vector of shape (key_dim,). For one
    vector, the other per-row arguments and the result have no row axis. A data frame's columns are
    matched by name if the channel has `key_names` or `value_names`.
    """

    def store(
        self,
        keys: ArrayLike,
        values: ArrayLike | None = None,
        labels: Identifiers | None = None,
        payloads: Payloads | None = None,
        ids: Identifiers | None = None,
        ttl: Durations | None = None,
        *,
        scope: Identifier | None = None,
        metadata: Any = None,
        **unknown: Any,
    ) -> Any:
        """Store entries atomically, so that each key recalls its entry.

        Args:
            keys: Shape (rows, key_dim).
            values: Shape (rows, value_dim), or (rows,) if value_dim is 1.
            labels: One string, integer or None per row.
            payloads: One bytes object of up to 1 MiB, or None, per row.
            ids: One string or integer per row. An existing id is overwritten. Without `ids`, an
                identical key is overwritten and other rows get generated ids.
            ttl: Time to live: a timedelta, or seconds as a scalar or with shape (rows,).
            scope: Namespace of the entries. None is the default scope.
            metadata: A dict or None per row, a data frame, or one dict for all rows. Values are
                strings, numbers, booleans and lists of strings.
            **unknown: Rejected with InvalidArgument.

        Returns:
            The id of each row.

        Raises:
            AlreadyExists: A key equals another entry's key, or is too close to it (KeyTooClose).
            CapacityExceeded: The channel or the memory quota is full.
        """
        if frames.needs_alignment(keys) or frames.has_column_names(values):
            keys, values = frames.align_columns(self.info(), keys, values)
        request, is_single = inputs.build_store_request(
            self.name, keys, values, labels, payloads, ids, ttl, scope, metadata, unknown
        )
        return self._complete_store(request, self._backend.execute(request), is_single)

    def train(
        self,
        keys: ArrayLike,
        values: ArrayLike | None = None,
        labels: Identifiers | None = None,
        weights: ArrayLike | None = None,
        errors: bool = False,
        **unknown: Any,
    ) -> Any:
        """Update the model from training rows, without creating entries.

        Args:
            keys: Shape (rows, key_dim).
            values: Regression targets: shape (rows, value_dim), or (rows,) if value_dim is 1.
            labels: Class labels: one string or integer per row.
            weights: Non-negative sample weights: a scalar, or shape (rows,). The default is 1.
            errors: Whether to return each row's prediction error from before the update.
            **unknown: Rejected with InvalidArgument.

        Returns:
            With `errors`, shape (rows,): the RMS error of each value, or the 0-1 loss of each
            label. Otherwise None.
        """
        if frames.needs_alignment(keys) or frames.has_column_names(values):
            keys, values = frames.align_columns(self.info(), keys, values)
        request, is_single = inputs.build_train_request(
            self.name, keys, values, labels, weights, errors, unknown
        )
        return self._complete_train(request, self._backend.execute(request), is_single)

    def recall(
        self,
        cues: ArrayLike,
        k: int | None = None,
        min_score: float | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        max_staleness: float | None = None,
        **options: Any,
    ) -> Recall:
        """Return the best match or the prediction for each cue.

        Args:
            cues: Shape (rows, key_dim).
            k: Results per cue, from 1 to 1,000. If given, the result has an axis of length k.
            min_score: Score from -1 to 1 below which a result is a miss. The default is the
                channel's threshold; -1 disables it.
            scope: Namespace to search.
            where: A filter on metadata, such as `{"year": {"$gte": 2020}}`. It precedes ranking.
            max_staleness: Seconds for which a learner may answer from its previous model rather
                than wait for a refit. By default, the result reflects every acknowledged write.
            **options: Numeric options of the channel's kind, such as `passes` or `effort`.
        """
        if frames.needs_alignment(cues):
            cues, _ = frames.align_columns(self.info(), cues)
        request, is_single = inputs.build_recall_request(
            self.name, cues, k, min_score, scope, where, max_staleness, options
        )
        return results.build_recall_result(self._backend.execute(request), is_single, k)

    def recall_stream(
        self,
        cues: Iterable[ArrayLike],
        k: int | None = None,
        min_score: float | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        max_staleness: float | None = None,
        window: int = DEFAULT_STREAM_WINDOW,
        **options: Any,
    ) -> Iterator[Recall]:
        """Yield the result of `recall` for each item of `cues`, in order, with pipelining.

        Closing or discarding the iterator cancels the requests in flight.

        Args:
            cues: Vectors of shape (key_dim,) or batches of shape (rows, key_dim).
            k: As in `recall`.
            min_score: As in `recall`.
            scope: As in `recall`.
            where: As in `recall`.
            max_staleness: As in `recall`.
            window: Maximum number of requests in flight.
            **options: As in `recall`.
        """
        pending: deque[tuple[Callable[[], Any], bool]] = deque()

        def drain(max_pending: int) -> Iterator[Recall]:
            while len(pending) > max_pending:
                wait_for_response, is_single = pending.popleft()
                yield results.build_recall_result(wait_for_response(), is_single, k)

        try:
            for item in cues:
                try:
                    if frames.needs_alignment(item):
                        item, _ = frames.align_columns(self.info(), item)
                    request, is_single = self._build_stream_request(
                        item, k, min_score, scope, where, max_staleness, options
                    )
                    pending.append((self._backend.submit(request), is_single))
                except AmserveError:
                    yield from drain(0)
                    raise
                yield from drain(max(window, 1) - 1)
            yield from drain(0)
        finally:
            pending.clear()  # cancels them, even if a traceback keeps this frame alive

    def train_stream(
        self, batches: Iterable[TrainArguments], errors: bool = False
    ) -> Iterator[Any]:
        """Yield the result of `train` for each item of `batches`.

        Items are applied in order as the results are consumed. The first error ends the stream.

        Args:
            batches: Dicts of `train` keywords, or tuples (keys, values, labels, weights).
            errors: As in `train`.
        """
        for batch in batches:
            yield self.train(**inputs.to_train_keywords(batch, errors))

    def get(self, ids: Identifiers, *, scope: Identifier | None = None) -> Any:
        """Return the `Entry` of each id, or None for an id that does not exist.

        Args:
            ids: One id, which returns one result, or a sequence, which returns a list.
            scope: Namespace of the ids.
        """
        request = self._build_get_request(ids, scope)
        response = self._backend.execute(request)
        return results.build_get_result(response, request.ids, inputs.is_scalar(ids))

    def delete(
        self,
        ids: Identifiers | None = None,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> int:
        """Delete entries atomically, by `ids` or by `where`, and return the number deleted.

        Args:
            ids: One id or a sequence of ids. Ids that do not exist are ignored.
            scope: Namespace of the entries.
            where: A filter on metadata, as in `recall`. It must not be empty.
            all_scopes: Whether `where` applies to every scope.
        """
        request = inputs.build_delete_request(self.name, ids, scope, where, all_scopes)
        return self._write(request).deleted

    def update(
        self,
        ids: Identifiers,
        labels: Identifiers | None = None,
        payloads: Payloads | None = None,
        metadata: Any = None,
        ttl: Durations | None = None,
        *,
        scope: Identifier | None = None,
    ) -> int:
        """Replace fields of entries atomically, and return the number of entries updated.

        The arguments are those of `store`. One that is omitted keeps its values, a None item clears
        its field, and an infinite `ttl` removes the expiry. Ids that do not exist are ignored.
        """
        request = inputs.build_update_request(
            self.name, ids, labels, payloads, metadata, ttl, scope
        )
        return self._write(request).updated

    def drop_scope(self, scope: Identifier | None) -> int:
        """Delete the entries and settings of `scope` atomically, and return the number deleted."""
        return self._write(messages.DropScopeRequest(self.name, inputs.to_scope(scope))).deleted

    def drop_label(self, label: Identifier) -> int:
        """Forget `label`, delete the entries that have it, and return the number deleted."""
        return self._write(self._build_drop_label_request(label)).deleted

    def rename_label(self, old: Identifier, new: Identifier) -> None:
        """Rename the label `old`, in the model and in the entries."""
        self._write(self._build_rename_request(old, new))

    def configure(self, *, scope: Identifier | None = None, **options: Any) -> None:
        """Change `min_score` or the limits of the channel, or of `scope`. None resets an option."""
        self._write(inputs.build_configure_request(self.name, options, scope))

    def calibrate(
        self,
        cues: ArrayLike,
        labels: Identifiers | None = None,
        ids: Identifiers | None = None,
        max_error: float = messages.DEFAULT_MAX_ERROR,
        *,
        scope: Identifier | None = None,
    ) -> float:
        """Set and return the lowest `min_score` that bounds the share of wrong hits among hits.

        The bound holds with 95% confidence for cues that are distributed like `cues`.

        Args:
            cues: Shape (rows, key_dim). They must not have been stored or trained.
            labels: The expected label of each cue, or None for a cue that should miss.
            ids: The expected id of each cue, instead of `labels`.
            max_error: The bound, between 0 and 1.
            scope: Namespace to search, and whose threshold is set.

        Raises:
            InvalidArgument: The cues are too few for `max_error`.
        """
        if frames.needs_alignment(cues):
            cues, _ = frames.align_columns(self.info(), cues)
        request = inputs.build_calibrate_request(self.name, cues, labels, ids, max_error, scope)
        return cast("float", self._write(request).min_score)

    def list_scopes(self) -> dict[Identifier | None, int]:
        """Return the number of entries in each scope that has any. None is the default scope."""
        response = self._backend.execute(messages.ListScopesRequest(self.name))
        return dict(zip(response.scopes, response.counts, strict=True))

    def scan(
        self,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> Iterator[Entry]:
        """Iterate over the entries that pass `where`, in `scope` or in all scopes, page by page.

        An entry that exists for the whole scan is yielded exactly once. Through an alias, the scan
        stays on the channel on which it started.
        """
        request = self._build_selection(messages.ScanRequest, scope, where, all_scopes)
        request.channel = self.info()["name"]  # a cursor is valid in one channel only

        def iterate_entries(page: messages.EntriesResponse) -> Iterator[Entry]:
            yield from results.build_entries(page)
            while page.cursor:
                request.cursor = page.cursor
                page = self._backend.execute(request)
                yield from results.build_entries(page)

        # The first page is read eagerly, so that errors are raised by this call.
        return iterate_entries(self._backend.execute(request))

    def count(
        self,
        *,
        scope: Identifier | None = None,
        where: Where | None = None,
        all_scopes: bool = False,
    ) -> int:
        """Return the number of entries that pass `where`, in `scope` or in all scopes."""
        request = self._build_selection(messages.CountRequest, scope, where, all_scopes)
        return int(self._backend.execute(request).count)

    def info(self, *, scope: Identifier | None = None) -> dict[str, Any]:
        """Return the channel's kind, options and size, and the threshold of `scope`."""
        return dict(
            self._backend.execute(messages.InfoRequest(self.name, inputs.to_scope(scope))).info
        )

    def checkpoint(self) -> None:
        """Write a checkpoint and truncate the log, which removes deleted data from the disk."""
        self._backend.execute(messages.CheckpointRequest(self.name))

    def snapshot(self, path: StrPath, include_training_rows: bool = False) -> None:
        """Write the channel atomically to the file `path` on the caller's machine.

        Args:
            path: The file to create or replace.
            include_training_rows: Whether to include the training rows that a learner still holds,
                so that training resumes exactly. The answers are the same without them.
        """
        has_rows = to_flag(include_training_rows, "include_training_rows")
        with resolve_user_path(path) as resolved_path:
            self._backend.snapshot(self.name, resolved_path, has_rows)

    def _write(self, request: messages.MutationRequest) -> messages.WriteResponse:
        return self._complete_write(self._backend.execute(request))

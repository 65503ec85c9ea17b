"""Prometheus metrics, in a registry that is private to the server."""

import collections
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from amserve import kernels
from amserve.api.errors import Unavailable
from amserve.api.messages import StatsResponse
from amserve.arrays import Floats
from amserve.engine.engine import Engine
from amserve.engine.observer import Observer
from amserve.kernels.histogram import ScoreHistogram
from amserve.server.admission import AdmissionController
from amserve.server.http.listener import HttpListener
from amserve.server.keys import ApiKeys

# From 5 µs to 50 s.
_LATENCY_BUCKETS = [float(f"{step}e{power}") for power in range(-6, 2) for step in (1, 2, 5)][2:]
_BUCKET_LABELS = [*map(str, _LATENCY_BUCKETS), "+Inf"]
_DURATION_BUCKETS = _LATENCY_BUCKETS[7:]
# Finer towards 1, where the scores of embedding models with a high baseline cosine lie.
_SCORE_BUCKETS = [
    *(percent / 100 for percent in (*range(0, 70, 10), *range(70, 90, 5), *range(90, 99, 2))),
    *(0.99, 0.999),
]
_SCORE_LABELS = [*map(str, _SCORE_BUCKETS), "+Inf"]
# Bounds label cardinality. Further channels share the empty label.
_MAX_LABELLED_CHANNELS = 200


class _CallSeries:
    """Totals of one kind of request. The locks of prometheus_client would slow a small recall."""

    __slots__ = ("bucket_counts", "hits", "rows", "scores", "seconds")

    def __init__(self) -> None:
        self.bucket_counts = [0] * len(_BUCKET_LABELS)
        self.seconds = 0.0
        self.rows = self.hits = 0
        self.scores = ScoreHistogram(_SCORE_BUCKETS)


# By verb, status and transport.
type _ChannelSeries = dict[tuple[str, str, str], _CallSeries]


class Metrics(Observer, Collector):
    """Counters and histograms of requests and engine events, exported through `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="amserve", registry=registry)
        histogram = partial(
            Histogram, namespace="amserve", registry=registry, buckets=_LATENCY_BUCKETS
        )
        self._evictions = counter("evictions", "Entries evicted from a full channel.", ["channel"])
        self._expirations = counter("expirations", "Entries freed after their ttl.", ["channel"])
        self._syncs = histogram("sync_seconds", "Latency of a group commit.")
        self._synced_writes = counter("synced_writes", "Writes in group commits.")
        self._saves = histogram(
            "snapshot_seconds",
            "Duration of a checkpoint, snapshot, restore or recovery.",
            ["operation"],
            buckets=_DURATION_BUCKETS,
        )
        self._series: dict[str, _ChannelSeries] = {"": {}}
        # amserve_errors has no channel label, so it must not decrease when a channel is dropped.
        self._removed_errors = collections.Counter[tuple[str, str]]()
        registry.register(self)

    def record_call(
        self,
        verb: str,
        channel: str,
        status: str,
        seconds: float,
        rows: int,
        hits: int,
        transport: str = "grpc",
        call_count: int = 1,
        scores: Floats | None = None,
    ) -> None:
        """Record completed requests. Call it from the event loop only.

        Args:
            verb: Type of the request.
            channel: Name of the channel. Empty unless it exists, so clients cannot create labels.
            status: "OK" or the error's `reason`.
            seconds: Latency from arrival to response.
            rows: Number of rows in the request.
            hits: For a recall, the number of cues whose best result was found.
            transport: "grpc" or "http".
            call_count: Number of requests that were merged. `rows` and `hits` are their totals.
            scores: For a recall, the scores of all results, equally many for each of `rows`.
        """
        channel_series = self._series.get(channel)
        if channel_series is None:
            if len(self._series) > _MAX_LABELLED_CHANNELS:
                channel = ""
            channel_series = self._series.setdefault(channel, {})
        series = channel_series.get((verb, status, transport))
        if series is None:
            series = channel_series[verb, status, transport] = _CallSeries()
        series.bucket_counts[bisect_left(_LATENCY_BUCKETS, seconds)] += call_count
        series.seconds += seconds * call_count
        series.rows += rows
        series.hits += hits
        if scores is not None and rows:
            series.scores.add_scores(scores, len(scores) // rows)

    def remove_dropped_channels(self, engine: Engine) -> None:
        """Remove the series of the names that `engine` lacks. Call it from the event loop only."""
        for channel in [name for name in self._series if name]:
            if engine.find_open_channel(channel):
                continue
            self._removed_errors = self._removed_errors + _count_errors(self._series.pop(channel))
            for metric in (self._evictions, self._expirations):
                metric.remove_by_labels({"channel": channel})

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of requests. Runs in the exporter's thread, so it iterates copies."""
        labels = ["call", "channel", "status", "transport"]
        calls = HistogramMetricFamily("amserve_call_seconds", "Request latency.", labels=labels)
        scores = HistogramMetricFamily(
            "amserve_best_score", "Score of each cue's best result.", labels=["channel"]
        )
        rows, errors, hits, misses = (
            CounterMetricFamily(f"amserve_{name}", help_text, labels=labels)
            for name, help_text, labels in (
                ("rows", "Rows in successful requests.", ["call", "channel"]),
                ("errors", "Failed requests.", ["call", "reason"]),
                ("hits", "Cues whose best result was found.", ["channel"]),
                ("misses", "Cues whose best result was a miss.", ["channel"]),
            )
        )
        error_counts = self._removed_errors
        for channel, channel_series in self._series.copy().items():
            channel_series = channel_series.copy()
            error_counts = error_counts + _count_errors(channel_series)
            row_counts, hit_count = collections.Counter[str](), 0
            for (verb, status, transport), series in channel_series.items():
                counts = accumulate(series.bucket_counts.copy())
                buckets = list(zip(_BUCKET_LABELS, counts, strict=True))
                calls.add_metric([verb, channel, status, transport], buckets, series.seconds)
                if status == "OK":
                    row_counts[verb] += series.rows
                    hit_count += series.hits
            for verb, row_count in row_counts.items():
                rows.add_metric([verb, channel], row_count)
            if "recall" in row_counts:
                hits.add_metric([channel], hit_count)
                misses.add_metric([channel], row_counts["recall"] - hit_count)
                histograms = [series.scores for series in channel_series.values()]
                score_counts = np.sum([item.counts for item in histograms], axis=0).cumsum()
                buckets = list(zip(_SCORE_LABELS, score_counts.tolist(), strict=True))
                scores.add_metric([channel], buckets, sum(item.total for item in histograms))
        for verb_and_reason, error_count in error_counts.items():
            errors.add_metric(verb_and_reason, error_count)
        yield from (calls, rows, errors, hits, misses, scores)

    def get_stats(self, channel: str) -> StatsResponse:
        """Return the counters of `channel`, or raise Unavailable if it shares them with others."""
        channel_series = self._series.get(channel, {})
        if not channel_series and len(self._series) > _MAX_LABELLED_CHANNELS:
            raise Unavailable(f"only {_MAX_LABELLED_CHANNELS} channels have their own metrics")
        calls = [item for key, item in channel_series.items() if key[0] not in ("info", "stats")]
        recalls = [item for key, item in channel_series.items() if key[:2] == ("recall", "OK")]
        recalls = recalls or [_CallSeries()]
        return StatsResponse(
            sum(sum(series.bucket_counts) for series in calls),
            sum(series.rows for series in recalls),
            sum(series.hits for series in recalls),
            np.array(_LATENCY_BUCKETS),
            np.sum([series.bucket_counts for series in recalls], axis=0).tolist(),
            np.array(_SCORE_BUCKETS),
            np.sum([series.scores.counts for series in recalls], axis=0).tolist(),
        )

    def on_log_sync(self, seconds: float, writes: int) -> None:
        self._syncs.observe(seconds)
        self._synced_writes.inc(writes)

    def on_state_saved(self, operation: str, seconds: float) -> None:
        self._saves.labels(operation).observe(seconds)

    def on_entries_removed(self, channel: str, evicted: int, expired: int) -> None:
        label = channel if channel in self._series else ""
        self._evictions.labels(label).inc(evicted)
        self._expirations.labels(label).inc(expired)


def _count_errors(channel_series: _ChannelSeries) -> collections.Counter[tuple[str, str]]:
    """Return the number of failed requests by verb and reason."""
    counts = collections.Counter[tuple[str, str]]()
    for (verb, status, _), series in channel_series.items():
        if status != "OK":
            counts[verb, status] += sum(series.bucket_counts)
    return counts


class StateCollector(Collector):
    """Collects the current state of `engine`, `admission`, `http` and `keys` at each scrape."""

    def __init__(
        self, engine: Engine, admission: AdmissionController, http: HttpListener, keys: ApiKeys
    ) -> None:
        self._engine = engine
        self._admission = admission
        self._http = http
        self._keys = keys

    def collect(self) -> Iterator[Metric]:
        engine, admission = self._engine, self._admission
        families = {
            name: GaugeMetricFamily(
                f"amserve_channel_{name}", help_text, labels=["channel", "kind"]
            )
            for name, help_text in (
                ("entries", "Stored entries."),
                ("capacity", "Entry limit of a channel that rejects stores when full."),
                ("bytes", "Memory in use."),
                ("position", "Log position of the last write."),
                ("log_bytes", "Size of the log since the last checkpoint."),
                ("min_score", "Score threshold, as in info()."),
                ("rolling_error", "Recent error of a learner on rows before it learns them."),
            )
        }
        for channel in engine.list_open_channels():
            state, labels = channel.state, [channel.name, channel.state.kind]
            families["entries"].add_metric(labels, state.table.entry_count)
            if state.capacity and not state.limits.max_entries:
                families["capacity"].add_metric(labels, state.capacity)
            families["bytes"].add_metric(labels, state.memory.nbytes + state.table.nbytes)
            families["position"].add_metric(labels, state.position)
            families["min_score"].add_metric(labels, state.get_min_score(None))
            if (rolling_error := state.rolling_error.value) is not None:
                families["rolling_error"].add_metric(labels, rolling_error)
            if channel.log:
                families["log_bytes"].add_metric(labels, channel.log.log_bytes)
        yield from families.values()
        for name, help_text, value in (
            ("damaged_channels", "Channels that cannot be opened.", len(engine.damaged)),
            ("memory_reserved_bytes", "Memory reserved by channels.", engine.quota.used),
            ("memory_limit_bytes", "Memory limit for all channels.", engine.quota.limit),
            ("pending_calls", "Requests that await a response.", admission.request_count),
            ("pending_bytes", "Memory of pending requests.", admission.reserved_bytes),
            ("streams", "Open streams and transfers.", admission.stream_count),
            ("http_connections", "Open HTTP connections.", self._http.connection_count),
            ("keys_file_invalid", "1 if the last reload failed.", int(self._keys.is_file_invalid)),
        ):
            yield GaugeMetricFamily(f"amserve_{name}", help_text, value)
        if (staleness := engine.log.staleness) is not None:
            help_text = "This replica has applied all writes acknowledged before this age."
            yield GaugeMetricFamily("amserve_replica_staleness_seconds", help_text, staleness)
        build = GaugeMetricFamily("amserve_kernel_info", "The kernels in use.", labels=["simd"])
        build.add_metric([kernels.VARIANT], 1)
        yield build

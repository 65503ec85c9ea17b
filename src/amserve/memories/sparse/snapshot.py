"""Conversion to and from snapshot arrays, which describe the live rows without the tombstones."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.api.limits import MAX_MAGNITUDE
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.sparse_encoder import DRIFT_FEATURES, MAX_RANK
from amserve.kernels.sparse_postings import pack_lists
from amserve.memories.base import Options
from amserve.memories.sparse.allocation import allocate_zeros, slice_chunks
from amserve.memories.sparse.baseline import FitBaseline
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.index import SparseIndex
from amserve.memories.sparse.originals import OriginalKeys
from amserve.memories.sparse.postings import PostingLists, Words
from amserve.memories.sparse.rebuild_policy import MAX_EXACT_ENTRIES, RebuildPolicy
from amserve.memories.sparse.refit import Fit, IncrementalRefit, get_refit_duration
from amserve.memories.sparse.table import ENTRY_DTYPE, ENTRY_FIELDS, MAX_ENTRIES, EntryTable
from amserve.memories.sparse.whitening import WhiteningTransform
from amserve.memories.sparse.writer import IndexWriter
from amserve.runtime.background import run_in_background
from amserve.storage.chunked import ChunkedArray
from amserve.storage.migrations import register_migration
from amserve.storage.validation import STORABLE_RANGE, iter_array_chunks, require_array

_COUNT_RANGE = (0, 1 << 60)
_UNIT_RANGE = (-1.01, 1.01)  # of a unit vector's components, allowing for rounding
# Bounds the ratio of the entries to those at a fit, both ways, even while a refit is in progress.
_MAX_FIT_RATIO = 16
# Marks migrated arrays, which lack the original keys, sketches and lists. It is never written.
_MIGRATED = "migrated"
_REFIT_PREFIX = "refit_"


def to_arrays(writer: IndexWriter) -> Arrays:
    """Return the snapshot arrays. The large ones are read from the index when they are needed."""
    index, policy = writer.index, writer.policy
    table, whitening = index.table, index.encoder.whitening
    rows = table.get_live_rows()
    columns = {name: table.entries[name] for name in ENTRY_FIELDS}
    columns |= {"directions": table.directions, "sketches": table.sketches, "values": table.values}
    arrays = {name: _select_rows(column, rows) for name, column in columns.items()}
    arrays["scope"], arrays["slot"] = table.scopes[rows], table.slots[rows]
    arrays["counts"] = np.array([policy.entries_at_fit, policy.added_since_fit], np.int64)
    if index.originals:
        arrays["exact_keys"] = index.originals.export_keys(arrays["slot"]).as_array()
    if table.centre is not None:
        arrays["centre"] = table.centre
    if whitening and policy.baseline:
        arrays |= export_fit(whitening, policy.baseline) | _export_lists(index, rows)
        arrays["sums"], arrays["list_scopes"] = policy.sums, _hash_scopes(arrays["scope"])
    if writer.refit:
        arrays |= _export_refit(writer.refit, rows)
    return arrays


def from_arrays(
    arrays: Arrays, slots: Indices, options: Options, originals: OriginalKeys | None
) -> IndexWriter:
    """Return the state in untrusted `arrays`, which must hold exactly the ascending `slots`.

    The keys are copied to the empty `originals`, unless that is None.
    """
    fit_count, added_count = require_array(arrays, "counts", np.int64, (2,), _COUNT_RANGE).tolist()
    _check_fit_count("counts", fit_count, len(slots))
    dim = options.key_dim
    whitening, baseline = load_fit(arrays, dim) if fit_count else (None, None)
    encoder = SparseEncoder(dim, options.seed, whitening, fit_count)
    table = _load_entries(arrays, slots, options)
    is_stored = _MIGRATED not in arrays  # otherwise the keys are derived from the directions
    with ExitStack() as stack:
        if originals and is_stored:
            copy_keys = partial(_load_originals, arrays, table, originals)
            stack.enter_context(run_in_background(copy_keys, 4 * dim * len(slots)))
        _load_directions(arrays, table)
        postings, sums = _load_postings(arrays, table, encoder)
    if originals and not is_stored:
        _load_originals(arrays, table, originals)
    index = SparseIndex(table, originals, encoder, postings)
    has_refit = _REFIT_PREFIX + "counts" in arrays
    refit = _load_refit(arrays, index, options.seed) if has_refit else None
    policy = RebuildPolicy(fit_count, added_count, baseline, sums)
    return IndexWriter(index, policy, options.seed, refit)


def export_fit(whitening: WhiteningTransform, baseline: FitBaseline) -> Arrays:
    """Return the arrays of a transform and its baseline."""
    return _export_whitening(whitening) | {
        "drift": baseline.feature_means,
        "min_energies": baseline.min_energies,
        "fit_mean": baseline.centre,
        "max_shift": np.array(baseline.max_shifts),
    }


def load_fit(arrays: Arrays, key_dim: int) -> tuple[WhiteningTransform, FitBaseline]:
    """Return the transform and the baseline in the untrusted output of `export_fit`."""
    whitening = _load_whitening(arrays, key_dim, "")
    return whitening, FitBaseline(
        require_array(arrays, "drift", np.float64, (DRIFT_FEATURES,), (-1e30, 1e30)),
        require_array(arrays, "min_energies", np.float64, whitening.gains.shape, (0, 2)),
        require_array(arrays, "fit_mean", np.float32, (key_dim,), _UNIT_RANGE),
        tuple(require_array(arrays, "max_shift", np.float64, (2,), (-1, 1e30)).tolist()),
    )


@register_migration("sparse", 1)
def _migrate_version_1(options: dict[str, Any], arrays: Arrays) -> None:
    """Version 1 has no original keys and no baseline. Its first removal causes a refit."""
    arrays[_MIGRATED] = np.empty(0)
    arrays["counts"] = require_array(arrays, "counts", np.int64, (4,))[:2]
    if "axes" in arrays:
        rank, key_dim = require_array(arrays, "axes", np.float32, (None, None)).shape
        arrays["drift"] = require_array(arrays, "drift", np.float64, (2, DRIFT_FEATURES))[0]
        arrays["min_energies"], arrays["max_shift"] = np.zeros(rank), np.full(2, -1.0)
        arrays["fit_mean"] = np.zeros(key_dim, np.float32)


def _select_rows(column: NDArray[Any], rows: Indices) -> NDArray[Any]:
    """Return `column[rows]` without copying it, which is safe since committed rows are constant."""

    def iter_chunks() -> Iterator[NDArray[Any]]:
        for chunk in slice_chunks(len(rows), max(column[:1].nbytes // 4, 1)):
            yield column[rows[chunk]]

    shape = (len(rows), *column.shape[1:])
    if 0 in shape:
        return column[rows]
    return ChunkedArray(column.dtype, shape, iter_chunks).as_array()


def _export_whitening(whitening: WhiteningTransform) -> Arrays:
    return {
        "axes": whitening.axes,
        "gains": whitening.gains,
        "keeps_rest": np.array([whitening.keeps_residual]),
        "fold": np.array([whitening.fold_frequency], np.float64),
    }


def _export_lists(index: SparseIndex, rows: Indices) -> Arrays:
    """Return the lists of the units. Later writes modify no part of the arena in their spans."""
    width, arena = index.encoder.width, index.postings.arena
    spans, word_count = index.postings.spans[:width].copy(), len(rows) * index.encoder.active_units

    @cache
    def pack_arrays() -> tuple[Words, Words]:
        row_map = np.zeros(int(rows[-1]) + 1, np.int32)
        row_map[rows] = np.arange(1, len(rows) + 1)
        lengths, words = np.zeros(width, np.uint32), allocate_zeros((word_count + 1,), np.uint32)
        pack_lists(spans, arena, row_map, lengths, words)
        return lengths, words[:word_count]

    return {
        "list_lengths": ChunkedArray(np.uint32, (width,), lambda: pack_arrays()[:1]).as_array(),
        "list_rows": ChunkedArray(np.uint32, (word_count,), lambda: pack_arrays()[1:]).as_array(),
    }


def _hash_scopes(scopes: NDArray[np.int32]) -> NDArray[np.uint64]:
    return np.array([xxhash.xxh3_64_intdigest(np.ascontiguousarray(scopes))], np.uint64)


def _export_refit(refit: IncrementalRefit, rows: Indices) -> Arrays:
    fit = refit.get_fit()
    arrays: Arrays = {"counts": np.array([refit.entry_count, refit.remaining_changes], np.int64)}
    if fit and refit.sample_rows is not None:
        arrays |= _export_whitening(fit.whitening)
        arrays["mean"], arrays["variance"] = fit.centre, np.array([fit.variance])
        arrays["sample"] = np.isin(rows, refit.sample_rows, kind="table")
        arrays["min_energies"] = refit.min_energies
    return {_REFIT_PREFIX + name: array for name, array in arrays.items()}


def _check_fit_count(name: str, fit_count: int, entry_count: int) -> None:
    max_count = min(_MAX_FIT_RATIO * (fit_count or MAX_EXACT_ENTRIES), MAX_ENTRIES)
    if not fit_count / _MAX_FIT_RATIO <= entry_count <= max_count:
        raise CorruptData(
            f"array {name!r} has a fit to {fit_count} entries, but there are {entry_count}"
        )


def _load_refit(arrays: Arrays, index: SparseIndex, seed: int) -> IncrementalRefit:
    prefix, row_count, dim = _REFIT_PREFIX, index.table.row_count, index.table.key_dim
    entry_count, remaining = require_array(arrays, prefix + "counts", np.int64, (2,)).tolist()
    _check_fit_count(prefix + "counts", entry_count, row_count)
    if not 0 < remaining <= min(get_refit_duration(entry_count, dim), row_count):
        raise CorruptData(f"array 'refit_counts' has {remaining} remaining changes")
    refit = IncrementalRefit(index, seed, entry_count, may_keep_centre=False)
    if prefix + "axes" not in arrays:
        return refit.resume(remaining, None, np.zeros(0, np.int64), np.zeros(0))
    fit = Fit(
        whitening := _load_whitening(arrays, dim, prefix),
        require_array(arrays, prefix + "mean", np.float32, (dim,), _UNIT_RANGE).copy(),
        require_array(arrays, prefix + "variance", np.float64, (1,), (0, 4)).item(),
    )
    sample_rows = np.flatnonzero(require_array(arrays, prefix + "sample", np.bool_, (row_count,)))
    shape = whitening.gains.shape
    min_energies = require_array(arrays, prefix + "min_energies", np.float64, shape, _COUNT_RANGE)
    return refit.resume(remaining, fit, sample_rows, min_energies)


def _load_postings(
    arrays: Arrays, table: EntryTable, encoder: SparseEncoder
) -> tuple[PostingLists, Indices]:
    """Return the posting lists of `table`, and the sums of `encoder` over its rows."""
    row_count, code_size = table.row_count, encoder.active_units
    list_count = encoder.first_scope_list + len(table.scope_sizes)
    postings, first_list = PostingLists(list_count, row_count * (2 + code_size)), 0
    # The lists of a row depend on its scope code, which a restore may renumber.
    if (
        encoder.width
        and _MIGRATED not in arrays
        and require_array(arrays, "list_scopes", np.uint64, (1,))
        == _hash_scopes(table.scopes[:row_count])
    ):
        lengths = require_array(arrays, "list_lengths", np.uint32, (encoder.width,), None)
        _load_rows(arrays, "list_rows", postings.arena[: row_count * code_size], None)
        postings.load_lists(lengths, row_count, code_size)
        # Codes without units give the lists of the scopes and the digest buckets.
        codes, sums = np.zeros((row_count, 2), np.uint32), encoder.encode_rows(table, 0, 0)[1]
        encoder.kernel.encode_rows(table.keys, 0, codes, sums, 0, row_count)
        first_list = encoder.width
        sums = require_array(arrays, "sums", np.int64, sums.shape, (-(1 << 62), 1 << 62))
    else:
        codes, sums = encoder.encode_rows(table, 0, row_count)
    postings.count_codes(codes)
    postings.allocate_lists(slice(first_list, None), None, None)
    postings.fill_lists(table, 0, codes)
    postings.publish_lists(slice(None))
    return postings, sums


def _load_originals(arrays: Arrays, table: EntryTable, originals: OriginalKeys) -> None:
    row_count, dim = table.row_count, table.key_dim
    chunks: Iterator[Floats]
    if _MIGRATED in arrays:
        rows = np.arange(row_count)
        chunks = (table.reconstruct_keys(rows[chunk]) for chunk in slice_chunks(row_count, dim))
        chunks = (np.clip(keys, *STORABLE_RANGE, out=keys) for keys in chunks)
    else:
        chunks = iter_array_chunks(
            arrays, "exact_keys", np.float32, (row_count, dim), STORABLE_RANGE
        )
    start = 0
    for keys in chunks:
        slots = table.slots[start : start + len(keys)].astype(np.int64)
        originals.commit_keys(slots, originals.stage_keys(slots, keys, True), slots[:0])
        start += len(keys)


def _load_entries(arrays: Arrays, slots: Indices, options: Options) -> EntryTable:
    """Return the table without its directions and sketches."""
    row_count, dim, centre = len(slots), options.key_dim, None
    if "centre" in arrays:
        centre = require_array(arrays, "centre", np.float32, (dim,), _UNIT_RANGE).copy()
    values = require_array(arrays, "values", np.float32, (row_count, options.value_dim or 0), None)
    if np.isinf(values).any():
        raise CorruptData("array 'values' contains infinity")
    maxima = [(1 << 64) - 1, MAX_MAGNITUDE * dim, 1, 4, MAX_ENTRIES, 2 * MAX_ENTRIES]
    table = EntryTable(row_count, dim, options.value_dim, centre)
    for name, maximum in zip(ENTRY_FIELDS, maxima, strict=True):
        column = require_array(arrays, name, ENTRY_DTYPE[name], (row_count,), (0, maximum))
        table.entries[name][:row_count] = column
    if not np.array_equal(np.sort(table.slots[:row_count]), slots):
        raise CorruptData(f"array 'slot' does not match the channel's {row_count} entries")
    table.values[:row_count] = values
    table.reserve_rows(slots, table.scopes[:row_count].astype(np.int64))
    table.commit_rows(row_count)
    return table


def _load_directions(arrays: Arrays, table: EntryTable) -> None:
    row_count = table.row_count
    bounds = _UNIT_RANGE if table.centre is None else (-127, 127)
    _load_rows(arrays, "directions", table.directions[:row_count], bounds)
    if _MIGRATED not in arrays:
        _load_rows(arrays, "sketches", table.sketches[:row_count], None)  # any bytes are valid
    elif table.sketches.size:
        run_in_parallel(table.keys.write_sketches, row_count, table.key_dim)


def _load_rows(
    arrays: Arrays, name: str, target: NDArray[Any], bounds: tuple[float, float] | None
) -> None:
    """Fill `target` from the array `name` without holding a second copy of it."""
    for chunk in iter_array_chunks(arrays, name, target.dtype, target.shape, bounds):
        target[: len(chunk)], target = chunk, target[len(chunk) :]


def _load_whitening(arrays: Arrays, key_dim: int, prefix: str) -> WhiteningTransform:
    axes = require_array(arrays, name := prefix + "axes", np.float32, (None, key_dim), _UNIT_RANGE)
    if not 1 <= len(axes) <= MAX_RANK:
        raise CorruptData(f"array {name!r} must have 1 to {MAX_RANK} rows, got {len(axes)}")
    gains = require_array(arrays, prefix + "gains", np.float32, (len(axes),), (0, 1))
    keeps_residual = bool(require_array(arrays, prefix + "keeps_rest", np.bool_, (1,))[0])
    fold_frequency = require_array(arrays, prefix + "fold", np.float64, (1,), (0, 100)).item()
    return WhiteningTransform(axes, gains, keeps_residual, fold_frequency)

"""A memory of any kind behind an encoder of categorical columns and missing cells.

Each trained category gets a 0/1 column, in order of arrival. Untrained categories, and those past
the capacity, are hashed (Weinberger et al., 2009, "Feature Hashing for Large Scale Multitask
Learning"). A missing number becomes the column's typical value and sets an indicator. Only `train`
changes these statistics, so they hold no trace of an entry.
"""

from typing import NamedTuple

import numpy as np

from amserve.api.categories import CODE_LIMIT
from amserve.api.errors import InvalidArgument
from amserve.arrays import Arrays, Floats, Indices
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.tabular import HASHED_COLUMN_COUNT, encode_rows
from amserve.memories.base import Commit, EntryBatch, Memory, Options, TrainBatch
from amserve.memories.encoded import EncodedMemory, Encoder, KeyIndex
from amserve.storage.validation import STORABLE_RANGE, require_array

_MIN_CATEGORY_CAPACITY = 384  # over all columns; padding to a power of two adds more
_MAX_INDICATORS = 8  # further columns share them, so the option barely widens a key
# A fill value is final after this many cells, so that it means the same in all later rows.
_FILL_CELL_COUNT = 64
# A learner scales each column, so a dense hash would outweigh the other columns.
_LEARNER_HASH_COUNT = 8
_CELL_NANOS = 50


class TableStatistics(NamedTuple):
    """What `train` has taught the encoder. Immutable once committed.

    Attributes:
        fill_values: (numeric columns,) interquartile means of `first_cells`, or 0.
        cell_counts: (numeric columns,) number of cells in each row of `first_cells`.
        first_cells: (numeric columns, cells) first trained cells of each column, ascending.
        categories: (capacity,) column and code of each trained category, followed by zeros.
    """

    fill_values: Floats
    cell_counts: Indices
    first_cells: Floats
    categories: Indices


class TableEncoder:
    """The layout of encoded rows for a channel with `options`, whose kind is `memory_type`."""

    def __init__(self, options: Options, memory_type: type[Memory]) -> None:
        if options.encoder is not None:
            message = "a channel with an encoder takes neither categorical nor missing='impute'"
            raise InvalidArgument(message, argument="encoder")
        categorical = _find_categorical_columns(options)
        numeric = np.delete(np.arange(options.key_dim), categorical)
        indicator_count = min(len(numeric), _MAX_INDICATORS) if options.missing == "impute" else 0
        can_train = memory_type.stage_train is not Memory.stage_train
        hash_count = _LEARNER_HASH_COUNT if can_train else HASHED_COLUMN_COUNT
        self.layout = numeric, categorical, indicator_count, hash_count
        self.in_dim, self.numeric_count = options.key_dim, len(numeric)
        self.out_dim = fixed_dim = len(numeric) + indicator_count
        if len(categorical):
            self.out_dim = fixed_dim = fixed_dim + HASHED_COLUMN_COUNT
            if can_train:
                self.out_dim = next_power_of_two(fixed_dim + _MIN_CATEGORY_CAPACITY)
        self._capacity = self.out_dim - fixed_dim
        self._cell_count = _FILL_CELL_COUNT if indicator_count and can_train else 0
        self.row_nanos = _CELL_NANOS * len(categorical) + self.out_dim
        self.nbytes = len(numeric) * (20 + 4 * self._cell_count) + 8 * self._capacity

    def create_statistics(self) -> TableStatistics:
        """Return the statistics of no rows."""
        count = self.numeric_count
        return TableStatistics(
            np.zeros(count, np.float32),
            np.zeros(count, np.int64),
            np.zeros((count, self._cell_count), np.float32),
            np.zeros(self._capacity, np.int64),
        )


def _find_categorical_columns(options: Options) -> Indices:
    indices = {name: index for index, name in enumerate(options.key_names or ())}
    columns: set[int] = set()
    for column in options.categorical or ():
        index = indices.get(column, -1) if isinstance(column, str) else column
        if not 0 <= index < options.key_dim:
            raise InvalidArgument(
                f"categorical has {column!r}, which is neither in key_names nor an index below "
                f"key_dim={options.key_dim}",
                argument="categorical",
            )
        if index in columns:
            message = f"categorical has the column {column!r} twice"
            raise InvalidArgument(message, argument="categorical")
        columns.add(index)
    return np.array(sorted(columns), np.int64)


class TabularMemory(EncodedMemory):
    """Encodes rows with the options `categorical` and `missing`. See `EncodedMemory`.

    An entry keeps the encoding that it was stored with, and a cue that equals its raw key gets that
    encoding too. So entries hold while training changes the statistics.
    """

    raw_keys_array = "table.keys"
    raw_key_range = None  # they may hold NaN
    zero_key_detail = "is all zero, or nearly, and this channel compares keys by direction"
    keys_noun = "rows"
    _encoder: TableEncoder

    def __init__(self, options: Options, memory_type: type[Memory]) -> None:
        super().__init__(options, memory_type)
        self._statistics, self._names = self._encoder.create_statistics(), options.key_names
        self._raw_key_index = KeyIndex()  # empty for a kind without `train`
        # A raw key is no valid value if it has NaN, and a category code is no quantity.
        self.autoassociative = False
        self.allows_missing = True
        self.directional = False  # code 0 is a category; the encoded key is checked instead

    @classmethod
    def create_encoder(
        cls, options: Options, memory_type: type[Memory]
    ) -> tuple[TableEncoder, dict[str, object]]:
        encoder = TableEncoder(options, memory_type)
        # The inner memory finds the columns that encode categories and gaps in `categorical`.
        added_columns = tuple(range(encoder.numeric_count, encoder.out_dim))
        return encoder, {"categorical": added_columns, "missing": "error"}

    @staticmethod
    def _get_own_bytes(encoder: TableEncoder) -> int:
        return encoder.nbytes

    @staticmethod
    def _get_key_bytes(encoder: Encoder) -> int:
        return 2 * EncodedMemory._get_key_bytes(encoder)  # `_raw_key_index` has a copy

    def _encode_keys(self, keys: Floats, argument: str, first_row: int) -> Floats:
        return self._run_encoder(self._statistics, keys, False, argument, first_row)[0]

    def _encode_cues(self, cues: Floats, first_row: int, scope: int) -> Floats:
        encoded, _ = self._run_encoder(self._statistics, cues, False, "cues", first_row)
        if stored := self._raw_key_index.slots:
            slots = np.array([stored.get((scope, key), -1) for key in _to_bytes(cues)], np.int64)
            if (is_stored := slots >= 0).any():
                encoded[is_stored] = self._inner.read_entries(slots[is_stored])[0]
        self._check_directions(encoded, "cues", first_row)
        return encoded

    def _run_encoder(
        self, statistics: TableStatistics, keys: Floats, learn: bool, argument: str, first_row: int
    ) -> tuple[Floats, bool]:
        try:
            return encode_rows(self._encoder.layout, statistics, keys, learn)
        except ValueError as error:
            row, column = error.args
        name, cell = self._names[column] if self._names else column, keys[row, column]
        if np.isnan(cell):
            detail = f"contains NaN in column {name!r}; create the channel with missing='impute'"
        else:
            detail = (
                f"contains {cell:g} in the categorical column {name!r}, whose codes are integers "
                f"below {CODE_LIMIT:,} in magnitude"
            )
        raise InvalidArgument(detail, argument=argument, row=first_row + row)

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        self._check_row_count(len(batch.keys))
        statistics = self._statistics
        keys, is_new = self._run_encoder(statistics, batch.keys, False, "keys", 0)
        if is_new:
            statistics = TableStatistics._make(array.copy() for array in statistics)
            rows = slice(None) if batch.weights is None else batch.weights > 0
            keys[rows], _ = self._run_encoder(statistics, batch.keys[rows], True, "keys", 0)
        self._check_directions(keys, "keys", 0)
        batch = TrainBatch(keys, batch.values, batch.labels, batch.weights)
        commit_inner = self._inner.stage_train(batch, replay)
        if not is_new:
            return commit_inner

        def commit() -> None:
            commit_inner()
            self._statistics = statistics

        return commit

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        commit_entries = super().stage_entries(batch, replay)
        if self.train_target is None:
            return commit_entries
        keys = _to_bytes(batch.keys)

        def commit() -> None:
            commit_entries()
            self._raw_key_index.update(batch, keys)

        return commit

    def _export_own_state(self, shareable: bool) -> Arrays:
        statistics = self._statistics
        if shareable:
            cells = np.zeros_like(statistics.first_cells) + statistics.fill_values[:, None]
            statistics = statistics._replace(first_cells=cells)
        arrays = {f"table.{name}": array for name, array in statistics._asdict().items()}
        return super()._export_own_state(shareable) | arrays

    def _load_own_state(self, arrays: Arrays, entries: EntryBatch) -> None:
        empty, raw_keys = self._statistics, entries.keys
        limits = STORABLE_RANGE, (0, empty.first_cells.shape[1]), STORABLE_RANGE, (0, 2**62)
        self._statistics = TableStatistics._make(
            require_array(arrays, f"table.{name}", array.dtype, array.shape, within).copy()
            for (name, array), within in zip(empty._asdict().items(), limits, strict=True)
        )
        cells = {self.raw_keys_array: np.where(np.isnan(raw_keys), 0, raw_keys)}
        require_array(cells, self.raw_keys_array, np.float32, raw_keys.shape, STORABLE_RANGE)
        if self.train_target is not None:
            self._raw_key_index.update(entries, _to_bytes(raw_keys))


def _to_bytes(keys: Floats) -> list[bytes]:
    """Return the bytes of each row, which are the same for all NaNs and for both zeros."""
    return [key.tobytes() for key in np.where(np.isnan(keys), np.nan, keys + 0)]

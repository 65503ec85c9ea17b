"""The migration of a chain's state from version 1, which always has explicit `stages`."""

from typing import Any

import msgspec
import numpy as np

from amserve.api.errors import CorruptData
from amserve.api.limits import MAX_LABELS
from amserve.arrays import Arrays
from amserve.memories.base import Memory, Options
from amserve.memories.chain.codeword_classifier import select_regressor
from amserve.memories.chain.options import MAX_CAPACITY, ChainOptions, TotalSpec
from amserve.memories.parts import add_prefix, select_prefix
from amserve.memories.total import Total
from amserve.storage.migrations import migrate_state, register_migration
from amserve.storage.validation import require_array


@register_migration("chain", 1)
def _migrate_version_1(stored_options: dict[str, Any], arrays: Arrays) -> None:
    try:
        options = msgspec.convert(stored_options, ChainOptions)
    except ValueError as error:
        raise CorruptData(f"invalid snapshot options: {error}") from None
    slots = require_array(arrays, "slots", np.int64, (None,), (0, MAX_CAPACITY))
    arrays["slot"], arrays["scope"] = slots.astype(np.int32), np.zeros(len(slots), np.int32)
    arrays["is_fitted"] = np.ones(len(slots), np.bool_)  # the normaliser's keys were not recorded
    arrays["due"] = require_array(arrays, "due", np.int64, (2,)) * [1, 0]
    for index, spec in enumerate(options.specs[: options.active_stage_count]):
        if isinstance(spec, TotalSpec):
            _migrate_part(arrays, f"stage{index}", Total, options.build_total_options(index))
        elif index == 0:
            waiting = require_array(arrays, "stage0.waiting", np.int64, (None,))
            arrays["stage0.waiting"] = slots.searchsorted(waiting)
    if "trained.labels" in arrays:
        labels = require_array(arrays, "trained.labels", np.int64, (None,), (0, MAX_LABELS))
        indices = np.arange(labels.max(initial=0) + 1)
        arrays["trained.codeword_labels"] = np.where(np.isin(indices, labels), indices, -1)
        _migrate_part(arrays, "trained", *select_regressor(options))


def _migrate_part(arrays: Arrays, prefix: str, memory_type: type[Memory], options: Options) -> None:
    """Apply the migration of `memory_type` to the `arrays` with `prefix`."""
    part, kind = select_prefix(prefix, arrays), memory_type.__name__.lower()
    for name in add_prefix(prefix, part):
        del arrays[name]
    migrate_state(kind, 1, memory_type.state_version, msgspec.to_builtins(options), part)
    arrays |= add_prefix(prefix, part)

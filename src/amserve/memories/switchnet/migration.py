"""The migration of state version 1, whose samples of training rows become running statistics."""

from typing import Any

import numpy as np

from amserve.arrays import Arrays, Floats
from amserve.learning.novelty import Prototypes
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import ColumnStatistics, KeyScaler
from amserve.storage.migrations import register_migration
from amserve.storage.validation import STORABLE_RANGE, require_array


@register_migration("switchnet", 1)
def replace_samples(options: dict[str, Any], arrays: Arrays) -> None:
    """Keep the network and its scalers, and summarise the sampled rows."""
    known = require_array(arrays, "known", np.uint8, (None,))
    arrays["label_codes"] = np.where(known, np.arange(len(known)), -1)
    arrays["tally"] = np.append(require_array(arrays, "tally", np.float64, (2,)), 1.0)
    arrays |= ProbabilityCalibrator().export_state("")
    scaler, keys = _convert_sample(arrays, "key_")
    if scaler.has_shared_scale:
        prototypes = Prototypes(keys.shape[1])
        prototypes.set_centre(scaler.centre)
        prototypes.add_rows(keys, None)
        arrays |= prototypes.export_state("")
    if options.get("value_dim"):
        _convert_sample(arrays, "value_")
    else:
        arrays |= KeyScaler.identity(0).export_state("value_")
        arrays |= ColumnStatistics(0).export_state("value_")


def _convert_sample(arrays: Arrays, prefix: str) -> tuple[KeyScaler, Floats]:
    """Replace the arrays of one sample. Return its scaler, and its sampled and novel rows."""
    scaling = require_array(arrays, f"{prefix}scaling", np.float64, (2, None), (-1e60, 1e60))
    dim = scaling.shape[1]
    rows = require_array(arrays, f"{prefix}sample", np.float32, (None, dim), STORABLE_RANGE)
    size, _, limit, _ = require_array(arrays, f"{prefix}survey", np.float64, (4,), (0, 2**53))
    statistics, scaler = ColumnStatistics(dim), KeyScaler(scaling[0], scaling[1], float(limit))
    statistics.add_rows(rows[: int(size)])
    for name in ("scaling", "sample", "survey"):
        del arrays[prefix + name]
    arrays |= scaler.export_state(prefix) | statistics.export_state(prefix)
    return scaler, rows[rows.any(axis=1)]  # unused rows are zero

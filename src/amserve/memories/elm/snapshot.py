"""The training state as named arrays, which are part of the file format."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from amserve.api.errors import CorruptData
from amserve.api.limits import MAX_DIM
from amserve.arrays import Arrays
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import OutlierGuard
from amserve.learning.primal_ridge import SufficientStatistics, require_max_rows
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import KeyScaler
from amserve.memories.elm.blocks import DEFAULT_RIDGE, BlockState, BlockTrainer, Summary
from amserve.memories.elm.options import MAX_SHORT_DIM
from amserve.memories.elm.preprocessing import Preprocessor
from amserve.memories.elm.rows import PrioritySample, TrainingRows
from amserve.memories.elm.training_state import TrainingState
from amserve.storage.migrations import register_migration
from amserve.storage.validation import require_array

_POSITIVE_RANGE = (1e-100, 1e100)
_TARGET_RANGE = (-1e30, 1e30)


def export_training_state(
    trainer: BlockTrainer, state: TrainingState, shareable: bool = False
) -> Arrays:
    """Return the arrays of `state`. With `shareable`, its statistics omit their extreme rows."""
    blocks, summary = state.blocks, state.blocks.summary
    scaler, offset, guard, prototypes = blocks.preprocessor
    arrays: Arrays = {
        "counts": np.array([blocks.row_count, summary.row_count], np.int64),
        "origin": offset,
        "known": state.label_mask.view(np.uint8),
        **state.pending_rows.to_arrays("recent"),
    }
    if blocks.ridge != trainer.options.ridge:
        arrays["ridge"] = np.array([blocks.ridge])
    if not blocks.row_count:
        return arrays
    if not (isinstance(blocks.trainer, SufficientStatistics) and blocks.trainer.is_empty):
        arrays |= blocks.trainer.export_state()
    if trainer.sample_size:
        arrays |= blocks.sample.rows.to_arrays("sample") | {
            "sample_positions": blocks.sample.positions,
            "sample_importances": blocks.sample.log_importances,
            "label_rows": blocks.label_counts,
        }
    if guard:
        arrays |= scaler.export_state("") | guard.export_state("", shareable)
    if prototypes:
        arrays |= prototypes.export_state("", shareable)
    if summary.row_count:
        arrays |= summary.calibrator.export_state("")
        arrays["spacing"] = np.array([min(summary.spacing, 2.0)])  # the largest distance
    if summary.ridges is not None:
        arrays["ridges"] = summary.ridges
    if summary.solution:
        arrays["solution"], arrays["solution_energies"] = summary.solution
        if shareable:  # the moments of a label with one row are that row's features
            arrays.pop("moments", None)
    if summary.mixed_rows:
        arrays |= TrainingRows(*summary.mixed_rows).to_arrays("mixed")
    return arrays


def load_training_state(trainer: BlockTrainer, arrays: Arrays, label_count: int) -> TrainingState:
    """Return the state in the untrusted `arrays`, whose label codes are below `label_count`.

    Raises:
        CorruptData: An array is missing or invalid.
    """
    counts = require_array(arrays, "counts", np.int64, (2,), (0, 1 << 53))
    (row_count, summary_count), block_size = counts.tolist(), trainer.block_size
    if summary_count > row_count:
        raise CorruptData(f"array 'counts' has {summary_count} omitted rows among {row_count}")
    mask = require_max_rows(arrays, "known", np.zeros(0, np.uint8), label_count).astype(np.bool_)
    empty = TrainingState.create_empty(trainer)._replace(label_mask=mask)
    pending = _load_rows(arrays, "recent", empty, block_size - row_count % block_size - 1)
    blocks = empty.blocks
    if "ridge" in arrays and not blocks.ridge:
        ridge = require_array(arrays, "ridge", np.float64, (1,), _POSITIVE_RANGE).item()
        blocks = replace(blocks, ridge=ridge)
    if row_count:
        blocks = replace(
            blocks,
            row_count=row_count,
            preprocessor=_load_preprocessor(arrays, blocks.preprocessor, label_count),
            summary=_load_summary(arrays, trainer, empty, row_count, summary_count),
        )
        _load_trainer(arrays, blocks, empty.output_count)
    if row_count and trainer.sample_size:
        rows = _load_rows(arrays, "sample", empty, trainer.sample_size)
        shape = rows.weights.shape
        positions = require_array(arrays, "sample_positions", np.int64, shape, (0, row_count - 1))
        log_importances = require_array(arrays, "sample_importances", np.float64, shape)
        label_counts = require_array(arrays, "label_rows", np.int64, (None,), (0, 1 << 53))
        sample = PrioritySample.from_rows(rows, positions, log_importances)
        blocks = replace(blocks, sample=sample, label_counts=label_counts)
    return TrainingState(blocks, pending, len(pending.keys), mask)


def _load_trainer(arrays: Arrays, blocks: BlockState, output_count: int) -> None:
    trainer, ridges, solution = blocks.trainer, blocks.summary.ridges, blocks.summary.solution
    if not isinstance(trainer, SufficientStatistics):
        trainer.load_state(arrays, output_count)
    elif "gram" in arrays and "moments" not in arrays and solution and ridges is not None:
        trainer.load_state(arrays | {"moments": solution[0].astype(np.float64)}, output_count)
        trainer.derive_moments(ridges)
    elif "gram" in arrays or "moments" in arrays:
        trainer.load_state(arrays, output_count)


def _load_preprocessor(arrays: Arrays, empty: Preprocessor, label_count: int) -> Preprocessor:
    offset = require_array(arrays, "origin", np.float32, empty.offset.shape)
    if (guard := empty.guard) is None:
        return empty._replace(offset=offset)
    dim, prototypes = len(empty.scaler.gain), None
    guard.load_state(arrays, "")
    if (scaler := KeyScaler.load_state(arrays, "", dim)).has_shared_scale:
        prototypes = Prototypes(dim)
        prototypes.load_state(arrays, "", label_count)
    return Preprocessor(scaler, offset, guard, prototypes)


def _load_summary(
    arrays: Arrays, trainer: BlockTrainer, empty: TrainingState, row_count: int, summary_count: int
) -> Summary:
    summary, width = empty.blocks.summary, trainer.layer.width
    if not summary_count:
        return summary
    summary.calibrator.load_state(arrays, "")
    spacing = require_array(arrays, "spacing", np.float64, (1,), (0, 2)).item()
    ridges = solution = mixed = None
    is_ridge = trainer.options.trainer == "ridge"
    if "solution" in arrays and is_ridge:
        readout = require_max_rows(
            arrays, "solution", np.zeros((0, width), np.float32), empty.output_count
        )
        solution = (
            readout,
            require_array(arrays, "solution_energies", np.float64, (len(readout), 2)),
        )
    if "ridges" in arrays:
        ridges = require_array(arrays, "ridges", np.float64, (width,), _POSITIVE_RANGE)
    if "mixed_keys" in arrays and is_ridge:
        like, max_rows = np.zeros((0, width), np.float32), row_count % trainer.block_size
        features = require_max_rows(arrays, "mixed_keys", like, max_rows)
        shape = len(features), trainer.options.value_dim
        targets = require_array(arrays, "mixed_targets", np.float64, shape, _TARGET_RANGE)
        if not len(features) or targets.shape[1] > empty.output_count:
            raise CorruptData(f"array 'mixed_targets' has the invalid shape {targets.shape}")
        weights = require_array(arrays, "mixed_weights", np.float64, shape[:1], _POSITIVE_RANGE)
        mixed = features, targets, weights
    return Summary(summary_count, summary.calibrator, spacing, ridges, solution, mixed)


def _load_rows(arrays: Arrays, prefix: str, empty: TrainingState, max_rows: int) -> TrainingRows:
    row_count = len(require_max_rows(arrays, f"{prefix}_keys", empty.buffer.keys, max_rows))
    rows = TrainingRows._make(
        require_array(arrays, name, like.dtype, (row_count, *like.shape[1:]))
        for name, like in empty.buffer.to_arrays(prefix).items()
    )
    if rows.targets.ndim == 1 and not np.isin(rows.targets, empty.label_mask.nonzero()).all():
        raise CorruptData(f"array '{prefix}_targets' has a label that is not set in 'known'")
    if not ((rows.weights > 0) & (rows.weights <= (limit := _POSITIVE_RANGE[1]))).all():
        raise CorruptData(f"array '{prefix}_weights' has a weight outside (0, {limit:g}]")
    return rows


@register_migration("elm", 1)
def migrate_elm_state(options: dict[str, Any], arrays: Arrays) -> None:
    """Upgrade the `arrays` of an `Elm` from version 1 in place. `options` do not change.

    The sums and the scaler stay. Version 1 has no sum of squared targets, which the selection of a
    ridge needs, so a channel with a complete block keeps that version's ridge.
    """
    row_count = int(require_array(arrays, "counts", np.int64, (2,))[0])
    arrays["counts"] = np.array([row_count, 0], np.int64)
    offset = require_array(arrays, "origin", np.float32, (None,))
    if len(offset):
        targets = require_array(arrays, "recent_targets", np.float64, (None, len(offset)))
        arrays["recent_targets"] = targets + offset
    if "gram" in arrays:
        moments = require_array(arrays, "moments", np.float64, (None, None))
        has_label_sums = options.get("bias", True) and not len(offset)
        arrays["squares"] = moments[:, -1:].sum(axis=1).clip(0) * bool(has_label_sums)
        arrays["weight_sums"] = np.zeros(2)
    recent_keys = require_array(arrays, "recent_keys", np.float32, (None, None))
    if (row_count or len(recent_keys)) and options.get("trainer", "ridge") == "ridge":
        arrays["ridge"] = np.array([DEFAULT_RIDGE])
        if recent_keys.shape[1] > MAX_SHORT_DIM:
            arrays["has_version_1_width"] = np.ones(1, np.uint8)
    if "sample_keys" in arrays:
        arrays |= _fit_preprocessor(arrays, len(offset))
    elif row_count and not len(offset):  # unscaled channels kept no sample
        no_rows, no_indices = recent_keys[:0], np.zeros(0, np.int64)
        arrays |= TrainingRows(no_rows, no_indices, np.zeros(0)).to_arrays("sample")
        arrays |= {"sample_positions": no_indices, "label_rows": no_indices}
        arrays |= {"sample_importances": np.zeros(0), "spacing": np.array([2.0])}
        arrays |= ProbabilityCalibrator().export_state("")
        arrays["counts"][1] = row_count


def _fit_preprocessor(arrays: Arrays, value_dim: int) -> Arrays:
    """Return the arrays of the guard and the prototypes of the sample in `arrays`."""
    keys = require_array(arrays, "sample_keys", np.float32, (None, None))
    count, dim = keys.shape
    if not 0 < dim <= MAX_DIM:
        raise CorruptData(f"array 'sample_keys' has the invalid shape {keys.shape}")
    if value_dim:
        targets = require_array(arrays, "sample_targets", np.float64, (count, value_dim))
    else:
        targets = require_array(arrays, "sample_targets", np.int64, (count,), (0, math.inf))
    rows, scaler = (
        TrainingRows(keys, targets, np.ones(count)),
        KeyScaler.load_state(arrays, "", dim),
    )
    guard = OutlierGuard(dim, value_dim)
    preprocessor = Preprocessor(scaler, arrays["origin"], guard, None).replace_scaler(scaler, rows)
    preprocessor.weigh_rows(rows)
    prototypes = preprocessor.prototypes
    return guard.export_state("") | (prototypes.export_state("") if prototypes else {})

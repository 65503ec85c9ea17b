"""The options and the `Memory` implementation of `switchnet`."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from amserve.api.errors import CapacityExceeded, CorruptData
from amserve.api.limits import MAX_DIM
from amserve.arrays import Arrays, Floats, Indices
from amserve.encoders.projection import estimate_wht_nanos, next_power_of_two
from amserve.kernels.hidden import rank_outputs
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.switchnet import Layers, Model
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import OutlierGuard
from amserve.learning.scaling import MIN_SHARED_DIM
from amserve.memories.base import Commit, Memory, Options, Query, RecallResult, TrainBatch
from amserve.memories.switchnet.learner import Learner

MAX_DEPTH = 256
_DEFAULT_WIDTH = 1024
_DEFAULT_MIN_SCORE = 0.1
_MAX_OUTPUT_ELEMENTS = 1 << 22  # bounds the probability matrix of one recall block
_MAX_IN_PLACE_NANOS = 50_000  # of forward passes; training blocks recalls about 3 times as long


class SwitchNetOptions(Options, frozen=True, kw_only=True):
    """Options of a `switchnet` channel.

    Attributes:
        block: Units that one switch mixes: 1 for Switch Net, 4 for Switch Net 4.
        depth: Number of layers.
        width: Units in each layer, and the maximum number of labels. None derives it.
        rate: Multiplier of the learning rates.
    """

    block: Literal[1, 4] = 4
    depth: Annotated[int, msgspec.Meta(ge=1, le=MAX_DEPTH)] = 3
    width: Annotated[int, msgspec.Meta(ge=16, le=MAX_DIM)] | None = None
    rate: Annotated[float, msgspec.Meta(ge=1e-6, le=1000)] = 1.0

    def __post_init__(self) -> None:
        if self.layer_width < (self.value_dim or 0):
            raise ValueError(f"width={self.width} must be at least value_dim={self.value_dim}")

    @property
    def layer_width(self) -> int:
        """The given or derived width, rounded up to a power of two."""
        default_width = max(self.key_dim, self.value_dim or 0, _DEFAULT_WIDTH)
        return next_power_of_two(self.width or default_width)


class SwitchNet(Memory):
    """A deep classifier or regressor with no entries. `Memory` documents the methods."""

    options_type = SwitchNetOptions
    state_version = 2
    capacity = 0

    def __init__(self, options: SwitchNetOptions) -> None:
        key_dim, value_dim = options.key_dim, options.value_dim
        self.value_dim, self.returns_estimates = value_dim, value_dim is not None
        self.train_target = "values" if self.returns_estimates else "labels"
        width, depth = options.layer_width, options.depth
        layers = Layers(key_dim, width, depth, options.block, options.seed)
        self._learner = Learner(
            Model(layers, value_dim or 0, options.rate), key_dim, value_dim or 0
        )
        input_nanos = 6 * estimate_wht_nanos(max(width, key_dim))
        self._row_nanos = input_nanos + depth * (1 + options.block / 2) * estimate_wht_nanos(width)

    @classmethod
    def estimate_footprint(cls, options: SwitchNetOptions) -> tuple[int, int]:
        width, depth, key_dim = options.layer_width, options.depth, options.key_dim
        learner_bytes = 4 * (2 * options.block + 1) * depth * width + 9 * width
        learner_bytes += OutlierGuard.estimate_footprint(key_dim, options.value_dim or 0)
        if key_dim >= MIN_SHARED_DIM:
            learner_bytes += Prototypes.estimate_footprint(key_dim)
        signs_and_scratch = 3 * next_power_of_two(key_dim) + 3 * (depth + 4) * width
        return 2 * learner_bytes + 4 * signs_and_scratch, 0  # staging copies the learner

    @property
    def nbytes(self) -> int:
        return self._learner.nbytes

    @property
    def default_min_score(self) -> float:
        return _DEFAULT_MIN_SCORE

    @property
    def max_inline_rows(self) -> int:
        # A novel cue is compared with every prototype.
        prototypes = self._learner.prototypes
        search_nanos = prototypes.size * prototypes.width / 128 if prototypes else 0
        return int(1e6 / (self._row_nanos + search_nanos))

    def get_details(self) -> dict[str, int | float | str]:
        model = self._learner.model
        width, row_count = model.layers.width, model.row_count
        return {"width": width, "parameters": model.weights.size, "rows_learnt": row_count}

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        learner = self._learner
        model, prototypes, cue_count = learner.model, learner.prototypes, len(cues)
        if not self.returns_estimates and cue_count * model.output_count > _MAX_OUTPUT_ELEMENTS:
            block_size = _MAX_OUTPUT_ELEMENTS // model.output_count
            return RecallResult.compute_in_blocks(
                lambda rows: self.recall(cues[rows], query), cue_count, block_size
            )
        outputs = np.empty((cue_count, model.output_count), np.float32)
        confidences = np.empty(cue_count)
        run_in_parallel(model.predict_rows, cue_count, self._row_nanos, cues, outputs, confidences)
        if self.returns_estimates:
            if prototypes:
                confidences *= prototypes.compute_confidences(cues)
            return RecallResult(confidences.astype(np.float32)[:, None], outputs[:, None])
        mask = model.seen_labels
        scores, units = rank_outputs(outputs, mask, confidences, query.k)
        labels = model.label_codes.take(units)
        if prototypes:
            top_labels = labels if query.k == 1 else labels[:, 0].copy()
            scores *= prototypes.compute_confidences(cues, top_labels, False)[:, None]
        if not model.row_count:
            return RecallResult(scores, None, None, labels)
        roots = np.sqrt(outputs, out=outputs)  # as in training
        probabilities = learner.calibrator.compute_probabilities(roots, units, mask)
        return RecallResult(scores, None, None, labels, probabilities)

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        keys, weights = batch.keys, batch.weights
        targets = batch.labels if batch.values is None else batch.values
        assert targets is not None
        if weights is not None and not weights.all():
            is_positive = weights > 0
            keys, targets, weights = keys[is_positive], targets[is_positive], weights[is_positive]
        learner, row_count, width = self._learner, len(keys), self._learner.model.layers.width
        if not row_count:
            return lambda: None
        if (
            not self.returns_estimates
            and (targets[0] if row_count == 1 else targets.max()) >= width
        ):
            raise CapacityExceeded(
                f"labels: a channel with width={width} holds at most {width} labels; create it "
                "with a larger width, or with kind='chain'",
                argument="labels",
                limit=width,
            )

        # Training cannot fail, so a small batch without a refit runs in the commit, with no copy.
        is_small = row_count == 1 or row_count * self._row_nanos < _MAX_IN_PLACE_NANOS
        if is_small and learner.model.row_count + row_count < learner.next_refit:
            rows = keys.copy(), targets.copy(), None if weights is None else weights.copy()
            return lambda: learner.train_without_refit(*rows)
        learner = learner.copy()
        learner.train(keys, targets, weights)
        return lambda: setattr(self, "_learner", learner)

    def stage_drop_label(self, code: int) -> Commit:
        learner = self._learner.copy()
        learner.drop_label(code)
        return lambda: setattr(self, "_learner", learner)

    def export_state(self) -> Arrays:
        return self._learner.export_state(shareable=False)

    def export_shareable_state(self) -> Arrays:
        return self._learner.export_state(shareable=True)

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        if len(slots):
            raise CorruptData(f"a switchnet channel has no entries, got {len(slots)}")
        self._learner.load_state(arrays, label_count)

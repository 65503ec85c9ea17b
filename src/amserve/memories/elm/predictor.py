"""The immutable function from cues to results, which stays usable while its successor is built."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Floats
from amserve.kernels.hidden import convert_energy_to_confidence, rank_outputs
from amserve.kernels.linalg import multiply_transposed
from amserve.learning.features import RandomFeatures
from amserve.learning.novelty import Prototypes
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import KeyScaler
from amserve.memories.base import RecallResult
from amserve.memories.elm.matching import EntryMatcher

_MAX_SCALED_ENERGY = 6.0  # the mean square of a scaled cue above which its score decreases
_MAX_UNSCALED_ENERGY = 1e300  # unscaled keys have no expected magnitude


class Predictor(msgspec.Struct, eq=False):
    """Answers cues.

    Attributes:
        layer: The random features.
        scaler: Scales the cues.
        readout: (outputs, width).
        factors: (labels,) factors on the outputs, or None.
        offset: (value_dim,) added to the outputs. Empty for labels.
        label_mask: (labels,) True for the labels that are trained or stored.
        calibrator: Maps the outputs to probabilities.
        prototypes: Score the novelty of cues, or None.
        matcher: None if the channel is trained and has no entries.
    """

    layer: RandomFeatures
    scaler: KeyScaler
    readout: Floats
    factors: Floats | None
    offset: Floats
    label_mask: NDArray[np.bool_]
    calibrator: ProbabilityCalibrator
    prototypes: Prototypes | None = None
    matcher: EntryMatcher | None = None

    def predict(self, cues: Floats, k: int) -> RecallResult:
        """Return the estimated value, or the top `k` labels, for each of `cues`, (cues, dim)."""
        features, confidences = self.layer(cues, self.scaler)
        outputs, matcher = multiply_transposed(features, self.readout, False), self.matcher
        max_energy = _MAX_SCALED_ENERGY if self.scaler.limit < math.inf else _MAX_UNSCALED_ENERGY
        convert_energy_to_confidence(confidences, max_energy)
        if len(self.offset):
            outputs += self.offset
            result = RecallResult(confidences.astype(np.float32)[:, None], outputs[:, None])
        else:
            mask = self.label_mask
            scores, labels = rank_outputs(outputs, mask, confidences, k, True, self.factors)
            result = RecallResult(scores, None, None, labels)
            if matcher is None or matcher.is_trained:
                result.probabilities = self.calibrator.compute_probabilities(outputs, labels, mask)
        if prototypes := self.prototypes:
            top_labels = None if result.labels is None else result.labels[:, 0].copy()
            confidences = prototypes.compute_confidences(cues, top_labels)
            if matcher:
                low, _, high = prototypes.levels
                confidences = np.maximum(confidences, matcher.compute_confidences(cues, low, high))
            result.scores *= confidences[:, None]
        if matcher:
            matcher.apply(result, cues)
        return result

"""One-row `train` and `recall` for the sole user of an in-memory `elm` channel.

The write queue, the locks and the quota serve concurrent users and the log. They take more than
half of the time of one row, and such a user needs none of them.
"""

from typing import Any

import numpy as np
from msgspec.structs import replace

from amserve.api.limits import MAX_MAGNITUDE
from amserve.api.messages import Identifier
from amserve.arrays import Floats
from amserve.encoders.validation import check_vectors
from amserve.engine.state import ChannelState
from amserve.memories.base import Query, RecallResult, TrainBatch


class DirectAccess:
    """Calls the memory of `state`. Keys have shape (1, key_dim). Writes must not overlap."""

    def __init__(self, state: ChannelState) -> None:
        self._state, self._memory, self._key_dim = state, state.memory, state.options.key_dim
        self._query = Query(1, state.memory.recall_options_type(), -1, None, 0.0)

    def try_train(self, keys: Floats, target: Any) -> bool:
        """Train on a known label or on a float, or else return False and change nothing."""
        state, memory, values, codes = self._state, self._memory, None, None
        check_vectors(keys, self._key_dim, "keys", False, memory.allows_missing)
        if memory.value_dim:
            if type(target) is not float or not abs(target) <= MAX_MAGNITUDE:
                return False
            values = np.array(target, np.float32, ndmin=2)
        elif (codes := state.label_encoder.find_trained_codes((target,))) is None:
            return False
        commit = memory.stage_train(TrainBatch(keys, values, codes, None), False)
        state.position += 1  # first, so that an interrupt leaves no change without a position
        commit()
        return True

    def recall(self, cues: Floats, k: int = 1) -> RecallResult:
        """Return the memory's result, to which no threshold is applied."""
        check_vectors(cues, self._key_dim, "cues", False, self._memory.allows_missing)
        return self._memory.recall(cues, self._query if k == 1 else replace(self._query, k=k))

    def get_label(self, code: int) -> Identifier | None:
        """Return the label of a `code` in a result, which is -1 where there is none."""
        return None if code < 0 else self._state.label_encoder.labels[code]

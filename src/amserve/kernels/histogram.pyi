from collections.abc import Sequence

from amserve.arrays import Floats, Indices

class ScoreHistogram:
    counts: Indices
    total: float
    def __init__(self, bounds: Sequence[float]) -> None: ...
    def add_scores(self, scores: Floats, step: int) -> None: ...

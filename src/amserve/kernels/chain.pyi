from amserve.arrays import Floats, Indices

def damp_and_normalise(keys: Floats, axis: Floats, damping: float) -> Floats: ...
def multiply_sparse(features: Floats, weights: Floats, banks: Indices | None = None) -> Floats: ...
def correlate_codewords(rows: Floats, columns: Indices, signs: Floats, size: int) -> Floats: ...
def rerank_candidates(
    correlations: Floats,
    mask: Floats,
    fallback_slots: Indices,
    cues: Floats,
    keys: Floats,
    bank_size: int,
    list_size: int,
    k: int,
) -> tuple[Floats, Indices]: ...
def gather_keys(
    keys: list[bytes], rows: Indices, dim: int, axis: Floats | None = None, damping: float = 0
) -> Floats: ...
def rank_keys(
    cues: Floats, keys: Floats, exact_rows: Indices, k: int
) -> tuple[Floats, Indices]: ...
def rank_lists(
    cues: Floats,
    lists: Indices,
    k: int,
    keys: list[bytes] | Floats,
    axis: Floats | None = None,
    damping: float = 0,
) -> tuple[Floats, Indices]: ...

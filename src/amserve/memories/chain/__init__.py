"""`chain`: Sean O'Connor's chain of associative memories with error correction between them.

    cue → first memory → list decoding → reranking → exact codeword → later memories → value

The first memory maps keys, as unit vectors (`normalisation`), to codewords (`code`). List decoding
selects the most likely codewords, which are reranked by the stored keys. Later memories receive
only exact codewords, so no noise reaches the value.

By default the entries are `growing`: both memories are integer `counters`, and each `scope` has its
own first memory and `addressing`. With explicit `stages`, the weights are `solved` for the
`entries`. `labels` learns from `train` with separate weights, and `memory` combines the parts.
"""

from amserve.memories.chain import migration  # noqa: F401  (registers it)
from amserve.memories.chain.memory import Chain

__all__ = ["Chain"]

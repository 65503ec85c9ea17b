"""The `sparse` kind: approximate cosine search by a k-winners-take-all code and an inverted index.

It is a sparse distributed memory (Kanerva, 1988, "Sparse Distributed Memory") addressed by
Sean O'Connor's Walsh-Hadamard random projections. `writer` stages writes on an `index`, which
consists of a `table` of entries, an `encoder` with its `whitening` transform, and the `postings` of
each unit, beside the `originals` of its keys. `rebuild_policy` decides, by the `baseline` of the
last fit, when to `refit`. A refit or a compaction is a `builder` that each write advances a little.
"""

from amserve.memories.sparse.memory import Sparse

__all__ = ["Sparse"]

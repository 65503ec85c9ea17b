"""The `total` kind: Sean O'Connor's AMTotal, sign-switched weights between fast transforms.

A channel has several sets of weights. Stored entries are partitioned by slot, and each partition's
weights are solved by least squares. A cue finds its partition by comparison with every key
(`entries`) or, once a channel without a capacity has outgrown one partition, through a `sparse`
index (`indexed`). Training has its own weights: a ridge regression (`linear`, `blocks`) whose
errors AMTotal learns (`residual`), or AMTotal alone (`online`). Each cue is recalled from either an
entry's weights or the trained ones, so training cannot change an entry.
"""

from amserve.memories.total.memory import Total
from amserve.memories.total.options import TotalOptions, TotalRecallOptions

__all__ = ["Total", "TotalOptions", "TotalRecallOptions"]

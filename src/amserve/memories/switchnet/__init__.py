"""The `switchnet` kind: Sean O'Connor's Switch Net and Switch Net 4, trained online.

`memory` has the options and the interface to the engine, `learner` composes the network with the
shared components, and `migration` reads the arrays of state version 1.
"""

from amserve.memories.switchnet import migration
from amserve.memories.switchnet.memory import SwitchNet, SwitchNetOptions

__all__ = ["SwitchNet", "SwitchNetOptions", "migration"]

from amserve.arrays import Doubles, Floats, Indices

def compute_tiled_inverse(lower: Doubles) -> Doubles: ...
def apply_rls_row(
    readout: Doubles | Floats,
    energies: Doubles,
    tiles: Doubles,
    updates: Doubles,
    rank: int,
    features: Floats,
    targets: Indices | Doubles,
    weights: Doubles,
) -> bool: ...

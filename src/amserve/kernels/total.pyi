from amserve.arrays import Doubles, Floats, Indices

MAX_RELATIVE_ERROR: float
MAX_PARTIAL_SUMS: int
INDEX_EXTRA_COLUMNS: int
MAX_SET_SIZE: int
MAX_LIPSCHITZ: int
MAX_STORE_STALLS: int

class Network:
    key_dim: int
    value_dim: int
    width: int
    density: int
    unit_dim: int
    scaler_size: int
    has_scaler: bool
    forward_nanos: float
    sign_table: Floats
    def __init__(
        self,
        key_dim: int,
        value_dim: int,
        width: int,
        density: int,
        seed: int,
        mixing: bool,
        has_scaler: bool,
        wht_nanos: float,
    ) -> None: ...
    def allocate_weights(self) -> Floats: ...
    def normalise_keys(self, keys: Floats, scaler: Doubles | None) -> tuple[Floats, Doubles]: ...

class Model:
    weights: Floats
    scaler: Doubles | None
    unit_keys: Floats
    gram: Floats
    count: int
    threshold: float
    def __init__(
        self,
        network: Network,
        weights: Floats,
        scaler: Doubles | None,
        unit_keys: Floats,
        gram: Floats,
    ) -> None: ...
    def replace_weights(self, weights: Floats, scaler: Doubles | None) -> Model: ...
    def compute_held_out_correlations(self) -> list[float]: ...

class Predictor:
    row_nanos: float
    def __init__(
        self, network: Network, entries: object, trained: Model | None, row_nanos: float
    ) -> None: ...
    def recall(
        self, cues: Floats, passes: int, threshold: float, candidates: Indices | None = None
    ) -> tuple[Floats, Floats, Indices]: ...

class WeightSet:
    slots: Indices
    keys: Floats
    values: Floats
    scaler: Doubles | None
    count: int
    nbytes: int
    is_accurate: bool
    def __init__(
        self, network: Network, slots: Indices, keys: Floats, values: Floats, scaler: Doubles | None
    ) -> None: ...

def fit_weight_sets(weight_sets: list[WeightSet], start: int, stop: int) -> None: ...
def gather_entries(
    sets_by_slot: list[WeightSet | None], slots: Indices, network: Network
) -> tuple[Floats, Floats]: ...
def build_index_keys(keys: Floats, scaler: Doubles) -> Floats: ...
def get_statistics_size(network: Network) -> int: ...
def train_rows(
    network: Network,
    weights: Floats,
    scaler: Doubles | None,
    statistics: Doubles,
    sample: Floats,
    sample_capacity: int,
    keys: Floats,
    values: Floats,
    row_weights: Floats | None,
    rate: float,
    normalised: bool,
) -> Floats: ...
def scale_features(keys: Floats, centre: Doubles, gain: Doubles) -> tuple[Floats, Doubles]: ...
def compare_features(features: Floats, others: Floats) -> tuple[Doubles, Doubles]: ...
def add_network_outputs(
    network: Network,
    weights: Floats,
    features: Floats,
    row_factors: Doubles,
    column_factors: Doubles,
    out: Floats,
    start: int,
    stop: int,
) -> None: ...
def solve_weights(
    network: Network,
    weights: Floats,
    unit_keys: Floats,
    gram: Floats,
    targets: Floats,
    max_stalls: int,
) -> None: ...

ENTRY_POINTS: dict[str, int]

class StandaloneTrainer:
    key_dim: int
    value_dim: int
    def __init__(self, network: Network, rate: float, normalised: bool) -> None: ...
    def __getstate__(self) -> tuple[Floats, Doubles]: ...
    def __setstate__(self, state: tuple[Floats, Doubles]) -> None: ...

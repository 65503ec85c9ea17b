"""Options of the `total` kind, and the dimensions derived from them."""

import math
from typing import Annotated, Literal

import msgspec

from amserve.encoders.projection import estimate_wht_nanos, next_power_of_two
from amserve.kernels.total import MAX_SET_SIZE, Network
from amserve.memories.base import Options, RecallOptions

DEFAULT_CAPACITY = 64  # of a preset, and of a growing channel's only partition
MAX_CAPACITY = 1024
MAX_DENSITY = 4096
MAX_PASSES = 64
_PARTITION_SIZE = 64  # the cost of a solve is quadratic in it
_MIN_WIDTH = 64
_MIN_ENTRY_FEATURES = 128  # density × width per entry; a small value_dim still needs many
_MIN_DENSITY, _MIN_SET_DENSITY = 8, 4
_MAX_SAMPLE_CAPACITY = 128
# Bounds on key_dim · (key_dim + value_dim), the size of the linear term's sums. Refits are cubic
# in key_dim, and take seconds at the first bound.
_MAX_DEFAULT_LINEAR_SIZE, _MAX_LINEAR_SIZE = 1 << 23, 1 << 27


class TotalOptions(Options, frozen=True, kw_only=True):
    """Options of a `total` channel.

    Attributes:
        capacity: Maximum number of entries. Without it, `density` or a fixed step, there is none.
        density: Number of layers. If given, all entries share one set of weights.
        rate: Step size of training.
        step: Whether the step is normalised, or fixed as in the published algorithm.
        mixing: Whether a Walsh-Hadamard transform follows each layer's output.
        linear: Whether `train` fits a dense linear term, of which the network learns the residual.
            None means yes, unless the channel is very wide or has a `density` or a fixed step.
    """

    capacity: Annotated[int, msgspec.Meta(ge=1, le=MAX_CAPACITY)] | None = None
    density: Annotated[int, msgspec.Meta(ge=1, le=MAX_DENSITY)] | None = None
    rate: Annotated[float, msgspec.Meta(gt=0, le=1e30)] = 1.0
    step: Literal["normalised", "fixed"] = "normalised"
    mixing: bool = True
    linear: bool | None = None

    def __post_init__(self) -> None:
        if self.step == "normalised" and self.rate >= 2:
            raise ValueError(f"step='normalised' requires a rate below 2, got rate={self.rate}")
        layout = Layout(self)
        if self.linear and self.step == "fixed":
            raise ValueError("linear=True requires step='normalised', got step='fixed'")
        if self.linear and layout.linear_size > _MAX_LINEAR_SIZE:
            raise ValueError(
                f"linear=True requires key_dim × (key_dim + value_dim) of at most "
                f"{_MAX_LINEAR_SIZE:,}, got {layout.linear_size:,}"
            )
        if layout.partition_size > layout.max_partition_size:
            raise ValueError(
                f"density={self.density} holds at most {layout.max_partition_size} entries, got "
                f"capacity={layout.capacity}; increase density, or omit it to derive it"
            )


class TotalRecallOptions(RecallOptions, frozen=True, kw_only=True):
    """Recall options of a `total` channel.

    Attributes:
        passes: Number of forward passes. Each takes the previous output as its cue.
    """

    passes: Annotated[int, msgspec.Meta(ge=1, le=MAX_PASSES)] = 1


class Layout:
    """Dimensions derived from the options.

    Attributes:
        partition_size: Number of consecutive slots that share one set of weights.
        max_partition_size: Half the number of entries that one set of weights can interpolate.
        partition_count: Number of partitions in a full channel.
        sample_capacity: Maximum number of training keys in the reference sample.
        has_scaler: Whether keys are short enough to get a bias input, which requires scaling.
        grows: Whether entries beyond `capacity` are accepted.
        max_scanned_entries: Number of slots beyond which the entries are indexed.
        linear_size: Number of sums that a linear term keeps, to within a factor of two.
        has_linear_term: Whether `train` fits one.
    """

    def __init__(self, options: TotalOptions) -> None:
        self.value_dim = value_dim = options.value_dim or options.key_dim
        min_width = 1 if options.step == "fixed" else _MIN_WIDTH
        self.width = width = next_power_of_two(max(options.key_dim, value_dim, min_width))
        # With mixing, the weights of the padding outputs contribute to the outputs in use.
        output_count = min(max(value_dim, 4), width) if options.mixing else width
        self.capacity = options.capacity or DEFAULT_CAPACITY
        self.partition_size = min(self.capacity, _PARTITION_SIZE)
        self._output_count = output_count
        self.density = options.density or max(
            math.ceil(2 * self.partition_size * output_count / width),
            _PARTITION_SIZE * _MIN_ENTRY_FEATURES // max(width, _MIN_WIDTH),
            _MIN_DENSITY,
        )
        self.max_partition_size = self.density * width // output_count
        if options.density:
            self.capacity = options.capacity or min(self.max_partition_size, MAX_CAPACITY)
            self.partition_size = self.capacity
        self.partition_count = math.ceil(self.capacity / self.partition_size)
        # A low density is chosen for speed, so the reference sample shrinks with it.
        self.sample_capacity = min(max(options.density or MAX_DENSITY, 16), _MAX_SAMPLE_CAPACITY)
        self.has_scaler = options.key_dim < min_width
        is_sized = options.density or options.step == "fixed"
        self.grows = not (options.capacity or is_sized)
        # A store into a full partition of many weights would take tens of milliseconds. Channels
        # of format 1 have linear=False, and must replay their logs to the same answers.
        is_large = self.density * width > _PARTITION_SIZE * _MIN_ENTRY_FEATURES
        indexes_early = self.grows and is_large and options.linear is not False
        self.max_scanned_entries = MAX_SET_SIZE if indexes_early else self.capacity
        self.linear_size = options.key_dim * (options.key_dim + value_dim)
        is_affordable = not is_sized and self.linear_size <= _MAX_DEFAULT_LINEAR_SIZE
        self.has_linear_term = is_affordable if options.linear is None else options.linear

    def compute_set_density(self, entry_count: int) -> int:
        """Return the number of layers of a growing channel's set of `entry_count` entries."""
        # A small set averages out less cue noise than a partition, unless it has more layers.
        features = entry_count * max(3.5 * self._output_count, _MIN_ENTRY_FEATURES)
        return max(math.ceil(features / self.width), _MIN_SET_DENSITY)


def create_network(options: TotalOptions, density: int | None = None) -> Network:
    """Return the network, without weights, that `options` define, or one of another `density`."""
    layout = Layout(options)
    dimensions = options.key_dim, layout.value_dim, layout.width, density or layout.density
    wht_nanos = estimate_wht_nanos(layout.width)
    return Network(*dimensions, options.seed, options.mixing, layout.has_scaler, wht_nanos)


def create_residual_network(options: TotalOptions) -> Network:
    """Return the network behind a linear term. Its scaled keys end in a bias if one fits."""
    layout = Layout(options)
    key_dim = min(options.key_dim + 1, layout.width)
    dimensions = key_dim, layout.value_dim, layout.width, layout.density
    wht_nanos = estimate_wht_nanos(layout.width)
    return Network(*dimensions, options.seed, options.mixing, False, wht_nanos)

"""The options and presets of `elm`, and the sizes derived from them."""

import math
from typing import Annotated, Literal

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM, MAX_LABELS
from amserve.encoders.projection import next_power_of_two
from amserve.learning.features import Activation, count_features_per_unit
from amserve.memories.base import Options

MAX_RIDGE_WIDTH = 1 << 14
MAX_CAPACITY = 1 << 13
# (maximum key_dim, width). Training costs width² per row, so short keys get a small readout.
MAX_DEFAULT_WIDTH = 3072
_DEFAULT_WIDTHS = ((12, 128), (32, 256), (63, 512), (127, 1024), (MAX_DIM, MAX_DEFAULT_WIDTH))
MAX_SHORT_DIM = 1023  # the linear features of a longer key exceed a third of the largest width
_MAX_LINKED_DIM, _MIN_LINKED_UNITS = 4096, 2048  # 6,144 features take 450 MB
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 128, 1024
_MIN_ROWS = 16  # of a block of very long rows
_RIDGE_BLOCK_SIZE = 512  # amortises the selection of the ridge and the calibration
_MAX_BLOCK_ELEMENTS = 1 << 21
_MAX_HALF_LIVES_PER_BLOCK = 4
MAX_BATCH_ELEMENTS = 1 << 22  # bounds the features or outputs that training computes at once


class ElmOptions(Options, frozen=True, kw_only=True):
    """The options of an `elm` channel, as documented for `create`."""

    width: Annotated[int, msgspec.Meta(ge=1, le=2 * MAX_DIM)] | None = None
    activation: Activation = "relu"
    trainer: Literal["ridge", "gradient", "delta"] = "ridge"
    ridge: Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)] | None = None
    half_life: Annotated[float, msgspec.Meta(ge=4, le=1e15)] | None = None
    rate: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    scaling: Literal["auto", "none"] = "auto"
    bias: bool = True
    capacity: Annotated[int, msgspec.Meta(ge=1, le=MAX_CAPACITY)] = 1024
    max_labels: Annotated[int, msgspec.Meta(ge=1, le=MAX_LABELS)] = 1024

    def __post_init__(self) -> None:
        for name in ("rate",) if self.trainer == "ridge" else ("ridge", "half_life"):
            if (value := getattr(self, name)) is not None:
                message = f"{name} does not apply to trainer={self.trainer!r}, got {value}"
                raise InvalidArgument(message, argument=name)
        if self.trainer == "ridge" and self.feature_count > MAX_RIDGE_WIDTH:
            message = f"width must be at most {MAX_RIDGE_WIDTH} for trainer='ridge'"
            raise InvalidArgument(
                f"{message}, got {self.width}", argument="width", limit=MAX_RIDGE_WIDTH
            )
        if self.trainer == "gradient" and (self.rate or 0) >= 2:
            message = f"rate must be below 2 for trainer='gradient' to converge, got {self.rate}"
            raise InvalidArgument(message, argument="rate", limit=2)
        if self.feature_count < (minimum := count_features_per_unit(self.activation) + self.bias):
            message = f"width must be at least {minimum} for one hidden unit, got {self.width}"
            raise InvalidArgument(message, argument="width", limit=minimum)

    @property
    def feature_count(self) -> int:
        """`width`, or its default."""
        if self.width is not None:
            return self.width
        if self.trainer == "delta":
            unit_count = next_power_of_two(self.key_dim)
            return count_features_per_unit(self.activation) * unit_count + self.bias
        dim = self.key_dim - len(self.categorical or ())
        width = next(width for max_dim, width in _DEFAULT_WIDTHS if dim <= max_dim)
        if not self.always_link:
            return width
        return self.key_dim + (min(width, _MIN_LINKED_UNITS) if dim > MAX_SHORT_DIM else width)

    @property
    def always_link(self) -> bool:
        """Whether the default width grows to give every column a linear feature.

        Shorter keys have them within their width, unless the table encoder has added columns.
        """
        is_long = bool(self.categorical) or self.key_dim > MAX_SHORT_DIM
        is_default = self.width is None and self.trainer == "ridge" and self.bias
        return is_default and is_long and self.key_dim <= _MAX_LINKED_DIM

    @property
    def block_size(self) -> int:
        """The number of rows that are added to the trainer's durable state together."""
        size = max(self.feature_count, _MIN_BLOCK_SIZE)
        max_size = _MAX_BLOCK_ELEMENTS // self.row_elements
        size = max(min(size, _MAX_BLOCK_SIZE, max_size), _MIN_ROWS)
        if self.half_life is not None:
            return min(size, math.ceil(_MAX_HALF_LIVES_PER_BLOCK * self.half_life))
        if self.trainer == "ridge":  # a multiple, so that a format-1 block never spans two blocks
            return size * max(min(_RIDGE_BLOCK_SIZE, max_size) // size, 1)
        return size

    @property
    def feature_batch_size(self) -> int:
        """The number of training rows whose features are computed at once."""
        if self.trainer == "ridge":  # a block's features are smaller than its Gram matrix
            return self.block_size
        return min(MAX_BATCH_ELEMENTS // self.feature_count, self.block_size)

    @property
    def sample_size(self) -> int:
        """The number of rows kept for calibration, and for retraining when the scaler changes."""
        if self.scaling == "none" and self.value_dim:
            return 0
        size = 4096 if self.feature_count >= _MAX_BLOCK_SIZE else 2048
        return max(min(size, 4 * _MAX_BLOCK_ELEMENTS // self.row_elements), self.block_size)

    @property
    def row_elements(self) -> int:
        """The size of a training row, in 4-byte elements."""
        return self.key_dim + 2 * (self.value_dim or 1)


# These match Sean O'Connor's Java listings of the same names.
_PRESET_OPTIONS = {"value_dim": 1, "trainer": "delta", "scaling": "none", "bias": False}
PRESETS = {
    "AMChannelG": _PRESET_OPTIONS | {"activation": "crelu"},
    "AMChannelB": _PRESET_OPTIONS | {"activation": "binary"},
    "AMChannelSW": _PRESET_OPTIONS | {"activation": "decoupled"},
    "LSH": _PRESET_OPTIONS | {"activation": "sign"},
}

"""The options of `chain`, and the sizes derived from them."""

from typing import Annotated, Literal, cast

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.encoders.projection import next_power_of_two
from amserve.learning.features import Activation
from amserve.learning.scaling import MIN_SHARED_DIM
from amserve.memories.base import Options
from amserve.memories.chain.normalisation import (
    DirectionNormaliser,
    Normaliser,
    StereographicNormaliser,
)
from amserve.memories.elm.options import MAX_RIDGE_WIDTH
from amserve.memories.total import options as total

DEFAULT_CAPACITY, MAX_CAPACITY = 2048, 8192  # with `stages`
MAX_GROWING_CAPACITY = 1 << 22  # without; a recall's time grows linearly, to about 2 ms
MAX_STAGES = 8
# Slots that share a readout in a first and in a later `elm` stage. A write costs O(bank size²).
FIRST_BANK_SIZE, LATER_BANK_SIZE = 1024, 128
_MIN_DEFAULT_WIDTH = 512
_MIN_LATER_WIDTH = 2 * LATER_BANK_SIZE  # enough features to interpolate a full bank


class _StageSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    pass


class ElmSpec(_StageSpec, frozen=True, kw_only=True, tag="elm"):
    """The options of an `elm` stage."""

    width: Annotated[int, msgspec.Meta(ge=16, le=MAX_RIDGE_WIDTH, multiple_of=16)] | None = None
    activation: Activation = "shifted_relu"
    ridge: Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] | None = None


class TotalSpec(_StageSpec, frozen=True, kw_only=True, tag="total"):
    """The options of a `total` stage."""

    density: Annotated[int, msgspec.Meta(ge=1, le=total.MAX_DENSITY)] | None = None


class ChainOptions(Options, frozen=True, kw_only=True):
    """The options of a `chain` channel, as documented for `create`."""

    capacity: Annotated[int, msgspec.Meta(ge=1, le=MAX_GROWING_CAPACITY)] | None = None
    stages: (
        Annotated[
            tuple[Literal["elm", "total"] | ElmSpec | TotalSpec, ...],
            msgspec.Meta(min_length=2, max_length=MAX_STAGES),
        ]
        | None
    ) = None
    positions: Literal[128, 256, 512, 1024] = 256

    def __post_init__(self) -> None:
        if self.stages is None:
            return
        # Replace stage names with specs, so that equivalent options compare equal.
        defaults = {"elm": ElmSpec(), "total": TotalSpec()}
        specs = tuple(defaults[spec] if isinstance(spec, str) else spec for spec in self.stages)
        msgspec.structs.force_setattr(self, "stages", specs)
        limit = total.MAX_CAPACITY if self._has_total_stage else MAX_CAPACITY
        if self.max_entries > limit:
            raise InvalidArgument(
                f"capacity must be at most {limit:,} with these stages, got {self.capacity:,}; "
                "a chain without stages holds more",
                argument="capacity",
                limit=limit,
            )
        for index, spec in enumerate(specs):
            if not isinstance(spec, ElmSpec):
                self.build_total_options(index)
            elif index and spec.ridge is not None:
                message = f"stages[{index}] has ridge={spec.ridge}; only the first stage takes one"
                raise InvalidArgument(message, argument="stages")
            elif index and self.get_width(index) < (limit := _MIN_LATER_WIDTH):
                message = f"stages[{index}] needs a width of {limit} or more, got {spec.width}"
                raise InvalidArgument(message, argument="stages", limit=limit)

    @property
    def specs(self) -> tuple[ElmSpec | TotalSpec, ...]:
        """The options of each of `stages`; none for a growing chain."""
        return cast("tuple[ElmSpec | TotalSpec, ...]", self.stages or ())

    @property
    def _has_total_stage(self) -> bool:
        return any(isinstance(spec, TotalSpec) for spec in self.specs)

    @property
    def max_entries(self) -> int:
        """`capacity`, or its default."""
        default = total.DEFAULT_CAPACITY if self._has_total_stage else DEFAULT_CAPACITY
        return self.capacity or (default if self.stages else MAX_GROWING_CAPACITY)

    @property
    def first_bank_size(self) -> int:
        return min(self.max_entries, FIRST_BANK_SIZE)

    @property
    def active_stage_count(self) -> int:
        """The number of stages in use. The last one is omitted if the channel has no values."""
        return len(self.specs) - (self.value_dim is None)

    @property
    def has_tabular_keys(self) -> bool:
        """Whether keys have so few columns that they are treated as points, not as directions."""
        return self.key_dim < MIN_SHARED_DIM

    @property
    def normaliser_type(self) -> type[Normaliser]:
        return StereographicNormaliser if self.has_tabular_keys else DirectionNormaliser

    @property
    def unit_key_dim(self) -> int:
        """The number of columns of a normalised key."""
        return self.key_dim + self.has_tabular_keys

    def get_dims(self, index: int) -> tuple[int, int]:
        """Return the number of input and of output columns of stage `index`."""
        input_dim = self.positions if index else self.unit_key_dim
        return input_dim, (self.value_dim or 1) if index == len(self.specs) - 1 else self.positions

    def get_width(self, index: int) -> int:
        """Return the width of the `elm` stage `index`, or its default."""
        spec = self.specs[index]
        assert isinstance(spec, ElmSpec)
        first_width = max(2 * next_power_of_two(self.first_bank_size), _MIN_DEFAULT_WIDTH)
        return spec.width or (_MIN_LATER_WIDTH if index else first_width)

    def build_total_options(self, index: int) -> total.TotalOptions:
        """Return the validated options of the `total` stage `index`."""
        spec, (key_dim, value_dim) = self.specs[index], self.get_dims(index)
        assert isinstance(spec, TotalSpec)
        return total.TotalOptions(
            key_dim=key_dim,
            value_dim=value_dim,
            seed=self.get_stage_seed(index),
            capacity=self.max_entries,
            density=spec.density,
        )

    def get_stage_seed(self, index: int) -> int:
        return (self.seed + index) % (1 << 32)

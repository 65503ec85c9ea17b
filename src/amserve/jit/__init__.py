"""Single-vector kernel calls for use inside Numba `@njit` functions, and from plain Python.

Vectors are one-dimensional, contiguous float32 arrays. Results are written to an output array that
the caller supplies, so a loop does not allocate.
"""

from typing import Any

from numba.core.registry import cpu_target
from numba.extending import overload, overload_method

from amserve.api.errors import InvalidArgument
from amserve.arrays import Floats
from amserve.encoders.projection import RandomProjection
from amserve.engine.options import resolve_options
from amserve.jit.entries import EntryPoint
from amserve.jit.handles import MEMORY_TYPE, PROJECTION_TYPE, MemoryHandle, ProjectionHandle
from amserve.kernels.total import StandaloneTrainer
from amserve.kernels.transform import Projector
from amserve.memories.total.options import TotalOptions, create_network

__all__ = ["Memory", "Projection", "wht"]

_WHT = EntryPoint("wht", x="a power of two", out="that of x")
_PROJECT = EntryPoint("project", x="the projection's in_dim", out="the projection's out_dim")
_RECALL = EntryPoint("recall", cue="the memory's key_dim", out="the memory's value_dim")
_TRAIN = EntryPoint("train", key="the memory's key_dim", value="the memory's value_dim")


def wht(x: Floats, out: Floats) -> None:
    """Compute the orthonormal Walsh-Hadamard transform.

    Args:
        x: Shape (width,), where `width` is a power of two.
        out: Shape (width,). Receives the result, and may be `x`.
    """
    _WHT(None, x, out)


class Projection(Projector):
    """The single-vector form of `amserve.RandomProjection`, with identical results.

    Args:
        in_dim: Length of an input vector.
        out_dim: Length of an output vector.
        rounds: Number of rounds of sign flips and a WHT, from 1 to 3.
        seed: Seed of the sign flips.
    """

    _numba_type_ = PROJECTION_TYPE

    def __init__(self, in_dim: int, out_dim: int, rounds: int = 2, seed: int = 0) -> None:
        super().__init__(RandomProjection(in_dim, out_dim, rounds, seed).signs, in_dim, out_dim)
        self._arguments = in_dim, out_dim, rounds, seed

    def project(self, x: Floats, out: Floats) -> None:
        """Project one vector.

        Args:
            x: Shape (in_dim,).
            out: Shape (out_dim,). Receives the result.
        """
        _PROJECT(self, x, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


class Memory(StandaloneTrainer):
    """The trained weights of a `total` channel with `linear=False`, without a log or entries.

    Args:
        key_dim: Length of a key.
        preset: Name of a `total` preset, or None.
        **options: Options of a `total` channel, except `encoder`, `categorical` and `missing`.
    """

    _numba_type_ = MEMORY_TYPE

    def __init__(self, key_dim: int, preset: str | None = None, **options: Any) -> None:
        _, resolved = resolve_options("total", preset, {"key_dim": key_dim, **options})
        assert isinstance(resolved, TotalOptions)
        unsupported = {
            "encoder": resolved.encoder,
            "categorical": resolved.categorical,
            "missing": resolved.missing == "impute",
            "linear": resolved.linear,
        }
        for name in filter(unsupported.get, unsupported):
            raise InvalidArgument(f"jit.Memory does not support the option {name}", argument=name)
        super().__init__(create_network(resolved), resolved.rate, resolved.step == "normalised")
        self._arguments = key_dim, preset, options

    def recall(self, cue: Floats, out: Floats) -> None:
        """Predict the value of one cue.

        Args:
            cue: Shape (key_dim,).
            out: Shape (value_dim,). Receives the prediction.
        """
        _RECALL(self, cue, out)

    def train(self, key: Floats, value: Floats) -> None:
        """Apply one gradient step for one example.

        Args:
            key: Shape (key_dim,).
            value: Target of shape (value_dim,).
        """
        _TRAIN(self, key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_memory, self._arguments, self.__getstate__()


def _new_memory(key_dim: int, preset: str | None, options: dict[str, Any]) -> Memory:
    """Construct a `Memory` when unpickling. Pickles refer to this function by name."""
    return Memory(key_dim, preset, **options)


# Numba overloads of the calls above. Inlining lets Numba elide reference counting on row views.
_wht, _project, _recall, _train = (point.intrinsic for point in (_WHT, _PROJECT, _RECALL, _TRAIN))
overload(wht, inline="always")(lambda x, out: lambda x, out: _wht(None, x, out))
overload_method(ProjectionHandle, "project", inline="always")(
    lambda self, x, out: lambda self, x, out: _project(self, x, out)
)
overload_method(MemoryHandle, "recall", inline="always")(
    lambda self, cue, out: lambda self, cue, out: _recall(self, cue, out)
)
overload_method(MemoryHandle, "train", inline="always")(
    lambda self, key, value: lambda self, key, value: _train(self, key, value)
)
# `amserve.jit` is imported lazily, possibly during a compilation that needs these overloads.
cpu_target.typing_context.refresh()

"""Time-series features: an echo state network whose recurrent matrix is a sign-flipped WHT.

Jaeger (2001), "The 'echo state' approach to analysing and training recurrent neural networks".
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from amserve.api.conversion import as_floats
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM
from amserve.arrays import Floats
from amserve.encoders.projection import RandomProjection, next_power_of_two
from amserve.encoders.validation import check_integer, check_real, check_vectors
from amserve.kernels.encode import run_reservoir
from amserve.kernels.transform import aligned_copy, generate_sign_table

_MIN_WIDTH = 16  # one AVX-512 vector


class Reservoir:
    """Encode each time step of a series as a key that also depends on the preceding steps.

    state ← (1 − leak) · state + leak · tanh(radius · H D state + projected input + biases)

    H is the WHT and D a diagonal matrix of random signs, so H D is orthogonal and any `radius`
    below 1 gives the echo state property. The state persists between calls, so use one reservoir
    per series.

    Args:
        in_dim: Length of one time step.
        units: Length of a key.
        radius: Spectral radius of the recurrent matrix.
        leak: Leak rate, in (0, 1].
        input_scale: RMS of the projected input, relative to the RMS of the time step.
        bias: RMS of the biases.
        seed: Seed of the input projection and of D.
    """

    def __init__(
        self,
        in_dim: int,
        units: int = 1024,
        radius: float = 0.9,
        leak: float = 1.0,
        input_scale: float = 0.1,
        bias: float = 0.2,
        seed: int = 0,
    ) -> None:
        # The attribute names are part of the pickle format.
        self.in_dim = check_integer("in_dim", in_dim, 1, MAX_DIM)
        self.units = check_integer("units", units, 1, MAX_DIM)
        radius = check_real("radius", radius, 0, 10)
        self._leak = check_real("leak", leak, 1e-6, 1)
        input_scale = check_real("input_scale", input_scale, 1e-15, 1e15)
        bias = check_real("bias", bias, 0, 10)
        width = max(next_power_of_two(self.units), _MIN_WIDTH)
        projection = RandomProjection(self.in_dim, width, seed=seed)
        self._input_signs = projection.signs
        self._input_signs[:, -1] *= np.float32(input_scale * math.sqrt(width / self.in_dim))
        self._signs = generate_sign_table(1, width, projection.seed, start=projection.signs.size)
        self._signs *= np.float32(radius)
        self._offsets = aligned_copy(np.linspace(-1, 1, width) * (bias * math.sqrt(3)))
        self._state = aligned_copy(np.zeros(width))

    def __call__(self, series: ArrayLike) -> Floats:
        """Advance the state by each time step, and return the keys.

        Args:
            series: Shape (step_count, in_dim), or (in_dim,) for one step. If `in_dim` is 1, a
                one-dimensional array is a series and a scalar is one step.

        Returns:
            Keys of shape (step_count, units), or (units,) for one step.
        """
        array = as_floats(series, "series")
        if array.ndim > 2:
            message = f"series must have shape (step_count, in_dim), got {array.shape}"
            raise InvalidArgument(message, argument="series")
        is_flat_series = array.ndim == 1 and (self.in_dim == 1 or not array.size)
        steps = array[:, None] if is_flat_series else np.atleast_2d(array)
        check_vectors(steps, self.in_dim, "series")
        keys = np.empty((len(steps), self.units), np.float32)
        run_reservoir(
            steps, self._input_signs, self._signs, self._offsets, self._leak, self._state, keys
        )
        return keys if is_flat_series or array.ndim == 2 else keys[0]

    def reset(self) -> None:
        """Set the state to zero."""
        self._state[:] = 0

    @property
    def state(self) -> Floats:
        """A copy of the state vector. Assign it to an equally configured reservoir to resume."""
        return self._state.copy()

    @state.setter
    def state(self, state: ArrayLike) -> None:
        row = as_floats(state, "state").reshape(1, -1)
        check_vectors(row, len(self._state), "state")
        self._state[:] = row[0]

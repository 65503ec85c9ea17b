"""Conversion of the arguments that are one number or one boolean."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from amserve.api.validation import build_argument_error

# From here on, a float64 may be the rounded form of another integer.
MAX_EXACT_FLOAT = 1 << 53
# Below the float64 maximum, so that an integer that passes converts without overflow.
_MAX_NUMBER = 1e300


def to_flag(value: Any, name: str) -> bool:
    """Return the argument `name` as a `bool`. Text is rejected, since "false" would be true."""
    if not isinstance(value, int | np.integer | np.bool_ | None):
        raise build_argument_error(name, f"must be True or False, got {value!r:.60}")
    return bool(value)


def to_float(value: Any, name: str) -> float:
    """Return the argument `name` as a finite `float`."""
    if type(value) not in (float, int):
        if not isinstance(value, Real):
            raise build_argument_error(name, f"must be a number, got {value!r:.60}")
        if isinstance(value, np.floating):
            value = float(value)  # a comparison would overflow in float32
    if not abs(value) < _MAX_NUMBER:
        raise build_argument_error(name, f"must be a finite number, got {value!r:.60}")
    return float(value)


def to_number(value: Any, name: str) -> int | float:
    """Return a numeric option as an `int` if it is integral, and otherwise as a `float`.

    Options cross the network as doubles. So that they mean the same to an embedded database,
    8.0 is the integer 8, and an integer that a double would round is rejected.
    """
    number = to_float(value, name)
    if not number.is_integer():
        return number
    if number != value and isinstance(value, Integral):
        predicate = f"must be exactly representable as a float64, got {value}"
        raise build_argument_error(name, predicate, limit=MAX_EXACT_FLOAT)
    return int(number)

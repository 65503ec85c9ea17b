"""Helpers for a memory that is composed of other memories."""

import numpy as np

from amserve.arrays import Arrays

NO_SLOTS = np.empty(0, np.int64)


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return those of `arrays` that `add_prefix` gave `prefix`, under their original names."""
    prefix += "."
    return {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}

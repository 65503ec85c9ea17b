import numpy as np
import pytest

from amserve import InvalidArgument
from amserve.encoders import Reservoir, fastrp


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: Reservoir(0), ("in_dim", None, 1)),
        (lambda: Reservoir(2.5), ("in_dim", None, None)),
        (lambda: Reservoir(1, radius=11), ("radius", None, 10)),
        (lambda: Reservoir(1)([0, 0, np.nan]), ("series", 2, None)),
        (lambda: Reservoir(1)([0, 1e20]), ("series", 1, 1e15)),
        (lambda: fastrp([(0, 1), (1, 2)], weights=[1, 0]), ("weights", 1, None)),
    ],
)
def test_errors_set_argument_row_and_limit(call, expected):
    with pytest.raises(InvalidArgument) as caught:
        call()
    assert (caught.value.argument, caught.value.row, caught.value.limit) == expected

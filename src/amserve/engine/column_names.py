"""The column names that writes carry: the first are recorded, and later ones are matched."""

from collections.abc import Sequence

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_IDENTIFIER_LENGTH
from amserve.api.messages import StoreRequest, TrainRequest
from amserve.memories.base import Options

# An object header and a tuple item.
_NAME_BYTES = 64
_NAME_FIELDS = {"key_names": "keys", "value_names": "values"}


def are_valid_names(names: Sequence[str]) -> bool:
    """Return whether `names` are distinct, not empty, and within the length limit."""
    return len({name for name in names if 0 < len(name) <= MAX_IDENTIFIER_LENGTH}) == len(names)


def estimate_names_bytes(options: Options) -> int:
    """Return the memory that the column names in `options` use."""
    names = (*(options.key_names or ()), *(options.value_names or ()))
    return sum(map(len, names)) + len(names) * _NAME_BYTES


def align_request[R: (StoreRequest, TrainRequest)](
    request: R, options: Options
) -> tuple[R, Options]:
    """Match the named columns of a write with those of its channel. Modifies neither argument.

    Names that cannot identify columns, such as duplicates, are not recorded.

    Args:
        request: A write that has passed `check_write`.
        options: The channel's options.

    Returns:
        The write with its columns in the channel's order, and the options with any names that the
        write is the first to provide.

    Raises:
        InvalidArgument: The write's names are not a permutation of the channel's.
    """
    for field, matrix_field in _NAME_FIELDS.items():
        names, matrix = getattr(request, field), getattr(request, matrix_field)
        if not names or matrix is None:
            continue
        if len(names) != matrix.shape[1]:
            raise InvalidArgument(
                f"{field} has {len(names)} names for the {matrix.shape[1]} columns of "
                f"{matrix_field}",
                argument=field,
            )
        if (expected_names := getattr(options, field)) is None:
            if are_valid_names(names):
                options = msgspec.structs.replace(options, **{field: tuple(names)})
        elif tuple(names) != expected_names:
            indices = {name: index for index, name in enumerate(names)}
            if missing_names := set(expected_names).difference(indices):
                raise InvalidArgument(
                    f"the channel's {field} has a column {min(missing_names)!r} that is missing "
                    f"from {matrix_field}",
                    argument=field,
                )
            matrix = matrix.take([indices[name] for name in expected_names], axis=1)
            request = msgspec.structs.replace(request, **{matrix_field: matrix})
    return request, options

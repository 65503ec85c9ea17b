"""Validation of class labels."""

from typing import Any

from amserve.api.containers import is_missing
from amserve.api.errors import InvalidArgument


def check_label(label: Any, argument: str, row: int | None = None) -> None:
    """Raise InvalidArgument if `label`, from `row` of `argument`, has a missing value."""
    if _has_missing_value(label):
        detail = f"has the missing value {label!r}, which cannot be a class label"
        message = f"{argument} {detail}" if row is None else detail
        raise InvalidArgument(message, argument=argument, row=row)


def _has_missing_value(label: Any) -> bool:
    if isinstance(label, tuple | frozenset):
        return any(map(_has_missing_value, label))
    return is_missing(label)

"""Assigns the roles key, value, label, id and so on to the columns of a table."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import mode
from typing import Any

from amserve.api.limits import MAX_TABLE_COLUMNS
from amserve.api.messages import Identifier
from amserve.cli.datafiles.cells import count_numbers
from amserve.cli.datafiles.names import (
    ENTRY_ROLES,
    ColumnIndex,
    get_default_role,
    get_natural_sort_key,
    normalize_name,
)
from amserve.cli.datafiles.table import Block, Table
from amserve.cli.datafiles.tabular import has_repeated_values, is_categorical, is_missing_cell

_VECTOR_ROLES = ("key", "value")
_TARGET_NAME = re.compile(r"class|target|category|intent|outcome|.*[_ ]label")
_ID_NAME = re.compile(
    r"index|idx|row|uuid|unnamed: \d+|__index_level_\d+__|.*[_ .-]id|id[_ .-].*|(user|item|row)id"
)
_VECTOR_END = re.compile(r"[({[][-.\d]+|[-. \d]+[])}]")
_SAMPLE_ROWS = 8
_CATEGORY_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a command reads. A dimension of None is inferred from the file."""

    roles: Collection[str]  # values of ROLE_BY_NAME, and "weight"
    selectors: Mapping[str, str] = field(default_factory=dict)  # by role, and for "ignore"
    identifier_types: Mapping[str, str] = field(default_factory=dict)  # "text" or "integer" by role
    required_roles: Collection[str] = ()  # roles whose cells must not be empty
    key_dim: int | None = None
    value_dim: int | None = None
    key_names: Sequence[str] | None = None
    value_names: Sequence[str] | None = None
    scope: Identifier | None = None  # the value of --scope
    any_order: bool = False  # True if this file defines the order of the key's columns
    categorical: Collection[int] = ()  # indices in the key
    allows_missing: bool = False
    infers_categories: bool = False  # whether columns of repeated text join an inferred key
    requires_fields: bool = False  # whether a JSON object that omits a column is a bad row


@dataclass(frozen=True)
class ColumnSelection:
    columns: dict[str, list[int]]  # by role
    dims: dict[str, int]  # of key, value and weight
    names: dict[str, list[str]]  # of key and value, if each number has a distinct name
    unused: list[int]  # excluded from an inferred key, which the user is told
    unsupported: list[int]  # of ENTRY_ROLES that the channel cannot store; must be empty
    categorical: list[int]  # of the key, if this file defines it

    def get_channel_options(self) -> dict[str, Any]:
        dims = {f"{role}_dim": dim for role, dim in self.dims.items() if role != "weight"}
        return dims | {f"{role}_names": names for role, names in self.names.items()}


def select_columns(table: Table, spec: ColumnSpec) -> ColumnSelection:
    """Assign roles from the selectors of `spec`, then the column names, then the first rows."""
    if (block := table.peek_block()) is None:
        raise table.create_error("there are no rows")
    return _ColumnSelector(table, spec, block).select_columns()


class _ColumnSelector:
    def __init__(self, table: Table, spec: ColumnSpec, block: Block) -> None:
        self._table, self._spec, self._first_position = table, spec, block.positions[0]
        self._index = ColumnIndex(table.columns)
        self._sample = list(map(block.get_row, range(min(len(block.positions), _SAMPLE_ROWS))))
        self._block, self._categorical = block, set[int]()
        self._columns: dict[str, list[int]] = {}
        self._roles: dict[int, str] = {}
        self._count_numbers = cache(self._count_sample_numbers)

    def select_columns(self) -> ColumnSelection:
        table, spec, names = self._table, self._spec, self._table.columns
        # The key is last, because its pattern matches only unassigned columns.
        for role in sorted(spec.selectors, key=lambda role: role == "key"):
            columns = self._resolve_selector(role, spec.selectors[role])
            if role == "categorical":
                self._categorical.update(columns)
            else:
                self._assign_role(role, columns)
        for role in _VECTOR_ROLES:
            if role in spec.roles and role not in self._columns:
                self._assign_role(role, self._find_channel_columns(role))
        for index in range(len(names)):
            if index not in self._roles and (role := self._get_implied_role(index) or ""):
                if role not in self._columns:
                    self._assign_role(role, [index])
                elif role in spec.roles and role not in spec.selectors and role != "key":
                    both = table.describe_columns([*self._columns[role], index])
                    raise table.create_error(
                        f"{both} could each be the {role}; exclude one with --ignore"
                    )
        if is_key_inferred := "key" in spec.roles and "key" not in self._columns:
            self._assign_role("key", self._order_columns("key", self._infer_key_columns()))
        unused = [index for index in range(len(names)) if index not in self._roles]
        if "label" in spec.roles and not self._columns.keys() & {"label", "value"}:
            for index in unused:
                if _TARGET_NAME.fullmatch(normalize_name(names[index])):
                    message = f"{table.describe_columns([index])} would be ignored"
                    raise table.create_error(
                        f"{message}; name it with --label, --value or --ignore"
                    )
        selected = {role: indices for role, indices in self._columns.items() if role in spec.roles}
        key, value = (set(selected.get(role, ())) for role in _VECTOR_ROLES)
        if outside := sorted(self._categorical - key):
            raise table.create_error(
                f"--categorical: {table.describe_columns(outside)} is not in the key"
            )
        if spec.infers_categories and not is_key_inferred:
            self._categorical.update(i for i in key if self._is_text_column(i, False))
        if value & key and value != key and "key" not in spec.selectors:
            raise table.create_error(
                f"the channel's key includes {table.describe_columns(sorted(value & key))}, so "
                "the value would be learnt from itself; create the channel with --value naming them"
            )
        dims, vector_names = {}, {}
        for role, dim in (("key", spec.key_dim), ("value", spec.value_dim), ("weight", 1)):
            if role in selected:
                dims[role] = dim or self._get_width(selected[role])
                role_names = [names[index] for index in selected[role]]
                if role != "weight" and len({*role_names} - {""}) == len(role_names) == dims[role]:
                    vector_names[role] = role_names
        lost_roles = set(ENTRY_ROLES).difference(spec.roles) if "payload" in spec.roles else set()
        unsupported = [index for index in unused if get_default_role(names[index]) in lost_roles]
        return ColumnSelection(
            selected,
            dims,
            vector_names,
            unused * is_key_inferred,
            unsupported,
            sorted(self._categorical),
        )

    def _assign_role(self, role: str, columns: list[int]) -> None:
        for index in columns:
            other = self._roles.get(index)
            if other and "key" in (role, other) and "value" not in (role, other):
                column = self._table.describe_columns([index])
                raise self._table.create_error(f"{column} is named by both --{other} and --{role}")
            self._roles[index], self._columns[role] = role, columns

    def _resolve_selector(self, role: str, selector: str) -> list[int]:
        try:
            columns, is_ordered = self._index.resolve_selector(selector)
        except ValueError as error:
            raise self._table.create_error(f"--{role}: {error}") from None
        if role not in _VECTOR_ROLES:
            if role not in ("ignore", "metadata", "categorical") and len(columns) != 1:
                message = f"--{role} takes one column, but {selector!r} selects {len(columns)}"
                raise self._table.create_error(message)
            return columns
        if role == "key" and not is_ordered:
            columns = list(filter(self._is_key_candidate, columns)) or columns
        if sorted(channel_columns := self._find_channel_columns(role)) == sorted(columns):
            return channel_columns
        return columns if is_ordered else self._order_columns(role, columns)

    def _find_channel_columns(self, role: str) -> list[int]:
        """Return the columns of the channel's `key_names` or `value_names`, if all are present."""
        names = self._spec.key_names if role == "key" else self._spec.value_names
        try:
            matches = list(map(self._index.find_column, names or ()))
        except ValueError as error:
            raise self._table.create_error(str(error)) from None
        return [] if None in matches else [index for index in matches if index is not None]

    def _get_implied_role(self, index: int) -> str | None:
        role = get_default_role(self._table.columns[index])
        if role in ENTRY_ROLES:
            return role if role in self._spec.roles else None
        # A scalar column named "key" or "value" may be one feature among many.
        if role == "key" or (role == "value" and not self._spec.value_dim):
            return role if self._table.is_export or self._get_width([index]) > 1 else None
        return role

    def _is_key_candidate(self, index: int) -> bool:
        return index not in self._roles and self._get_implied_role(index) in (None, "key")

    def _infer_key_columns(self) -> list[int]:
        table, spec, names = self._table, self._spec, self._table.columns
        skip_unnamed = any(names) and not table.is_typed  # the index that pandas writes
        free = filter(self._is_key_candidate, range(len(names)))
        columns = [
            i for i in free if not (_is_id_or_target(names[i]) if names[i] else skip_unnamed)
        ]
        is_named = all(names[index] for index in columns)
        if spec.key_names and is_named and self._get_width(columns) == len(columns):
            missing = next(n for n in spec.key_names if self._index.find_column(n) is None)
            raise table.create_error(
                f"the channel's key has a column {missing!r}, and this file has none"
            )
        # Text such as "(1, 2)" is a vector only if the key is incomplete without it.
        numeric = [index for index in columns if self._count_numbers(index, False)]
        vectors = [index for index in columns if self._count_numbers(index, True)]
        is_table = self._get_width(numeric) == len(numeric) <= MAX_TABLE_COLUMNS
        if spec.infers_categories and is_table and len(numeric) != spec.key_dim:
            numeric = [i for i in columns if i in numeric or self._is_sparse_number_column(i)]
            self._categorical.update(i for i in columns if self._is_text_column(i, True))
        numeric = sorted({*numeric, *self._categorical.difference(self._roles)})
        for candidate in (numeric, columns, vectors):
            if self._get_width(candidate) == spec.key_dim:
                return candidate
        if not (columns := numeric or vectors):
            raise table.create_error("no column holds numbers for the key", self._first_position)
        if spec.key_dim and len(columns) > 1:
            raise table.create_error(
                f"expected a key of {spec.key_dim} numbers, got {self._get_width(columns)} from "
                f"{table.describe_columns(columns)}. Name the key's columns with --key, or the "
                "others with --id, --label, --value or --ignore",
                self._first_position,
            )
        return columns

    def _is_text_column(self, index: int, must_repeat: bool) -> bool:
        cells = self._block.get_cells(index)[:_CATEGORY_SAMPLE_ROWS]
        is_text = is_categorical(cells, self._table.decimal)
        return is_text and (not must_repeat or has_repeated_values(cells))

    def _is_sparse_number_column(self, index: int) -> bool:
        """Return whether a column has only single numbers, which its first rows may all lack."""
        cells = self._block.get_cells(index)[:_CATEGORY_SAMPLE_ROWS]
        counts = {count_numbers(c, self._table.decimal) for c in cells if not is_missing_cell(c)}
        return counts == {1}

    def _order_columns(self, role: str, columns: list[int]) -> list[int]:
        """Return `columns` in an order that is the same for any permutation of the file's."""
        if not all(names := [self._table.columns[index] for index in columns]):
            return columns
        sort_keys = dict(zip(columns, map(get_natural_sort_key, names), strict=True))
        if len({tuple(sort_key[::2]) for sort_key in sort_keys.values()}) == 1:
            return sorted(columns, key=sort_keys.__getitem__)
        if self._spec.any_order or sorted(columns, key=sort_keys.__getitem__) == columns:
            return columns
        selector = ",".join(names) if len(names) <= 12 else f"{names[0]}:{names[-1]}"
        raise self._table.create_error(
            f"the channel has no {role}_names, so the order of these columns is ambiguous. Give "
            f"the order with --{role} {selector!r}, or create the channel with --like FILE"
        )

    def _count_sample_numbers(self, index: int, any_notation: bool) -> int:
        cells = [row[index] for row in self._sample]
        if not self._table.columns[index] and _VECTOR_END.fullmatch(str(cells[0])):
            return 1  # the end of an unquoted vector, which must not be dropped as text
        counts = [count_numbers(cell, self._table.decimal, any_notation) for cell in cells]
        return mode(filter(None, counts)) if any(counts) else 0

    def _get_width(self, columns: list[int]) -> int:
        count = self._count_numbers
        widths = (
            0 if i in self._categorical else count(i, False) or count(i, True) for i in columns
        )
        return sum(width or 1 for width in widths)


def _is_id_or_target(name: str) -> bool:
    """Return whether `name` suggests an id, a row number or a target, none of which is a key."""
    is_camel_case_id = re.fullmatch(r".*[a-z]I[dD]", name)
    name = normalize_name(name)
    return bool(is_camel_case_id or _ID_NAME.fullmatch(name) or _TARGET_NAME.fullmatch(name))

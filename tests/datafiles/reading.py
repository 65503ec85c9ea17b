"""Reads a data file the way the commands do."""

from amserve.cli.datafiles.batches import concatenate_batches, read_batches
from amserve.cli.datafiles.columns import ColumnSpec, select_columns
from amserve.cli.datafiles.formats import open_table
from amserve.cli.datafiles.table import ReadOptions

ROLES = ("key", "value", "label", "id", "payload", "weight")


def read_fields(
    path, options=None, key_dim=3, identifier_types=None, key_names=None, locate=False, **selectors
):
    """Return each field as a list. `locate` keeps "positions" and "row_indices"."""
    spec = ColumnSpec(ROLES, selectors, identifier_types or {}, ["id"], key_dim, None, key_names)
    with open_table(str(path), ReadOptions(**options or {}), spec) as table:
        batches = list(read_batches(table, spec, select_columns(table, spec)))
    fields = concatenate_batches(batches).fields
    fields |= {name: fields[name].astype("float32") for name in fields.keys() & {"keys", "values"}}
    return {
        name: column if isinstance(column, list) else column.tolist()
        for name, column in fields.items()
        if locate or name not in ("positions", "row_indices")
    }

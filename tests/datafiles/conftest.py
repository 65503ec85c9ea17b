import pytest

from amserve.cli.datafiles import csv_table, source
from tests.datafiles.reading import read_fields


@pytest.fixture(params=["csv_module", "pyarrow"])
def read_text(request, tmp_path, monkeypatch):
    """A function that saves text or bytes and reads them, once with each CSV parser."""
    if request.param == "pyarrow":
        # pyarrow takes over after the first block, so that block must be short.
        monkeypatch.setattr(csv_table, "MIN_ARROW_BYTES", 1)
        monkeypatch.setattr(source, "CHUNK_BYTES", 64)

    def save_and_read(content, *args, name="a.csv", **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_fields(tmp_path / name, *args, **keywords)

    return save_and_read

"""JSON Lines, one JSON array of rows, or consecutive indented objects."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

import msgspec

from amserve.cli.datafiles.names import get_default_role
from amserve.cli.datafiles.source import TextReader
from amserve.cli.datafiles.table import Block, ReadOptions, RowBlock, Table

_ARRAY_START = re.compile(rb"\s*\[(?=[ \t]*\n|\s*[][{])")
_SEPARATORS = re.compile(r"[\s,]*")
_decode_json = msgspec.json.Decoder().decode


class JsonTable(Table):
    """A row is an object or a list of numbers. The columns are the fields of the first rows."""

    def __init__(self, reader: TextReader, options: ReadOptions, requires_fields: bool) -> None:
        super().__init__(reader.source, options)
        self._reader, self._requires_fields, self.columns = reader, requires_fields, []

    def _parse_blocks(self) -> Iterator[Block]:
        reader = self._reader
        while len(reader.data.lstrip()) < 2 and reader.fill_buffer():
            pass
        if _ARRAY_START.match(reader.data) or re.match(rb"\s*\{[ \t]*\n", reader.data):
            yield from self._parse_document()
        while reader.data or not reader.at_end:
            block, records, lines = RowBlock(), {}, reader.peek_lines()
            for line_number, line in enumerate(lines, reader.line_number):
                try:
                    if line.strip():
                        records[line_number] = _decode_line(line)
                except (ValueError, RecursionError) as error:
                    block.errors[line_number] = _describe_error(error, line), ()
            reader.consume_lines(len(lines))
            yield self._append_records(block, records)
            reader.fill_buffer()

    def _parse_document(self) -> Iterator[Block]:
        """Rows may share or span lines, so their positions are row indices."""
        reader, decoder, self.position_unit = self._reader, json.JSONDecoder(), "row"
        array_start = _ARRAY_START.match(reader.data)
        offset, row_index = array_start.end() if array_start else 0, 0
        while True:
            text, records = reader.data.decode(), {}
            try:
                while separators := _SEPARATORS.match(text, offset):
                    records[row_index], offset = decoder.raw_decode(text, separators.end())
                    row_index += 1
            except (ValueError, RecursionError) as error:  # usually a row cut by the chunk's end
                message = _describe_error(error, text[offset:].strip())
            reader.line_number += text.count("\n", 0, offset)
            reader.data, offset = text[offset:].encode(), 0
            yield self._append_records(RowBlock(), records)
            if not reader.fill_buffer():
                break
        if reader.data.strip() != b"]" * bool(array_start):
            raise self.create_error(message, row_index)
        reader.data = b""

    def _append_records(self, block: RowBlock, records: dict[int, Any]) -> Block:
        objects = {}
        for position, record in records.items():
            if isinstance(record, list) and record and not isinstance(record[0], list | dict):
                record = {"key": record}
            if isinstance(record, dict):
                objects[position] = record
            else:
                message = f"expected an object or a list of numbers, got {reprlib.repr(record)}"
                block.errors[position] = message, ()
        if not self.columns:
            self.columns += dict.fromkeys(name for record in objects.values() for name in record)
        for name in filter(get_default_role, set().union(*objects.values()) - {*self.columns}):
            position = next(position for position in objects if name in objects[position])
            raise self.create_error(
                f"the first rows have no field {name!r}; add it as null", position
            )
        for position, record in objects.items():
            block.append_row(position, list(map(record.get, self.columns)))
            if self._requires_fields and (absent := [n for n in self.columns if n not in record]):
                message = "the field is absent; give its value, or null to clear it"
                block.reject_row(-1, [self.columns.index(absent[0])], message)
        return block


def _decode_line(line: str) -> Any:
    try:
        return _decode_json(line)
    except msgspec.DecodeError:
        return json.loads(line)  # accepts NaN, so that the error can name its field


def _describe_error(error: Exception, text: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        location = f" at column {error.colno}" * (error.doc == text)
        return f"JSON is malformed{location}: {error.msg}, in {reprlib.repr(text)}"
    return f"JSON is malformed: {error}"

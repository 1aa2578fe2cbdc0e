"""The rows of CSV, TSV, Parquet and Arrow files. Only the column in use is read."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from zoo.data.sources import MAX_LINE, Row, Source, column_in
from zoo.errors import ZooError, suggest


def delimited_rows(source: Source, field: str) -> Iterator[Row]:
    records = _records(source, csv.QUOTE_MINIMAL if _uses_quotes(source) else csv.QUOTE_NONE)
    _, header = next(records, ("", []))
    column = column_in(header, field)
    if column is None or header.count(header[column]) > 1:
        raise ZooError(f"{source.name} must have exactly one column {field!r}. Mend its header.")
    width = max(at for at, name in enumerate(header) if name.strip()) + 1  # spreadsheets add empty columns
    for place, cells in records:
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise ZooError(
                f"{place}: the header has {len(header)} columns, but this row {len(cells)}. "
                f"Put a value that holds {source.delimiter!r} or a line break in double quotes."
            )
        if cells != header:  # tables that were joined repeat it
            yield Row(place, {field: cells[column]})


def _records(source: Source, quoting: Any) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row that has any, and the place where the row starts."""
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    lines = islice(source.lines(), source.title_lines, None)
    header = next(lines, "")
    is_spaced = f"{source.delimiter} " in header  # typed as `id, "text"`
    reader = csv.reader(
        chain([header], lines), delimiter=source.delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    line = first = source.title_lines + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{source.name}, line {line}", cells
            line = first + reader.line_num
    except csv.Error as error:
        raise ZooError(
            f"{source.name}, line {line} is not {source.format} ({error}). "
            "Close the quotes around the value, and double any inside it."
        ) from None


def _uses_quotes(source: Source) -> bool:
    """Spreadsheets quote a TSV's values, and scripts often do not. It is quoted if all of it reads that way."""
    if source.delimiter != "\t":
        return True
    try:
        deque(_records(source, csv.QUOTE_MINIMAL), maxlen=0)
    except ZooError:
        return False
    return True


def columnar_rows(source: Source, field: str) -> Iterator[Row]:
    try:
        import pyarrow
    except ImportError:
        raise ZooError(f"Reading {source.name} needs the parquet extra: pip install pyarrow") from None
    number = 0
    try:
        for batch in _parquet_batches(source, field) if source.format == "Parquet" else _arrow_batches(source, field):
            column = batch[field]
            column.validate(full=True)
            for value in column.to_pylist():
                number += 1
                yield Row(f"{source.name}, row {number}", {field: value})
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ZooError(f"{source.name} is not a whole {source.format} file ({cause}). Copy it again.") from None


def _parquet_batches(source: Source, field: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(source.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as file:
        _require_column(source, field, file.schema_arrow.names)
        yield from file.iter_batches(256, columns=[field])


def _arrow_batches(source: Source, field: str) -> Iterator[Any]:
    """`save_to_disk` writes Arrow's stream format. Its file format, also called Feather, starts with a mark."""
    from pyarrow import OSFile, ipc

    with OSFile(str(source.path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        _require_column(source, field, reader.schema.names)
        yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def _require_column(source: Source, field: str, columns: list[str]) -> None:
    if field not in columns:
        raise ZooError(f"{source.name} has no column {field!r}. Set --data.field. {suggest(field, columns)}")
    if columns.count(field) > 1:
        raise ZooError(f"{source.name} has several columns {field!r}. Rename all but one.")

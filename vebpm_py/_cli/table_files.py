"""Reading a table from text, Parquet or .npy. Text stays text until a column is asked for."""

import csv
import gzip
import io
import mmap
import re
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from vebpm_py._cli.layout import Layout, find_layout, folded
from vebpm_py._cli.request import Request, check_sizes

ROW = "row"

Bytes = bytes | mmap.mmap

_HEAD_BYTES, _HEAD_LINES = 1 << 20, 200


@dataclass(frozen=True, eq=False)
class Table:
    """The cells, under the names "0", "1", ..., with each row's number in the file under ROW."""

    cells: pl.DataFrame
    names: list[str]

    def name(self, asked: str) -> str:
        """Return a column's name as the file spells it."""
        return self.names[position(self.names, asked)]

    def column(self, name: str) -> pl.Series:
        return self.cells[str(position(self.names, name))]


def position(names: Sequence[str], name: str) -> int:
    """Find a column, forgiving case and spacing."""
    alike = [k for k, known in enumerate(names) if folded(known) == folded(name)]
    found = [k for k in alike if names[k] == name] or alike
    if not found:
        raise ValueError(f"there is no column {name!r}; the columns are {listed(names)}")
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {name!r}; rename one")
    return found[0]


def listed(names: Sequence[str]) -> str:
    shown = [name if len(name) <= 40 else f"{name[:40]}..." for name in names[:20]]
    return ", ".join(map(repr, shown)) + ", ..." * (len(names) > 20)


def read_table(request: Request) -> Table:
    """Read the request's file."""
    suffix = request.file.suffix.lower()
    try:
        if suffix in (".parquet", ".pq", ".npy"):
            request.refuse(f"a {suffix} file", "no_header")
            frame = _read_npy(request.file) if suffix == ".npy" else _read_parquet(request.file)
            numbered = frame.select(pl.nth(k).alias(str(k)) for k in range(frame.width))
            return Table(numbered.with_row_index(ROW, offset=1), frame.columns)
        return _read_text(_as_utf8(_read_bytes(request.file)), request)
    except (pl.exceptions.PolarsError, csv.Error, zlib.error) as error:
        raise ValueError(
            f"{request.file} cannot be read as a table: {str(error).splitlines()[0]}"
        ) from None


def _read_parquet(path: Path) -> pl.DataFrame:
    scan = pl.scan_parquet(path.resolve(strict=True), glob=False)
    check_sizes(rows=scan.select(pl.len()).collect().item())
    return scan.collect()


def _read_npy(path: Path) -> pl.DataFrame:
    with path.open("rb") as file:
        npy = np.lib.format
        old = npy.read_magic(file) == (1, 0)
        shape = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)[0]
    check_sizes(rows=int(np.prod(shape, dtype=object)))
    if len(shape) not in (1, 2):
        raise ValueError(f"{path} has {len(shape)} dimensions, but a table has 1 or 2")
    array = np.load(path)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.names:
        return pl.DataFrame({name: array[name] for name in array.dtype.names})
    return pl.DataFrame({str(k + 1): column for k, column in enumerate(np.atleast_2d(array.T))})


def _read_bytes(path: Path) -> Bytes:
    if path.is_file() and (size := path.stat().st_size):
        check_sizes(bytes=size)
        with path.open("rb") as file:  # Copying a large file takes half as long as parsing it.
            data: Bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    else:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if data[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{path} is a workbook or an archive; save the table as CSV")
    if data[:2] != b"\x1f\x8b":
        return data
    unpacked = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        while unpacked.write(stream.read(1 << 26)):
            check_sizes(bytes=unpacked.tell())
    return unpacked.getvalue()


def _as_utf8(data: Bytes) -> Bytes:
    if np.frombuffer(data, np.uint8).max(initial=0) < 128:  # ASCII, as most large files are.
        return data
    from bs4 import UnicodeDammit

    return (
        UnicodeDammit(data[:], user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    ).encode()


def _read_text(data: Bytes, request: Request) -> Table:
    head = data[:_HEAD_BYTES].decode(errors="ignore")
    if "\0" in head:
        raise ValueError(
            "the file is not text in UTF-8, Windows-1252, or UTF-16 with its usual mark"
        )
    lines = list(islice(io.StringIO(head, newline=""), _HEAD_LINES))
    layout = find_layout(lines, request.counts, request.no_header)
    width = max([len(layout.names), *map(len, layout.sample)])
    # A quote that opens no field, as in 5" pipe, is an ordinary character.
    quoted = data.find(b'"') >= 0 and re.search(
        b"(^|[\r\n" + re.escape(layout.separator.encode()) + b'])"', data
    )

    def parse(types: dict[int, type[pl.DataType]]) -> pl.DataFrame:
        return pl.read_csv(
            data if isinstance(data, bytes) else request.file.resolve(),
            glob=False,
            has_header=False,
            separator=layout.separator,
            quote_char='"' if quoted else None,
            eol_char="\n" if "\n" in head or "\r" not in head else "\r",
            skip_lines=layout.lines,
            schema={str(k): types.get(k, pl.String) for k in range(width)},
            missing_columns="insert",
            raise_if_empty=False,
        )

    try:
        cells = parse(_plain_number_types(layout, request))
    except pl.exceptions.ComputeError:
        try:
            cells = parse({})
        except pl.exceptions.ComputeError:
            _refuse_ragged(data[:], layout)
            raise
    extra = [str(k) for k in range(len(layout.names), width)]
    if any(cells[name].str.strip_chars().str.len_bytes().sum() for name in extra):
        _refuse_ragged(data[:], layout)
    return Table(cells.drop(extra).with_row_index(ROW, offset=layout.rows + 1), layout.names)


def _plain_number_types(layout: Layout, request: Request) -> dict[int, type[pl.DataType]]:
    """Let the parser convert a column whose first rows leave no doubt about its numbers."""
    types: dict[int, type[pl.DataType]] = {}
    asked = request.counts or layout.names[0], request.exposure, request.weights
    for k in (position(layout.names, name) for name in asked if name):
        sample = [record[k] for record in layout.sample if k < len(record)]
        if all(cell.isdigit() for cell in sample):
            types[k] = pl.Int64
        elif request.decimal is None and any(
            re.fullmatch(r"\d+\.(\d{1,2}|\d{4,})", cell) for cell in sample
        ):
            types[k] = pl.Float64
    return types


def _refuse_ragged(data: bytes, layout: Layout) -> None:
    records = csv.reader(io.StringIO(data.decode(), newline=""), delimiter=layout.separator)
    for row, record in enumerate(records, 1):
        if row > layout.rows and any(map(str.strip, record[len(layout.names) :])):
            raise ValueError(
                f"row {row} has {len(record)} fields but the header has {len(layout.names)}; "
                f"a value that contains {layout.separator!r} must be in quotes"
            )

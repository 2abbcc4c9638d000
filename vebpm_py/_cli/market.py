"""Reading a Matrix Market file. SciPy truncates or crashes on a bad line, so it is given none."""

import io
import re
from pathlib import Path
from typing import Any

import polars as pl

from vebpm_py._cli.decoding import read_text
from vebpm_py._cli.request import check_sizes

_HEADER = re.compile(
    rb"\s*%%MatrixMarket +matrix +(coordinate|array) +(?:(?:unsigned-)?integer|real|double) +"
    rb"(general|symmetric)\s*\n(?:[ \t]*%.*\n|[ \t\r]*\n)*"
    rb"[ \t]*(\d+)[ \t]+(\d+)[ \t]*(\d*)[ \t\r]*$",
    re.IGNORECASE | re.MULTILINE,
)
_COUNT = r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan))"


def read_market(path: Path, encoding: str | None) -> Any:
    """Return the matrix as it is stored, in CSC form and float64. Repeated entries add up."""
    from scipy import sparse
    from scipy.io import mmread

    data = read_text(path, encoding)
    if not (header := _HEADER.match(data)):
        raise ValueError(f"{path} does not start as a Matrix Market file of counts does")
    form, symmetry, *sizes = (part.decode().lower() for part in header.groups())
    rows, columns = int(sizes[0]), int(sizes[1])
    entries = rows * columns if form == "array" else int(sizes[2] or 0)
    check_sizes(genes=min(rows, columns), cells=max(rows, columns), entries=entries)
    if not rows * columns or (symmetry == "symmetric" and rows != columns):
        raise ValueError(f"{path} declares a {symmetry} matrix of {rows} x {columns}")
    above, body = header[0].count(b"\n"), data[header.end() :] + b"\n"
    lines = pl.read_lines(body).to_series()
    place, expected = (
        ("", "") if form == "array" else (r"([0-9]+[ \t]+){2}", "a row, a column and ")
    )
    for at in (~lines.str.contains(rf"^[ \t]*({place}{_COUNT}[ \t]*)?$")).arg_true():
        line = above + at + 1
        raise ValueError(f"{path}, line {line}: {lines[at][:60]!r} is not {expected}a count")
    found = lines.str.contains(r"\S").sum()
    if form == "array" and symmetry == "symmetric":
        entries = rows * (rows + 1) // 2
    if found != entries:
        raise ValueError(f"{path} declares {entries:,} entries but holds {found:,}")
    del lines
    # As reals, 3.7 is not cut to 3 and sums do not wrap.
    comments = "%\n" * (above - 1)  # So that SciPy's messages count lines as the file does.
    start = f"%%MatrixMarket matrix {form} real {symmetry}\n{comments}{' '.join(sizes)}".encode()
    return sparse.csc_array(mmread(io.BytesIO(start + body), spmatrix=False))

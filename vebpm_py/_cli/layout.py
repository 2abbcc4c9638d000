"""Finding the separator and the header of a text table, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "."]

_SEPARATORS = "\t;|, "
_NO_SEPARATOR = "\x1f"
_VALUE = re.compile(
    r"[-+−<>(~$€£]*\s?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?.?|[-+]?inf(inity)?", re.IGNORECASE
)
_ERROR_CELL = re.compile(r"#[A-Z/0]+[!?]$|\W+$")
_HAS_NUMBER = re.compile(r"\b\d")


@dataclass(frozen=True)
class Layout:
    """`lines` physical lines, which are `rows` spreadsheet rows, stand above the data."""

    separator: str
    names: list[str]
    lines: int
    rows: int
    sample: list[list[str]]


def folded(name: str) -> str:
    """Return a column's name without the case and spacing that people vary."""
    return " ".join(name.split()).casefold()


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


@dataclass(frozen=True)
class _Split:
    """The first lines, split at one separator."""

    separator: str
    records: list[list[str]]
    ends: list[int]

    @property
    def filled(self) -> list[int]:
        return [k for k, record in enumerate(self.records) if any(map(str.strip, record))]

    def usual_width(self) -> int:
        widths = Counter(len(self.records[k]) for k in self.filled)
        return max(widths, key=lambda width: (widths[width], width), default=0)

    def below(self, header: int, names: list[str]) -> Layout:
        lines = self.ends[header] if header >= 0 else 0
        return Layout(self.separator, names, lines, header + 1, self.records[header + 1 :])


def _split(lines: Iterable[str], separator: str) -> _Split:
    if separator == " ":
        lines = map(str.rstrip, lines)
    reader, records, ends = csv.reader(lines, delimiter=separator), [], []
    for record in reader:
        records.append(record)
        ends.append(reader.line_num)
    return _Split(separator, records, ends)


def find_layout(lines: Sequence[str], counts: str | None, no_header: bool) -> Layout:
    """Locate the table that has the column `counts`, or else a bare column of numbers."""
    single = _split(lines, _NO_SEPARATOR)
    if not single.filled:
        raise ValueError("the file is empty")
    splits = [
        split for separator in _SEPARATORS if (split := _split(lines, separator)).usual_width() > 1
    ]
    if no_header:
        split = splits[0] if splits and counts else single
        return split.below(-1, [str(k + 1) for k in range(split.usual_width())])
    if counts is None:
        found = _bare_column(single, splits)
    else:
        found = next(filter(None, (_named(split, counts) for split in (*splits, single))), None)
    if found:
        return found
    # Show the likeliest header, so that the caller's message can list its columns.
    split = splits[0] if splits else single
    header = max(split.filled, key=lambda k: (sum(map(bool, map(str.strip, split.records[k]))), -k))
    return _with_header(split, header)


def _with_header(split: _Split, header: int) -> Layout:
    names = [name.strip() for name in split.records[header]]
    if all(_is_value(name) for name in names if name):
        raise ValueError(
            f"row {header + 1} holds numbers where names are expected. If the table has no header, "
            "pass --no-header and give columns by position, as in --counts 1; if it is one column "
            "whose commas are inside numbers, pass --no-header alone"
        )
    # A separator at the end of every line makes no further column.
    while not names[-1] and not any(
        "".join(row[len(names) - 1 :]).strip() for row in split.records[header:]
    ):
        names.pop()
    return split.below(header, names)


def _named(split: _Split, counts: str) -> Layout | None:
    """Take the last row that names the counts before any data; a title can name them too."""
    header = None
    for k in split.filled:
        cells = [folded(cell) for cell in split.records[k]]
        if header is not None and any(map(_is_value, cells)):
            break
        if folded(counts) in cells:
            header = k
    if header is None or (len(split.records[header]) == 1 and split.separator != _NO_SEPARATOR):
        return None
    return _with_header(split, header)


def _bare_column(single: _Split, splits: Sequence[_Split]) -> Layout | None:
    """Recognise one column, under an optional title and header."""
    cells = {k: single.records[k][0].strip() for k in single.filled}
    first = next(
        (k for k, cell in cells.items() if _is_value(cell) or folded(cell) in MISSING), None
    )
    above = [k for k in cells if first is None or k < first]
    # A spoilt first value is data to be refused, and not the column's name.
    if above and (
        _ERROR_CELL.match(cells[above[-1]])
        or (above[-1] - 1 in above and _HAS_NUMBER.search(cells[above[-1]]))
    ):
        above.pop()
    name = cells[above[-1]] if above else None
    for split in splits:
        if name is None or (split.separator != " " and split.separator in name):
            return None
        if split.separator == " " and len(name.split(" ")) == split.usual_width():
            return None
    return single.below(above[-1], [name]) if name else single.below(-1, ["1"])

"""What the user asked for, and the limits on what is read."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

MAX_ROWS = 10**9
MAX_GENES = 10**7
MAX_ENTRIES = 2 * 10**9
MAX_TEXT_BYTES = 8 * 2**30


class Family(StrEnum):
    SCALE = "scale"
    NONPARAMETRIC = "nonparametric"


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


class Totals(StrEnum):
    KEEP = "keep"
    DROP = "drop"


class Spellings(StrEnum):
    KEEP = "keep"
    MERGE = "merge"


class Axis(StrEnum):
    ROWS = "rows"
    COLUMNS = "columns"


@dataclass(frozen=True)
class Request:
    """The flags of either command, by name."""

    file: Path
    counts: str | None
    exposure: str | None
    weights: str | None
    covariate: list[str] | None
    category: list[str] | None
    mean: float | None
    var: float | None
    omit_missing: bool
    allow_fractional: bool
    no_header: bool
    decimal: Decimal | None
    totals: Totals | None
    spellings: Spellings | None
    layer: str | None
    genes_in: Axis | None
    threads: int | None
    json: bool
    plot: Path | None
    output: Path | None = None
    zero_truncated: bool = False
    censored: str | None = None
    mixture: Family | None = None
    seed: int = 0

    def refuse(self, context: str, *names: str) -> None:
        """Refuse any of these flags, which would otherwise be ignored."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False and value != []:
                raise ValueError(f"--{name.replace('_', '-')} is not supported with {context}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"the file declares {size:,} {what}, over the limit of {limit:,}")

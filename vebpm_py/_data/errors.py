"""Refusals that carry their parts as fields, so that a front end can word them in its own terms."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vebpm_py._common.arrays import Booleans


@dataclass(eq=False)
class BadValueError(ValueError):
    """A value that the model cannot take.

    Attributes
    ----------
    argument : str
        The name of the argument.
    position : tuple of int
        Where the value stands in it, counted from 0.
    value : object
    reason : str
        What is wrong with it.
    option, advice : str
        The keyword that bears on it, and how to use that; empty if there is none.
    column : object
        The name of the covariate that holds it, or None.

    Examples
    --------
    >>> print(BadValueError("x", (3,), -1, "is negative"))
    x[3] = -1 is negative
    """

    argument: str
    position: tuple[int, ...]
    value: Any
    reason: str
    option: str = ""
    advice: str = ""
    column: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __str__(self) -> str:
        column = "" if self.column is None else f"[{plain(self.column)!r}]"
        index = f"[{', '.join(map(str, self.position))}]" if self.position else ""
        advice = self.advice and f"; {self.advice}"
        return f"{self.argument}{column}{index} = {plain(self.value)!r} {self.reason}{advice}"


def plain(value: Any) -> Any:
    """Return a NumPy scalar as a Python one, whose repr is fit for a message."""
    return value.item() if isinstance(value, np.generic) else value


class Fault(NamedTuple):
    """Which values are wrong in one way, with the fields of their `BadValueError`."""

    where: Booleans
    reason: str
    option: str = ""
    advice: str = ""


def refuse_first(name: str, values: NDArray[Any], *faults: Fault, column: Any = None) -> None:
    """Raise for the first value that has any of the faults."""
    found = [(int(where.argmax()), fields) for where, *fields in faults if where.any()]
    if found:
        at, (reason, option, advice) = min(found, key=lambda fault: fault[0])
        position = tuple(map(int, np.unravel_index(at, values.shape)))
        raise BadValueError(name, position, values.item(at), reason, option, advice, column)

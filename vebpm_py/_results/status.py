"""How a fit ended."""

import warnings
from enum import StrEnum
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Integers
from vebpm_py._kernels import ascent


class Status(StrEnum):
    """How a fit ended. Only the first two count as ``converged``.

    Examples
    --------
    >>> Status.BOUNDARY == "boundary"
    True
    """

    CONVERGED = "converged"
    BOUNDARY = "boundary"
    """The maximum is at var = 0."""
    NO_COUNTS = "no_counts"
    """Every count is 0, so the mean is -inf."""
    UNBOUNDED = "unbounded"
    """The objective still rises as a parameter goes to infinity."""
    MAX_ITER = "max_iter"


class FitWarning(UserWarning):
    """A fit ended without a finite, converged estimate.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", FitWarning)
    """


_CODES = {status: getattr(ascent, status.name) for status in Status}
BY_CODE: Any = np.array(sorted(Status, key=_CODES.__getitem__), dtype=object)
"""The status that each code of the ascent stands for."""

MEANING = {
    Status.BOUNDARY: "the counts vary no more than Poisson counts do, so var is 0",
    Status.NO_COUNTS: "every count is 0, so the mean is -inf and every rate is 0",
    Status.UNBOUNDED: "the likelihood has no finite maximum (as when a category has only zeros), "
    "so the prior is not an estimate",
    Status.MAX_ITER: "the fit stopped before it converged; a higher max_iter may help",
}


def has_converged(codes: Integers) -> Booleans:
    return (codes == ascent.CONVERGED) | (codes == ascent.BOUNDARY)  # type: ignore[no-any-return]


def warn_of(codes: Integers, columns: bool, stacklevel: int) -> None:
    """Warn once for each way in which fits failed."""
    for code, count in enumerate(np.bincount(codes).tolist()):
        if count and BY_CODE[code] not in (Status.CONVERGED, Status.BOUNDARY):
            where = f" in {count:,} of {codes.size:,} columns" if columns else ""
            message = f"status {BY_CODE[code]}{where}: {MEANING[BY_CODE[code]]}"
            warnings.warn(message, FitWarning, stacklevel=stacklevel + 1)

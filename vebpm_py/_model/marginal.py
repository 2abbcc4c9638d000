"""log p(x) with its derivatives in the prior, for many rows at one variance."""

import numpy as np

from vebpm_py._common.arrays import Floats, floats
from vebpm_py._kernels.q_step import posterior_mode
from vebpm_py._kernels.quadrature import fill_shape_series
from vebpm_py._kernels.sweep import NO_TABLE, row_terms
from vebpm_py._model.rowwise import apply
from vebpm_py._model.tables import SAMPLE, Table, tabulated


def series_table(x: Floats, eta: Floats, var: float, rows: int) -> tuple[Floats, float]:
    """Return the table and origin that a sweep takes, for so many rows like these."""

    def curve(log_lam: Floats) -> list[Floats]:
        out = np.empty((5, log_lam.size))
        fill_shape_series(log_lam, var, out)
        return list(out)

    if rows < SAMPLE or not var > 0:
        return NO_TABLE, 0.0
    table = tabulated(curve, apply(posterior_mode, x, eta, 0, var, outputs=2)[1], rows)
    return (table.coefficients, table.origin) if isinstance(table, Table) else (NO_TABLE, 0.0)


def marginal_terms(x: Floats, eta: Floats, var: float) -> Floats:
    """Return six rows: log p(x), then its derivatives in the order of `kernels.gaussian.Terms`."""
    x, eta = floats(x), floats(eta)
    out = np.empty((6, max(x.size, eta.size)))
    stride = max(1, out.shape[1] // SAMPLE)
    row_terms(x, eta, var, *series_table(x[::stride], eta[::stride], var, out.shape[1]), out)
    return out

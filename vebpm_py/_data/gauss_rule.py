"""Compression to positive weights, which a mixture needs for its objective to stay concave."""

import numpy as np

from vebpm_py._data.rows import Rows, concatenate

_NODES = 4


def positive_rows(rows: Rows) -> Rows:
    """Replace the rows that share a count and a narrow cell of log s by their own Gauss rule.

    A mixture's likelihood turns over 1 / sqrt(x) in log s, and cells are half that wide. Four
    nodes reproduce every polynomial of degree 7 there.
    """
    if rows.log_s.size == 1:
        return rows.compressed()
    rows = concatenate([rows[rows.counted]])
    stretch = 2 * np.sqrt(1 + rows.x)
    position = rows.log_s * stretch
    cell = np.floor(position)
    shareable = (rows.x == np.floor(rows.x)) & (rows.x < 2**20)
    key = np.where(shareable, rows.x * 2**23 + cell, -np.inf)
    keys, group, sizes = np.unique(key, return_inverse=True, return_counts=True)
    crowded = (sizes > _NODES) & np.isfinite(keys)
    member = np.empty(keys.size, np.intp)
    member[group] = np.arange(len(rows))

    # Stieltjes' procedure gives each cell's Jacobi matrix, whose eigenvalues are the nodes.
    u, mass = position - cell, np.bincount(group, rows.weight)
    share = rows.weight / mass[group]
    jacobi = np.zeros((keys.size, _NODES, _NODES))[crowded]
    previous, current, link = np.zeros(len(rows)), np.ones(len(rows)), np.zeros(keys.size)
    for k in range(_NODES):
        centre = np.bincount(group, share * u * current**2)
        jacobi[:, k, k] = centre[crowded]
        if k + 1 < _NODES:
            following = (u - centre[group]) * current - link[group] * previous
            link = np.sqrt(np.bincount(group, share * following**2))
            link[link < 1e-7] = 0  # The cell has no further distinct exposure.
            jacobi[:, k + 1, k] = link[crowded]
            previous, current = current, following / np.where(link > 0, link, np.inf)[group]
    nodes, vectors = np.linalg.eigh(jacobi)

    first = member[crowded, None]
    log_s = (cell[first] + nodes) / stretch[first]
    weight = mass[crowded, None] * vectors[:, 0] ** 2
    rule = Rows(np.repeat(rows.x[first], _NODES), log_s.ravel(), weight.ravel())
    return concatenate([rule[rule.weight > 0], rows[~crowded[group]]])

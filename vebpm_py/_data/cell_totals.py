"""Each cell's total over its genes, which is its usual exposure."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Floats
from vebpm_py._common.workers import chunks

_HTSEQ = "no_feature", "ambiguous", "too_low_aQual", "not_aligned", "alignment_not_unique"
_STAR = "unmapped", "multimapping", "noFeature", "ambiguous"
TALLIES = {f"__{name}" for name in _HTSEQ} | {f"N_{name}" for name in _STAR}
"""What aligners list among the genes, to count the reads that went to none."""

_TILE_ENTRIES = 1 << 24


def is_gene(names: Iterable[Any], feature_types: Any = None) -> Booleans:
    """Tell genes from tallies, and from antibodies and guides where those stand beside genes."""
    genes = np.array([name not in TALLIES for name in names], bool)
    expressed = np.asarray(feature_types, str) == "Gene Expression"
    return genes & expressed if expressed.any() else genes


def row_totals(x: Any, counted: Booleans | None = None) -> Any:
    """Return each row's total over the counted columns, in float64 and lazily for Dask."""
    height, width = x.shape
    counted = np.ones(width, bool) if counted is None else counted
    if hasattr(x, "map_blocks"):
        x = x if counted.all() else x[:, counted]
        return x.map_blocks(_tile_totals, chunks=(x.chunks[0], 1), meta=np.empty((0, 0))).sum(1)
    # Tiles are sized by what is stored, as each one of columns costs a pass over all rows.
    stored = x.group["data"].size if hasattr(x, "group") else x.size
    by_column = getattr(x, "format", None) == "csc"
    length = width if by_column else height
    spans = chunks(length, max(1, _TILE_ENTRIES * length // max(1, int(stored))))
    if by_column:
        return sum(_tile_totals(x[:, span], counted[span])[:, 0] for span in spans)
    return np.concatenate([_tile_totals(x[span], counted)[:, 0] for span in spans])


def _tile_totals(tile: Any, counted: Any = True) -> Floats:
    sparse = hasattr(tile, "tocsr")
    tile = tile.astype(float) if sparse else np.array(np.ma.filled(tile, 0), float)
    values = tile.data if sparse else tile
    # A bad entry must leave a usable total, so that the fit refuses the entry and not its s.
    values[np.isnan(values)] = 0
    values[(values < 0) | (values == np.inf)] = 1
    return np.asarray(tile @ (np.ones(tile.shape[1]) * counted)).reshape(-1, 1)

"""Fitting every gene of an AnnData object, in scanpy's manner. Needs the ``anndata`` extra."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from vebpm_py._common.arrays import Numbers
from vebpm_py._data.cell_totals import row_totals
from vebpm_py._data.counts import tile_spans
from vebpm_py._data.errors import BadValueError
from vebpm_py._data.labels import check_indexes
from vebpm_py._fit import fit_exact, fit_variational
from vebpm_py._results.fits import Fit

__all__ = ["fit"]


def fit(
    adata: AnnData,
    *,
    layer: str | None = None,
    s: str | Numbers = None,
    method: str = "exact",
    genes: str | Sequence[str] | None = None,
    key_added: str = "vebpm",
    inplace: bool = True,
    copy: bool = False,
    **options: Any,
) -> AnnData | Fit | None:
    """Fit a prior to each gene, and write the estimates to ``adata.var``.

    The columns are those of `Fit.to_frame` behind `key_added`, such as ``vebpm_var``.

    Parameters
    ----------
    adata : AnnData
        In memory or backed.
    layer : str, optional
        The layer that holds raw counts. The default is ``.X``.
    s : str or array_like, optional
        Exposures, or their column in ``.obs``. The default is each cell's total over the genes
        in `adata`, so give the totals over all genes if it holds only a few.
    method : {"exact", "variational"}
    genes : str or sequence of str, optional
        Store these genes' posterior means and standard deviations of mu, in the sparse layers
        ``vebpm_mean`` and ``vebpm_sd``. ``var["vebpm_in_layers"]`` marks them; others read as 0.
    key_added : str
    inplace : bool
        If false, return the `Fit` and write nothing.
    copy : bool
        Write to a copy in memory, and return it.
    **options
        As for `fit_exact`. `covariates` may be a list of columns of ``.obs``.

    Examples
    --------
    >>> counts = np.array([[0, 9], [7, 3], [0, 8], [1, 12]])
    >>> adata = AnnData(counts)
    >>> fit(adata)
    >>> adata.var["vebpm_status"].tolist()
    ['converged', 'converged']
    """
    if method not in ("exact", "variational"):
        raise ValueError(f'method must be "exact" or "variational", got {method!r}')
    if not inplace and (copy or genes is not None):
        raise ValueError("inplace=False returns the fit, so copy and genes have no use with it")
    if copy:
        adata = adata.to_memory() if adata.isbacked else adata.copy()
    elif inplace and adata.is_view and adata.isbacked:
        raise ValueError("a view of a backed AnnData cannot be written to; pass copy=True")
    chosen = None if genes is None else _positions(adata, genes)
    result = _fit_genes(adata, layer, s, method, options)
    if not inplace:
        return result
    columns = result.to_frame().add_prefix(f"{key_added}_")
    if chosen is not None:
        adata.layers[f"{key_added}_mean"], adata.layers[f"{key_added}_sd"] = _layers(result, chosen)
        columns[f"{key_added}_in_layers"] = np.isin(np.arange(adata.n_vars), chosen)
    # Results of an earlier run must not sit beside these as if they belonged together.
    earlier = adata.uns.get(key_added, {}).get("columns", [])
    if chosen is None and f"{key_added}_in_layers" in earlier:
        for name in ("mean", "sd"):
            adata.layers.pop(f"{key_added}_{name}", None)
    kept = adata.var.drop(columns=earlier, errors="ignore")
    adata.var = kept.assign(**{name: columns[name].values for name in columns})
    exposure = "cell totals" if s is None else s if isinstance(s, str) else "given"
    adata.uns[key_added] = {"method": method, "s": exposure, "columns": list(columns)}
    return adata if copy else None


def _fit_genes(
    adata: AnnData, layer: str | None, s: Any, method: str, options: dict[str, Any]
) -> Fit:
    layers = f"its layers are {[name for name in adata.layers if name is not None]}"
    if adata.raw is not None:
        layers += ", and counts in .raw can be fitted as adata.raw.to_adata()"
    x = adata.X if layer is None else adata.layers.get(layer)
    if x is None:
        raise ValueError(f"adata has no {'X' if layer is None else f'layer {layer!r}'}; {layers}")
    covariates = options.get("covariates")
    if isinstance(covariates, list) and all(isinstance(name, str) for name in covariates):
        options = options | {"covariates": adata.obs[covariates]}
    s = row_totals(x) if s is None else adata.obs[s] if isinstance(s, str) else s
    check_indexes(
        obs=adata.obs, s=s, weights=options.get("weights"), covariates=options.get("covariates")
    )
    try:
        result = (fit_exact if method == "exact" else fit_variational)(x, s, **options)
    except BadValueError as error:
        if error.argument != "x" or error.value != error.value:
            raise
        advice = f"if the data is log-normalised, name the raw counts with layer=; {layers}"
        raise replace(error, option="layer", advice=advice) from None
    return result.with_column_names(adata.var_names)


def _positions(adata: AnnData, genes: str | Sequence[str]) -> Any:
    names = [genes] if isinstance(genes, str) else list(genes)
    unknown = [name for name in names if name not in adata.var_names]
    if unknown or not names:
        raise ValueError(
            f"genes must be names in adata.var_names, but these are not: {unknown[:5]}"
        )
    return np.flatnonzero(adata.var_names.isin(names))


def _layers(result: Fit, chosen: Any) -> list[Any]:
    cells, genes = result.shape
    values = np.empty((2, chosen.size, cells))
    for span in tile_spans(chosen.size, cells):
        block = result.posterior[:, chosen[span]].compute()
        values[:, span] = block.mean.T, block.sd.T
    starts = np.append(0, np.cumsum(np.isin(np.arange(genes), chosen))) * cells
    rows = np.tile(np.arange(cells), chosen.size)
    return [sparse.csc_matrix((part.ravel(), rows, starts), (cells, genes)) for part in values]

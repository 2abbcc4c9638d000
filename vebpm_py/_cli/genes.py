"""Reading a matrix of cells and genes: a 10x folder, a Matrix Market file or an .h5ad file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vebpm_py._cli.datasets import Carried, Dataset
from vebpm_py._cli.request import Request, check_sizes
from vebpm_py._cli.table_files import position
from vebpm_py._data.errors import BadValueError


def holds_genes(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith((".mtx", ".mtx.gz", ".h5ad"))


def read_genes(request: Request) -> Dataset:
    """Read a matrix, with each cell's total as its exposure unless a column is named."""
    request.refuse("a matrix of genes", "counts", "no_header", "decimal", "totals", "spellings")
    request.refuse("a matrix of genes", "zero_truncated", "censored", "mixture")
    if request.file.suffix.lower() == ".h5ad":
        return _read_h5ad(request)
    from vebpm_py._data.cell_totals import row_totals

    x, names = _read_matrix_market(request)
    return replace(_dataset(x, names, request), arguments={"x": x, "s": row_totals(x)})


def _dataset(x: Any, names: Carried, request: Request) -> Dataset:
    cells, genes = x.shape
    if not cells or not genes:
        raise ValueError(f"the matrix is empty: {cells} cells x {genes} genes")

    def where(error: BadValueError) -> str:
        cell, *gene = error.position
        column = f"gene {names[0][1][gene[0]]!r}" if gene else error.column or error.argument
        return f"cell {cell + 1}, {column}: {error.value}"

    columns = {"exposure": request.exposure or "cell totals"}
    return Dataset({}, {"cells": cells, "genes": genes, "columns": columns}, where, lambda: names)


def _genes_only(x: Any, feature_types: Any) -> tuple[Any, Any]:
    """Leave out antibody and guide counts, which would distort the cells' totals."""
    genes = np.flatnonzero(np.asarray(feature_types, object) == "Gene Expression")
    return (x[:, genes], genes) if 0 < genes.size < x.shape[1] else (x, slice(None))


def _read_matrix_market(request: Request) -> tuple[Any, Carried]:
    from scipy.io import mminfo, mmread

    request.refuse(
        "a 10x folder or an .mtx file", "exposure", "weights", "covariate", "category", "layer"
    )
    path = request.file
    if path.is_dir():
        matrices = [*path.glob("*.mtx"), *path.glob("*.mtx.gz")]
        if len({matrix.name.removesuffix(".gz") for matrix in matrices}) != 1:
            raise ValueError(f"{path} is a folder with {len(matrices)} .mtx files; name one file")
        path = min(matrices)
    rows, columns, entries, *_ = mminfo(path.resolve(strict=True))
    genes, cells = (columns, rows) if request.genes_in == "columns" else (rows, columns)
    check_sizes(genes=genes, cells=cells, entries=entries)
    x: Any = mmread(path)
    x = x if request.genes_in == "columns" else x.T
    x = x.tocsc() if hasattr(x, "tocsc") else x

    prefix = path.name.partition("matrix.mtx")[0] if "matrix.mtx" in path.name else None
    beside = (
        path.with_name(f"{prefix}{name}.tsv{end}")
        for name in ("features", "genes")
        for end in (".gz", "")
    )
    listing = next((file for file in beside if prefix is not None and file.exists()), None)
    if listing is None:
        return x, [("gene", pl.int_range(1, genes + 1, eager=True))]
    features = pl.read_csv(
        listing, has_header=False, separator="\t", infer_schema=False, quote_char=None, glob=False
    )
    if len(features) != genes:
        raise ValueError(
            f"{listing} lists {len(features):,} genes but the matrix has {genes:,}; see --genes-in"
        )
    x, kept = _genes_only(x, features[:, 2] if features.width > 2 else [])
    features = features[kept]
    return x, list(zip(("gene", "name"), features.get_columns(), strict=False))


def _read_h5ad(request: Request) -> Dataset:
    import anndata
    import h5py  # type: ignore[import-untyped]

    from vebpm_py.anndata import fit

    def check(_: str, stored: Any) -> None:
        cells, genes = stored.attrs.get("shape", (0, 0))
        check_sizes(cells=cells, genes=genes, entries=getattr(stored, "size", 0))

    request.refuse("an .h5ad file", "genes_in")
    with h5py.File(request.file.resolve(strict=True)) as file:
        file.visititems(check)
    adata, layer = anndata.read_h5ad(request.file), request.layer
    if layer == "raw" and layer not in adata.layers and adata.raw is not None:
        adata, layer = adata.raw.to_adata(), None
    adata, _ = _genes_only(adata, adata.var.get("feature_types", []))

    def column(name: str | None) -> Any:
        return name and adata.obs.iloc[:, position(list(adata.obs), name)]

    covariates = {name: column(name) for name in request.covariate or []}
    covariates |= {name: column(name).astype("category") for name in request.category or []}
    s, weights = column(request.exposure), column(request.weights)
    return replace(
        _dataset(adata, [("gene", pl.Series(list(adata.var_names), dtype=pl.String))], request),
        arguments={"layer": layer, "s": s, "weights": weights, "covariates": covariates or None},
        fit=partial(fit, adata, inplace=False),
    )

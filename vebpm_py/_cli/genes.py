"""Reading a matrix of cells and genes: a 10x folder, a Matrix Market file or an .h5ad file."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from vebpm_py._cli.datasets import Carried, Dataset
from vebpm_py._cli.request import MAX_ENTRIES, MAX_GENES, MAX_ROWS, Axis, Request, check_size
from vebpm_py._cli.table_files import position
from vebpm_py._data.errors import BadValueError

_TABLE_ONLY = (
    "counts",
    "no_header",
    "decimal",
    "totals",
    "spellings",
    "zero_truncated",
    "censored",
    "mixture",
)


def holds_genes(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith((".mtx", ".mtx.gz", ".h5ad"))


def read_genes(request: Request) -> Dataset:
    """Read a matrix, with each cell's total as its exposure unless a column is named."""
    from vebpm_py._data.cell_totals import row_totals

    request.refuse("a matrix of genes", *_TABLE_ONLY)
    reader = _read_h5ad if request.file.suffix.lower() == ".h5ad" else _read_matrix_market
    x, names, arguments = reader(request)
    cells, genes = x.shape
    if not cells or not genes:
        raise ValueError(f"the matrix is empty: {cells} cells x {genes} genes")

    def where(error: BadValueError) -> str:
        argument, at = error.column or error.argument, error.position
        return f"cell {at[0] + 1}, " + (
            f"gene {names[0][1][at[1]]!r}" if argument == "x" else argument
        )

    arguments |= {"x": x} if request.exposure else {"x": x, "s": row_totals(x)}
    about = {
        "cells": cells,
        "genes": genes,
        "columns": {"exposure": request.exposure or "cell totals"},
    }
    return Dataset(arguments, about, where, lambda: names)


def _genes_only(x: Any, feature_types: Any) -> tuple[Any, Any]:
    """Leave out antibody and guide counts, which would distort the cells' totals."""
    genes = np.flatnonzero(np.asarray(feature_types, object) == "Gene Expression")
    return (x[:, genes], genes) if 0 < genes.size < x.shape[1] else (x, slice(None))


def _read_matrix_market(
    request: Request,
) -> tuple[Any, Carried, dict[str, Any]]:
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
    genes, cells = (columns, rows) if request.genes_in == Axis.COLUMNS else (rows, columns)
    for what, size, limit in (
        ("genes", genes, MAX_GENES),
        ("cells", cells, MAX_ROWS // 10),
        ("entries", entries, MAX_ENTRIES),
    ):
        check_size(what, size, limit)
    x: Any = mmread(path)
    x = x if request.genes_in == Axis.COLUMNS else x.T
    x = x.tocsc() if hasattr(x, "tocsc") else x

    prefix = path.name.partition("matrix.mtx")[0] if "matrix.mtx" in path.name else None
    beside = (
        path.with_name(f"{prefix}{name}.tsv{end}")
        for name in ("features", "genes")
        for end in (".gz", "")
    )
    listing = next((file for file in beside if prefix is not None and file.exists()), None)
    if listing is None:
        return x, [("gene", pl.int_range(1, genes + 1, eager=True))], {}
    features = pl.read_csv(
        listing, has_header=False, separator="\t", infer_schema=False, quote_char=None, glob=False
    )
    if len(features) != genes:
        raise ValueError(
            f"{listing} lists {len(features):,} genes but the matrix has {genes:,}; see --genes-in"
        )
    x, kept = _genes_only(x, features[:, 2] if features.width > 2 else [])
    features = features[kept]
    return x, list(zip(("gene", "name"), features.get_columns(), strict=False)), {}


def _read_h5ad(request: Request) -> tuple[Any, Carried, dict[str, Any]]:
    import anndata
    import h5py  # type: ignore[import-untyped]

    request.refuse("an .h5ad file", "genes_in")
    with h5py.File(request.file.resolve(strict=True)) as file:
        key, var_key = "X" if request.layer is None else f"layers/{request.layer}", "var"
        if key == "layers/raw" and key not in file:
            key, var_key = "raw/X", "raw/var"
        if key not in file or "obs" not in file or var_key not in file:
            raise ValueError(
                f"{request.file} has no AnnData matrix {key}; "
                f"its layers are {list(file.get('layers', []))}"
            )
        stored = file[key]
        cells, genes = stored.shape if isinstance(stored, h5py.Dataset) else stored.attrs["shape"]
        check_size("cells", cells, MAX_ROWS // 10)
        check_size("genes", genes, MAX_GENES)
        check_size(
            "entries", stored["data"].size if "shape" in stored.attrs else stored.size, MAX_ENTRIES
        )
        x, obs, var = (anndata.io.read_elem(file[name]) for name in (key, "obs", var_key))
    x, kept = _genes_only(x, var.get("feature_types", []))

    def column(name: str) -> Any:
        return obs.iloc[:, position(list(obs.columns), name)]

    arguments = {
        role: column(name)
        for role, name in (("s", request.exposure), ("weights", request.weights))
        if name
    }
    covariates = {name: column(name) for name in request.covariate or []}
    covariates |= {name: column(name).astype("category") for name in request.category or []}
    names = [("gene", pl.Series(list(var.index[kept]), dtype=pl.String))]
    return x, names, arguments | ({"covariates": covariates} if covariates else {})

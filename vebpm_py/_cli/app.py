"""The commands and their flags. Nothing slow is imported here, so that --help is instant."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vebpm_py import __version__
from vebpm_py._cli.request import Axis, Decimal, Family, Request, Spellings, Totals

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _column(text: str) -> Any:
    return typer.Option(metavar="COL", help=text)


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


File = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="A table (CSV or TSV, gzipped or not, Parquet, .npy; - for standard input), "
        "or a matrix of genes (10x folder, .mtx, .h5ad).",
    ),
]
Counts = Annotated[str | None, _column("The counts. Needed if there are several columns.")]
Exposure = Annotated[str | None, _column("What multiplies each rate, such as a population.")]
Weights = Annotated[str | None, _column("How many observations each row stands for.")]
Covariate = Annotated[
    list[str] | None, _column("A covariate: numbers, or text for a category. Repeat for more.")
]
Category = Annotated[
    list[str] | None, _column("A covariate whose numbers name categories. Repeat for more.")
]
Mean = Annotated[float | None, typer.Option(help="Hold the prior's mean at this value.")]
Var = Annotated[float | None, typer.Option(help="Hold the prior's variance at this value.")]
OmitMissing = Annotated[bool, _switch("--omit-missing", "Leave out rows with a missing value.")]
AllowFractional = Annotated[
    bool, _switch("--allow-fractional", "Accept counts that are not whole.")
]
NoHeader = Annotated[bool, _switch("--no-header", "The table has no header; columns are 1, 2, ...")]
DecimalMark = Annotated[
    Decimal | None, typer.Option(help="The decimal mark; the other then groups thousands.")
]
TotalRows = Annotated[
    Totals | None, typer.Option(help="What to do with rows that look like totals.")
]
LevelSpellings = Annotated[
    Spellings | None,
    typer.Option(help="What to do with levels that differ only in case or a full stop."),
]
Layer = Annotated[
    str | None, typer.Option(help="The layer of an .h5ad file that holds raw counts.")
]
GenesIn = Annotated[
    Axis | None, typer.Option(help="Where an .mtx file has its genes. Default: rows.")
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: every core.")]
Json = Annotated[bool, _switch("--json", "Print strict JSON; what is not finite is null.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save a figure: .png, .pdf or .svg.")
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"vebpm {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Fit x ~ Poisson(s exp(mu)), mu ~ N(mean, var), to a column of counts or to every gene."""


@app.command()
def fit(
    file: File,
    counts: Counts = None,
    exposure: Exposure = None,
    weights: Weights = None,
    covariate: Covariate = None,
    category: Category = None,
    mean: Mean = None,
    var: Var = None,
    zero_truncated: Annotated[
        bool, _switch("--zero-truncated", "Zero counts were never recorded.")
    ] = False,
    censored: Annotated[str | None, _column('True or 1 where the count is "x or more".')] = None,
    mixture: Annotated[Family | None, typer.Option(help="Also fit a mixture of normals.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the rows with their posteriors: .csv, .tsv or .parquet."
        ),
    ] = None,
    json: Json = False,
    plot: Plot = None,
    omit_missing: OmitMissing = False,
    allow_fractional: AllowFractional = False,
    no_header: NoHeader = False,
    decimal: DecimalMark = None,
    totals: TotalRows = None,
    spellings: LevelSpellings = None,
    layer: Layer = None,
    genes_in: GenesIn = None,
    threads: Threads = None,
) -> None:
    """Print the exact and the variational prior side by side."""
    _run("fit", Request(**locals()))


@app.command()
def check(
    file: File,
    counts: Counts = None,
    exposure: Exposure = None,
    weights: Weights = None,
    covariate: Covariate = None,
    category: Category = None,
    mean: Mean = None,
    var: Var = None,
    seed: Annotated[int, typer.Option(min=0, help="For the Poisson trick.")] = 0,
    json: Json = False,
    plot: Plot = None,
    omit_missing: OmitMissing = False,
    allow_fractional: AllowFractional = False,
    no_header: NoHeader = False,
    decimal: DecimalMark = None,
    totals: TotalRows = None,
    spellings: LevelSpellings = None,
    layer: Layer = None,
    genes_in: GenesIn = None,
    threads: Threads = None,
) -> None:
    """Report whether the variational fit can be trusted on these counts."""
    _run("check", Request(**locals()))


def _run(command: str, request: Request) -> None:
    from vebpm_py._cli.loading import load

    try:
        data = load(request)
        from vebpm_py._cli import commands

        typer.echo(commands.run(command, request, data))
    except BrokenPipeError:
        raise
    except (ValueError, TypeError, OSError, EOFError, MemoryError) as error:
        typer.echo(f"vebpm: error: {' '.join(str(error).splitlines())}", err=True)
        raise typer.Exit(1) from None

"""The two commands. Nothing slow is imported here, so that --help is instant."""

import sys
import warnings
from inspect import signature
from typing import Annotated, Any

import typer

from vebpm_py import __version__
from vebpm_py._cli.request import Request

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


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


def _add_command(name: str, summary: str, without: set[str]) -> None:
    """Add a command whose flags are the fields of `Request`, but for some."""

    def command(**flags: Any) -> None:
        _run(Request(name, **flags))

    _, *fields = signature(Request).parameters.values()
    flags = [field for field in fields if field.name not in without]
    command.__signature__ = signature(command).replace(parameters=flags)  # type: ignore[attr-defined]
    app.command(name, help=summary)(command)


_add_command("fit", "Print the exact and the variational prior side by side.", {"seed"})
_add_command(
    "check",
    "Report whether the variational fit can be trusted on these counts.",
    {"zero_truncated", "censored", "range", "mixture", "output"},
)


def _run(request: Request) -> None:
    from polars.exceptions import PanicException

    from vebpm_py._cli.loading import load

    try:
        with warnings.catch_warnings(record=True) as caught:
            data = load(request)
            from vebpm_py._cli import commands

            text = commands.run(request, data)
        for warning in caught:
            _say("warning", warning.message)
        encoding = sys.stdout.encoding
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    except (BrokenPipeError, ModuleNotFoundError):
        raise
    except (Exception, PanicException) as error:
        # The readers of a damaged file raise errors of every kind, most without its name.
        refusal = isinstance(error, ValueError | OSError)
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        _say("error", error if refusal else f"{request.file} cannot be used: {cause}")
        raise typer.Exit(1) from None


def _say(kind: str, message: object) -> None:
    typer.echo(f"vebpm: {kind}: {' '.join(str(message).splitlines()).strip()}", err=True)

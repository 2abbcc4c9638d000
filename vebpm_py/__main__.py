"""The ``vebpm`` command."""

import sys


def main() -> None:
    """Run the command line, or say which extra it lacks."""
    try:
        from vebpm_py.cli.app import app

        app(prog_name="vebpm")
    except ModuleNotFoundError as error:
        extras = {"matplotlib": "plot", "anndata": "anndata"}
        extra = extras.get(str(error.name).partition(".")[0], "cli")
        sys.exit(
            f"vebpm: error: {error.name} is not installed. "
            f'In the vebpm_py folder, run: pip install ".[{extra}]"'
        )


if __name__ == "__main__":
    main()

"""The ``vebpm`` command."""

import gc
import sys


def main() -> None:
    """Run the command line, or say which extra it lacks."""
    # Collecting cycles during imports and at exit is a quarter of a small run, and frees nothing.
    gc.disable()
    try:
        from vebpm_py._cli.app import app

        app(prog_name="vebpm")
    except ModuleNotFoundError as error:
        extras = {"matplotlib": "plot", "anndata": "anndata"}
        extra = extras.get(str(error.name).partition(".")[0], "cli")
        sys.exit(
            f"vebpm: error: {error.name} is not installed. "
            f'In the vebpm_py folder, run: pip install ".[{extra}]"'
        )
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()

"""Markdown tables, as the docs show them."""

from collections.abc import Iterable, Sequence


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table(names: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")
    for row in rows:
        print_row(*row)

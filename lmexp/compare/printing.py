"""A comparison on the console."""

from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lmexp.compare.comparison import Comparison, compare_runs
from lmexp.compare.table import Cells, notes, ranking, runs, title


def print_comparison(
    folders: Iterable[str | Path], metric: str | None = None, higher_is_better: bool | None = None
) -> Comparison:
    """Compare the runs in or below `folders`, and print the ranking with its warnings."""
    comparison = compare_runs(folders, metric, higher_is_better)
    print_ranking(comparison)
    return comparison


def print_ranking(comparison: Comparison) -> None:
    console = plain_console()
    console.print(title(comparison), style="bold")
    print_table(console, ranking(comparison))
    left_out = [trial for trial in comparison.trials if not trial.counts(comparison.metric)]
    if left_out:
        console.print("Not counted", style="bold")
        print_table(console, runs(left_out, comparison.metric))
    for note in notes(comparison):
        console.print(note)
    for warning in comparison.warnings:
        console.print(f"warning: {warning}", style="yellow")


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)  # names and values are the user's text
    if not console.is_terminal:
        console.width = 1000  # a log file needs no folding
    return console


def print_table(console: Console, cells: Cells) -> None:
    columns = (Column(name, overflow="fold") for name in cells.header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in cells.rows:
        table.add_row(*row)
    console.print(table)

"""Terminal output primitives: lines, tables, progress bars and JSON. Text is never interpreted as Rich markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from hwctl.core.support import codec

_REDIRECTED_OUTPUT_WIDTH = 160
"""The line width, in characters, when standard output is not a terminal."""


def print_line(text: str = "", style: str | None = None) -> None:
    """Print `text` to standard output without wrapping it, in the Rich `style` if one is given."""
    create_console().print(text, style=style, soft_wrap=True)


def print_json(document: object) -> None:
    """Print `document` to standard output as indented JSON."""
    sys.stdout.flush()
    sys.stdout.buffer.write(codec.encode_pretty(document))


def build_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> Table:
    """Build a Rich table.

    Args:
        headings: The column headings. If all are empty, the header row is omitted.
        rows: The cells of each row.
        text_column_count: The number of leading columns to align left. The other columns are aligned right.

    Returns:
        The table.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for column_index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if column_index < text_column_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> None:
    """Print a table under a bold title. The first `text_column_count` columns are aligned left, and the rest right."""
    print_line(title, "bold")
    create_console().print(build_table(headings, rows, text_column_count))
    print_line()


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error while the `with` block runs.

    The bar is hidden if standard error is not a terminal. Within the block, standard output is redirected to standard
    error, so that prints in user code cannot corrupt JSON output. A KeyboardInterrupt is re-raised after "Interrupted."
    and the exception's notes are printed.

    Args:
        title: The text in front of the bar.

    Yields:
        A callback that sets the completed fraction, from 0 to 1.
    """
    error_console = Console(stderr=True)
    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
    )
    task_id = progress_bar.add_task(title, total=None)
    try:
        with redirect_stdout(sys.stderr), progress_bar:
            yield lambda fraction: progress_bar.update(task_id, total=1, completed=fraction)
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        raise


def create_console() -> Console:
    """Create a Rich console for standard output, with markup, emoji codes and highlighting disabled."""
    line_width = None if sys.stdout.isatty() else _REDIRECTED_OUTPUT_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=line_width)

"""What the commands print, and how they end."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130

# Users' paths and names must not be read as markup.
_console = functools.partial(Console, markup=False, emoji=False, highlight=False)
output, errors = _console(), _console(stderr=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in row))
    # In a file or a pipe there is no edge at which to fold.
    (output if output.is_terminal else _console(width=10_000)).print(table)


def print_json(record: dict[str, object]) -> None:
    from ..io.results import to_json

    print(to_json(record), flush=True)


def check_plot(path: Path | None) -> None:
    """Refuse a plot's name before the work that it is to show."""
    if path is None:
        return
    from .._core.files import writable

    writable(path)
    if path.suffix.lower() not in (
        ".png",
        ".pdf",
        ".svg",
        ".jpg",
        ".jpeg",
        ".eps",
        ".tif",
        ".tiff",
    ):
        raise ValueError(f"Cannot plot to {path}: its name must end in .png, .pdf or .svg.")


def save_plot(path: Path, *panels: Callable[..., object]) -> None:
    """Draw each panel, a function of `ax`, side by side."""
    from matplotlib.figure import Figure

    from .._core.files import replacing

    figure = Figure(figsize=(1.4 + 5 * len(panels), 4.6), layout="constrained")
    for panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(ax=ax)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=150)

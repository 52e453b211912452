"""Progress bars on stderr, for work that turns out to be long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Update = Callable[[int, str], None]

# Work that ends sooner than this many seconds shows no bar.
DELAY = 0.5


def is_shown(enabled: bool | None) -> bool:
    """If `enabled` is None, only terminals and notebooks get a bar."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules if enabled is None else enabled


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, enabled: bool | None) -> Iterator[Update]:
    """Yields `update(done, note)`."""
    if not is_shown(enabled):
        yield lambda done, note: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False)
    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        progress.TimeElapsedColumn(),
    ]
    bar = progress.Progress(*columns, console=console, redirect_stdout=False)
    task, start = bar.add_task(title, total=total, note=""), time.monotonic()

    def update(done: int, note: str) -> None:
        bar.update(task, completed=done, note=note)
        if time.monotonic() - start > DELAY:
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()

"""The `diffho` command. Its modules import JAX only inside a command, so `--help` is quick."""

import atexit
import contextvars
import gc
import os
import sys

import typer

from . import commands, dose, observe
from .console import BAD_INPUT, INTERRUPTED, errors

app = typer.Typer(
    help="Exact Hotelling observer efficiency for task-based CT design.",
    epilog="Exit codes: 0 done, 2 bad input, 3 not converged, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (commands.init, commands.evaluate, commands.sweep, commands.optimize):
    app.command()(command)
app.command("map")(commands.efficiency_map)
app.command()(commands.sensitivity)
app.command()(dose.dose)
app.command()(dose.least_dose)
app.command()(commands.report)
app.command()(observe.observe)


def main() -> None:
    # Importing and tracing make many objects that last. Scanning them costs a quarter of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        # What a command sets for its own run stays out of a caller's.
        contextvars.copy_context().run(app, prog_name="diffho")
    except (ValueError, OSError, MemoryError, ImportError) as error:
        errors.print(f"Error: {error}", soft_wrap=True)
        sys.exit(BAD_INPUT)


def process() -> None:
    """`main` as a whole process, which after Ctrl-C does not wait for XLA to finish its work."""
    try:
        main()
    except SystemExit as ending:
        if ending.code != INTERRUPTED:
            raise
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(INTERRUPTED)

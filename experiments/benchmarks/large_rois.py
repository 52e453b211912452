"""The microcalcification preset on ROIs with about as many pixels as bins under them, and more."""

import time
from collections.abc import Iterator

import typer

import diffho as dh

from .timing import print_table


def rows(sizes: list[int]) -> Iterator[list[float | str]]:
    for size in sizes:
        study = dh.presets.microcalcification().replace({"roi.size": size})
        start = time.perf_counter()
        result = dh.evaluate(study, progress=False)
        seconds = time.perf_counter() - start
        steps = f"{result.iterations}" + ("" if result.converged else ", not converged")
        yield [f"{size}²", f"{result.efficiency:.5f}", steps, seconds]


def main(sizes: list[int] = typer.Argument(None)) -> None:  # noqa: B008
    """Seconds for a first call at each ROI size."""
    header = ["ROI", "efficiency", "iterations", "first call (s)"]
    print_table(header, rows(sizes or [104, 105, 128, 160, 200, 256]))


if __name__ == "__main__":
    typer.run(main)

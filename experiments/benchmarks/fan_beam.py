"""One optimiser step and one point of a sweep, beside the published method's value alone."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh

from .published import PublishedMethod
from .timing import once, print_table, warm

CUTOFF = "reconstruction.filter.cutoff"
ROUNDS = 5


def optimiser_step(study: dh.Study) -> Callable[[], float]:
    """Seconds per evaluation of whole runs, with all their bookkeeping."""
    starts = [{CUTOFF: start} for start in np.linspace(0.3, 1.8, 1 + 4000 // study.grid.size)]

    def measure() -> float:
        start = time.perf_counter()
        best = dh.optimize(study, {CUTOFF: (0.1, 2.0)}, starts=starts, progress=False)
        return (time.perf_counter() - start) / best.evaluations

    return measure


def row(size: int) -> list[Any]:
    study = dh.presets.microcalcification().replace({"roi.size": size})
    baseline, at = PublishedMethod(study), {CUTOFF: np.float64(0.75)}
    start = time.perf_counter()
    function = dh.function_of(study, [CUTOFF])
    jax.block_until_ready(function.value_and_grad(at))
    cold = time.perf_counter() - start
    error = abs(baseline(0.75) - float(function(at)))
    cutoffs = {CUTOFF: np.linspace(0.3, 1.8, 80_000 // size**2)}
    value, both = jax.jit(function), jax.jit(jax.value_and_grad(function))
    measures = {
        "baseline": lambda: warm(lambda: baseline(0.75), 0.4),
        "value": lambda: warm(lambda: value(at), 0.4),
        "both": lambda: warm(lambda: both(at), 0.4),
        "unjitted": lambda: warm(lambda: jax.value_and_grad(function)(at), 0.4),
        "optimize": optimiser_step(study),
        "sweep": lambda: (
            once(lambda: dh.sweep(study, cutoffs, progress=False)) / len(cutoffs[CUTOFF])
        ),
    }
    # Taking turns spreads any drift of the machine evenly. The first round compiles.
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(ROUNDS + 1)]
    ms = {name: 1e3 * statistics.median(times[name] for times in rounds[1:]) for name in measures}
    shown = [
        f"{ms[name]:.3g} ({ms['baseline'] / ms[name]:.1f}×)"
        for name in ("optimize", "both", "unjitted", "sweep")
    ]
    return [f"{size}²", ms["baseline"], *shown, ms["both"] / ms["value"], cold, f"{error:.0e}"]


def main(sizes: list[int] = typer.Argument(None)) -> None:  # noqa: B008
    """Milliseconds at each ROI size; by default 14, 24 and 40."""
    header = [
        "ROI",
        "published method, value",
        "`optimize` step",
        "`function_of`, jitted",
        "`function_of`, not jitted",
        "`sweep` point",
        "with gradient ÷ value",
        "first call (s)",
        "baseline's error",
    ]
    print_table(header, map(row, sizes or (14, 24, 40)))


if __name__ == "__main__":
    typer.run(main)

"""What a gradient in many parameters costs, and what it saves over SciPy's gradient-free search."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import optimize

import diffho as dh
from diffho._core.threads import serial_lapack

from ..studies import free_form_filter
from .timing import print_table, warm

VALUES = "reconstruction.filter.values"
# A search has arrived once it is within this fraction of `optimize`'s final value.
CLOSE = 1e-4
# SciPy is stopped once it has taken this many times as long as `optimize`.
PATIENCE = 12


def cost_rows() -> Iterator[list[Any]]:
    study = dh.presets.microcalcification()
    spline = dh.SplineFilter.from_filter(dh.Hann(0.9), num_knots=1000)
    scan = {"geometry.num_views": 500, "measurement.tube_current": np.ones(500)}
    cases = {
        "1,000 filter knots": ({"reconstruction.filter": spline}, [VALUES]),
        "500 angles and 500 tube currents": (scan, ["geometry.angles", "measurement.tube_current"]),
        "1,000 tube currents": (
            {"geometry.num_views": 1000, "measurement.tube_current": np.ones(1000)},
            ["measurement.tube_current"],
        ),
    }
    for name, (changes, free) in cases.items():
        f = dh.function_of(study.replace(changes), free, objective=dh.snr_squared)
        rounds = [
            [
                warm(lambda f=f, run=run: run(f.prepared, f.start), 0.3)
                for run in (f.staged.run, f.staged.value_and_grad)
            ]
            for _ in range(5)
        ]
        value, both = 1e3 * np.median(rounds, axis=0)
        yield [name, value, both, both / value]


class Finished(Exception):
    pass


def race_rows() -> Iterator[list[Any]]:
    study, objective = free_form_filter.start(), free_form_filter.objective()
    jax.clear_caches()
    start = time.perf_counter()
    best = dh.optimize(study, free_form_filter.FREE, objective=objective, progress=False)
    ours = time.perf_counter() - start
    yield ["`optimize`, compilation included", ours, best.evaluations, f"{best.value:.5f}", ""]
    function = dh.function_of(study, free_form_filter.FREE, objective=objective)
    first = np.asarray(function.start[VALUES])
    function({VALUES: first})
    for method in ("L-BFGS-B", "Nelder-Mead"):
        values, start = [], time.perf_counter()

        def loss(x: np.ndarray, values: list[float] = values, start: float = start) -> float:
            values.append(float(function.staged.run(function.prepared, {VALUES: x})))
            if (
                values[-1] >= best.value * (1 - CLOSE)
                or time.perf_counter() > start + PATIENCE * ours
            ):
                raise Finished
            return -values[-1]

        with serial_lapack(), contextlib.suppress(Finished):
            optimize.minimize(
                loss,
                first,
                method=method,
                bounds=[free_form_filter.FREE[VALUES]] * len(first),
                tol=1e-12,
            )
        seconds = time.perf_counter() - start
        ratio = f"{'' if max(values) >= best.value * (1 - CLOSE) else 'over '}{seconds / ours:.1f}×"
        yield [
            f"SciPy {method}, compiled beforehand",
            seconds,
            len(values),
            f"{max(values):.5f}",
            ratio,
        ]


def main() -> None:
    print_table(["parameters", "value (ms)", "with gradient (ms)", "ratio"], cost_rows())
    print_table(
        ["32-knot filter", "seconds", "evaluations", "reached", "time ÷ `optimize`'s"], race_rows()
    )


if __name__ == "__main__":
    main()

"""The cost of energy channels, and a search for thresholds beside a grid search."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh

from .timing import cold_and_warm, print_table

THRESHOLD = "measurement.detector.threshold"
GRID = np.arange(20.0, 101, 2)


def scan(views: int, size: int, thresholds: Any, sharing: float | None = None) -> dh.Study:
    """Iodine in a head, at 110 kVp."""
    detector = dh.PhotonCounting(thresholds, resolution=7.0, charge_sharing=sharing)
    beam = dh.TubeSpectrum(110, filters=[dh.Layer("aluminium", 6.0)], min_kvp=110, max_kvp=110)
    return dh.Study(
        dh.FanBeam(540, 950, views, num_bins=400, bin_size=1.1, detector="arc", subsamples=2),
        dh.Polyenergetic(2e11, beam, detector=detector),
        dh.Task(
            dh.Ellipse((95, 75), material="water"),
            dh.Gaussian(2.0, material=dh.Material("iodine", 0.003), displaces=False),
            position=(25, -10),
        ),
        dh.FBP(dh.Hann(1.0)),
        dh.ROI(size, pixel_size=0.6),
    )


def costs() -> Iterator[list[Any]]:
    five = [20.0, 40.0, 52.0, 64.0, 80.0]
    for views, size, sharing in ((60, 10, None), (360, 20, None), (60, 10, 0.25)):
        studies = [scan(views, size, x, sharing) for x in (20.0, five)]
        studies.append(studies[1].replace({"reconstruction.output": dh.MaterialImage()}))
        times = [cold_and_warm(functools.partial(dh.evaluate, x), 2.0) for x in studies]
        one, *others = (warm for _, warm in times)
        ratios = (f"{1e3 * x:.3g} ({x / one:.1f}×)" for x in others)
        yield [f"{views} views, {size}² ROI", sharing or "", 1e3 * one, *ratios, times[1][0]]


def search(sampled: int, views: int, size: int) -> Iterator[list[Any]]:
    """Both use diffho's compiled value. The grid's time is scaled up from `sampled` points."""
    study, free = scan(views, size, [25.0, 45.0, 65.0, 85.0]), {THRESHOLD: (GRID[0], GRID[-1])}
    start = time.perf_counter()
    best = dh.optimize(study, free, objective=dh.snr_squared, progress=False)
    seconds = time.perf_counter() - start
    yield [
        "`optimize`",
        best.evaluations,
        seconds,
        f"{best.value:.6g}",
        np.round(best.parameters[THRESHOLD], 1),
    ]

    points = np.array([*itertools.combinations(GRID, 4)])
    order = np.argsort(abs(points - best.parameters[THRESHOLD]).max(1))
    chosen = points if sampled >= len(points) else points[order[:sampled]]
    start = time.perf_counter()
    function = dh.function_of(study, free, objective=dh.snr_squared)
    run = jax.jit(lambda some: jax.lax.map(lambda x: function({THRESHOLD: x}), some))
    run = run.lower(chosen).compile()
    compiled = time.perf_counter()
    values = np.asarray(run(chosen))
    whole = compiled - start + (time.perf_counter() - compiled) * len(points) / len(chosen)
    found = f"{values.max():.6g}", chosen[values.argmax()]
    yield [
        f"grid, {whole / seconds:.0f}× as long",
        f"{len(chosen):,} of {len(points):,}",
        whole,
        *found,
    ]


def main(sampled: int = 200_000) -> None:
    """With `sampled`, only so many grid points nearest the optimum are run."""
    header = ["study", "charge sharing", "one channel (ms)", "five", "five, as an iodine image"]
    print_table([*header, "five, first call (s)"], costs())
    for views, size in ((20, 6), (60, 10)):
        header = [f"four thresholds, {views} views", "evaluations", "seconds", "SNR²", "keV"]
        print_table(header, search(sampled, views, size))


if __name__ == "__main__":
    typer.run(main)

"""Solves in clutter: their steps and time, the cost of a gradient, and memory on large fields."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh
from diffho.study.data import observed_in_data, scan_of
from diffho.study.evaluation import evaluation_of

from .memory import peak
from .timing import print_table, warm

# The SNR, the steps, and whether they converged.
Solve = tuple[jax.Array, jax.Array, jax.Array]

DETECTOR = {"num_bins": 128, "bin_size": 1.5, "offset": 0.25, "subsamples": 1}
SCANS = {
    "180 views": np.radians(np.arange(0, 360, 2)),
    "20 views": np.radians(np.arange(0, 360, 18)),
    "25 views over 50°": np.radians(np.linspace(-25, 25, 25)),
}
FREE = ["task.clutter.std", "task.clutter.exponent", "task.clutter.shortest", "measurement.photons"]


def fan(angles: np.ndarray) -> dh.Study:
    return dh.Study(
        geometry=dh.FanBeam(400, 700, angles=angles, **DETECTOR),
        measurement=dh.QuantumNoise(1e8),
        task=dh.Task(
            dh.Ellipse((40, 32), attenuation=0.02),
            dh.Gaussian(4, attenuation=0.004),
            position=(9, 5),
            clutter=dh.PowerLaw(std=0.002, exponent=2, longest=20, shortest=1.5),
        ),
        reconstruction=dh.FBP(dh.Hann(1)),
        roi=dh.ROI(size=12, pixel_size=1),
    )


def plane(views: int) -> dh.Study:
    """On a field of 512² cells."""
    changes = {"task.background.radii": (40, 40), "task.clutter.pixel_size": 80 / 509}
    return fan(np.arange(views) * 2 * np.pi / views).replace(changes)


def volume(views: int) -> dh.Study:
    """On a field of 128³ cells."""
    detector = {"num_bins": 48, "bin_size": 3.2, "num_rows": 48, "row_size": 3.2, "subsamples": 1}
    return dh.Study(
        geometry=dh.ConeBeam(400, 700, views, offset=0.25, **detector),
        measurement=dh.QuantumNoise(1e9),
        task=dh.Task(
            dh.Ellipsoid((40, 40, 40), attenuation=0.02),
            dh.Gaussian(4, attenuation=0.004),
            position=(9, 5, 0),
            clutter=dh.PowerLaw(0.002, 3, longest=20, shortest=1.5, pixel_size=0.64),
        ),
        reconstruction=dh.FDK(dh.Hann(1)),
        roi=dh.ROI(size=8, pixel_size=1.5),
    )


@jax.jit
def in_data(study: dh.Study) -> Solve:
    seen = observed_in_data(scan_of(study)[0])
    return seen.snr_squared**0.5, seen.iterations, seen.converged


@jax.jit
def in_image(study: dh.Study) -> Solve:
    result, _ = evaluation_of(study, in_data=False)
    return result.snr, result.iterations, result.converged


def timed(solve: Callable[[dh.Study], Solve], study: dh.Study) -> list[Any]:
    snr, steps, converged = solve(study)
    return [f"{'' if converged else '≥ '}{snr:.4f}", int(steps), warm(lambda: solve(study))]


def solves() -> Iterator[list[Any]]:
    for name, angles in SCANS.items():
        yield [name, *timed(in_data, fan(angles)), *timed(in_image, fan(angles))]


def gradients() -> Iterator[list[Any]]:
    cases = [("180 views", dh.snr), ("20 views", dh.efficiency), ("25 views over 50°", dh.data_snr)]
    for name, objective in cases:
        f = dh.function_of(fan(SCANS[name]), [*FREE, "geometry.angles"], objective=objective)
        value, both = warm(lambda f=f: f(f.start)), warm(lambda f=f: f.value_and_grad(f.start))
        yield [name, objective.__name__, value, both, both / value]


def large(make: Callable[[int], dh.Study], views: int) -> list[Any]:
    study = make(views)
    program = in_data.lower(study).compile()
    start = time.perf_counter()
    _, steps, converged = jax.block_until_ready(program(study))
    seconds = time.perf_counter() - start
    assert converged and np.isfinite(dh.snr(study))
    return [" × ".join(map(str, study.layout.clutter.shape)), views, int(steps), seconds, peak()]


def fields() -> Iterator[list[Any]]:
    for job in [(plane, 36), (plane, 360), (volume, 24)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield process.submit(large, *job).result()


def main(only: str = "") -> None:
    """`only` is solves, gradients or fields."""
    if only in ("", "solves"):
        header = ["data's SNR", "steps", "time (s)", "FBP's SNR", "steps", "time (s)"]
        print_table(["scan, float64", *header], solves())
    if only in ("", "gradients"):
        print_table(["scan", "figure", "value (s)", "with gradient (s)", "ratio"], gradients())
    if only in ("", "fields"):
        header = ["field", "views", "data's steps", "their time (s)", "peak with FBP too (GB)"]
        print_table(header, fields())


if __name__ == "__main__":
    typer.run(main)

"""Peak memory and whole-process time of the largest jobs, each in a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh
from diffho.presets import breast_cone_beam, microcalcification

from .timing import print_table

CUTOFF = "reconstruction.filter.cutoff"


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def solved(study: dh.Study) -> str:
    result = dh.evaluate(study)
    relation = "" if result.converged else "≥ "
    return f"{relation}{result.efficiency:.4f} in {result.iterations} iterations"


def swept(points: int) -> str:
    result = dh.sweep(microcalcification(), {CUTOFF: np.linspace(0.3, 2, points)})
    return f"{result.efficiency.max():.4f} at best"


def swept_twice() -> str:
    swept(1000)
    before = peak()
    return f"{swept(10_000)}; the second sweep raised the peak by {1e3 * (peak() - before):.0f} MB"


def with_gradient(study: dh.Study) -> str:
    value, _ = jax.value_and_grad(lambda c: dh.efficiency(study.replace({CUTOFF: c})))(1.0)
    return f"{value:.4f}"


def whole_volume(side: int) -> dh.Study:
    bins, pitch = 3 * side // 2, 800 / (3 * side)
    detector = {"num_bins": bins, "num_rows": bins, "bin_size": pitch, "row_size": pitch}
    return breast_cone_beam().replace(
        {
            "geometry": dh.ConeBeam(458, 878, 180, **detector, subsamples=2),
            "roi": dh.Grid((side,) * 3, pixel_size=170 / side),
            "task.signal.fwhm": 256 / side,
        }
    )


JOBS = {
    "fan beam, 100² ROI": lambda: solved(microcalcification().replace({"roi.size": 100})),
    "sweep of 1,000 points, and then of 10,000": swept_twice,
    "cone-beam preset, with gradient": lambda: with_gradient(breast_cone_beam()),
    "cone-beam preset, 32³ ROI": lambda: solved(breast_cone_beam().replace({"roi.size": 32})),
    "whole 128³ volume, 180 views of 192²": lambda: solved(whole_volume(128)),
}


def run(name: str) -> tuple[str, float]:
    return JOBS[name](), peak()


def row(name: str) -> list[Any]:
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result, gigabytes = process.submit(run, name).result()
    return [name, gigabytes, time.perf_counter() - start, result]


def main(only: str = "") -> None:
    """`only` picks jobs by a part of their name."""
    rows = (row(name) for name in JOBS if only in name)
    print_table(["job, float64", "peak (GB)", "whole process (s)", "efficiency"], rows)


if __name__ == "__main__":
    typer.run(main)

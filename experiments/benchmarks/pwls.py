"""Penalised least squares: steps, time and memory, and beside RTK and beside sampling.

    python -m experiments.benchmarks.pwls [scans] [figures] [views] [memory] [rtk] [--rtk PYTHON]

PYTHON is an interpreter that has `itk-rtk`. Times leave out compilation, except under `memory`.
"""

import argparse
import functools
import json
import math
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import diffho as dh

from .memory import peak
from .timing import print_table, warm

STRENGTH, CURRENT = "reconstruction.strength", "measurement.tube_current"
CHANNELS = dh.Channelized(dh.LaguerreGauss(6, 8.0))
SCANS = {
    "180 views": np.arange(180) * 2.0,
    "20 views": np.arange(20) * 18.0,
    "25 views over 50°": np.linspace(-25, 25, 25),
}
Rows = Iterator[list[Any]]


def fan_study(degrees: np.ndarray, side: int = 48) -> dh.Study:
    """An 80 mm body in a field of `side`² pixels, with an SNR near 2."""
    pitch = 96 / side
    detector = {"num_bins": 8 * side // 3, "bin_size": 0.75 * pitch, "offset": 0.25}
    return dh.Study(
        dh.FanBeam(400, 700, angles=np.radians(degrees), subsamples=1, **detector),
        dh.QuantumNoise(1e8, tube_current=np.ones(len(degrees))),
        dh.Task(
            dh.Ellipse((40, 32), attenuation=0.02),
            dh.Gaussian(2 * pitch, attenuation=6.5e-4),
            position=(9, 5),
        ),
        dh.PWLS(1e6, dh.Grid((side, side), pixel_size=pitch)),
        dh.Grid((10, 10), pixel_size=pitch, center=(10, 6)),
    )


def cone_study(side: int, views: int) -> dh.Study:
    """A 140 mm body in a field of `side`³ voxels."""
    bins, pitch = 3 * side // 2, 160 / side
    detector = {"num_bins": bins, "num_rows": bins, "bin_size": 330 / bins, "row_size": 330 / bins}
    return dh.Study(
        dh.ConeBeam(458, 878, views, subsamples=1, **detector),
        dh.QuantumNoise(1e4 * views * bins**2),
        dh.Task(
            dh.Ellipsoid((70, 60, 65), attenuation=0.024),
            dh.Gaussian(2 * pitch, attenuation=1e-3),
            position=(20, 10, 5),
        ),
        dh.PWLS(2e3 * views * pitch**2 / 16, dh.Grid((side,) * 3, pixel_size=pitch)),
        dh.ROI(6, pixel_size=pitch),
        dh.NonPrewhitening(),
    )


def scan_of(study: dh.Study) -> tuple[jax.Array, jax.Array]:
    """Noisy data, and their weights."""
    return dh.sample_data(study, jax.random.key(0), 1)[0][0], 1 / dh.data_variance(study)


def solver_of(study: dh.Study, data: jax.Array, weights: jax.Array) -> Callable[[], Any]:
    """A call that gives the whole field's image, and its steps."""
    method = study.reconstruction
    return functools.partial(method.solve, data, study.geometry, method.field, weights=weights)


def scans() -> Rows:
    yield ["48² field", "strength", "steps for an image", "image (s)", "Hotelling, 10² ROI (s)"]
    for name, degrees in SCANS.items():
        base = fan_study(degrees)
        data, weights = scan_of(base)
        for strength in (1e5, 1e7):
            study = base.replace({STRENGTH: strength})
            image = solver_of(study, data, weights)
            figure = warm(functools.partial(dh.snr, study), 0.3)
            yield [name, strength, int(image()[1]), warm(image, 0.3), figure]


def figures() -> Rows:
    yield ["180 views, 48² field", "seconds", "over the value's"]
    for observer in (dh.NonPrewhitening(), dh.Hotelling(), CHANNELS):
        study, name = fan_study(SCANS["180 views"]), type(observer).__name__
        study = study.replace({"observer": observer})
        value = warm(lambda study=study: dh.snr(study))
        yield [name, value, 1.0]
        free = dh.function_of(study, [STRENGTH, CURRENT, "geometry.angles"], objective=dh.snr)
        both = warm(lambda free=free: free.value_and_grad(free.start))
        yield [f"{name}, with its gradient in strength, currents and angles", both, both / value]
    # With n images a class, an SNR of d has a variance of (2 + d²/4)/n.
    snr, timed = float(dh.snr(study)), 16
    needed = math.ceil((2 + snr**2 / 4) / (0.05 * snr) ** 2)
    drawn = warm(lambda: dh.sample_images(study, jax.random.key(0), timed, through_data=True))
    drawn *= needed / timed
    yield [
        f"its SNR of {snr:.2f} to 5%: {needed} pairs, at the rate of {timed}",
        drawn,
        drawn / value,
    ]


def _measured(study: str, size: int, views: int) -> tuple[float, float, float]:
    """The SNR, the seconds for the last of two calls or the only one, and the peak in GB."""
    if study == "cone":
        one = cone_study(size, views)
    else:
        one = fan_study(np.arange(views) * 360 / views, size)
        one = one.replace({"observer": dh.NonPrewhitening()})
    if is_large := size >= 128:
        # Memory does not depend on the steps, so a rough solve shows it.
        one = one.replace({"reconstruction.tolerance": 0.03})
    for _ in range(1 if is_large else 2):
        start = time.perf_counter()
        snr = float(dh.snr(one))
    return snr, time.perf_counter() - start, peak()


def _alone(*job: Any) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, *job).result()


def views() -> Rows:
    yield ["96² field, non-prewhitening", "SNR", "seconds", "the process's peak (GB)"]
    for count in (180, 1800):
        yield [f"{count} views", *_alone("fan", 96, count)]


def memory() -> Rows:
    yield [
        "non-prewhitening, tolerance 0.03",
        "SNR",
        "seconds, with compilation",
        "the process's peak (GB)",
    ]
    yield ["512², 180 views of 1,365 bins", *_alone("fan", 512, 180)]
    yield ["128³, 60 views of 192²", *_alone("cone", 128, 60)]


def rtk(python: str, side: int = 64, count: int = 60, steps: int = 100) -> Rows:
    """Each error is the rms over the body, from that program's own converged image.

    The two treat the field's outer half voxel differently, so their limits differ a little.
    """
    study = cone_study(side, count).astype(np.float32)
    method, geometry, field = study.reconstruction, study.geometry, study.reconstruction.field
    data, weights = scan_of(study)
    case = {"side": side, "steps": steps, "strength": float(method.strength)}
    case["pixel_size"] = float(field.pixel_size)
    for name in ("source_to_isocenter", "source_to_detector", "bin_size"):
        case[name] = float(getattr(geometry, name))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "case.json").write_text(json.dumps(case))
        np.save(folder / "data.npy", data)
        np.save(folder / "weights.npy", weights)
        subprocess.run([python, Path(__file__).with_name("pwls_worker.py"), folder], check=True)
        theirs = dict(np.load(folder / "rtk.npz"))
    limit = np.asarray(method(data, geometry, field, weights=weights))
    body = limit > 0.012

    def error(image: np.ndarray, right: np.ndarray) -> float:
        return float(np.linalg.norm((image - right)[body]) / np.linalg.norm(right[body]))

    errors = np.array([error(image, theirs["images"][-1]) for image in theirs["images"]])
    apart = (
        f"{side}³, {count} views, float32; limits {error(theirs['images'][-1], limit):.1e} apart"
    )
    yield [apart, "error", "steps", "seconds", "RTK's steps", "RTK's seconds", "ratio"]
    solve = solver_of(study.replace({"reconstruction.tolerance": 1e-3}), data, weights)
    (image, taken), seconds = solve(), warm(solve)
    reached = error(np.asarray(image), limit)
    step = int(np.argmax(errors <= reached))
    slower = float(theirs["seconds"][step])
    yield ["tolerance 0.001", reached, int(taken), seconds, step + 1, slower, slower / seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="by default all but `memory`, which is slow")
    parser.add_argument("--rtk", metavar="PYTHON")
    given = parser.parse_args()
    tables = {one.__name__: one() for one in (scans, figures, views, memory)}
    tables |= {"rtk": rtk(given.rtk)} if given.rtk else {}
    if unknown := set(given.tables) - set(tables):
        parser.error(f"choose from {', '.join(tables)}, and give --rtk for rtk; got {unknown}")
    for name in given.tables or [name for name in tables if name != "memory"]:
        print_table(next(tables[name]), tables[name])


if __name__ == "__main__":
    main()

"""Tilted and helical orbits beside RTK, mbirjax and XCIST, and ROI studies in full-size scanners.

    python -m experiments.benchmarks.orbits --rtk PYTHON --mbirjax PYTHON --xcist PYTHON

Each PYTHON is an interpreter that has the peer: `itk-rtk`, `mbirjax` or `gecatsim`. A peer that is
absent is left out. Figures beside a peer are the shortest call in float32, without compilation.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import diffho as dh

from .memory import peak
from .peers import timed
from .timing import cold_and_warm, print_table

PEERS = {"rtk": "RTK", "mbirjax": "mbirjax", "xcist": "XCIST"}
HEAD = dh.Ellipsoid((70.0, 60.0, 65.0), attenuation=0.02, center=(4, -3, 2))


def run_peer(
    peer: str, python: str, geometry: dh.ConeBeam, pixel_size: float, image: Any, data: Any
) -> tuple[dict[str, float], np.ndarray | None]:
    """The peer's seconds for each piece of work, and its first result."""
    names = ("source_to_isocenter", "source_to_detector", "bin_size", "row_size", "table_feed")
    case: dict[str, Any] = {name: float(geometry.get(name)) for name in names}
    case["views_per_turn"] = round(2 * np.pi / float(geometry.angles[1] - geometry.angles[0]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        case |= {"pixel_size": pixel_size, "geometry_file": str(folder / "geometry.xml")}
        dh.io.write_rtk_geometry(geometry, case["geometry_file"])
        (folder / "case.json").write_text(json.dumps(case))
        np.save(folder / "image.npy", image)
        np.save(folder / "data.npy", data)
        command = [python, str(Path(__file__).with_name("orbits_worker.py")), peer, name]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
            print(f"{PEERS[peer]} is left out: {cause}", file=sys.stderr)
            return {}, None
        return json.loads((folder / f"{peer}.json").read_text()), np.load(folder / f"{peer}.npy")


def tilted(options: argparse.Namespace) -> Iterator[list[Any]]:
    angles, pitch = 2 * np.pi * np.arange(90) / 90, 400 / 192
    panel = {"num_bins": 192, "num_rows": 192, "bin_size": pitch, "row_size": pitch}
    geometry = dh.ConeBeam(458, 878, angles=angles, tilt=0.4 * np.sin(2 * angles), **panel)
    grid, projector = dh.Grid((128,) * 3, pixel_size=1.296), dh.Projector(geometry)
    image = jnp.asarray(HEAD.sample(grid), np.float32)
    forward, data = timed(dh.Projector.__call__, projector, dh.Voxels(image, grid.pixel_size))
    back, _ = timed(dh.Projector.transpose, projector, data, grid)
    seconds, theirs = run_peer("rtk", options.rtk, geometry, 1.296, image, data)
    difference = "" if theirs is None else float(abs(theirs - data).max() / data.max())
    for work, ours, error in (("projection", forward, difference), ("its transpose", back, "")):
        peer = [seconds[work], f"{seconds[work] / ours:.1f}×"] if seconds else ["", ""]
        yield [work, ours, *peer, error]


def helical(options: argparse.Namespace) -> Iterator[list[Any]]:
    """Errors are the largest within the head's inner four fifths, over its attenuation."""
    detector = {"num_bins": 192, "bin_size": 1.7, "num_rows": 16, "row_size": 2.4}
    angles = 2 * np.pi * np.arange(4 * 288 + 1) / 288
    geometry = dh.ConeBeam(595, 1085.6, angles=angles, table_feed=21, detector="arc", **detector)
    grid = dh.Grid((48, 128, 128), pixel_size=1.296)
    inner = np.asarray(HEAD.replace({"radii": 0.8 * HEAD.radii}).sample(grid)) > 0
    data = dh.Projector(geometry.astype(np.float32))(HEAD)

    def error(image: Any) -> str:
        return f"{abs(np.asarray(image)[inner] / float(HEAD.attenuation) - 1).max():.1%}"

    # A concrete geometry, as a user gives it, lets the call size its loops.
    _, ours = cold_and_warm(lambda: dh.HelicalFBP()(data, geometry, grid), budget=3.0)
    image = dh.HelicalFBP()(data, geometry, grid)
    yield ["diffho", "whole", ours, "", error(image)]
    for peer in ("mbirjax", "xcist"):
        seconds, theirs = run_peer(peer, getattr(options, peer), geometry, 1.296, image, data)
        for work, time in seconds.items():
            yield [PEERS[peer], work, time, f"{time / ours:.1f}×", error(theirs)]


def mayo(turns: int) -> dh.Study:
    """The scanner of the Mayo Clinic's low-dose data, at a pitch of 1."""
    detector = {"num_bins": 736, "bin_size": 1.2858, "num_rows": 64, "row_size": 1.0947}
    angles = 2 * np.pi * np.arange(2304 * turns) / 2304
    return dh.Study(
        geometry=dh.ConeBeam(
            595, 1085.6, angles=angles, table_feed=38.4, detector="arc", **detector
        ),
        measurement=dh.QuantumNoise(photons=1e13 * turns),
        task=dh.Task(
            background=dh.Ellipse((160.0, 110.0), attenuation=0.019),
            signal=dh.Gaussian(fwhm=2.0, attenuation=0.0004),
            position=(40.0, -30.0, 5.0),
        ),
        reconstruction=dh.HelicalFBP(dh.Hann(1.0)),
        roi=dh.ROI(size=8, pixel_size=0.7),
    )


def tomosynthesis() -> dh.Study:
    """25 views over 50°, on a 305 × 239 mm panel of 85 µm pixels, and a slice of 32² pixels."""
    panel = {"num_bins": 3584, "bin_size": 0.085, "num_rows": 2816, "row_size": 0.085}
    angles = np.deg2rad(np.linspace(-25, 25, 25))
    return dh.Study(
        geometry=dh.ConeBeam(
            603, 650, angles=angles, detector="stationary", **panel, row_offset=1408
        ),
        measurement=dh.QuantumNoise(photons=1e12),
        task=dh.Task(
            background=dh.HalfEllipsoid((90.0, 25.0, 100.0), attenuation=0.06, center=(0, -5, 0)),
            signal=dh.Gaussian(fwhm=0.2, attenuation=0.5),
            position=(10.0, 0.0, 40.0),
        ),
        reconstruction=dh.FDK(dh.Hann(1.0)),
        roi=dh.ROI(size=(32, 1, 32), pixel_size=0.085),
    )


STUDIES = {
    "Mayo helix of 4 turns, 8³ ROI": lambda: mayo(4),
    "Mayo helix of 40 turns, 8³ ROI": lambda: mayo(40),
    "tomosynthesis, 32 × 1 × 32 ROI": tomosynthesis,
}


def measured(name: str) -> list[Any]:
    study, results = STUDIES[name](), []
    cold, warm = cold_and_warm(lambda: results.append(dh.evaluate(study)), budget=3.0)
    shape = " × ".join(f"{size:,}" for size in study.geometry.data_shape)
    return [name, shape, peak(), cold, warm, f"{results[0].efficiency:.4f}", results[0].iterations]


def in_a_new_process(name: str) -> list[Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measured, name).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tables = ["studies", "tilted", "helical"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    for peer, name in PEERS.items():
        parser.add_argument(f"--{peer}", default=sys.executable, help=f"a Python that has {name}")
    options = parser.parse_args()
    if "studies" in options.tables:
        header = ["study, float64", "data", "peak (GB)", "first call (s)", "warm (s)"]
        print_table([*header, "efficiency", "iterations"], map(in_a_new_process, STUDIES))
    if "tilted" in options.tables:
        header = ["128³, 90 tilted views of 192²", "diffho (s)", "RTK (s)", "RTK / diffho"]
        print_table([*header, "largest difference / peak"], tilted(options))
    if "helical" in options.tables:
        header = ["128² × 48, 1,153 views of 192 × 16", "work", "seconds", "peer / diffho"]
        print_table([*header, "largest error"], helical(options))


if __name__ == "__main__":
    main()

"""Reconstruction and projection beside RTK, ASTRA (with ODL) and mbirjax, in float32.

    python -m experiments.benchmarks.peers --rtk PYTHON --astra PYTHON --mbirjax PYTHON

Each PYTHON is an interpreter that has the peer: `itk-rtk`; `astra-toolbox` and `odl`; `mbirjax`.
A peer that is absent is left out. Every figure is the shortest call, without compilation.
RTK and ASTRA run on the CPU, with the threads that they start themselves.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import diffho as dh

from . import peers_worker
from .timing import print_table

PEERS = {"rtk": "RTK", "astra": "ASTRA", "mbirjax": "mbirjax"}
WORK = {
    "reconstruct": "FBP or FDK",
    "reconstruct_transpose": "its transpose",
    "project": "projection",
    "project_transpose": "projection's transpose",
    "iteration": "CG iteration",
}
# Each takes minutes at 256³, and is far behind another peer at 128³.
SLOWEST = {"rtk": ["project_transpose"], "mbirjax": ["project"]}


@dataclasses.dataclass
class Case:
    """A 166 mm image on a 400 mm detector, which is square for a cone beam."""

    ndim: int
    pixels: int
    views: int
    bins: int
    offset: float = 1.25
    row_offset: float = 0.0
    source_to_isocenter: float = 458.0
    source_to_detector: float = 878.0

    def __post_init__(self) -> None:
        self.pixel_size, self.bin_size = 0.324 * 512 / self.pixels, 400 / self.bins

    def __str__(self) -> str:
        power = {2: ("²", ""), 3: ("³", "²")}[self.ndim]
        return f"{self.pixels}{power[0]}, {self.views} × {self.bins}{power[1]}"

    def study(self) -> dh.Study:
        scan = (self.source_to_isocenter, self.source_to_detector, self.views)
        row = {"num_bins": self.bins, "bin_size": self.bin_size, "offset": self.offset}
        rows = {"num_rows": self.bins, "row_size": self.bin_size, "row_offset": self.row_offset}
        fan = self.ndim == 2
        return dh.Study(
            geometry=dh.FanBeam(*scan, **row) if fan else dh.ConeBeam(*scan, **row, **rows),
            measurement=dh.AffineNoise(alpha=1e-4, beta=2e-5),
            task=dh.Task(
                background=dh.Ellipsoid((70.0, 60.0, 65.0), attenuation=0.024, center=(4, -3, 2)),
                signal=dh.Gaussian(fwhm=2.0, attenuation=0.01),
                position=(20.0, 20.0, 10.0)[: self.ndim],
            ),
            reconstruction=(dh.FBP if fan else dh.FDK)(dh.Ramp()),
            roi=dh.Grid((self.pixels,) * self.ndim, pixel_size=self.pixel_size),
        )

    def field_of_view(self) -> np.ndarray:
        """The pixels that land between the centres of the outermost bins and rows in every view."""
        x, y, *z = map(np.asarray, self.study().roi.coordinates())
        shift = max(abs(self.offset), abs(self.row_offset))
        slope = ((self.bins - 1) / 2 - shift) * self.bin_size / self.source_to_detector
        radius = np.hypot(x, y)
        inside = radius < self.source_to_isocenter * np.sin(np.arctan(slope))
        return inside & (abs(z[0]) < slope * (self.source_to_isocenter - radius)) if z else inside


CASES = {
    "32": Case(3, 32, 45, 48, row_offset=-0.75),
    "512": Case(2, 512, 500, 1024),
    "128": Case(3, 128, 180, 192, row_offset=-0.75),
    "256": Case(3, 256, 360, 384, row_offset=-0.75),
}


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    compiled = jax.jit(function).lower(*arguments).compile()
    return peers_worker.fastest(lambda: jax.block_until_ready(compiled(*arguments)))


def time_diffho(study: dh.Study, image: Any, data: Any) -> tuple[dict[str, float], np.ndarray]:
    """Seconds for each piece of work, and the reconstruction."""
    method, geometry, grid = study.reconstruction, study.geometry, study.roi
    results = {
        "reconstruct": timed(type(method).__call__, method, data, geometry, grid),
        "reconstruct_transpose": timed(type(method).transpose, method, image, geometry, grid),
        "project": timed(
            dh.Projector.__call__, dh.Projector(geometry), dh.Voxels(image, grid.pixel_size)
        ),
        "project_transpose": timed(dh.Projector.transpose, dh.Projector(geometry), data, grid),
        "iteration": timed(lambda apply, x: apply(x), dh.ROICovariance(study), image),
    }
    return {work: results[work][0] for work in WORK}, np.asarray(results["reconstruct"][1])


def time_peer(peer: str, python: str, folder: Path, skipped: list[str]) -> dict[str, float]:
    """Seconds for what the peer offers. Its iteration is a reconstruction and a projection."""
    command = [python, peers_worker.__file__, peer, str(folder), *skipped]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
        print(f"{PEERS[peer]} is left out: {cause}", file=sys.stderr)
        return {}
    seconds = json.loads((folder / f"{peer}.json").read_text())
    if "reconstruct" in seconds and "project" in seconds:
        seconds["iteration"] = seconds["reconstruct"] + seconds["project"]
    return seconds


def agreement(case: Case, data: Any, single: np.ndarray, rtk: np.ndarray) -> str:
    """RTK holds values in float32 but positions in float64, so both types are compared."""
    images, study, inside = {"float32": single}, case.study(), case.field_of_view()
    if single.size <= 128**3:
        double = study.reconstruction(np.asarray(data, np.float64), study.geometry, study.roi)
        images["float64"] = np.asarray(double)
    rtk = rtk.reshape(single.shape)[inside]
    differences = (
        f"{abs(image[inside] - rtk).max() / abs(rtk).max():.1e} in {name}"
        for name, image in images.items()
    )
    return f"{case}: largest difference from RTK, over the peak: {', '.join(differences)}."


def compare(case: Case, options: argparse.Namespace, notes: list[str]) -> Iterator[list[Any]]:
    study = case.study().astype(np.float32)
    data = dh.Projector(study.geometry)(study.task.background)
    image = jnp.asarray(study.task.background.sample(study.roi), np.float32)
    ours, reconstruction = time_diffho(study, image, data)
    skipped = SLOWEST if case.ndim == 3 and case.pixels > 128 and not options.slowest else {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "case.json").write_text(json.dumps(vars(case)))
        np.save(folder / "image.npy", image)
        np.save(folder / "data.npy", data)
        peers = [time_peer(p, getattr(options, p), folder, skipped.get(p, [])) for p in PEERS]
        if (folder / "rtk.npy").exists():
            notes.append(agreement(case, data, reconstruction, np.load(folder / "rtk.npy")))
    best = {work: min((s[work] for s in peers if work in s), default=np.nan) for work in WORK}
    best["iteration"] = best["reconstruct"] + best["project"]
    for work, label in WORK.items():
        ratio = "" if np.isnan(best[work]) else f"{best[work] / ours[work]:.1f}×"
        yield [case, label, ours[work], *(seconds.get(work, "") for seconds in peers), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sizes", nargs="+", choices=CASES, default=["512", "128", "256"], help="512 is 2-D"
    )
    parser.add_argument("--slowest", action="store_true", help="time the slowest peers at 256 too")
    for peer, name in PEERS.items():
        parser.add_argument(f"--{peer}", default=sys.executable, help=f"a Python that has {name}")
    options = parser.parse_args()
    notes = [
        "An iteration's ratio is to the fastest reconstruction plus the fastest projection.",
        "Values are compared for the ramp filter, inside the field of view, with offset detectors.",
    ]
    print_table(
        ["Size", "Seconds for", "diffho", *PEERS.values(), "Fastest peer / diffho"],
        (row for size in options.sizes for row in compare(CASES[size], options, notes)),
    )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()

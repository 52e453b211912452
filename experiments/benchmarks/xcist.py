"""Pixel noise in a water cylinder: XCIST's, from noisy scans, beside `diffho.pixel_noise`.

    python -m experiments.benchmarks.xcist --xcist PYTHON

PYTHON is an interpreter that has `gecatsim`. What is matched, and how:

- Geometry: the same distances, views and arc of bins, in one row, with no scatter or crosstalk.
- Photons and spectrum: XCIST's 120 kVp tube, with no bowtie. The photons that its sensor absorbs
  in a blank scan, energy by energy, are diffho's beam, and diffho's sensor absorbs them all.
  So the tube's output and the sensor's efficiency are not compared.
- Detector: energy-integrating, with the same electronic noise in keV, and a noiseless blank scan.
- Water: each program has its own cross-sections and its own water correction. In each, 1,000 HU
  is what the region reads without noise.
- Reconstruction: XCIST's own, whose R-L and S-L kernels are `Ramp` and `SheppLogan`. Both programs
  interpolate linearly, on the same grid. XCIST's sinograms also go through diffho's FBP, which
  tells a difference in the data from one in the reconstruction.

XCIST's noise is the rms difference from its noiseless image. Its standard error comes from the
spread among the scans, and its random numbers differ from run to run.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import typer

import diffho as dh

from .timing import print_table

KERNELS = {"R-L": dh.Ramp(), "S-L": dh.SheppLogan()}
# Each region's side, and its distance from the axis, in pixels.
SIDE, PLACES = 40, (0, 40)
# The variance changes slowly across a region, so diffho's is taken at every fifth pixel.
STRIDE = 5


@dataclasses.dataclass
class Case:
    """In mm, mAs and keV."""

    diameter: float
    mas: float
    scans: int
    source_to_isocenter: float = 540.0
    source_to_detector: float = 950.0
    views: int = 360
    bins: int = 500
    bin_size: float = 1.2
    row_size: float = 2.0
    electronic_noise: float = 200.0
    pixels: int = SIDE + 2 * max(PLACES)
    pixel_size: float = 1.25
    kernels: tuple[str, ...] = tuple(KERNELS)

    def study(self, xcist: Mapping[str, np.ndarray], kernel: str, place: int) -> dh.Study:
        center = (place * self.pixel_size, 0.0)
        return dh.Study(
            geometry=dh.FanBeam(
                self.source_to_isocenter,
                self.source_to_detector,
                self.views,
                num_bins=self.bins,
                bin_size=self.bin_size,
                detector="arc",
            ),
            measurement=dh.Polyenergetic(
                photons=float(xcist["detected"].sum()) * self.views * self.bins,
                spectrum=dh.Spectrum(xcist["energies"], xcist["detected"]),
                detector=dh.EnergyIntegrating(electronic_noise=self.electronic_noise),
                water_correction=True,
                blank_scan_noise=False,
            ),
            task=dh.Task(
                background=dh.Ellipse(radii=(self.diameter / 2,) * 2, material="water"),
                signal=dh.Gaussian(fwhm=4.0, attenuation=1e-5),
                position=center,
            ),
            reconstruction=dh.FBP(KERNELS[kernel]),
            roi=dh.Grid((SIDE // STRIDE,) * 2, pixel_size=STRIDE * self.pixel_size, center=center),
        )


def scanned(case: Case, python: Path) -> dict[str, np.ndarray]:
    worker = Path(__file__).with_name("xcist_worker.py")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "case.json").write_text(json.dumps(vars(case)))
        command = [python.absolute(), worker, folder]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"XCIST failed:\n{run.stderr[-2000:]}")
        with np.load(folder / "xcist.npz") as results:
            return dict(results)


def regions(images: np.ndarray, place: int) -> np.ndarray:
    """The region on each side of the axis: by symmetry, all four have the same variance."""
    start = (images.shape[-1] - SIDE) // 2
    turns = (np.rot90(images, turn, (1, 2)) for turn in range(4 if place else 1))
    return np.hstack([x[:, start : start + SIDE, start + place :][..., :SIDE] for x in turns])


def measured_noise(images: np.ndarray) -> tuple[float, float]:
    """In HU, with its standard error. The first image has no noise."""
    variances = np.square(1000 * (images[1:] - images[0]) / images[0].mean()).mean((1, 2))
    noise = np.sqrt(variances.mean())
    return noise, variances.std(ddof=1) / np.sqrt(len(variances)) / (2 * noise)


def compare(case: Case, python: Path) -> Iterator[list[Any]]:
    xcist = scanned(case, python)
    whole = dh.Grid((case.pixels,) * 2, pixel_size=case.pixel_size)
    for kernel in KERNELS:
        scan = case.study(xcist, kernel, 0)
        ours = np.stack([scan.reconstruction(x, scan.geometry, whole) for x in xcist["sinograms"]])
        for place in PLACES:
            exact = float(dh.pixel_noise(case.study(xcist, kernel, place)))
            row = [f"{case.diameter:g} mm", f"{xcist['detected'].sum():.3g}", kernel]
            row += [f"{place * case.pixel_size:g} mm", f"{exact:.2f}"]
            for images in (xcist[kernel], ours):
                noise, error = measured_noise(regions(images, place))
                row += [f"{noise:.2f} ± {error:.2f}", f"{exact / noise:.3f}"]
            yield row


def main(xcist: Path = Path(sys.executable), scans: int = 6) -> None:
    """`xcist` is a Python that has gecatsim, and `scans` counts the noisy scans of each phantom."""
    if scans < 2:
        raise typer.BadParameter("A standard error needs at least two scans.")
    # The larger phantom gets so few photons that electronic noise counts.
    cases = [Case(200.0, 100.0, scans), Case(300.0, 10.0, scans)]
    header = ["water", "photons in a blank bin", "kernel", "from the axis", "diffho (HU)"]
    header += ["XCIST (HU)", "diffho / XCIST", "XCIST's data, diffho's FBP (HU)", "diffho / that"]
    print_table(header, (row for case in cases for row in compare(case, xcist)))


if __name__ == "__main__":
    typer.run(main)

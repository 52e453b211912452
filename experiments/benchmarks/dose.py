"""Photon transport: beside Geant4, call by call, in an optimiser's step, and its memory.

    python -m experiments.benchmarks.dose --geant4 PREFIX

PREFIX is a conda-forge environment with `geant4`, `cmake`, `make` and `cxx-compiler`. Without it
Geant4 is left out.

Both programs get the same solid in vacuum, the same point source and collimator, and the same
table of energies; each has its own cross-sections. Geant4 (geant4_dose/main.cc) runs Livermore's
photon models on every core, and follows no electrons. Its time to 1% is that of a long run, after
initialisation, scaled by the square of the error, so it pays nothing for starting or overshooting.
diffho's is a whole warm call, scaled up if it stops short of 1% and never down. Geant4 scores
collisions, as it does by default, and diffho scores track lengths. The values are compared from
longer runs of both.
"""

import dataclasses
import enum
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh
from diffho.measurement.dose import MILLIJOULES_PER_KEV
from diffho.presets import abdomen, breast_spectral

from .memory import peak
from .timing import cold_and_warm, once, print_table, warm

GOAL, REFERENCE_TOLERANCE = 0.01, 0.002
# The source's distance, and the beam's height at the axis, in mm.
DISTANCE, BEAM_HEIGHT, VIEWS = 600.0, 10.0, 360
GEANT4_MATERIALS = {"pmma": "G4_PLEXIGLASS", "water": "G4_WATER"}
GEANT4_DATA = {"G4LEDATA": "*EMLOW*", "G4ENSDFSTATEDATA": "*ENSDFSTATE*"}


@dataclasses.dataclass
class Case:
    """An elliptic cylinder in a beam as wide as it is. `discs` are the z of 10 mm slices of it."""

    name: str
    material: str
    density: float
    radii: tuple[float, float]
    length: float
    energies: np.ndarray
    weights: np.ndarray
    discs: tuple[float, ...]

    @property
    def beam_width(self) -> float:
        return 2 * max(self.radii)

    def study(self) -> dh.Study:
        detector = {"num_bins": 64, "bin_size": self.beam_width / 32, "row_size": 2 * BEAM_HEIGHT}
        spectrum = dh.Spectrum(self.energies, self.weights / self.weights.sum(), calibration=1.0)
        material = dh.Material(self.material, self.density)
        return dh.Study(
            geometry=dh.FanBeam(DISTANCE, 2 * DISTANCE, VIEWS, **detector),
            measurement=dh.Polyenergetic(mas=1.0, spectrum=spectrum),
            task=dh.Task(
                background=dh.Cylinder(radii=self.radii, height=self.length, material=material),
                signal=dh.Gaussian(fwhm=10.0, attenuation=1e-4),
                position=(0.0, 0.0),
            ),
            reconstruction=dh.FBP(dh.Ramp()),
            roi=dh.ROI(size=8, pixel_size=2.0),
        )

    def in_ev_per_photon(self, estimate: Any) -> np.ndarray:
        """The study's source sends one photon through each mm² at 1 m: 1e6 in a steradian."""
        half_angles = np.arctan(np.array([self.beam_width, BEAM_HEIGHT]) / (2 * DISTANCE))
        photons = 1e6 * 4 * np.arcsin(np.sin(half_angles).prod())
        return 1e3 * np.array(estimate) / (MILLIJOULES_PER_KEV * photons)

    def slabs(self) -> dict[str, tuple[float, float]]:
        """Each region's middle and height."""
        discs = {f"disc at {z:g} mm": (z, 10.0) for z in self.discs}
        return {"whole body": (0.0, self.length)} | discs

    def within(self, middle: float, height: float) -> dh.Cylinder | None:
        if height == self.length:
            return None
        return dh.Cylinder(radii=self.radii, height=height, center=(0, 0, middle), attenuation=1.0)


def tg195() -> Case:
    line = np.array([56.4]), np.ones(1)
    return Case("TG-195 case 4, 56.4 keV", "pmma", 1.19, (160.0, 160.0), 3000.0, *line, (0.0, 30.0))


def water_ellipse() -> Case:
    energies, shares = map(np.asarray, abdomen().measurement.spectrum.bins())
    table = energies[shares > 0], shares[shares > 0]
    return Case("water ellipse, 120 kVp", "water", 1.0, (160.0, 115.0), 400.0, *table, (0.0,))


def output_of(command: list[Any], environment: dict[str, str], given: str = "") -> str:
    run = subprocess.run(command, input=given, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{command[0]} failed:\n{(run.stdout + run.stderr)[-2000:]}")
    return run.stdout


class Geant4:
    """The program in geant4_dose, built in `folder`."""

    def __init__(self, prefix: Path, folder: Path) -> None:
        self.program, self.environment = folder / "geant4_dose", dict(os.environ)
        self.environment["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        for variable, pattern in GEANT4_DATA.items():
            if not (found := sorted(prefix.glob(f"share/Geant4*/data/{pattern}"))):
                sys.exit(
                    f"{prefix} has no Geant4 data. Is it a conda-forge environment with geant4?"
                )
            self.environment[variable] = str(found[-1])
        source = Path(__file__).with_name("geant4_dose")
        options = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PREFIX_PATH={prefix}"]
        output_of(["cmake", "-S", source, "-B", folder, *options], self.environment)
        output_of(["cmake", "--build", folder], self.environment)

    def run(self, case: Case, photons: int) -> tuple[float, np.ndarray]:
        """The seconds, and each slab's eV per photon with its standard error."""
        slabs = [(z - height / 2, z + height / 2) for z, height in case.slabs().values()]
        words = [os.cpu_count(), photons, GEANT4_MATERIALS[case.material], case.density]
        words += [*case.radii, case.length, DISTANCE, case.beam_width, BEAM_HEIGHT, VIEWS]
        words += [len(slabs), *np.ravel(slabs)]
        words += [len(case.energies), *np.stack([case.energies, case.weights], 1).ravel()]
        output = output_of([self.program], self.environment, " ".join(map(str, words)))
        seconds, *values = map(float, output.split("RESULT")[1].splitlines()[0].split())
        return seconds, 1e3 * np.reshape(values, (-1, 2))


def beside_geant4(case: Case, geant4: Geant4 | None, photons: int) -> Iterator[list[Any]]:
    study = case.study()
    if geant4 is not None:
        long_run, results = geant4.run(case, photons)
    for index, (name, slab) in enumerate(case.slabs().items()):
        dose = functools.partial(dh.dose, study, within=case.within(*slab), with_error=True)
        rough = dose(tolerance=GOAL)
        reached = float(rough.error / rough.value)
        seconds = warm(functools.partial(dose, tolerance=GOAL)) * max(reached / GOAL, 1) ** 2
        value, error = case.in_ev_per_photon(dose(tolerance=REFERENCE_TOLERANCE))
        row = [case.name, name, f"{value:,.0f} ± {error:.0f}", 1e3 * seconds, f"{reached:.2%}"]
        if geant4 is not None:
            theirs, their_error = results[index]
            needed = long_run * (their_error / theirs / GOAL) ** 2
            row += [f"{theirs:,.0f} ± {their_error:.0f}", 1e3 * needed]
            row += [f"{value / theirs:.3f}", f"{needed / seconds:.1f}×"]
        yield row


def peer_table(prefix: Path | None, build: Path | None, photons: int) -> None:
    header = ["case", "region", "diffho (eV/photon)", "to 1% (ms)", "error reached"]
    if prefix is not None:
        header += [
            "Geant4 (eV/photon)",
            "to 1% (ms)",
            "value / Geant4's",
            "Geant4's time / diffho's",
        ]
    with tempfile.TemporaryDirectory() as temporary:
        geant4 = prefix and Geant4(prefix.absolute(), (build or Path(temporary)).absolute())
        cases = tg195(), water_ellipse()
        print_table(header, (row for x in cases for row in beside_geant4(x, geant4, photons)))


def calls_table() -> None:
    body, breast = abdomen(), breast_spectral()
    calls: list[tuple[Callable[[dh.Study], Any], str, dh.Study]] = [
        (dh.dose, "abdomen", body),
        (dh.ctdi, "abdomen", body),
        (dh.glandular_dose, "breast_spectral", breast),
        (dh.dose_map, "abdomen", body),
        (dh.scatter_to_primary, "abdomen", body),
    ]
    rows = (
        [f"`{call.__name__}`", name, *cold_and_warm(functools.partial(call, study))]
        for call, name, study in calls
    )
    print_table(["call, at its default tolerance", "preset", "cold (s)", "warm (s)"], rows)


def step_table(views: int) -> None:
    study = abdomen().replace({"geometry.num_views": views})
    paths = ["spectrum.kvp", "spectrum.filters[0].thickness", "bowtie.thickness"]
    start = {f"measurement.{path}": study.get(f"measurement.{path}") for path in paths}
    constraints = {"none": [], "`FixedDose(ctdi=10)`": [dh.FixedDose(ctdi=10.0)]}
    steps = [
        functools.partial(dh.function_of(study, list(start), constraints=x).value_and_grad, start)
        for x in constraints.values()
    ]
    cold = [once(step) for step in steps]
    # Taken in turn, so that a change in the machine's load falls on both alike.
    seconds = np.median([[once(step) for step in steps] for _ in range(5)], axis=0)
    rows = zip(constraints, cold, seconds, seconds / seconds[0], strict=True)
    print_table([f"constraint, abdomen in {views} views", "cold (s)", "warm (s)", "ratio"], rows)


def peak_of_dose(tolerance: float) -> list[Any]:
    dose = functools.partial(dh.dose, tg195().study(), with_error=True)
    # Compiling takes more memory than running, so the peak after it is given too.
    jax.block_until_ready(dose(tolerance=0.1))
    compiled = 1e3 * peak()
    value, error = dose(tolerance=tolerance)
    return [f"{tolerance:.2%}", f"{error / value:.3%}", round(compiled), round(1e3 * peak())]


def memory_row(tolerance: float) -> list[Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(peak_of_dose, tolerance).result()


def memory_table() -> None:
    """A tenth of the error takes a hundred times the photons."""
    header = ["tolerance", "error reached", "peak once compiled (MB)", "peak after the run (MB)"]
    print_table(header, map(memory_row, (0.005, 0.0005)))


class Table(enum.Enum):
    memory = "memory"
    peer = "peer"
    calls = "calls"
    step = "step"


def main(
    only: Table | None = None,
    geant4: Path | None = None,
    build: Path | None = None,
    photons: int = 2_000_000,
    views: int = 144,
) -> None:
    """`build` keeps the Geant4 program, `photons` is its run's length, and `views` the step's."""
    # Memory goes first, because a child's peak starts from its parent's.
    tables = {
        Table.memory: memory_table,
        Table.peer: lambda: peer_table(geant4, build, photons),
        Table.calls: calls_table,
        Table.step: lambda: step_table(views),
    }
    for name, table in tables.items():
        if only in (None, name):
            table()


if __name__ == "__main__":
    typer.run(main)

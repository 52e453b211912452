"""How should a C-arm tilt in each view, to see a lesion that lies among dense bones?"""

import numpy as np
from scipy.optimize import minimize

import diffho as dh

from .report import Gain, Report, Scores, mean_snr_squared, panels

TILT, MOST_TILT = "geometry.tilt", np.deg2rad(30)
VIEWS = 16
# The middles of three bones round the lesion, in mm.
BONES = [(-38.0, 4.0, 4.0), (36.0, 12.0, -5.0), (2.0, -38.0, 2.0)]


def start() -> dh.Study:
    """A round head at 50 keV, so that no tilt changes the dose much. The observer is matched."""
    head = dh.Ellipsoid((70.0, 70.0, 70.0), material="water")
    for center in BONES:
        head += dh.Ellipsoid((22.0, 22.0, 11.0), center=center, material="bone")
    panel = {"num_bins": 24, "bin_size": 10.5, "num_rows": 24, "row_size": 10.5, "subsamples": 1}
    return dh.Study(
        geometry=dh.ConeBeam(700, 1150, VIEWS, tilt=np.zeros(VIEWS), offset=0.25, **panel),
        measurement=dh.QuantumNoise(1e9, energy=50.0, blank_scan_noise=False),
        task=dh.Task(head, dh.Gaussian(12.0, hounsfield=30.0)),
        reconstruction=dh.PWLS(3e6, field=dh.Grid((18, 18, 18), pixel_size=8.0), tolerance=1e-4),
        roi=dh.ROI(5, pixel_size=6.0),
        observer=dh.NonPrewhitening(),
    )


def places(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-6, 6, (count, 3))


def circle(angles: np.ndarray, lean: float, heading: float) -> np.ndarray:
    """The tilts that keep the source in a plane through the isocentre."""
    return np.arctan(np.tan(lean) * np.sin(angles - heading))


def run(quick: bool = False) -> Report:
    study, angles = start(), 2 * np.pi * np.arange(VIEWS) / VIEWS
    training, held_out = places(1 if quick else 3, 0), places(4 if quick else 16, 1)
    free, objective = {TILT: (-MOST_TILT, MOST_TILT)}, mean_snr_squared(training)
    function = dh.function_of(study, free, objective=objective)

    def loss(plane: np.ndarray) -> float:
        return -float(function.value_and_grad({TILT: circle(angles, *plane)})[0])

    headings = 2 * np.pi * np.arange(4 if quick else 8) / (4 if quick else 8)
    plane = min(([MOST_TILT, heading] for heading in headings), key=loss)
    if not quick:
        bounds = [(0, MOST_TILT), (None, None)]
        plane = minimize(loss, plane, method="Nelder-Mead", bounds=bounds, options={"maxfev": 15}).x
    leaning = study.replace({TILT: circle(angles, *plane)})
    # The objective has an optimum on each side of each bone, so the search starts twice.
    starts = [{TILT: leaning.get(TILT)}, {TILT: 0.5 * MOST_TILT * np.sin(2 * angles)}]
    steps = {"max_steps": 3 if quick else 12, "starts": starts[: 2 - quick], "progress": False}
    best = dh.optimize(study, free, objective=objective, **steps)
    designs = {"level circle": study, "best circle": leaning, "designed": best.study}
    level, tilted, designed = (Scores.of(x, training, held_out) for x in designs.values())
    gains = [
        Gain.of("best circle over the level one", level, tilted),
        Gain.of("designed over the best circle", tilted, designed),
    ]
    figure, ax = panels(1)
    for name, design in designs.items():
        ax.plot(np.degrees(angles), np.degrees(design.get(TILT)), ".-", label=name)
    ax.set(xlabel="source angle (°)", ylabel="tilt (°)")
    ax.legend()
    values = {"best circle's lean and heading (°)": np.degrees(plane)}
    if not quick:
        values["absorbed energy of each (mJ)"] = [dh.dose(x) for x in designs.values()]
    return Report(gains, {"tilt": best}, values, figure)

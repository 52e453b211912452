"""In clutter, where does more dose stop paying, and are large lesions easier to see?"""

from collections.abc import Callable

import numpy as np
from scipy import interpolate, optimize

import diffho as dh

from .report import Gain, Report, Scores, panels, positions_in_disc

PHOTONS, SIZE, POSITION = "measurement.photons", "task.signal.fwhm", "task.position"
STD, EXPONENT = "task.clutter.std", "task.clutter.exponent"
DOSES = np.geomspace(1e7, 1e11, 7)
# More dose has stopped paying once doubling it raises SNR² by less than this factor.
WORTHWHILE = 1.2
# The SNR at which a lesion counts as seen.
THRESHOLD = 2.0

Scorer = Callable[[np.ndarray, dict[str, float]], np.ndarray]


def start() -> dh.Study:
    """A Gaussian lesion in a slice of a small breast, 80 mm wide, seen in 90 views."""
    return dh.Study(
        geometry=dh.FanBeam(458, 878, 90, num_bins=112, bin_size=1.5, offset=0.25, subsamples=2),
        measurement=dh.QuantumNoise(1e9),
        task=dh.Task(
            dh.Ellipse((40, 40), attenuation=0.024),
            dh.Gaussian(fwhm=4.0, attenuation=0.003),
            clutter=dh.PowerLaw(std=0.0015, exponent=2.0, longest=40.0, shortest=1.0),
        ),
        reconstruction=dh.FBP(dh.Hann(1.0)),
        roi=dh.ROI(size=24, pixel_size=1.0),
    )


def scorer(study: dh.Study, sizes: np.ndarray) -> Scorer:
    """SNR² at each position after some changes, compiled once for all of them."""
    bounds = {
        PHOTONS: (DOSES[0], 2 * DOSES[-1]),
        SIZE: (sizes[0], sizes[-1]),
        POSITION: (-20, 20),
        STD: (0, study.get(STD)),
        EXPONENT: (2, 3),
    }
    function = dh.function_of(study, bounds, objective=dh.snr_squared)

    def scores(positions: np.ndarray, changes: dict[str, float]) -> np.ndarray:
        values = function.start | {path: np.float64(x) for path, x in changes.items()}
        return np.array([function(values | {POSITION: x}) for x in positions])

    return scores


def last_worthwhile_dose(snr_squared: np.ndarray) -> float:
    """From the values at `DOSES`."""
    curve = interpolate.CubicSpline(np.log2(DOSES), np.log(snr_squared))
    ends = np.log2([DOSES[0], DOSES[-1] / 2])
    return 2 ** optimize.brentq(lambda x: curve(x + 1) - curve(x) - np.log(WORTHWHILE), *ends)


def slope(sizes: np.ndarray, snr_squared: np.ndarray) -> float:
    """Of the threshold contrast against size, on logarithmic axes."""
    return float(np.polyfit(np.log(sizes), -np.log(snr_squared) / 2, 1)[0])


def in_endless_clutter(law: dh.PowerLaw, sizes: np.ndarray) -> np.ndarray:
    """∫|lesion's spectrum|²/S, up to a factor: SNR² with no scanner, no noise and no edge."""
    f = np.linspace(0, 3, 3000)[:, None]
    lesion = 4 * np.log(sizes) - (np.pi * f * sizes) ** 2 / np.log(4)
    return np.sum(f * np.exp(lesion - np.asarray(law.log_shape(f**2))), axis=0)


def run(quick: bool = False) -> Report:
    study, sizes = start(), np.array([2.0, 4.0, 6.0] if quick else [2.0, 3.0, 4.0, 6.0])
    training = positions_in_disc((0, 0), 20, 1 if quick else 2, seed=0)
    held_out = positions_in_disc((0, 0), 20, 2 if quick else 6, seed=1)
    at = scorer(study, sizes)

    def scores(changes: dict[str, float]) -> Scores:
        return Scores(at(training, changes), at(held_out, changes))

    figure, (by_dose, by_size) = panels(2)
    gains, doses = [], []
    for size in sizes:
        curve = np.array([at(training, {SIZE: size, PHOTONS: x}).mean() for x in DOSES])
        doses.append(last_worthwhile_dose(curve))
        there, doubled = (scores({SIZE: size, PHOTONS: n * doses[-1]}) for n in (1, 2))
        gains.append(Gain.of(f"twice {doses[-1]:.2g} photons, {size:g} mm", there, doubled))
        (line,) = by_dose.loglog(DOSES, np.sqrt(curve), label=f"{size:g} mm")
        by_dose.plot(doses[-1], np.sqrt(there.held_out.mean()), "o", color=line.get_color())
    by_dose.set(xlabel="photons", ylabel="SNR", title="dots: twice the dose gives +20% SNR²")
    by_dose.legend(title="FWHM")

    values = {"last worthwhile photons": np.round(doses, -5)}
    cases = {"no clutter": {STD: 0.0}, "exponent 2": {EXPONENT: 2.0}, "exponent 3": {EXPONENT: 3.0}}
    for name, changes in cases.items():
        found = [scores(changes | {SIZE: size, PHOTONS: DOSES[-1]}) for size in sizes]
        seen, unseen = (np.mean(part, axis=1) for part in zip(*found, strict=True))
        values[f"slope, {name} (training, held out)"] = [slope(sizes, seen), slope(sizes, unseen)]
        if EXPONENT in changes:
            endless = in_endless_clutter(study.replace(changes).task.clutter, sizes)
            values[f"slope, {name}, endless and free of noise"] = slope(sizes, endless)
        contrast = THRESHOLD * float(study.task.signal.attenuation) / np.sqrt(unseen)
        by_size.loglog(sizes, contrast, ".-", label=name)
    by_size.set(xlabel="FWHM (mm)", ylabel="threshold contrast (1/mm)")
    by_size.set_title(f"held out, {DOSES[-1]:.0e} photons")
    by_size.set_xticks(sizes, [f"{size:g}" for size in sizes])
    by_size.set_xticks([], minor=True)
    by_size.legend()
    return Report(gains, {}, values, figure)

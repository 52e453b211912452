"""Which tube current suits penalised least squares, and is it the one that suits FBP?"""

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, mean_snr_squared, panels, positions_in_disc

CURRENT, STRENGTH = "measurement.tube_current", "reconstruction.strength"
CUTOFF = "reconstruction.filter.cutoff"
VIEWS, BODY = 32, (160.0, 100.0)
# The centre and radius, in mm, of the region in which the lesion may lie.
TARGET = ((70.0, 20.0), 35.0)
TRAINING = positions_in_disc(*TARGET, 3, seed=0)
CURRENTS, STRENGTHS = (0.2, 3.0), (2e7, 5e9)


def start() -> dh.Study:
    """A lesion in an ellipse like water, read by the matched filter.

    The Hotelling observer would undo most of any penalty, and leave little to design.
    """
    return dh.Study(
        geometry=dh.FanBeam(
            570, 1040, VIEWS, num_bins=64, bin_size=10.5, offset=0.25, subsamples=2
        ),
        measurement=dh.QuantumNoise(1e10, tube_current=np.ones(VIEWS), blank_scan_noise=False),
        task=dh.Task(
            background=dh.Ellipse(radii=BODY, attenuation=0.02),
            signal=dh.Gaussian(fwhm=20.0, attenuation=7e-5),
            position=TARGET[0],
        ),
        reconstruction=dh.PWLS((2e8, 2e8), dh.Grid((22, 34), pixel_size=10.0), tolerance=1e-4),
        roi=dh.ROI(size=8, pixel_size=10.0),
        observer=dh.NonPrewhitening(),
    )


def least_variance_current(study: dh.Study) -> np.ndarray:
    """The usual rule for FBP: the root of the variance along the ray through the target."""
    on_target = dh.Grid((1, 1), pixel_size=10.0, center=TARGET[0])
    rays = abs(dh.FBP(dh.Hann(1.0)).transpose(np.ones((1, 1)), study.geometry, on_target)) ** 2
    shares = np.sqrt(np.sum(np.asarray(rays * dh.data_variance(study)), axis=1))
    return shares / shares.mean()


def run(quick: bool = False) -> Report:
    study, fixed_dose = start(), dh.FixedDose()
    held_out = positions_in_disc(*TARGET, 6 if quick else 24, seed=1)

    def best(first: dh.Study, free: dict, current: np.ndarray | None = None) -> dh.Optimum:
        """At `study`'s dose. Equal bounds hold a current still, so all runs share a compilation."""
        if current is not None:
            first = fixed_dose(first.replace({CURRENT: current}), study)
        return dh.optimize(
            first,
            free | {CURRENT: CURRENTS if current is None else (current, current)},
            objective=mean_snr_squared(TRAINING),
            constraints=[fixed_dose],
            max_steps=3 if quick else 15,
            tolerance=1e-3,
            progress=False,
        )

    fbp, even = study.replace({"reconstruction": dh.FBP(dh.Hann(1.0))}), np.ones(VIEWS)
    windows, penalties = {CUTOFF: (0.2, 2.0)}, {STRENGTH: STRENGTHS}
    optima = {"FBP, even": best(fbp, windows, even), "FBP, designed": best(fbp, windows)}
    currents = {
        "even": even,
        "least variance": least_variance_current(study),
        "FBP's design": np.asarray(optima["FBP, designed"].study.get(CURRENT)),
    }
    optima |= {f"PWLS, {name}": best(study, penalties, one) for name, one in currents.items()}
    optima["PWLS, designed"] = best(optima["PWLS, even"].study, penalties)
    currents["PWLS's design"] = np.asarray(optima["PWLS, designed"].study.get(CURRENT))

    scores = {name: Scores.of(one.study, TRAINING, held_out) for name, one in optima.items()}
    pairs = [
        (name, "PWLS, even") for name in scores if name.startswith("PWLS") and "even" not in name
    ]
    pairs += [("PWLS, designed", name) for name in ("PWLS, FBP's design", "FBP, designed")]
    pairs += [("FBP, designed", "FBP, even")]
    gains = [Gain.of(f"{new} over {old}", scores[old], scores[new]) for new, old in pairs]

    figure, (shares, spread) = panels(2)
    for name, current in currents.items():
        shares.plot(np.degrees(study.geometry.angles), current / current.mean(), label=name)
    shares.set(xlabel="source angle, from +y towards +x (°)", ylabel="tube current (mean 1)")
    shares.legend(fontsize="small", ncols=2)
    shares.margins(y=0.25)
    for row, one in enumerate(scores.values()):
        spread.plot(np.sqrt(one.held_out), np.full(len(held_out), row), "k|")
    spread.set_yticks(range(len(scores)), list(scores))
    spread.set(xlabel="SNR at each held-out position")
    values = {f"least held-out SNR, {k}": np.sqrt(v.held_out.min()) for k, v in scores.items()}
    values |= {
        f"strength along x and y, {name}": one.study.get(STRENGTH)
        for name, one in optima.items()
        if name.startswith("PWLS")
    }
    values["doses (mJ)"] = [dh.dose(one.study) for one in optima.values()]
    return Report(gains, optima, values, figure)

"""Which tube current and bowtie best show an off-centre lesion at a fixed CTDIvol?"""

from typing import Any

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, mean_snr_squared, panels, positions_in_disc

CURRENT, BOWTIE = "measurement.tube_current", "measurement.bowtie.thickness"
CTDI, MAX_MAS = 10.0, 250.0
VIEWS, KNOTS, HALF_FAN = 36, 17, 0.32
FREE = {CURRENT: (0.5, 2.0), BOWTIE: (0.0, 40.0)}
BODY = (170.0, 115.0)
# The centre and radius, in mm, of the region in which the lesion may lie.
TARGET = ((80.0, 30.0), 30.0)
TRAINING = positions_in_disc(*TARGET, 12, seed=0)


def start() -> dh.Study:
    """A 20 HU lesion in a water ellipse at 120 kVp, with an even current and no bowtie.

    The one row is 40 mm high at the isocentre, so that it gets a clinical beam's scatter. The
    lesion is a rod, which is the same in every slice.
    """
    tube = dh.TubeSpectrum(120, min_kvp=120, max_kvp=120).filtered("aluminium", 6)
    return dh.Study(
        geometry=dh.FanBeam(
            570, 1040, VIEWS, num_bins=384, bin_size=2.0, row_size=73.0, subsamples=2
        ),
        measurement=dh.Polyenergetic(
            mas=100.0,
            spectrum=tube,
            num_energies=6,
            tube_current=np.ones(VIEWS),
            bowtie=dh.Bowtie(np.zeros(KNOTS), HALF_FAN),
            scatter=dh.Scatter(
                grid=dh.AntiScatterGrid(primary=0.75, scatter=0.15), tolerance=0.005
            ),
            blank_scan_noise=False,
        ),
        task=dh.Task(
            background=dh.Ellipse(radii=BODY, material="water"),
            signal=dh.Gaussian(fwhm=(4.0, 4.0), hounsfield=20),
            position=TARGET[0],
        ),
        reconstruction=dh.FBP(filter=dh.Hann(1.0)),
        roi=dh.ROI(size=8, pixel_size=1.5),
    )


def objective() -> Any:
    """The mean SNR² over 12 places in the target region."""
    return mean_snr_squared(TRAINING)


def usual_bowtie() -> np.ndarray:
    """Aluminium that about evens out a centred water cylinder as wide as the body."""
    distance = 570 * np.sin(np.linspace(-HALF_FAN, HALF_FAN, KNOTS))
    missing_water = 2 * (BODY[0] - np.sqrt(np.maximum(BODY[0] ** 2 - distance**2, 0)))
    water_per_aluminium = 3.3
    return np.minimum(missing_water / water_per_aluminium, FREE[BOWTIE][1])


def run(quick: bool = False) -> Report:
    fixed_dose, count = dh.FixedDose(ctdi=CTDI, max_mas=MAX_MAS), 24 if quick else 96
    study = fixed_dose(start())
    usual = fixed_dose(study.replace({BOWTIE: usual_bowtie()}))

    def best(*held: str) -> dh.Optimum:
        """Equal bounds hold a path still, and the three runs share one compilation."""
        bounds = FREE | {path: (usual.get(path),) * 2 for path in held}
        return dh.optimize(
            usual,
            bounds,
            objective=objective(),
            constraints=[fixed_dose],
            max_steps=8 if quick else 100,
            progress=False,
        )

    optima = {} if quick else {"current": best(BOWTIE), "bowtie": best(CURRENT)}
    optima["both"] = best()
    design = optima["both"].study
    nearby, anywhere = (
        positions_in_disc(*TARGET, count, 1),
        positions_in_disc((0, 0), 0.85, count, 2),
    )
    anywhere *= BODY

    def scores(one: dh.Study) -> list[Scores]:
        training, held_out = Scores.of(one, TRAINING, np.r_[nearby, anywhere])
        return [Scores(training, half) for half in np.split(held_out, 2)]

    (baseline, before), (target, after) = scores(usual), scores(design)
    gains = [
        Gain.of(f"{name} over the usual design", baseline, scores(one.study)[0])
        for name, one in optima.items()
    ]
    gains += [
        Gain.of("both over no bowtie", scores(study)[0], target),
        Gain.of("both over the usual design, held out across the body", before, after),
    ]

    figure, (current, bowtie, body) = panels(3)
    fan = np.degrees(np.linspace(-HALF_FAN, HALF_FAN, KNOTS))
    for name, one in {"usual": usual, "optimised": design}.items():
        shares = one.get(CURRENT) / one.get(CURRENT).mean()
        current.plot(np.degrees(one.geometry.angles), shares, ".-", label=name)
        bowtie.plot(fan, one.get(BOWTIE), ".-", label=name)
    current.set(xlabel="source angle, from +y towards +x (°)", ylabel="tube current (mean 1)")
    bowtie.set(xlabel="fan angle (°)", ylabel="aluminium (mm)")
    bowtie.legend()
    ratio = np.log2(after.held_out / before.held_out)
    dots = body.scatter(*anywhere.T, c=ratio, cmap="RdBu", vmin=-1.5, vmax=1.5)
    figure.colorbar(dots, label="log₂ of the SNR² ratio", shrink=0.6)
    circle = np.stack([wave(np.linspace(0, 2 * np.pi, 100)) for wave in (np.cos, np.sin)], 1)
    body.plot(*(circle * BODY).T, "k", *(circle * TARGET[1] + TARGET[0]).T, "k--")
    body.set(xlabel="x (mm)", ylabel="y (mm)", aspect="equal")
    values = {
        f"mAs, CTDIvol in mGy, and mJ absorbed, with {name} bowtie": [
            one.measurement.mas,
            dh.ctdi(one),
            dh.dose(one),
        ]
        for name, one in {"no": study, "the usual": usual, "the best": design}.items()
    }
    return Report(gains, optima, values, figure)

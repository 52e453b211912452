"""How many tomosynthesis views, over what arc, at a fixed glandular dose?"""

import jax.numpy as jnp
import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, panels

GLANDULAR_DOSE = 1.5
ARCS, VIEWS, USUAL = (7.5, 15.0, 30.0, 50.0, 70.0), (7, 15, 41), (15, 15.0)
TASKS = {
    "mass": {"task.signal": dh.Gaussian((5.0, 5.0), material="muscle"), "roi.pixel_size": 0.8},
    "calcification": {
        "task.signal": dh.Gaussian((0.2, 0.2), material="calcium oxalate"),
        "roi.pixel_size": 0.1,
    },
}
PLACES = np.random.default_rng(0).uniform((-25, -12), (25, 12), (6, 2))
TRAINING, HELD_OUT = PLACES[:2], PLACES[2:]


def start() -> dh.Study:
    """One detector row under a breast 50 mm thick, at 20 keV. The observer reads one depth."""
    # Dark noise of 2.5 photons a pixel is what makes each further view cost something.
    panel = dh.EnergyIntegrating(electronic_noise=50.0)
    beam = dh.Spectrum([20.0], [1e5], calibration=1.0)
    return dh.Study(
        geometry=dh.FanBeam(
            603,
            650,
            angles=[0.0],
            detector="stationary",
            num_bins=1400,
            bin_size=0.14,
            row_size=0.14,
        ),
        measurement=dh.Polyenergetic(
            mas=100.0,
            spectrum=beam,
            detector=panel,
            scatter=dh.Scatter(ratio=0.5),
            blank_scan_noise=False,
        ),
        task=dh.Task(
            background=dh.Ellipse((60, 25), material="breast"),
            signal=TASKS["mass"]["task.signal"],
            clutter=dh.PowerLaw(
                0.25, 2.0, 20.0, 1.5, materials=("adipose", "glandular"), pixel_size=0.4
            ),
        ),
        reconstruction=dh.FBP(dh.Hann(1.0)),
        roi=dh.ROI((24, 1), pixel_size=0.8),
    )


def scores(study: dh.Study, views: int, arcs: tuple[float, ...]) -> dict[float, Scores]:
    """All the arcs are in one ensemble, so that they share one compilation."""
    angles = np.deg2rad(np.outer(arcs, np.linspace(-0.5, 0.5, views)))
    held, study = (
        dh.FixedDose(glandular=GLANDULAR_DOSE),
        study.replace({"geometry.angles": angles[0]}),
    )
    mas = [held(study.replace({"geometry.angles": x})).measurement.mas for x in angles]

    def snr_squared(member: dh.Study) -> object:
        nearest = abs(member.geometry.angles[-1] - angles[:, -1]).argmin()
        return dh.snr_squared(member.replace({"measurement.mas": jnp.array(mas)[nearest]}))

    axes = {"geometry.angles": angles, "task.position": PLACES}
    values = np.asarray(dh.mean_over(snr_squared, axes).values(study))
    return {arc: Scores(*np.split(x, [len(TRAINING)])) for arc, x in zip(arcs, values, strict=True)}


def run(quick: bool = False) -> Report:
    counts, arcs = ((USUAL[0],), (USUAL[1], 50.0)) if quick else (VIEWS, ARCS)
    figure, axes = panels(len(TASKS))
    gains, values = [], {}
    for (task, changes), ax in zip(TASKS.items(), axes, strict=True):
        study = start().replace(changes)
        found = {(n, arc): x for n in counts for arc, x in scores(study, n, arcs).items()}
        best = max(found, key=lambda design: found[design].training.mean())
        name = f"{task}: {best[0]} views over {best[1]:g}°, over 15 views and 15°"
        gains.append(Gain.of(name, found[USUAL], found[best]))
        for n in counts:
            curve = [np.sqrt(found[n, arc].held_out.mean()) for arc in arcs]
            values[f"held-out SNR at arcs {arcs}, {task}, {n} views"] = curve
            ax.plot(arcs, curve, ".-", label=f"{n} views")
        ax.set(title=task, xlabel="arc (°)", ylabel="SNR at the held-out places")
    axes[0].legend()
    return Report(gains, {}, values, figure)

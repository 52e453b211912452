"""Which kVp suits each size of patient, for iodine and for soft tissue?"""

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, panels, positions_in_disc

KVP, RADII = "measurement.spectrum.kvp", "task.background.radii"
IODINE, TISSUE = "task.signal.parts[0].material.density", "task.signal.parts[1].hounsfield"
TASKS = {"iodine": {IODINE: 0.0005, TISSUE: 0.0}, "soft tissue": {IODINE: 0.0, TISSUE: 10.0}}
# Diameters of water in mm, each with the CTDIvol in mGy that it is scanned at.
PATIENTS = {180: 3.0, 260: 6.0, 340: 13.0, 420: 28.0}
KVPS, MAX_MAS = (70.0, 140.0), 600.0
# Each reading stands for this many of a scanner with 1,152 views of 736 × 64 bins.
VIEWS, BINS, READINGS = 24, 184, 48 * 4 * 64


def start() -> dh.Study:
    """The abdomen preset's tube, bowtie and grid, with a beam 40 mm high and a rod for a lesion."""
    lesion = dh.Gaussian((8.0, 8.0), material=dh.Material("iodine", 0.0005), displaces=False)
    return dh.presets.abdomen().replace(
        {
            "geometry": dh.FanBeam(
                595,
                1085.6,
                VIEWS,
                num_bins=BINS,
                bin_size=5.14,
                row_size=73.0,
                detector="arc",
                subsamples=1,
            ),
            "measurement.detector.electronic_noise": 200 * np.sqrt(READINGS),
            "measurement.num_energies": 10,
            "measurement.water_correction": False,
            "task": dh.Task(
                dh.Ellipse((130, 130), material="water"),
                lesion + dh.Gaussian((8.0, 8.0), hounsfield=10.0),
                position=(30.0, 10.0),
            ),
            "roi": dh.ROI(6, pixel_size=3.0),
        }
    )


def run(quick: bool = False) -> Report:
    base, sizes = start(), [260, 420] if quick else list(PATIENTS)
    training, held_out = np.array([base.task.position]), positions_in_disc((0, 0), 70, 8, seed=1)
    figure, axes = panels(len(TASKS))
    gains, optima, values = [], {}, {}
    for (task, contrast), ax in zip(TASKS.items(), axes, strict=True):
        for size in sizes:
            name, held = f"{task}, {size} mm", dh.FixedDose(ctdi=PATIENTS[size], max_mas=MAX_MAS)
            study = held(base.replace(contrast | {RADII: (size / 2, size / 2)}))
            options = {"objective": dh.snr_squared, "constraints": [held]}
            best = optima[name] = dh.optimize(study, {KVP: KVPS}, progress=False, **options)
            scores = [Scores.of(one, training, held_out) for one in (study, best.study)]
            gains.append(Gain.of(f"{name}, over 120 kVp", *scores))
            values[f"kVp and mAs ({name})"] = [best.parameters[KVP], best.study.measurement.mas]
            function = dh.function_of(study, {KVP: KVPS}, **options)
            voltages = np.linspace(*KVPS, 29)
            curve = np.array([function.value_and_grad({KVP: kvp})[0] for kvp in voltages])
            ax.plot(voltages, curve / scores[0].training, label=f"{size} mm")
            ax.plot(best.parameters[KVP], gains[-1].training, "k*", markersize=11)
        ax.set(title=task, xlabel="tube voltage (kV)", ylabel="SNR² ÷ that at 120 kVp")
    axes[0].legend()
    return Report(gains, optima, values, figure)

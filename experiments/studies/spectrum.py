"""Which kVp and filtration best show a calcification at a fixed glandular dose?"""

from typing import Any

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, mean_snr_squared, panels, positions_in_disc

SPECTRUM = "measurement.spectrum"
KVP, ALUMINIUM = f"{SPECTRUM}.kvp", f"{SPECTRUM}.filters[1].thickness"
FREE = {KVP: (30.0, 90.0), ALUMINIUM: (0.5, 10.0)}
GLANDULAR_DOSE, MAX_MAS = 5.0, 120.0
TRAINING = np.pad(positions_in_disc((0, 0), 55, 3, seed=0), ((0, 0), (0, 1)))
# Each of these views stands for its share of a real scan's, and has their electronic noise.
VIEWS, REAL_VIEWS, ELECTRONIC_NOISE = 20, 300, 150.0


def start(views: int = VIEWS) -> dh.Study:
    """A calcification in a 140 mm breast, in a cone beam at 80 kVp and with no grid."""
    panel = dh.EnergyIntegrating(
        ELECTRONIC_NOISE * np.sqrt(REAL_VIEWS / views), sensor=dh.Layer("cesium iodide", 0.6)
    )
    study = dh.Study(
        geometry=dh.ConeBeam(
            458, 878, views, num_bins=384, bin_size=0.8, num_rows=300, row_size=0.8, subsamples=1
        ),
        measurement=dh.Polyenergetic(
            mas=25.0,
            spectrum=dh.breast_ct_spectrum(min_kvp=30, max_kvp=90),
            detector=panel,
            scatter=dh.Scatter(),
            num_energies=8,
            blank_scan_noise=False,
        ),
        task=dh.Task(
            background=dh.Cylinder((70, 70), 105, material="breast"),
            signal=dh.Gaussian(fwhm=0.8, material=dh.Material("calcium", 0.1), displaces=False),
        ),
        reconstruction=dh.FDK(dh.Hann(1.0)),
        roi=dh.ROI((6, 6, 3), pixel_size=0.4),
    )
    return dh.FixedDose(glandular=GLANDULAR_DOSE)(study)


def objective() -> Any:
    """The mean SNR² over three places in the breast's middle plane."""
    return mean_snr_squared(TRAINING)


def run(quick: bool = False) -> Report:
    study = start(8 if quick else VIEWS)
    fixed_dose = dh.FixedDose(glandular=GLANDULAR_DOSE, max_mas=MAX_MAS)
    held_out = np.pad(positions_in_disc((0, 0), 55, 4 if quick else 16, seed=1), ((0, 0), (0, 1)))
    options: dict[str, Any] = {"constraints": [fixed_dose], "progress": False}
    held = {ALUMINIUM: (study.get(ALUMINIUM),) * 2}
    optima = {
        "kVp": dh.optimize(study, FREE | held, objective=objective(), **options),
        "kVp and aluminium": dh.optimize(study, FREE, objective=objective(), **options),
    }
    baseline = Scores.of(study, TRAINING, held_out)
    gains = [
        Gain.of(f"{name} over 80 kVp", baseline, Scores.of(best.study, TRAINING, held_out))
        for name, best in optima.items()
    ]

    figure, (curves, spectra) = panels(2)
    function = dh.function_of(study, FREE, objective=objective(), constraints=[fixed_dose])
    voltages = np.geomspace(*FREE[KVP], 7 if quick else 13)
    for thickness in (0.5, 2.5, 10.0):
        # The optimiser has compiled the value with its gradient, and not the value alone.
        curve = [function.value_and_grad({KVP: kvp, ALUMINIUM: thickness})[0] for kvp in voltages]
        curves.plot(voltages, curve / baseline.training.mean(), label=f"{thickness:g} mm Al")
    for best, gain in zip(optima.values(), gains, strict=True):
        curves.plot(best.parameters[KVP], gain.training, "k*", markersize=11)
    curves.set(xlabel="tube voltage (kV)", ylabel="SNR² ÷ that at 80 kVp and 2.5 mm")
    curves.legend()
    values = {}
    designs = {"start": study} | {name: best.study for name, best in optima.items()}
    for (name, design), color in zip(designs.items(), ("0.5", "C1", "C2"), strict=True):
        beam, mas = design.get(SPECTRUM), design.measurement.mas
        energies, shares = beam.bins()
        kvp, aluminium = design.get(KVP), design.get(ALUMINIUM)
        label = f"{kvp:.0f} kVp, {aluminium:.1f} mm Al"
        spectra.plot(energies, mas * beam.output() * shares, color=color, label=label)
        values[f"kVp, mm Al, mean keV, mAs, mGy ({name})"] = np.array(
            [kvp, aluminium, beam.mean_energy(), mas, dh.glandular_dose(design)]
        )
    spectra.set(xlabel="energy (keV)", ylabel="photons per keV and mm², at 1 m")
    spectra.legend()
    return Report(gains, optima, values, figure)

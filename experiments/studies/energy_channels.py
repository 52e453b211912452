"""Which detector best shows iodine at a fixed CTDIvol, and where do its thresholds go?"""

from typing import Any

import numpy as np

import diffho as dh

from . import patient_size
from .report import Gain, Report, Scores, panels

DETECTOR, RADII = "measurement.detector", "task.background.radii"
THRESHOLD, KVP = f"{DETECTOR}.threshold", "measurement.spectrum.kvp"
CTDI, MAX_MAS = 10.0, 600.0
# Diameters of water in mm. The designs see the first.
SIZES = np.array([300.0, 200.0, 250.0, 350.0, 400.0])
LOWEST = 20.0

Design = tuple[dh.Study, dict[str, Any]]


def start() -> dh.Study:
    """The scanner of the study of patient size, with its scatter stated."""
    iodine = dh.Gaussian((8.0, 8.0), material=dh.Material("iodine", 0.0005), displaces=False)
    changes = {"task.signal": iodine, RADII: (SIZES[0] / 2,) * 2, "measurement.scatter.ratio": 0.5}
    return patient_size.start().replace(changes | {"measurement.num_energies": 18})


def with_counter(study: dh.Study, bins: int) -> Design:
    """A cadmium telluride counter, whose lowest threshold stays above the dark noise."""
    thresholds = np.linspace(LOWEST, 68, bins + 1)[:-1]
    sensor = dh.Layer("cadmium telluride", 1.6)
    counter = dh.PhotonCounting(thresholds, resolution=8.0, charge_sharing=0.2, sensor=sensor)
    free = {THRESHOLD: (LOWEST, 68.0), KVP: patient_size.KVPS}
    return study.replace({DETECTOR: counter}), free


def with_two_voltages(study: dh.Study) -> Design:
    low, high = (study.measurement.replace({"spectrum.kvp": kvp}) for kvp in (80.0, 130.0))
    free = {
        "measurement.low.spectrum.kvp": (70.0, 100.0),
        "measurement.high.spectrum.kvp": (120.0, 140.0),
        "measurement.low.mas": (0.5 * float(high.mas), 8 * float(high.mas)),
    }
    return study.replace({"measurement": dh.DualEnergy(low, high)}), free


def by_size(study: dh.Study) -> Scores:
    """CTDIvol is the scanner's alone, so every size gets the same."""
    values = dh.mean_over(dh.snr_squared, {RADII: SIZES[:, None] / [2, 2]}).values(study)
    return Scores(*np.split(np.asarray(values), [1]))


def k_edge(study: dh.Study) -> tuple[dh.Study, dh.Optimum]:
    """Gadolinium against as much iodine as an ordinary image would confuse it with."""
    iodine = study.task.signal
    gadolinium = iodine.replace({"material": dh.Material("gadolinium", 0.001)})
    beam = study.measurement.spectrum.filtered("water", SIZES[0])
    contrasts = [
        dh.hounsfield_contrast(x, study.task.background, beam) for x in (gadolinium, iodine)
    ]
    twin = iodine.replace({"material.density": iodine.material.density * np.divide(*contrasts)})
    pair = with_counter(study, 2)[0].replace(
        {"task.signal": gadolinium, "task.alternative": twin, f"{THRESHOLD}[1]": 70.0}
    )
    free = {f"{THRESHOLD}[1]": (30.0, 100.0)}
    return pair, dh.optimize(pair, free, objective=dh.snr_squared, starts=3, progress=False)


def run(quick: bool = False) -> Report:
    held = dh.FixedDose(ctdi=CTDI, max_mas=MAX_MAS)
    usual = held(start())
    designs = {"integrating": (usual, {KVP: patient_size.KVPS})}
    designs |= {} if quick else {"dual energy": with_two_voltages(usual)}
    designs |= {f"{n} bins": with_counter(usual, n) for n in ([2] if quick else range(2, 6))}
    options = {"objective": dh.snr_squared, "constraints": [held], "progress": False}
    optima = {name: dh.optimize(*design, **options) for name, design in designs.items()}
    scores = {name: by_size(best.study) for name, best in optima.items()}
    gains = [
        Gain.of("the best kVp over 120 kVp, integrating", by_size(usual), scores["integrating"])
    ]
    gains += [
        Gain.of(f"{name} over the best integrating scan", scores["integrating"], found)
        for name, found in [*scores.items()][1:]
    ]
    values: dict[str, Any] = {
        f"{name}: {', '.join(best.parameters)}, total mAs": np.r_[
            *best.parameters.values(), best.study.measurement.exposure()
        ]
        for name, best in optima.items()
    }
    pair, optima["gadolinium against iodine"] = k_edge(usual)
    edge = optima["gadolinium against iodine"].study
    gains.append(Gain.of("gadolinium against iodine, over 70 keV", by_size(pair), by_size(edge)))
    values["thresholds for gadolinium against iodine"] = edge.get(THRESHOLD)

    figure, (sizes, counts, curve) = panels(3)
    order = np.argsort(SIZES)
    for name, found in scores.items():
        ratios = np.concatenate(found) / np.concatenate(scores["integrating"])
        sizes.plot(SIZES[order], ratios[order], ".-", label=name)
    sizes.set(xlabel="diameter of water (mm)", ylabel="SNR² ÷ the best integrating scan's")
    sizes.legend()
    dh.plot.channels(edge, ax=counts)
    free, thresholds = {f"{THRESHOLD}[1]": (30.0, 100.0)}, np.arange(30.0, 100, 2)
    function = dh.function_of(pair, free, objective=dh.snr_squared)
    curve.plot(thresholds, [function.value_and_grad(dict.fromkeys(free, x))[0] for x in thresholds])
    curve.plot(
        edge.get(THRESHOLD)[1], optima["gadolinium against iodine"].value, "k*", markersize=11
    )
    curve.set(xlabel="second threshold (keV)", ylabel="SNR², gadolinium against iodine")
    return Report(gains, optima, values, figure)

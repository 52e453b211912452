"""How do the cone-beam algorithms rank as the cone angle grows?"""

from typing import Any

import numpy as np
import xarray as xr

import diffho as dh

from .report import Gain, Report, Scores, panels

CUTOFF, BASELINE = "reconstruction.filter.cutoff", "full-scan FDK"
RADIUS, DISTANCE, BINS, PITCH, VIEWS = 458.0, 878.0, 192, 1.6, 48
# The cutoffs are chosen in the plane y = TRAINING_Y, and the map is of the plane y = MAP_Y.
TRAINING_Y, MAP_Y = 11.0, 3.3


def start() -> dh.Study:
    """A 2 mm lesion in a tall ellipsoid, on a coarse detector that reaches 20° from the plane."""
    detector = {"num_bins": BINS, "bin_size": PITCH, "num_rows": 400, "row_size": PITCH}
    return dh.Study(
        geometry=dh.ConeBeam(RADIUS, DISTANCE, VIEWS, subsamples=2, **detector),
        measurement=dh.QuantumNoise(photons=1e12),
        task=dh.Task(
            background=dh.Ellipsoid(radii=(70, 70, 170), attenuation=0.024),
            signal=dh.Gaussian(fwhm=2.0, attenuation=0.002),
            position=(20.0, 10.0, 60.0),
        ),
        reconstruction=dh.FDK(filter=dh.Hann(1.0)),
        roi=dh.ROI(size=5, pixel_size=1.0, offset=0.5),
    )


def algorithms() -> dict[str, dh.Study]:
    """All have the same views and photons. The short scan passes on the +x side."""
    study, fan = start(), 2 * np.arctan(BINS * PITCH / 2 / DISTANCE)
    short_scan = np.linspace(-fan / 2, np.pi + fan / 2, VIEWS)
    return {
        BASELINE: study,
        # FDK's default redundancy weights handle a short scan.
        "short-scan FDK": study.replace({"geometry.angles": short_scan}),
        "Hu's FDK": study.replace({"reconstruction": dh.HuFDK(filter=dh.Hann(1.0))}),
    }


def with_best_cutoff(
    study: dh.Study, cutoffs: list[float], places: dict[str, Any]
) -> tuple[dh.Study, xr.Dataset]:
    """The study whose cutoff has the highest mean SNR² in the training plane, and its map."""
    candidates = [study.replace({CUTOFF: cutoff}) for cutoff in cutoffs]
    maps = [dh.efficiency_map(one, progress=False, **places) for one in candidates]
    best = np.argmax([(one["snr"].sel(y=TRAINING_Y) ** 2).mean() for one in maps])
    return candidates[best], maps[best]


def attenuation_error(study: dh.Study, heights: np.ndarray) -> np.ndarray:
    """The relative error of the mean image on the axis, far from the lesion."""
    axis = dh.Grid(
        (len(heights), 1, 1), pixel_size=np.diff(heights)[0], center=(0, 0, heights.mean())
    )
    image = dh.mean_image(study.replace({"roi": axis}))
    return np.ravel(image) / study.task.background.attenuation - 1


def run(quick: bool = False) -> Report:
    heights = np.linspace(0, 120, 4 if quick else 7)
    places = {
        "x": np.linspace(-36, 36, 3 if quick else 5),
        "y": [TRAINING_Y, MAP_Y] + ([] if quick else [-14.0]),
        "z": heights,
    }
    cutoffs = [1.0] if quick else [0.4, 0.55, 0.7, 1.0]
    figure, (efficiency, ranking, error, plane) = panels(4)
    cone, scores, maps, values = np.degrees(np.arctan(heights / RADIUS)), {}, {}, {}
    values["cone angle (°)"] = cone
    for (name, study), style in zip(algorithms().items(), ("o-", "s-", "x--"), strict=True):
        study, whole = with_best_cutoff(study, cutoffs, places)
        found = maps[name] = whole.drop_sel(y=TRAINING_Y)
        training = whole["snr"].sel(y=TRAINING_Y)
        scores[name] = Scores(training.to_numpy() ** 2, found["snr"].to_numpy() ** 2)
        curves = {
            "efficiency": found["efficiency"].mean(("x", "y")).to_numpy(),
            "SNR² ratio": scores[name].held_out.mean((1, 2))
            / scores[BASELINE].held_out.mean((1, 2)),
            "attenuation error (%)": 100 * attenuation_error(study, heights),
        }
        for ax, (label, curve) in zip((efficiency, ranking, error), curves.items(), strict=True):
            ax.plot(cone, curve, style, label=name)
            ax.set(xlabel="cone angle (°)", ylabel=label)
            values[f"{name}: {label}"] = curve
        values[f"{name}: cutoff"] = study.get(CUTOFF)
    ranking.set(ylabel="SNR² ÷ the full scan's")
    error.legend()
    dh.plot.efficiency_map(maps["short-scan FDK"].sel(y=MAP_Y, drop=True), ax=plane)
    plane.set(title="short-scan FDK")
    gains = [
        Gain.of(f"{name} over {BASELINE}", scores[BASELINE], one)
        for name, one in scores.items()
        if name != BASELINE
    ]
    return Report(gains, {}, values, figure)

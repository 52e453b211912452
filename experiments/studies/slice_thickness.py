"""Which filter and slice thickness best show a small lesion in one cone-beam slice?"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, panels, positions_in_disc

CUTOFF, THICKNESS = "reconstruction.filter.cutoff", "roi.slice_thickness"
FREE = {CUTOFF: (0.2, 2.0), THICKNESS: (0.4, 7.0)}
PIXEL, PITCH = 1.3, 1.6


def start() -> dh.Study:
    """The cone-beam preset with 24 coarse views, and a 2.4 mm lesion in one 6×6 slice."""
    detector = {"num_bins": 192, "bin_size": PITCH, "num_rows": 192, "row_size": PITCH}
    return dh.presets.breast_cone_beam().replace(
        {
            "geometry": dh.ConeBeam(458, 878, 24, subsamples=2, **detector),
            "task.signal": dh.Gaussian(fwhm=2.4, attenuation=0.0005),
            "roi": dh.ROI(size=(6, 6, 1), pixel_size=PIXEL, slice_thickness=PIXEL),
        }
    )


def placements(places: int, seed: int) -> dict[str, np.ndarray]:
    """Random places in the breast, and four offsets that are spread over a voxel on each axis."""
    rng = np.random.default_rng(seed)
    positions = np.c_[positions_in_disc((0, 0), 35, places, seed), rng.uniform(-30, 20, places)]
    quarters = rng.permuted(np.tile(np.arange(4), (3, 1)), axis=1).T
    return {"task.position": positions, "roi.offset": (quarters + rng.random((4, 3))) / 4}


def objective() -> Any:
    """The mean SNR² over two places in the breast and four within a voxel."""
    return dh.mean_over(dh.snr_squared, placements(2, seed=0))


def scorer(study: dh.Study, places: int) -> Callable[[dict[str, Any]], Scores]:
    """Scores as a function of the free parameters, compiled once for all their bounds."""
    seen, unseen = placements(2, seed=0), placements(places, seed=1)
    ensemble = dh.mean_over(dh.snr_squared, {p: np.r_[seen[p], unseen[p]] for p in seen})
    # Under a trace the study keeps its own windows, so it starts from the thickest slice.
    widest = study.replace({THICKNESS: FREE[THICKNESS][1]})
    values = jax.jit(lambda parameters: ensemble.values(widest.replace(parameters)))

    def scores(parameters: dict[str, Any]) -> Scores:
        grid = np.asarray(values({path: np.float64(x) for path, x in parameters.items()}))
        return Scores(grid[:2, :4], grid[2:, 4:])

    return scores


def run(quick: bool = False) -> Report:
    study = start()
    best = dh.optimize(study, FREE, objective=objective(), progress=False)
    regions = {"one slice": (6, 6, 1)} | ({} if quick else {"seven slices": (6, 6, 7)})

    figure, axes = panels(2)
    gains, unit = [], None
    for name, size in regions.items():
        scores = scorer(study.replace({"roi.size": size}), 2 if quick else 6)
        baseline = scores({path: study.get(path) for path in FREE})
        unit = unit or baseline.held_out.mean()
        gains.append(Gain.of(f"both over the start, {name}", baseline, scores(best.parameters)))
        for ax, (path, bounds) in zip(axes, FREE.items(), strict=True):
            grid = np.linspace(*bounds, 6 if quick else 10)
            curve = [scores(best.parameters | {path: x}).held_out.mean() / unit for x in grid]
            ax.plot(grid, curve, ".-", label=name)
    labels = ("Hann cutoff (Nyquist)", "slice thickness (mm)")
    for ax, path, label in zip(axes, FREE, labels, strict=True):
        ax.axvline(best.parameters[path], color="0.5", linestyle="--", label="optimum, one slice")
        ax.set(xlabel=label, ylabel="held-out SNR² ÷ the start's")
    axes[1].legend()
    values = {"cutoff": best.parameters[CUTOFF], "thickness (mm)": best.parameters[THICKNESS]}
    return Report(gains, {"both": best}, values, figure)

"""Does a free-form filter beat the best Hann window?"""

import itertools
from typing import Any

import numpy as np

import diffho as dh

from .report import Gain, Report, Scores, panels, positions_in_disc

FILTER, KNOTS = "reconstruction.filter", 32
FREE = {f"{FILTER}.values": (0.0, 2.0)}
OFFSETS = np.array(list(itertools.product(np.arange(4) / 4, repeat=2)))


def spline(window: Any) -> dh.SplineFilter:
    return dh.SplineFilter.from_filter(window, num_knots=KNOTS)


def start() -> dh.Study:
    """The microcalcification, with a spline that follows the preset's Hann window."""
    study = dh.presets.microcalcification()
    return study.replace({FILTER: spline(study.reconstruction.filter)})


def objective() -> Any:
    """The mean efficiency over a 4×4 grid of sub-pixel offsets."""
    return dh.mean_over(dh.efficiency, {"roi.offset": OFFSETS})


def scores(study: dh.Study, places: int) -> tuple[Scores, Scores]:
    """SNR² with new offsets at the training position, and with those at new places."""
    unseen = OFFSETS + np.random.default_rng(1).random(OFFSETS.shape) / 4
    axes = {
        "task.position": np.r_[[study.task.position], positions_in_disc((0, 0), 55, places, 1)],
        "roi.offset": np.r_[OFFSETS, unseen],
    }
    seen, new = np.split(np.asarray(dh.mean_over(dh.snr_squared, axes).values(study)), 2, axis=1)
    return Scores(seen[0], new[0]), Scores(seen[0], new[1:].mean(axis=1))


def efficiency_by_roi(filters: dict[str, dh.SplineFilter], sizes: list[int]) -> dict[str, Any]:
    """Each filter's efficiency at each ROI size.

    With 16 views and pixels as fine as the bins, a 32×32 ROI has more pixels than rays reach it.
    """
    study = start().replace({"geometry.num_views": 16, "roi.pixel_size": 0.2, "roi.offset": 0.25})
    values = np.stack([window.values for window in filters.values()])
    axes = {f"{FILTER}.values": values, "roi.size": sizes}
    table = dh.sweep(study, axes, progress=False)["efficiency"]
    return dict(zip(filters, table.to_numpy(), strict=True))


def run(quick: bool = False) -> Report:
    options: dict[str, Any] = {"objective": objective(), "progress": False}
    cutoff = {f"{FILTER}.cutoff": (0.3, 2.0)}
    hann = dh.optimize(dh.presets.microcalcification(), cutoff, starts=1 if quick else 3, **options)
    free = dh.optimize(start(), FREE, max_steps=15 if quick else 500, **options)

    names, places = ("new sub-pixel offsets", "new places in the breast"), 4 if quick else 24
    compared = zip(names, scores(hann.study, places), scores(free.study, places), strict=True)
    gains = [Gain.of(f"spline over best Hann, {name}", *pair) for name, *pair in compared]

    filters = {
        "best Hann": spline(hann.study.get(FILTER)),
        "best spline": free.study.get(FILTER),
        "ramp": spline(dh.Ramp()),
        "Gaussian 1.0": spline(dh.GaussianFilter(1.0)),
        "Gaussian 0.7": spline(dh.GaussianFilter(0.7)),
        "Hann 0.5": spline(dh.Hann(0.5)),
    }
    sizes = [32] if quick else [6, 14, 32]
    efficiencies = efficiency_by_roi(filters, sizes)

    figure, (windows, climb, blind) = panels(3)
    dh.plot.filters(filters, ax=windows)
    dh.plot.history(free, ax=climb, color="C1")
    climb.axhline(hann.value, linestyle="--", label="best Hann")
    climb.set(ylabel="mean efficiency of the spline")
    climb.legend()
    for values in efficiencies.values():
        blind.plot(sizes, values, "o-")
    blind.set(xlabel="ROI side (pixels)", ylabel="efficiency, 16 views", xticks=sizes, ylim=(0, 1))
    values = {
        "best Hann's cutoff": hann.study.reconstruction.filter.cutoff,
        "mean efficiency of the best Hann and spline": [hann.value, free.value],
        "ROI sides": sizes,
    } | {f"efficiency by ROI side, {name}": row for name, row in efficiencies.items()}
    return Report(gains, {"Hann": hann, "spline": free}, values, figure)

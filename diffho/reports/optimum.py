"""The sections about an optimum: what the search changed, and what that gains elsewhere."""

import functools
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

import diffho as dh

from .._core import paths
from .._core.arrays import per_axis
from .._core.fields import Quantity
from .._core.parts import describe
from ..design import Optimum, mean_over
from ..geometry import Grid
from ..study import Study, snr_squared
from .page import Block, Section, Table, picture
from .study import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Positions = Float[np.ndarray, "position axis"]

NEW_POSITIONS, MOST_SEEN, MOST_GIVEN = 12, 24, 10_000
# New positions lie within this many mm of one that was seen, in the plane, and a voxel along z.
REACH = 10.0
# One that leaves the tissue or the field of view is moved halfway back, at most this many times.
RETREATS = 12
# Longer lists of parameters are plotted too.
LONGEST_LIST = 4


def before(optimum: Optimum) -> Study:
    first_run = (optimum.runs or (optimum,))[0]
    start = optimum.start or {path: trials[0] for path, trials in first_run.trials.items()}
    return optimum.study.replace(start)


def _search(optimum: Optimum, start: Study) -> Section:
    from ..plot.style import with_unit

    def curves(path: str, ax: "Axes") -> None:
        for name, study in {"before": start, "after": optimum.study}.items():
            ax.plot(np.ravel(study.get(path)), ".-", label=name)
        ax.set(xlabel="index", ylabel=with_unit(path.split(".")[-1], paths.unit_at(start, path)))
        ax.legend()

    blocks: list[Block] = [
        f"The search {'was ' * (optimum.status == 'interrupted')}{optimum.status} after "
        f"{optimum.evaluations:,} evaluations, with an objective of {optimum.value:.6g}."
        + " This design may not be the best one." * (not optimum.converged)
        + " The tube's limit on mAs held it back." * optimum.tube_limited
    ]
    if optimum.start is None:
        blocks.append(
            "This file does not hold its start. The design before is the first that was tried, "
            "with the optimum's exposure, so the two doses may differ."
        )
    rows = [
        [
            path,
            describe(start.get(path)),
            describe(optimum.study.get(path)) + " (on a bound)" * (path in optimum.at_bounds),
            paths.unit_at(start, path),
        ]
        for path in optimum.start or optimum.parameters
    ]
    blocks.append(Table(["path", "before", "after", "unit"], rows))
    blocks.append(picture("The search's progress.", lambda ax: dh.plot.history(optimum, ax=ax)))
    for path, value in optimum.parameters.items():
        if np.size(value) > LONGEST_LIST:
            blocks.append(picture(f"{path}, before and after.", functools.partial(curves, path)))
    return Section("The design", blocks)


def _is_alike(study: Study, position: np.ndarray, seen: np.ndarray) -> bool:
    """Whether the signal can lie at `position`, in the same shapes as at `seen`."""
    try:
        study.replace({"task.position": position})
    except ValueError:
        return False
    points = tuple(np.array([per_axis(x, 3, 0.0) for x in (position, seen)]).T)
    insides = (shape.contains(points) for shape in study.task.background.shapes())
    return all(np.all(inside) or not np.any(inside) for inside in insides)


def new_positions(designs: list[Study], seen: Positions) -> Positions:
    """Random ones near those seen, which are the same for every report."""
    grid, rng = jax.device_get(designs[0].grid), np.random.default_rng(0)
    steps = np.array(per_axis(grid.pixel_size, grid.ndim))
    reach = np.r_[REACH, REACH, steps[2:]]
    if isinstance(designs[0].roi, Grid):
        # Pixels that are fixed in the scanner do not follow the signal.
        reach = np.minimum(reach, steps * grid.shape[::-1] / 4)
    found = []
    for center in seen[rng.integers(len(seen), size=NEW_POSITIONS)]:
        radius, angle = np.sqrt(rng.random()), 2 * np.pi * rng.random()
        direction = [radius * np.cos(angle), radius * np.sin(angle), rng.uniform(-1, 1)]
        tried = (center + reach * direction[: grid.ndim] / 2**k for k in range(RETREATS))
        found += [next((x for x in tried if all(_is_alike(s, x, center) for s in designs)), None)]
    return np.array([x for x in found if x is not None]).reshape(-1, grid.ndim)


def _gains(designs: list[Study], seen: Positions, new: Positions) -> list[Block]:
    everywhere = mean_over(snr_squared, {"task.position": np.concatenate([seen, new])})
    old, best = values = np.array([everywhere.values(study) for study in designs])
    if np.isnan(values).any():
        raise ValueError("at some positions the observer's solve did not converge.")
    sets = {"seen by the search": slice(len(seen)), "not seen": slice(len(seen), None)}
    rows = [
        [
            name,
            f"{old[part].mean():.4g}",
            f"{best[part].mean():.4g}",
            f"{best[part].mean() / old[part].mean() - 1:+.2%}",
            f"{(best[part] > old[part]).sum()} of {len(old[part])}",
        ]
        for name, part in sets.items()
    ]
    each = [
        [describe(x), f"{a:.4g}", f"{b:.4g}", f"{b / a - 1:+.2%}"]
        for x, a, b in zip(new, old[len(seen) :], best[len(seen) :], strict=True)
    ]
    return [
        "A search can exploit the exact places at which it is shown the signal. Trust the gain "
        "at the others. Everything but the position is as in the study.",
        Table(["positions", "mean SNR² before", "after", "gain", "improved"], rows),
        Table(["position (mm)", "SNR² before", "after", "gain"], each, "Each position not seen"),
    ]


def sections(optimum: Optimum, start: Study, positions: ArrayLike | None) -> list[Section]:
    designs, ndim = [start, optimum.study], start.geometry.ndim
    seen = np.array([start.task.position]) if optimum.positions is None else optimum.positions
    seen = seen[np.unique(np.linspace(0, len(seen) - 1, MOST_SEEN).round().astype(int))]
    if positions is None:
        new = new_positions(designs, seen)
    else:
        new = np.asarray(Quantity("mm", "any", ((None, None),)).convert(positions, "positions"))
        if new.shape[1] != ndim or len(new) > MOST_GIVEN:
            raise ValueError(
                f"positions must be up to {MOST_GIVEN:,} rows of {ndim} numbers; got {new.shape}."
            )
    try:
        gains = _gains(designs, seen, new) if len(new) else ["The signal has no room to move."]
    except ValueError as error:
        if positions is not None:
            raise
        gains = [f"Not shown: {error}"]
    comparison = figures({"before": start, "after": optimum.study}, optimum.phantom)
    return [_search(optimum, start), comparison, Section("Gain at new positions", gains)]

"""The scanner: seen along its axis, or in 3-D if its orbit leaves the plane."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from ..geometry import AbstractGeometry, Grid, Views
from ..study import Study
from .style import axes_or_new

Points = Float[np.ndarray, "point 3"]

# Points along a row of the detector, which may be an arc.
ROW_POINTS = 65
# A parallel beam's sources and detector are drawn this many detector lengths from the origin.
PARALLEL_DISTANCE = 0.75
# Up to this many sources in 3-D are marked on their path.
MOST_DOTS = 400


def geometry(shown: Study | AbstractGeometry, *, ax: Axes | None = None) -> Axes:
    """The source positions and the first view's beam; for a study, its background and signal too.

    An orbit that leaves the plane is drawn in 3-D. So is any other on an `ax` with
    `projection="3d"`, and a plain `ax` shows any orbit along z.
    """
    scanner = jax.device_get(shown.geometry if isinstance(shown, Study) else shown)
    views, study = scanner.views(), shown if isinstance(shown, Study) else None
    if ax is None and any(scanner.leaves_circle().values()) and scanner.ndim == 3:
        import matplotlib.pyplot as plt

        ax = plt.subplots(subplot_kw={"projection": "3d"}, layout="constrained")[1]
    ax = axes_or_new(ax)
    (_in_space if ax.name == "3d" else _in_plane)(ax, views, study)
    ax.legend(loc="upper left", bbox_to_anchor=(0 if ax.name == "3d" else 1, 1))
    return ax


def _sources(views: Views) -> Points:
    sources = np.asarray(views.source)
    if views.source_weight.any():
        return sources
    distance = PARALLEL_DISTANCE * views.num_bins * np.linalg.norm(views.bin_step[0])
    return distance * sources / np.linalg.norm(sources, axis=1, keepdims=True)


def _first_beam(views: Views, row: float) -> tuple[Points, Points]:
    """Where the first view's rays start and end, along a line `row` rows from the middle."""
    source, center = _sources(views)[0], np.asarray(views.detector_center[0])
    bins = np.linspace(-0.5, 0.5, ROW_POINTS)[:, None] * views.num_bins
    along, up = bins * views.bin_step[0], row * views.row_step[0]
    if not views.source_weight.any():
        middle = center - source * np.dot(center, source) / np.dot(source, source)
        return middle + along + up + source, middle + along + up - source
    if views.is_arc:
        radial = (center - source) * (1, 1, 0)
        angles = bins * np.linalg.norm(views.bin_step[0]) / np.linalg.norm(radial)
        along = along * np.sinc(angles / np.pi) + radial * (np.cos(angles) - 1)
    return np.broadcast_to(source, along.shape), center + along + up


def _outlines(study: Study, z: float) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, list]]:
    """`contour`'s arguments for each shape of the background that the height z cuts."""
    shapes = study.task.background.shapes()
    reach = max(np.hypot(*shape.center[:2]) + shape.reach()[0] for shape in shapes)
    x, y = Grid(shape=(256, 256), pixel_size=reach / 120).coordinates()
    profiles = (np.broadcast_to(shape.profile((x, y, z)), (256, 256)) for shape in shapes)
    axes = np.asarray(x), np.asarray(y[:, 0])
    return [(*axes, one, [(one.min() + one.max()) / 2]) for one in profiles if np.ptp(one)]


def _signal(study: Study) -> Float[np.ndarray, "3"]:
    return np.r_[np.asarray(study.task.position), 0.0][:3]


def _in_plane(ax: Axes, views: Views, study: Study | None) -> None:
    starts, ends = (points[:, :2] for points in _first_beam(views, 0.0))
    ax.fill(*np.vstack([starts[[-1, 0]], ends]).T, color="gold", alpha=0.25, label="first view")
    ax.plot(*ends.T, color="black", linewidth=2.5, label="detector")
    ax.plot(*_sources(views)[:, :2].T, ".", color="C0", label="sources")
    if study is not None:
        for outline in _outlines(study, _signal(study)[2]):
            ax.contour(*outline, colors="0.35")
        ax.plot(*_signal(study)[:2], "+", color="C3", label="signal")
    ax.set(xlabel="x (mm)", ylabel="y (mm)", aspect="equal")


def _in_space(ax: Any, views: Views, study: Study | None) -> None:
    lower, upper = (_first_beam(views, side * views.num_rows / 2) for side in (-1, 1))
    corners = np.concatenate([np.array(edge)[:, [0, -1]] for edge in (lower, upper)], axis=1)
    for number, ray in enumerate(corners.swapaxes(0, 1)):
        ax.plot(*ray.T, color="goldenrod", linewidth=0.8, label=None if number else "first view")
    rim = np.vstack([lower[1], upper[1][::-1], lower[1][:1]])
    ax.plot(*rim.T, color="black", linewidth=1.5, label="detector")
    ax.plot(
        *_sources(views).T,
        ".-" if len(views) <= MOST_DOTS else "-",
        color="C0",
        linewidth=0.6,
        label="sources",
    )
    if study is not None:
        signal = _signal(study)
        for outline in _outlines(study, signal[2]):
            ax.contour(*outline, offset=signal[2], colors="0.35")
        ax.plot(*signal, "+", color="C3", label="signal")
    # One scale serves all three axes, unless that would flatten a helix into a ring.
    points = np.vstack([_sources(views), rim, corners[0], np.zeros(3)])
    middle, spans = (points.min(axis=0) + points.max(axis=0)) / 2, 1.05 * np.ptp(points, axis=0)
    spans = np.maximum(spans, 0.02 * spans.max())
    limits = zip(("xlim", "ylim", "zlim"), middle - spans / 2, middle + spans / 2, strict=True)
    ax.set(**{name: (low, high) for name, low, high in limits})
    ax.set(xlabel="x (mm)", ylabel="y (mm)", zlabel="z (mm)")
    ax.set_box_aspect(np.maximum(spans, 0.4 * spans.max()), zoom=0.9)
    ax.locator_params(nbins=5)

"""Pictures of the ROI and the clutter. Of a volume they show the slice nearest the signal."""

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from .._core.arrays import per_axis
from ..geometry import Grid
from ..phantoms import Voxels
from ..study import (
    ROICovariance,
    Study,
    difference_image,
    evaluate,
    mean_image,
    sample_clutter,
    sample_images,
)
from ..study.checks import require_one_image
from ..study.hounsfield import shown_units
from .style import add_colorbar, axes_or_new

NOISY_SAMPLES = 4
# Half the side of a sample image, over the distance between neighbours.
TILE = 0.48


def _signal_pixel(study: Study, grid: Grid) -> tuple[int, ...]:
    axes = zip(grid.axes(), study.task.position, strict=True)
    return tuple(int(np.argmin(abs(np.asarray(axis - at)))) for axis, at in axes)[::-1]


def across(grid: Grid) -> int:
    """The axis, counted from x, across which a volume is cut: z, unless x or y has one pixel."""
    thin = [axis for axis, size in enumerate(grid.shape[::-1]) if size == 1]
    return thin[-1] if thin and grid.ndim == 3 else 2


def _plane(images: ArrayLike, study: Study, grid: Grid) -> np.ndarray:
    """Of images on `grid`, the slice that is shown."""
    if grid.ndim == 2:
        return np.asarray(images)
    axis = -1 - across(grid)
    return np.take(np.asarray(images), _signal_pixel(study, grid)[axis], axis)


def _show(
    image: ArrayLike, study: Study, label: str, ax: Axes | None, grid: Grid | None = None
) -> Axes:
    if grid is None:
        require_one_image(study, "This plot")
    if grid is None and (output := study.reconstruction.output) is not None:
        label = label.replace("1/mm²", f"({output.unit})²").replace("1/mm", output.unit)
    ax, grid = axes_or_new(ax), jax.device_get(study.grid if grid is None else grid)
    plane, cut = _plane(image, study, grid), across(grid)
    axes, steps = grid.axes(), per_axis(grid.pixel_size, grid.ndim)
    shown = [axis for axis in range(3) if axis != cut]
    left, right, bottom, top = [
        edge for a in shown for edge in (axes[a][0] - steps[a] / 2, axes[a][-1] + steps[a] / 2)
    ]
    limit = abs(plane).max()
    picture = ax.imshow(plane, "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
    picture.set_extent((left, right, bottom, top))
    add_colorbar(picture, ax, label)
    if grid.ndim == 3:
        level = axes[cut][_signal_pixel(study, grid)[-1 - cut]]
        ax.set_title(f"{'xyz'[cut]} = {level:.4g} mm", fontsize="medium")
    ax.set(xlabel=f"{'xyz'[shown[0]]} (mm)", ylabel=f"{'xyz'[shown[1]]} (mm)")
    return ax


def signal(study: Study, *, ax: Axes | None = None) -> Axes:
    """The difference of the two classes' mean images."""
    return _show(difference_image(study), study, "mean difference (1/mm)", ax)


def template(study: Study, *, ax: Axes | None = None) -> Axes:
    """The observer's template, scaled to a peak of 1."""
    weights = np.asarray(evaluate(study).template)
    return _show(weights / abs(weights).max(), study, "template (peak 1)", ax)


def covariance(study: Study, *, ax: Axes | None = None) -> Axes:
    """Each pixel's covariance with the pixel nearest the signal."""
    require_one_image(study, "This plot")
    impulse = np.zeros(study.grid.shape)
    impulse[_signal_pixel(study, study.grid)] = 1
    return _show(ROICovariance(study)(impulse), study, "covariance (1/mm²)", ax)


def samples(study: Study, key: PRNGKeyArray | None = None, *, ax: Axes | None = None) -> Axes:
    """Noisy images with the signal and without it, after the noise-free ones, on one grey scale.

    With several energy channels there is a pair of rows for each, less the channel's mean.
    """
    ax, grid = axes_or_new(ax), jax.device_get(study.grid)
    noisy = sample_images(study, jax.random.key(0) if key is None else key, NOISY_SAMPLES)
    means = [[mean_image(study, present=present)] for present in (True, False)]
    scale, offset, unit = shown_units(study)
    tiles = _plane(scale * np.concatenate([means, noisy], axis=1) + offset, study, grid)
    rows = ["signal", "none" if study.task.alternative is None else "alternative"]
    if study.image_shape != study.grid_shape:
        tiles = np.concatenate(np.moveaxis(tiles - tiles.mean((0, 1, 3, 4), keepdims=True), 2, 0))
        rows = [f"channel {k + 1}, {row}" for k in range(len(tiles) // 2) for row in rows]
    steps = np.delete(np.r_[per_axis(grid.pixel_size, grid.ndim), 0.0][:3], across(grid))
    width, height = steps * tiles.shape[:1:-1]
    limits = Normalize(*np.percentile(tiles, [0.1, 99.9]))
    for row, column in np.ndindex(tiles.shape[:2]):
        extent = (column - TILE, column + TILE, row + TILE, row - TILE)
        picture = ax.imshow(tiles[row, column], "gray", limits, origin="lower", extent=extent)
    add_colorbar(picture, ax, unit)
    ax.set_xticks(range(tiles.shape[1]), ["no noise", *map(str, range(1, NOISY_SAMPLES + 1))])
    ax.set_yticks(range(len(rows)), rows)
    ax.set(xlim=(-0.5, tiles.shape[1] - 0.5), ylim=(len(rows) - 0.5, -0.5), aspect=height / width)
    ax.set(xlabel=f"each image is {width:.3g} × {height:.3g} mm", frame_on=False)
    ax.tick_params(length=0)
    return ax


def clutter(study: Study, key: PRNGKeyArray | None = None, *, ax: Axes | None = None) -> Axes:
    """One realisation of the task's clutter, over the whole body."""
    field = sample_clutter(study, jax.random.key(0) if key is None else key).shapes()[0]
    assert isinstance(field, Voxels)
    grid = Grid(shape=field.values.shape, pixel_size=field.pixel_size, center=field.center)
    label = "clutter (1/mm)" if field.material is None else f"share of {field.material.name} added"
    return _show(field.values, study, label, ax, grid)

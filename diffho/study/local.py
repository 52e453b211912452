"""How far the signal spreads in the image, and the ROI that holds it."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from .._core.arrays import per_axis
from .._core.fields import Count
from ..geometry import ROI
from .checks import require_one_image
from .images import difference_image
from .study import Study

if TYPE_CHECKING:
    import xarray as xr


def _sized(study: Study, size: int) -> Study:
    """`study` with an ROI of `size` pixels in the plane, and as many slices as before."""
    if not isinstance(study.roi, ROI):
        raise ValueError("The ROI rule needs study.roi to be an ROI, which follows the signal.")
    slices = study.grid.shape[:-2]
    return study.replace({"roi.size": (size, size, *slices) if slices else size})


def radial_signal_energy(study: Study, *, max_size: int = 40) -> "xr.DataArray":
    """The integral of the squared difference image over rings one pixel wide round the signal.

    This is Eq. 6 of Sanchez, Sidky and Pan (2014), at radii of 1 to `max_size`/2 pixels.
    """
    import xarray as xr

    require_one_image(study, "The ROI rule")
    rings = Count(4, 4096, per_axis=False).convert(max_size, "max_size") // 2
    wide = _sized(study, 2 * rings + 4)
    image = np.asarray(difference_image(wide))
    grid, position = jax.device_get((wide.roi, wide.task.position))
    grid = grid.grid(position)
    x, y = (axis - at for axis, at in zip(grid.coordinates()[:2], position, strict=False))
    pitch = max(per_axis(grid.pixel_size, 2))
    ring = np.rint(np.hypot(x, y) / pitch).astype(int).ravel()
    squares = (image**2).reshape(-1, len(ring)).mean(axis=0)
    means = np.bincount(ring, squares)[1 : rings + 1] / np.bincount(ring)[1 : rings + 1]
    radii = pitch * np.arange(1, rings + 1)
    coordinates = [("radius", radii, {"units": "mm"})]
    return xr.DataArray(means * 2 * np.pi * radii * pitch, coordinates, name="signal_energy")


def with_roi_rule(study: Study, *, max_size: int = 40) -> Study:
    """`study` with the ROI, of 4 to `max_size` pixels a side, that ends where the signal's
    `radial_signal_energy` is least: beyond its blur, and short of its streaks."""
    energy = radial_signal_energy(study, max_size=max_size).to_numpy()
    return _sized(study, 2 * (2 + int(np.argmin(energy[1:]))))

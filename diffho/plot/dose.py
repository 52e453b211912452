"""Where the dose goes."""

import xarray as xr
from matplotlib.axes import Axes

from ..study import Study, dose_map
from .style import add_colorbar, axes_or_new


def dose(source: Study | xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """A study's `dose_map`, or one that you made. Of a volume it shows the slice with the most."""
    values = source if isinstance(source, xr.DataArray) else dose_map(source)
    ax = axes_or_new(ax)
    if values.ndim == 3:
        values = values.sel(z=values.sum(("y", "x")).idxmax())
        ax.set_title(f"z = {float(values.z):.4g} mm", fontsize="medium")
    picture = ax.pcolormesh(values.x, values.y, values, cmap="inferno", vmin=0)
    add_colorbar(picture, ax, "dose (mGy)")
    ax.set(xlabel="x (mm)", ylabel="y (mm)", aspect="equal")
    return ax

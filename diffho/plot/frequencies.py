"""Noise power and resolution against spatial frequency, in the plane that the pictures show."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..estimation.spectrum import NoisePowerSpectrum, Profile
from ..study import Study, noise_power_spectrum, task_transfer_function
from ..study.hounsfield import shown_units
from .images import across
from .style import axes_or_new


def _rings(values: xr.DataArray, study: Study) -> tuple[Profile, Profile]:
    plane = values.sel({f"f{'xyz'[across(study.grid)]}": 0}) if values.ndim == 3 else values
    frequencies = tuple(plane[name].to_numpy() for name in plane.dims[::-1])
    return NoisePowerSpectrum(plane.to_numpy(), frequencies, np.nan, 0).radial()


def noise_power(study: Study, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The ROI's `noise_power_spectrum`, with any clutter, averaged over directions."""
    frequencies, power = _rings(noise_power_spectrum(study), study)
    ax, (scale, _, unit) = axes_or_new(ax), shown_units(study)
    style.setdefault("marker", ".")
    ax.plot(frequencies, scale**2 * power, **style)
    squared = f"({unit})²" if "/" in unit else f"{unit}²"
    ax.set(
        xlabel="frequency (1/mm)",
        ylabel=f"noise power ({squared} mm{'²³'[study.geometry.ndim - 2]})",
    )
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    return ax


def transfer(study: Study, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The `task_transfer_function` at the signal, averaged over directions."""
    if across(study.grid) == 2:
        curve = task_transfer_function(study, radial=True)
        frequencies, values = curve["frequency"].to_numpy(), curve.to_numpy()
    else:
        frequencies, values = _rings(task_transfer_function(study), study)
    ax = axes_or_new(ax)
    ax.plot(frequencies, values, **style)
    ax.set(xlabel="frequency (1/mm)", ylabel="task transfer")
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    return ax

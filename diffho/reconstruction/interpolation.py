"""Where pixels read a view's data, with linear interpolation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..geometry import Grid, Patch

# Zeros before and after each axis of the data, so that a ray that misses reads nothing.
PADDING = (1, 2)


def split(place: Array, size: int) -> tuple[Array, Array]:
    """The padded index at or below a fractional one, and the fraction above it."""
    place = jnp.minimum(jnp.maximum(place + PADDING[0], 0), size + PADDING[0])
    index = place.astype(np.int32)
    return index, place - index.astype(place.dtype)


class Columns(NamedTuple):
    """How each upright column of pixels reads a padded patch, in each view.

    Its value is left·data[bin] + right·data[bin + 1], at row level_row + z·rows_per_mm.
    """

    bin: Int[Array, "view column"]
    left: Float[Array, "view column"]
    right: Float[Array, "view column"]
    level_row: Float[Array, "view column"]
    rows_per_mm: Float[Array, "view column"]

    @staticmethod
    def of(
        window: Patch,
        x: Float[Array, " column"],
        y: Float[Array, " column"],
        mirrored: tuple[Array, Array] | None,
    ) -> "Columns":
        """A window that hangs over the detector is read `mirrored` bins past each end."""
        place, level_row, rows_per_mm = window.views.upright.shadow(x, y)
        view = window.views.upright.expanded(1)
        first_row, first_bin = window.first_row[:, None], window.first_bin[:, None]
        # SID·SDD/distance², from the quotient that is already there.
        weight = view.magnification * view.row_spacing**2 * rows_per_mm**2
        index, fraction = split(place - first_bin, window.shape[1])
        left, right = weight * (1 - fraction), weight * fraction
        if mirrored is not None:

            def is_read(bin: Array) -> Array:
                inside = jnp.minimum(
                    bin + mirrored[0] + 1, window.views.num_bins + mirrored[1] - bin
                )
                return jnp.clip(inside, 0, 1)

            bin = (index + first_bin - PADDING[0]).astype(place.dtype)
            left, right = left * is_read(bin), right * is_read(bin + 1)
        return Columns(index, left, right, level_row - first_row, rows_per_mm)


def for_reading(rows: Float[Array, "... row"], grid: Grid) -> Float[Array, "... padded"]:
    """What `read_rows` reads: the padded rows, or for thick slices their running sums."""
    padded = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [PADDING])
    return padded if grid.slice_thickness is None else jnp.cumsum(padded, axis=-1)


def read_rows(
    read: Callable[[Array], Array], rows: int, columns: Columns, grid: Grid
) -> Float[Array, "view column z"]:
    """Each slice's value, given `read(index)` into the result of `for_reading`."""
    z, middle, per_mm = (
        grid.axes()[2],
        columns.level_row[..., None],
        columns.rows_per_mm[..., None],
    )
    if grid.slice_thickness is None:
        index, fraction = split(middle + per_mm * z, rows)
        return (1 - fraction) * read(index) + fraction * read(index + 1)
    return slab_mean(read, rows, middle + per_mm * z, per_mm * grid.slice_thickness / 2)


def slab_mean(read: Callable[[Array], Array], rows: int, middle: Array, half: Array) -> Array:
    """The mean over `half` rows each side of `middle`, given `read(index)` into running sums."""

    def integral(place: Array) -> Array:
        """Of the linear interpolant, up to `place`."""
        index, fraction = split(place, rows)
        before, at, after = read(jnp.maximum(index - 1, 0)), read(index), read(index + 1)
        return at - (at - before) * (1 - fraction) ** 2 / 2 + (after - at) * fraction**2 / 2

    return (integral(middle + half) - integral(middle - half)) / (2 * half)

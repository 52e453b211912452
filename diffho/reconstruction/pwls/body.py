"""The part of the background that a field must cover. It runs on the host and under a trace."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ..._core.arrays import Real, namespace
from ...geometry import Patch, Views
from ...phantoms import AbstractPhantom


class Box(NamedTuple):
    """Two corners as (x, y[, z]), in mm."""

    low: Float[Array, " axis"]
    high: Float[Array, " axis"]


def _heights_crossed(
    views: Views, rows: tuple[int, int], box: Box, radius: Real
) -> tuple[Real, Real]:
    """The lowest and highest z of the rays to a range of rows, inside the box and cylinder."""
    xp, zero = namespace(views, box), 0 * views.index
    rays = Patch(views, zero + rows[0], zero, (rows[1] - rows[0], views.num_bins)).rays()
    middle, half = (box.high + box.low) / 2, (box.high - box.low) / 2
    x, y = (rays.origin[axis] - middle[axis] for axis in range(2))
    dx, dy = (xp.where(abs(d) < 1e-12, 1e-12, d) for d in rays.direction[:2])
    nearest = -(x * dx + y * dy) / (dx**2 + dy**2)
    missed_by = (x + nearest * dx) ** 2 + (y + nearest * dy) ** 2
    chord = xp.sqrt(xp.maximum(radius**2 - missed_by, 0) / (dx**2 + dy**2))
    enters, leaves = nearest - chord, nearest + chord
    for start, step, side in ((x, dx, half[0]), (y, dy, half[1])):
        enters = xp.maximum(enters, -start / step - side / abs(step))
        leaves = xp.minimum(leaves, -start / step + side / abs(step))
    first, last = (rays.origin[2] + t * rays.direction[2] for t in (enters, leaves))
    return (
        xp.where(enters < leaves, xp.minimum(first, last), math.inf).min(),
        xp.where(enters < leaves, xp.maximum(first, last), -math.inf).max(),
    )


def body_box(background: AbstractPhantom, views: Views, ndim: int) -> Box:
    """The box round the background, which along z ends where the rays do."""
    xp = namespace(background, views)
    extents = zip(*(shape.extent() for shape in background.shapes()), strict=True)
    middles, halves, radii = (xp.stack(values) for values in extents)
    low, high = (middles - halves).min(axis=0), (middles + halves).max(axis=0)
    if ndim == 2:
        return Box(low[:2], high[:2])
    radius = (xp.hypot(*(middles - (low + high) / 2).T[:2]) + radii).max()
    # Only on an upright detector are the lowest and highest rays in the outer rows.
    count = views.num_rows
    ranges = [(0, 1), (count - 1, count)] if views.is_upright else [(0, count)]
    ends = xp.asarray([_heights_crossed(views, rows, Box(low, high), radius) for rows in ranges])
    # If the outer rows miss the body, the rows between them may still see all of it.
    is_z = (np.arange(3) == 2) & xp.isfinite(ends).all()
    bottom, top = (xp.clip(z, low[2], high[2]) for z in (ends.min(), ends.max()))
    return Box(xp.where(is_z, bottom, low), xp.where(is_z, top, high))

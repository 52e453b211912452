"""The part of the detector on which an object's shadow falls."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import Real, namespace, per_axis
from .patches import Patch
from .tilted import TiltedViews
from .upright import FAR, UprightViews
from .views import Views


class Envelope(NamedTuple):
    """An upright cylinder that holds an object, in mm."""

    center: Float[Array, " axis"]
    radius: Real
    half_height: Real


class Footprint(NamedTuple):
    """The fractional rows and bins between which a shadow lies in each view."""

    low: Float[Array, "2 view"]
    high: Float[Array, "2 view"]

    @staticmethod
    def of(views: Views, envelopes: Sequence[Envelope]) -> "Footprint":
        xp, frames = namespace(views, envelopes), views.frames
        if xp is jnp:
            frames, envelopes = jax.lax.stop_gradient((frames, envelopes))
        if isinstance(frames, TiltedViews):
            bounds = xp.stack([_end_bounds(frames, one, s) for one in envelopes for s in (-1, 1)])
        else:
            bounds = xp.stack([_bounds(frames, one, views.num_rows > 1) for one in envelopes])
        return Footprint(bounds[:, :, 0].min(axis=0), bounds[:, :, 1].max(axis=0))

    def meets_rows(self, num_rows: int) -> Bool[Array, " view"]:
        """Whether the shadow falls on the detector's rows, or within reach of interpolation."""
        return (self.high[0] > -1) & (self.low[0] < num_rows)

    def view_range(self, num_rows: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The first view in which the shadow meets the rows, and the one after the last."""
        meets = self.meets_rows(num_rows)
        return meets.argmax(), len(meets) - meets[::-1].argmax()

    def patch(
        self,
        views: Views,
        shape: tuple[int, int],
        margins: tuple[int, int],
        overhang: tuple[int, int] = (0, 0),
    ) -> tuple[Patch, Bool[Array, ""]]:
        """A patch of `shape` on the detector, and whether it holds the shadow and its margins.

        The bins on either side of the shadow count as part of it, as interpolation reads them.
        The patch may reach `overhang` bins past the first and the last bin.
        """
        least = np.array([[0], [-overhang[0]]], np.int32)
        last = np.array([[views.num_rows - 1], [views.num_bins - 1 + overhang[1]]], np.int32)
        size, margin = (np.array(pair, np.int32)[:, None] for pair in (shape, margins))
        low = jnp.clip(jnp.floor(self.low) - margin, least, last).astype(np.int32)
        high = jnp.clip(jnp.floor(self.high) + 1 + margin, least, last).astype(np.int32)
        first = jnp.minimum(low, last + 1 - size)
        return Patch(views, first[0], first[1], shape), jnp.all(high < first + size)


def _end_bounds(view: TiltedViews, envelope: Envelope, side: int) -> Float[Array, "2 2 view"]:
    """Those of the cylinder's lower or upper face."""
    xp, radius = namespace(view, envelope), envelope.radius
    x, y, z = per_axis(envelope.center, 3, 0.0)
    center = (x, y, z + side * xp.minimum(envelope.half_height, FAR))
    ends = view.grazing(center, [(radius, 0.0, 0.0), (0.0, radius, 0.0)])
    return xp.stack([view.middle_row, view.middle_bin])[:, None] + ends


def _bounds(view: UprightViews, envelope: Envelope, has_rows: bool) -> Float[Array, "2 2 view"]:
    """The rows and then the bins, each from the lowest to the highest."""
    xp, radius = namespace(view, envelope), envelope.radius
    x, y, z = per_axis(envelope.center, 3, 0.0)
    bins = view.middle_bin + view.grazing_bins((x, y), (radius, radius), 0.0)
    if not has_rows:
        return xp.stack([xp.zeros_like(bins), bins])
    across, toward = view.local(x, y)
    if view.is_arc:
        toward = 1 / view.convergence - xp.hypot(across, 1 / view.convergence - toward)
    sides = np.array([[-1], [1]], bins.dtype)
    toward = (toward + sides * radius)[:, None]
    heights = z + sides * xp.minimum(envelope.half_height, FAR) - view.rise * toward
    rows = heights / (xp.maximum(1 - view.convergence * toward, 1e-9) * view.row_spacing)
    return xp.stack([view.middle_row + xp.stack([rows.min((0, 1)), rows.max((0, 1))]), bins])

"""The rows in which a shape's edges lie, within vertical planes of rays."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, safe_sqrt
from ..geometry.upright import UprightViews, Vector, grazing
from .lines import closest_approach, dot, scaled

PerPlane = Float[Array, " plane"]


class Crossing(NamedTuple):
    """Where each plane crosses a shape's outline. Rows are counted from the origin's shadow."""

    views: UprightViews
    # The middle of the cut: its distance towards the source, and its height.
    toward: PerPlane
    height: Real
    # The cut's half-length and half-height if it passed through the centre, and its share of them.
    half_length: PerPlane
    half_height: Real
    size: PerPlane | float

    @staticmethod
    def of(
        origin: Vector,
        direction: Vector,
        outline: tuple[Real, Real, Real],
        height: Real,
        views: UprightViews,
    ) -> "Crossing":
        """For one ray in each plane, given in the shape's own axes."""
        start, step = (scaled([x.ravel() for x in v[:2]], outline) for v in (origin, direction))
        missed_by, inverse = closest_approach(start, step)
        toward, size = dot(start, step) * inverse, safe_sqrt(1 - missed_by)
        return Crossing(views, toward, height, jnp.sqrt(inverse), outline[2], size)

    def through_center(self) -> "Crossing":
        return self._replace(size=1.0)

    def row_at(self, toward: Real, height: Real) -> Float[Array, "*point plane"]:
        """The row that sees a point, given from the middle of the cut."""
        views, toward = self.views, self.toward + toward
        depth = jnp.maximum(1 - views.convergence * toward, 0.01)
        return (-views.rise * toward + self.height + height) / (depth * views.row_spacing)

    def flat_end(self, height: Real) -> Float[Array, "2 plane"]:
        """The far and the near rim of a level face."""
        sides = np.array([[-1], [1]], self.toward.dtype)
        return self.row_at(sides * self.size * self.half_length, height)

    def round_ends(self, scale: Real) -> Float[Array, "2 plane"]:
        """The bottom and the top of the ellipsoid in the outline, shrunk by `scale`."""
        size, views = scale * self.size, self.views
        moments = ((size * self.half_height) ** 2, 0.0, (size * self.half_length) ** 2)
        heights = grazing(self.height, self.toward, moments, views.convergence, views.rise)
        return heights / views.row_spacing

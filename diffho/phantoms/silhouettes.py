"""Where a shape's edges fall on a detector that may face any way.

Each edge is the silhouette of an ellipsoid, which may be flat as a disc or endless as a cylinder.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, safe_divide, safe_sqrt
from ..geometry.tilted import TiltedViews

Point = tuple[Real, Real, Real]


class Contour(NamedTuple):
    """An ellipsoid, turned by `angle` about z. A radius of None is endless."""

    center: Point
    radii: tuple[Real | None, Real | None, Real | None]
    angle: Real

    @property
    def is_endless(self) -> bool:
        return any(radius is None for radius in self.radii)

    def extreme_bins(self, views: TiltedViews) -> Float[Array, "2 view"]:
        """The first and last bin of its shadow, from the origin's. It must have ends."""
        (a, b, c), cos, sin = self.radii, jnp.cos(self.angle), jnp.sin(self.angle)
        assert a is not None and b is not None and c is not None
        axes = [(a * cos, a * sin, 0.0), (-b * sin, b * cos, 0.0), (0.0, 0.0, c)]
        return views.grazing(self.center, axes)[1]

    def rows_at(self, views: TiltedViews, bins: Array) -> Float[Array, "2 view line"]:
        """Where its silhouette crosses each line of constant `bins`, or comes nearest to it."""
        row, bin, form = self._conic(views)
        return row + _roots(form, bins - bin, along=1)

    def bins_at(self, views: TiltedViews, rows: Array) -> Float[Array, "2 view line"]:
        row, bin, form = self._conic(views)
        return bin + _roots(form, rows - row, along=2)

    def _conic(self, views: TiltedViews) -> tuple[Array, Array, Float[Array, "3 3 view 1"]]:
        """Its centre's shadow, and a quadratic form that is zero on the silhouette.

        The form is in (1, rows, bins) from that shadow. A ray of direction d, with the moment m
        about the centre, grazes the ellipsoid if Σ (aᵢ·mᵢ)² = Σ (aⱼ·aₖ·dᵢ)².
        """
        row, bin, depth = views.from_middle(self.center)
        steps, convergence = jnp.stack([views.up, views.along]), views.convergence[:, None]
        central = views.ahead + convergence * (row[:, None] * steps[0] + bin[:, None] * steps[1])
        directions = jnp.concatenate([central[None], convergence * steps])
        moments = jnp.pad(depth[:, None] * jnp.cross(steps, central), ((1, 0), (0, 0), (0, 0)))
        # Each radius is p/q, so that q = 0 can stand for an endless one.
        p = jnp.stack([jnp.asarray(1 if a is None else a, row.dtype) for a in self.radii])
        q = np.array([a is not None for a in self.radii], row.dtype)
        moments = self._unrotated(moments) * p * (np.roll(q, 1) * np.roll(q, 2))
        directions = self._unrotated(directions) * q * (jnp.roll(p, 1) * jnp.roll(p, 2))
        form = moments[:, None] * moments - directions[:, None] * directions
        return row[:, None], bin[:, None], form.sum(axis=-1, keepdims=True)

    def _unrotated(self, vectors: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
        (x, y, z), cos, sin = jnp.moveaxis(vectors, -1, 0), jnp.cos(self.angle), jnp.sin(self.angle)
        return jnp.stack([x * cos + y * sin, y * cos - x * sin, z], axis=-1)


def _roots(form: Array, fixed: Array, along: int) -> Array:
    """The form's zeros in its variable number `along`, with the other one `fixed`."""
    other = 3 - along
    # A silhouette that runs along the line to within rounding does not cross it.
    size = abs(form[1, 1]) + abs(form[2, 2])
    leading = jnp.where(abs(form[along, along]) > 1e-7 * size, form[along, along], 0)
    middle = -safe_divide(form[along, 0] + form[along, other] * fixed, leading)
    product = form[0, 0] + fixed * (2 * form[0, other] + fixed * form[other, other])
    half = safe_sqrt(middle**2 - safe_divide(product, leading))
    return jnp.stack([middle - half, middle + half])

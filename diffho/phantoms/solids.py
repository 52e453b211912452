"""Uniform shapes with sharp edges."""

from typing import ClassVar, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, Scalar, namespace, per_axis, safe_sqrt
from .._core.fields import quantity
from ..geometry.patches import PatchData
from ..geometry.upright import UprightViews, Vector
from .base import AbstractShape
from .edges import Crossing
from .lines import chord, cut_span, dot, scaled
from .silhouettes import Contour


class AbstractSolid(AbstractShape):
    """An ellipse or ellipsoid, whole or cut by two horizontal planes."""

    is_uniform: ClassVar[bool] = True

    radii: Float[Array, " axis"] = quantity(
        "semi-axes along (x, y)", "mm", "positive", shapes=((2,),)
    )

    def _cuts(self) -> tuple[Real, Real] | None:
        """The lowest and highest z that are kept."""
        return None

    def local_span(self, origin: Vector, direction: Vector) -> tuple[Array, Array]:
        return cut_span(origin, direction, tuple(self.radii), self._cuts())

    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        if self._cuts() is None:
            return 2 * chord(origin, direction, tuple(self.radii))[1]
        enters, leaves = self.local_span(origin, direction)
        return jnp.where(leaves > enters, leaves - enters, 0)

    def local_volume(self, low: Real, high: Real) -> Real:
        low, high = (jnp.clip(z, *self._cuts() or (None, None)) for z in (low, high))
        length = high - low
        if len(self.radii) == 3:
            length -= (high**3 - low**3) / (3 * self.radii[2] ** 2)
        return np.pi * self.radii[0] * self.radii[1] * length

    def local_profile(self, point: Vector) -> Array:
        unit = scaled(point, tuple(self.radii))
        inside = dot(unit, unit) <= 1
        if (cuts := self._cuts()) is not None:
            inside &= (cuts[0] <= point[2]) & (point[2] <= cuts[1])
        return inside.astype(self.radii.dtype)

    def coverage(self, point: tuple[Real, ...], pitch: Real, in_plane: bool) -> Array:
        """It is smooth in the shape's size and place, so that they have gradients."""
        local, radii = self._local(point), tuple(self.radii)
        unit = scaled(local, radii)
        normal = scaled(unit, radii[:2] if in_plane else radii)
        share = _edge((1 - dot(unit, unit)) / (2 * pitch * jnp.sqrt(dot(normal, normal) + 1e-12)))
        if (cuts := self._cuts()) is None:
            return share
        if in_plane:
            return share * ((cuts[0] <= local[2]) & (local[2] <= cuts[1]))
        return share * (_edge((local[2] - cuts[0]) / pitch) - _edge((local[2] - cuts[1]) / pitch))

    def _ends(self) -> tuple[Real, Real]:
        (bottom, top), cuts = super()._ends(), self._cuts()
        return bottom if cuts is None else cuts[0], top

    def outline(self) -> tuple[Real, Real, Real]:
        x, y, z = per_axis(self.radii, 3, np.inf)
        return x, y, z

    def finest_detail(self) -> Real:
        return 2 * self.radii.min()

    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        if not in_plane or len(self.radii) == 2:
            return self._grazing_bins(views, [1.0])
        depth = per_axis(self.center, 3, 0.0)[2] / self.radii[2]
        return self._grazing_bins(views, [safe_sqrt(1 - depth**2)])

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        return [crossing.round_ends(1.0)] if len(self.radii) == 3 else []

    def contours(self) -> list[Contour]:
        return [self._contour(tuple(self.radii))] if len(self.radii) == 3 else super().contours()

    def contains(self, point: tuple[Real, ...]) -> Bool[Array, "*point"]:
        (low, high), z = self._cuts() or (-np.inf, np.inf), self._local(point)[2]
        return (self._radial_share(point, tuple(self.radii)) < 1) & (low < z) & (z < high)


def _edge(depth: Array) -> Array:
    """A step with two derivatives, as soft as a pixel whose centre is `depth` pixels inside."""
    t = jnp.clip(depth / 1.5 + 0.5, 0, 1)
    return t**3 * (10 - t * (15 - 6 * t))


@final
class Ellipse(AbstractSolid):
    """A uniform ellipse; to a cone beam, an endless cylinder."""


@final
class Cylinder(AbstractSolid):
    """A uniform, upright cylinder of elliptical section."""

    height: Scalar = quantity("length along z", "mm", "positive")

    def _cuts(self) -> tuple[Real, Real]:
        return -self.height / 2, self.height / 2

    def outline(self) -> tuple[Real, Real, Real]:
        return self.radii[0], self.radii[1], self.height / 2

    def finest_detail(self) -> Real:
        return namespace(self).minimum(super().finest_detail(), self.height)

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        return [*map(crossing.flat_end, self._cuts())]


@final
class Ellipsoid(AbstractSolid):
    """A uniform ellipsoid."""

    radii: Float[Array, "3"] = quantity(
        "semi-axes along (x, y, z)", "mm", "positive", shapes=((3,),)
    )


@final
class HalfEllipsoid(AbstractSolid):
    """The half of an ellipsoid above its centre: a breast with its chest wall at that height."""

    radii: Float[Array, "3"] = quantity(
        "semi-axes along (x, y, z)", "mm", "positive", shapes=((3,),)
    )

    def _cuts(self) -> tuple[Real, Real]:
        return 0.0, 2 * self.radii[2]

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        return [crossing.flat_end(0.0), crossing.round_ends(1.0)[1:]]

    def contours(self) -> list[Contour]:
        return [*super().contours(), self._contour((*self.radii[:2], 0.0))]

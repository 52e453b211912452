"""Views of a flat detector that may face any way."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, namespace
from .upright import PerView, Rays, grazing

PerViewVector = Float[Array, "view 3"]


def dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=-1)


def norm(vectors: Array) -> Array:
    return namespace(vectors).sqrt(dot(vectors, vectors))


class TiltedViews(eqx.Module):
    """Rays are named by where they cross the plane through the origin that the detector faces.

    The ray `bins` and `rows` from the origin's shadow crosses it at p = bins·along + rows·up,
    in the direction ahead + convergence·p.
    """

    along: PerViewVector
    up: PerViewVector
    ahead: PerViewVector
    # One over the source's distance from that plane; zero for a parallel beam.
    convergence: PerView
    magnification: PerView
    # The fractional bin and row in which the origin's shadow falls.
    middle_bin: PerView
    middle_row: PerView

    @staticmethod
    def of(
        source: Array,
        weight: Array,
        center: Array,
        bin_step: Array,
        row_step: Array,
        shape: tuple[int, int],
    ) -> "TiltedViews":
        xp = namespace(source, center, bin_step, row_step)
        normal = xp.cross(bin_step, row_step)
        normal = normal / (norm(normal) * xp.sign(dot(normal, source)))[:, None]
        inverse, behind = 1 / dot(source, normal), -dot(center, normal)
        convergence, ahead = weight * inverse, -source * inverse[:, None]
        magnification = 1 + convergence * behind
        bins, rows, _ = (dot(dual, center) for dual in _duals(bin_step, row_step, -ahead))
        return TiltedViews(
            bin_step / magnification[:, None],
            row_step / magnification[:, None],
            *(ahead, convergence, magnification),
            middle_bin=(shape[1] - 1) / 2 - bins,
            middle_row=(shape[0] - 1) / 2 - rows,
        )

    @property
    def bin_spacing(self) -> PerView:
        """The distance between neighbouring bins' rays at the origin, in mm."""
        return norm(self.along)

    @property
    def row_spacing(self) -> PerView:
        return norm(self.up)

    def duals(self) -> tuple[PerViewVector, ...]:
        """Their products with a point give its bins, rows and mm towards the source."""
        return _duals(self.along, self.up, -self.ahead)

    def from_middle(self, point: Sequence[Real]) -> tuple[PerView, PerView, PerView]:
        """A point's rows and bins from the origin's shadow, and its depth over the origin's."""
        across, up, toward = (_times(dual, point) for dual in self.duals())
        depth = 1 - self.convergence * toward
        ahead = namespace(depth).maximum(depth, 1e-6)
        return up / ahead, across / ahead, depth

    def grazing(
        self, center: Sequence[Real], semi_axes: Sequence[Sequence[Real]]
    ) -> Float[Array, "2 2 view"]:
        """The rows and then the bins, from the origin's shadow, that bound an ellipsoid's."""
        xp, (across, up, toward) = namespace(self, center, semi_axes), self.duals()

        def moment(a: Array, b: Array) -> Array:
            return sum(_times(a, axis) * _times(b, axis) for axis in semi_axes)  # type: ignore[return-value]

        def ends(side: Array) -> Array:
            moments = (moment(side, side), moment(side, toward), moment(toward, toward))
            place = _times(side, center), _times(toward, center)
            return grazing(*place, moments, self.convergence, 0 * self.convergence)

        return xp.stack([ends(up), ends(across)])

    def rays(self, rows: Real, bins: Real) -> Rays:
        """The rays to places that are given in rows and bins from the origin's shadow."""
        xp = namespace(self, rows, bins)
        along, up, ahead = (x.T[..., None, None] for x in (self.along, self.up, self.ahead))
        convergence, spacing = self.convergence[:, None, None], self.bin_spacing[:, None, None]
        origin = [bins * along[axis] + rows * up[axis] for axis in range(3)]
        x, y, z = (ahead[axis] + convergence * origin[axis] for axis in range(3))
        # A ray exactly along z would have no place in the plane, where upright shapes look for it.
        least = 8 * np.finfo(x.dtype).eps
        x = xp.where(x * x + y * y < least**2, x + 2 * least, x)
        tangent = convergence * spacing * bins
        slant = -dot(self.ahead, self.along)[:, None, None] / spacing
        fan_angle = xp.arctan2(tangent, 1 - (tangent - slant) * slant)
        return Rays((origin[0], origin[1], origin[2]), (x, y, z), fan_angle)


def _times(vectors: PerViewVector, point: Sequence[Real]) -> Array:
    return vectors[:, 0] * point[0] + vectors[:, 1] * point[1] + vectors[:, 2] * point[2]


def _duals(a: PerViewVector, b: PerViewVector, c: PerViewVector) -> tuple[PerViewVector, ...]:
    xp = namespace(a, b, c)
    crossed = xp.cross(b, c), xp.cross(c, a), xp.cross(a, b)
    return tuple(vector / dot(a, crossed[0])[:, None] for vector in crossed)

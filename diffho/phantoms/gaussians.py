"""Smooth shapes."""

import math
from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, Scalar, per_axis
from .._core.fields import SCALAR_OR_POINT, quantity
from ..geometry.patches import PatchData
from ..geometry.upright import UprightViews, Vector
from .base import AbstractShape
from .edges import Crossing
from .lines import closest_approach, dot, scaled
from .silhouettes import Contour

# A Gaussian is exp(−(r/width)²) with width = WIDTH_PER_FWHM · fwhm.
WIDTH_PER_FWHM = 1 / (2 * math.sqrt(math.log(2)))
# Three FWHM from its centre a Gaussian has fallen to 1.5e-11 of its peak.
REACH_PER_FWHM = 3.0
# The fractions of that reach between which a Gaussian is close to a low polynomial.
CONTOURS: list[Real] = [0.08, 0.26, 0.48, 0.8]


class AbstractBlur(AbstractShape):
    """A shape that fades out as a Gaussian does."""

    is_smooth: ClassVar[bool] = True

    fwhm: eqx.AbstractVar[Array]  # type: ignore[misc]

    def finest_detail(self) -> Real:
        return self.fwhm.min()

    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        return self._grazing_bins(views, CONTOURS)

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        # Every plane cuts a Gaussian in one of the same widths.
        whole = crossing.through_center()
        return [] if self.fwhm.shape == (2,) else [whole.round_ends(s) for s in CONTOURS]

    def section(self) -> Real:
        # The outline lies far out in the tails.
        return super().section() / 16

    def contours(self) -> list[Contour]:
        radii = self.outline()[: 2 if self.fwhm.shape == (2,) else 3]
        return [self._contour([scale * radius for radius in radii]) for scale in CONTOURS]

    def contains(self, point: tuple[Real, ...]) -> Bool[Array, "*point"]:
        # A third of the way to the outline, a Gaussian has fallen to a sixteenth.
        return (
            self._radial_share(point, self.outline()[: 2 if self.fwhm.shape == (2,) else 3]) < 1 / 9
        )


@final
class Gaussian(AbstractBlur):
    """A Gaussian blob. One `fwhm` makes it round; two make it uniform along z."""

    fwhm: Float[Array, "*#axis"] = quantity(
        "full width at half maximum, once or as (x, y[, z])",
        "mm",
        "positive",
        shapes=SCALAR_OR_POINT,
    )

    def _widths(self) -> tuple[Scalar, ...]:
        return per_axis(self.fwhm * WIDTH_PER_FWHM, len(self.fwhm) if self.fwhm.ndim else 3)

    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        widths = self._widths()
        distance_squared, inverse = closest_approach(
            scaled(origin, widths), scaled(direction, widths)
        )
        return jnp.sqrt(math.pi * inverse) * jnp.exp(-distance_squared)

    def local_profile(self, point: Vector) -> Array:
        unit = scaled(point, self._widths())
        return jnp.exp(-dot(unit, unit))

    def outline(self) -> tuple[Real, Real, Real]:
        x, y, z = per_axis(REACH_PER_FWHM * self.fwhm, 3, np.inf)
        return x, y, z


@final
class BlurredBar(AbstractBlur):
    """A line segment along x, convolved with a round Gaussian."""

    length: Scalar = quantity("length of the segment", "mm", "positive")
    fwhm: Scalar = quantity("full width at half maximum of the blur", "mm", "positive")

    def _width_and_half_length(self) -> tuple[Scalar, Scalar]:
        width = self.fwhm * WIDTH_PER_FWHM
        return width, self.length / (2 * width)

    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        width, half = self._width_and_half_length()
        start, step = scaled(origin, (width,) * 3), scaled(direction, (width,) * 3)
        at_middle, inverse = closest_approach(start, step)
        # From the segment's point s, the ray's squared distance is at_middle − 2·b·s + a·s².
        a = dot(step[1:], step[1:]) * inverse
        b = start[0] * a - step[0] * dot(start[1:], step[1:]) * inverse
        mean = _mean_of_gaussian(a * half**2, b * half, at_middle)
        return jnp.sqrt(math.pi * inverse) * mean / _mean_of_gaussian(half**2, 0 * half, 0 * half)

    def local_profile(self, point: Vector) -> Array:
        width, half = self._width_and_half_length()
        x, y, z = scaled(point, (width,) * 3)
        return (erf(x + half) - erf(x - half)) / (2 * erf(half)) * jnp.exp(-y * y - z * z)

    def outline(self) -> tuple[Real, Real, Real]:
        radius = self.length / 2 + REACH_PER_FWHM * self.fwhm
        return radius, radius, REACH_PER_FWHM * self.fwhm

    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        """Those of a Gaussian at each end."""
        radii = REACH_PER_FWHM * self.fwhm * np.array(CONTOURS, self.fwhm.dtype)[:, None]
        ends = (self.in_scanner((side * self.length / 2, 0.0, 0.0)) for side in (-1, 1))
        bins = [views.grazing_bins(end, (radii, radii), 0.0) for end in ends]
        return jnp.stack(bins).reshape(-1, len(views.sin))

    def contours(self) -> list[Contour]:
        """Those of a Gaussian at each end, and of the line between them."""
        radii = [REACH_PER_FWHM * self.fwhm * scale for scale in CONTOURS]
        ends = [(side * self.length / 2, 0.0, 0.0) for side in (-1, 1)]
        caps = [self._contour((r, r, r), end) for r in radii for end in ends]
        return caps + [self._contour((None, r, r)) for r in radii]


def _mean_of_gaussian(a: Array, b: Array, c: Array) -> Array:
    """The mean of exp(−(a·s² − 2·b·s + c)) over −1 ≤ s ≤ 1, for b² ≤ a·c."""
    # The closed form is 0/0 for a ray along the bar, where quadrature is exact to rounding.
    flat = a < 1e-3
    root = jnp.sqrt(jnp.where(flat, 1, a))
    peak = b / root
    closed = jnp.exp(peak**2 - c) * (erf(root - peak) + erf(root + peak)) / root
    nodes, weights = (x.tolist() for x in np.polynomial.legendre.leggauss(4))
    terms = (w * jnp.exp(s * (2 * b - a * s) - c) for s, w in zip(nodes, weights, strict=True))
    return jnp.where(flat, sum(terms) / 2, closed * (math.sqrt(math.pi) / 4))

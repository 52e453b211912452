"""Views whose rows are stacked along z, so that a ray's x and y are the same in every row."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Float

from .._core.arrays import Real, namespace

PerView = Float[Array, " view"]
Vector = tuple[Array, Array, Array]

# Stands for the edge of a shadow that has none, in mm. float32 can still square it.
FAR = 1e9


class Rays(NamedTuple):
    """Lines origin + t·direction, as (x, y, z) arrays that broadcast to [view, row, bin].

    In upright views, x and y are the same in every row, and z is the same in every bin. An origin
    lies near the isocentre and not at the source, which keeps float32 accurate. Directions are
    of roughly, not exactly, unit length. `fan_angle` is measured along the row, from the ray
    through the isocentre.
    """

    origin: Vector
    direction: Vector
    fan_angle: Float[Array, "view 1 bin"]

    def length(self) -> Float[Array, "view row bin"]:
        x, y, z = self.direction
        return namespace(self).sqrt(x * x + y * y + z * z)


def are_upright(origin: Vector, direction: Vector) -> bool:
    """Whether rays' x and y are known to be the same in every row, and z in every bin."""
    return all(x.shape[1] == y.shape[1] == z.shape[2] == 1 for x, y, z in (origin, direction))


class Shadow(NamedTuple):
    """Where vertical lines land in each view. Their point at height z is in row
    `level_row + z * rows_per_mm`. Whole numbers are the centres of bins and rows."""

    bin: Float[Array, "view *points"]
    level_row: Float[Array, "view *points"]
    rows_per_mm: Float[Array, "view *points"]


class UprightViews(eqx.Module):
    """Each view in its own axes: `across` runs along a row, and `toward` at the source.

    Rays are named by where they cross the plane toward = 0. The one through (p, z = q) is at
    across = p·(1 − convergence·toward) + slant·toward, and likewise in z with q and `rise`.
    """

    # The axis `toward` is (sin, cos), and `across` is (cos, −sin).
    sin: PerView
    cos: PerView
    # One over the source's distance from that plane; zero for a parallel beam.
    convergence: PerView
    slant: PerView
    rise: PerView
    magnification: PerView
    bin_size: PerView
    row_size: PerView
    # The fractional bin and row in which the origin's shadow falls.
    middle_bin: PerView
    middle_row: PerView
    is_arc: bool = eqx.field(static=True)

    @staticmethod
    def of(
        source: Array,
        weight: Array,
        center: Array,
        bin_step: Array,
        row_step: Array,
        shape: tuple[int, int],
        is_arc: bool,
    ) -> "UprightViews":
        xp = namespace(source, center, bin_step)
        (x, y, z), (center_x, center_y, center_z) = source.T, center.T
        bin_size, row_size = xp.sqrt(bin_step[:, 0] ** 2 + bin_step[:, 1] ** 2), row_step[:, 2]
        if is_arc:
            sin, cos = (part / xp.sqrt(x * x + y * y) for part in (x, y))
        else:
            sin, cos = -bin_step[:, 1] / bin_size, bin_step[:, 0] / bin_size
        inverse = 1 / (x * sin + y * cos)
        convergence, slant, rise = weight * inverse, (x * cos - y * sin) * inverse, z * inverse
        aside, behind = center_x * cos - center_y * sin, -center_x * sin - center_y * cos
        if is_arc:
            depth = 1 / convergence + behind
            radius = xp.sqrt(aside**2 + depth**2)
            aside, behind = radius * xp.arctan2(aside, depth), radius - 1 / convergence
        return UprightViews(
            *(sin, cos, convergence, slant, rise, 1 + convergence * behind, bin_size, row_size),
            middle_bin=(shape[1] - 1) / 2 - (aside + behind * slant) / bin_size,
            middle_row=(shape[0] - 1) / 2 - (center_z + behind * rise) / row_size,
            is_arc=is_arc,
        )

    @property
    def bin_spacing(self) -> PerView:
        """The distance between neighbouring bins' rays at the isocentre, in mm."""
        return self.bin_size / self.magnification

    @property
    def row_spacing(self) -> PerView:
        return self.row_size / self.magnification

    def expanded(self, ndim: int) -> "UprightViews":
        """A copy whose leaves broadcast against arrays with `ndim` axes after the view's."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *[1] * ndim), self)

    def local(self, x: Real, y: Real) -> tuple[Array, Array]:
        """A point's `across` and `toward`."""
        return x * self.cos - y * self.sin, x * self.sin + y * self.cos

    def shadow(self, x: Real, y: Real) -> Shadow:
        """Project the vertical lines through (x, y), two arrays of one rank, in mm."""
        xp = namespace(self, x, y)
        view = self.expanded(xp.ndim(x))
        across, toward = view.local(x, y)
        # Distances are from the source, in units of the isocentre's.
        depth = 1 - view.convergence * toward
        if self.is_arc:
            distance = xp.hypot(view.convergence * across, depth)
            place = xp.arctan2(view.convergence * across, depth) * (1 / view.convergence)
            inverse, toward = 1 / distance, (1 - distance) * (1 / view.convergence)
        else:
            # One division for each point, since that is what backprojection spends its time on.
            inverse = 1 / depth
            place = (across - view.slant * toward) * inverse
        rows_per_mm = inverse * (1 / view.row_spacing)
        return Shadow(
            view.middle_bin + place * (1 / view.bin_spacing),
            view.middle_row - view.rise * toward * rows_per_mm,
            rows_per_mm,
        )

    def rays(self, rows: Real, bins: Real) -> Rays:
        """The rays to places that are given in rows and bins from the origin's shadow."""
        xp, view = namespace(self, rows, bins), self.expanded(2)
        side, height = view.bin_spacing * bins, view.row_spacing * rows
        tangent = view.convergence * side
        if self.is_arc:
            fan_angle, across, ahead = tangent, xp.sin(tangent), xp.cos(tangent)
            side, toward = across / view.convergence, (1 - ahead) / view.convergence
        else:
            across, ahead, toward = tangent - view.slant, 1.0, 0.0
            fan_angle = xp.arctan2(tangent, 1 - across * view.slant)

        def in_scanner(across: Array, toward: Real) -> tuple[Array, Array]:
            return across * view.cos + toward * view.sin, toward * view.cos - across * view.sin

        return Rays(
            origin=(*in_scanner(side, toward), height),
            direction=(*in_scanner(across, -ahead), view.convergence * height - view.rise),
            fan_angle=fan_angle,
        )

    def grazing_bins(
        self, center: Sequence[Real] | Array, radii: Sequence[Real], angle: Real
    ) -> Array:
        """The two rays, as [2, view] in bins from the origin's shadow, that graze an ellipse."""
        xp = namespace(self, radii, angle)
        # The sine and cosine of the view's angle, in the ellipse's own axes.
        sin = self.sin * xp.cos(angle) + self.cos * xp.sin(angle)
        cos = self.cos * xp.cos(angle) - self.sin * xp.sin(angle)
        a, b = radii[0] ** 2, radii[1] ** 2
        moments = (a * cos**2 + b * sin**2, (a - b) * sin * cos, a * sin**2 + b * cos**2)
        places = grazing(*self.local(center[0], center[1]), moments, self.convergence, self.slant)
        if self.is_arc:
            places = xp.arctan(self.convergence * places) / self.convergence
        return places / self.bin_spacing


def grazing(
    across: Real, toward: Real, moments: tuple[Real, Real, Real], convergence: Array, slant: Array
) -> Array:
    """Where the two rays of a fan that graze an ellipse cross toward = 0, stacked on a new axis.

    `moments` are the ellipse's (across², across·toward, toward²): for a circle, (r², 0, r²).
    """
    xp = namespace(across, toward, moments, convergence)
    wide, mixed, deep = moments
    depth = 1 - convergence * toward
    # An ellipse that reaches the source's plane has a shadow without edges.
    leading = depth**2 - deep * convergence**2
    is_ahead = (leading > 0) & (depth > 0)
    leading, depth = xp.where(is_ahead, leading, 1), xp.where(is_ahead, depth, 1)
    # Measured from the ray through the centre, so that a tiny ellipse is not lost in rounding.
    middle = (across - slant * toward) / depth
    slope = convergence * middle - slant
    lean = convergence * (mixed + deep * slope)
    root = xp.sqrt(lean**2 + leading * (wide + slope * (2 * mixed + deep * slope)) + 1e-30)
    return xp.stack(
        [xp.where(is_ahead, middle + (lean + s * root) / leading, s * FAR) for s in (-1, 1)]
    )

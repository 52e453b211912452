"""The beam that the collimator lets through: in each view, the rays that meet the detector."""

import dataclasses
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import Real, Scalar, safe_divide, take
from ..geometry import AbstractGeometry, Patch
from ..geometry.patches import PatchData
from ..geometry.upright import PerView, Vector
from ..phantoms.lines import along, cross, dot

# The thickness at the isocentre, in mm, that an ideal plane has wherever a thickness is needed.
PLANE_THICKNESS = 1.0
# Parallel rays start this far, in mm, before the detector.
PARALLEL_REACH = 4000.0
# A gantry's table is at rest below this travel, in mm, which is above rounding in float32.
MIN_GANTRY_TRAVEL = 1e-3
# A measured orbit wobbles and sags. It counts as a table feed only if its range along z exceeds
# this fraction of the beam's thickness, and grows with the index of the view: in a straight line,
# or over more than MIN_STEPPED_TURNS in steps, of which two give a correlation of 0.866.
MIN_TRAVEL_FRACTION, MIN_STEPPED_TURNS = 0.03, 1.25
MIN_HELIX_CORRELATION, MIN_STEPPED_CORRELATION = 0.999, 0.85


def _parts(vector: Iterable[Array]) -> Vector:
    x, y, z = vector
    return x, y, z


def _length(vector: Vector) -> Array:
    return jnp.sqrt(dot(vector, vector))


class Collimation(eqx.Module):
    """Places on the detector are (u, v), each from −½ to ½ along the bins and along the rows.

    `ahead` runs from the source to the detector's middle, and `across` and `up` span the detector.
    """

    source: Vector
    ahead: Vector
    across: Vector
    up: Vector
    # One for a point source and zero for parallel rays.
    diverges: PerView
    is_arc: bool = eqx.field(static=True)
    # Whether only a table feed can move its views along z.
    is_gantry: bool = eqx.field(static=True)

    @staticmethod
    def of(geometry: AbstractGeometry) -> "Collimation":
        views = jax.tree.map(jnp.asarray, geometry.views())
        is_point = views.source_weight[:, None] != 0
        behind = views.source / jnp.linalg.norm(views.source, axis=1, keepdims=True)
        source = jnp.where(
            is_point,
            views.source / jnp.where(is_point, views.source_weight[:, None], 1),
            views.detector_center + PARALLEL_REACH * behind,
        )
        beam = Collimation(
            _parts(source.T),
            _parts((views.detector_center - source).T),
            _parts(views.bin_step.T * views.num_bins),
            _parts(views.row_step.T * views.num_rows),
            is_point[:, 0].astype(source.dtype),
            views.is_arc,
            geometry.has_like_views(),
        )
        return beam if geometry.has_height else beam.scaled(PLANE_THICKNESS / beam.thickness())

    def __getitem__(self, view: Int[Array, "..."]) -> "Collimation":
        return jax.tree.map(lambda x: take(x, view), self)

    def scaled(self, factor: Real) -> "Collimation":
        """With `factor` times the height."""
        return dataclasses.replace(self, up=_parts(x * factor for x in self.up))

    def _to_axis(self) -> PerView:
        """The share of `ahead` that takes the source to the depth of the z axis."""
        facing = self.source[:2]
        return -dot(facing, facing) / dot(self.ahead[:2], facing)

    def thickness(self) -> PerView:
        """The beam's, at the isocentre."""
        return _length(self.up) * jnp.where(self.diverges > 0, self._to_axis(), 1)

    def levels(self) -> PerView:
        """The z at which the middle of the beam passes the axis."""
        return self.source[2] + self._to_axis() * self.ahead[2]

    def centred(self) -> "Collimation":
        """With each view moved along z, so that its middle passes the isocentre."""
        x, y, z = self.source
        return dataclasses.replace(self, source=(x, y, z - self.levels()))

    def compute_table_travel(self) -> tuple[Scalar, Bool[Array, ""]]:
        """The range of `levels` plus one increment, and whether the table feeds one way.

        The increment is that between views on a helix, and between stations in step-and-shoot.
        """
        levels = self.levels()
        gaps, extent = jnp.diff(jnp.sort(levels)), jnp.ptp(levels)
        travel = extent + safe_divide(jnp.square(gaps).sum(), extent)
        if self.is_gantry:
            return travel, extent > MIN_GANTRY_TRAVEL
        indices = np.arange(len(levels), dtype=levels.dtype)
        correlation = abs(jnp.corrcoef(jax.lax.stop_gradient(levels), indices)[0, 1])
        azimuths = jnp.unwrap(jnp.arctan2(*jax.lax.stop_gradient(self.source[:2])))
        has_turns = abs(jnp.diff(azimuths)).sum() > MIN_STEPPED_TURNS * 2 * np.pi
        is_one_way = correlation > jnp.where(
            has_turns, MIN_STEPPED_CORRELATION, MIN_HELIX_CORRELATION
        )
        return travel, is_one_way & (extent > MIN_TRAVEL_FRACTION * self.thickness().mean())

    def scanned_length(self) -> Scalar:
        """The length by which CTDIvol divides the scan's dose-length integral.

        It is the table's travel, however short. At rest it is the beam's thickness, to which a
        table that shuttles adds its range.
        """
        travel, is_fed = self.compute_table_travel()
        return jnp.where(is_fed, travel, self.thickness().mean() + jnp.ptp(self.levels()))

    def _radial(self) -> Vector:
        """The part of `ahead` that is square to the rows' axis."""
        return along(self.ahead, self.up, -dot(self.ahead, self.up) / dot(self.up, self.up))

    def ray(self, u: Real, v: Real) -> tuple[Vector, Vector]:
        """The start of the ray to a place, and the vector from there to the detector."""
        if self.is_arc:
            radial = self._radial()
            span = _length(self.across) / _length(radial)
            aside = tuple(x * (jnp.sin(u * span) / span) for x in self.across)
            aside = along(aside, radial, jnp.cos(u * span) - 1)
        else:
            aside = tuple(x * u for x in self.across)
        aside = along(aside, self.up, v)
        return along(self.source, aside, 1 - self.diverges), along(self.ahead, aside, self.diverges)

    def solid_angle(self, reach: Vector) -> Array:
        """What the whole detector would take up if it were all like the place at `reach`."""
        return abs(dot(cross(self.across, self.up), self.ahead)) / _length(reach) ** 3

    def solid_angles(self, patch: Patch) -> PatchData:
        """`solid_angle` at each bin."""
        views = patch.views
        beam, dtype = self[views.index[:, None, None]], self.diverges.dtype
        u = (patch.bins().astype(dtype) + 0.5) / views.num_bins - 0.5
        v = (patch.rows().astype(dtype) + 0.5) / views.num_rows - 0.5
        return beam.solid_angle(beam.ray(u, v)[1])

    def area(self, u: Array) -> Vector:
        """The detector's normal at `u`, away from the source, and as long as its whole area."""
        place = jax.jvp(lambda u: along(*self.ray(u, 0.0), 1.0), (u,), (jnp.ones_like(u),))
        side = jnp.sign(dot(cross(self.across, self.up), self.ahead))
        return _parts(x * side for x in cross(place[1], self.up))

    def fan_slope(self, reach: Vector) -> Array:
        """The tangent of the angle, about `up`, from the ray through the origin to `reach`."""
        scale = jnp.where(self.up[2] < 0, -1, 1) / _length(self.up)
        axis = _parts(x * scale for x in self.up)
        ahead = dot(self.source, reach) - dot(self.source, axis) * dot(reach, axis)
        return self.diverges * dot(axis, cross(self.source, reach)) / ahead

    def fan_limits(self) -> Float[Array, "2"]:
        """The least and the greatest `fan_slope`."""
        ends = np.array([[-0.5], [0.5]], self.diverges.dtype)
        slopes = self.fan_slope(self.ray(ends, 0.0)[1])
        return jnp.stack([slopes.min(), slopes.max()])

    def area_at_isocentre(self, per_steradian: bool) -> PerView:
        """The area there, in mm², of one steradian or else of the whole beam."""
        beam = self.centred()
        distance_squared = dot(beam.source, beam.source)
        if per_steradian:
            return distance_squared
        normal = cross(beam.across, beam.up)
        if beam.is_arc:
            return _length(normal) * distance_squared / dot(beam.ahead, beam.ahead)
        facing = _parts(jnp.where(beam.diverges > 0, jnp.stack(beam.source), jnp.stack(beam.ahead)))
        shrink = jnp.where(beam.diverges > 0, dot(normal, facing) / dot(normal, beam.ahead), 1)
        return abs(dot(normal, facing)) / _length(facing) * shrink**2

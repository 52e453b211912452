"""A helical scan as a function of its angle, and how the rays through a voxel share it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, Scalar, namespace
from .angles import TURN, smoothstep
from .scanners import ConeBeam

# The steps over which the first and the last views fade in, as on a short scan.
END_FADE_STEPS = 6
# A line counts as measured if the claims on it add up to this much.
LEAST_CLAIM = 0.01


class Sight(NamedTuple):
    """How one source sees upright columns: height z lies `level` + z·`slope` half-detectors from
    the rows' middle. `presence` falls from 1 to 0 at the ends of the scan."""

    level: Array
    slope: Array
    presence: Array

    def claim(self, z: Real, taper: Real) -> Array:
        return self.presence * smoothstep((1 - abs(self.level + z * self.slope)) * (1 / taper))

    def claim_rate(self, rate: "Sight", z: Real, taper: Real) -> Array:
        """The derivative of `claim`, given its own. Written out, it takes far fewer operations."""
        xp, place = namespace(self, z), self.level + z * self.slope
        depth = xp.clip((1 - abs(place)) * (1 / taper), 0, 1)
        outward = rate.level + z * rate.slope
        inward = xp.where(place > 0, -outward, outward) * (6 / taper)
        return depth * (
            rate.presence * depth * (3 - 2 * depth) + self.presence * (1 - depth) * inward
        )


class Helix(NamedTuple):
    """Lengths are in mm at the isocentre, and `rise` is in mm a radian."""

    radius: Scalar
    rise: Scalar
    # The source's z midway between `start` and `end`.
    table_position: Scalar
    # The middle and the half-width of the rows that all views have, from the source's height.
    middle: Scalar
    half_width: Scalar
    field_radius: Scalar
    # 1 for a flat detector, whose rows spread with depth, and 0 for an arc: with distance.
    flatness: Scalar
    # The angles half a step before the first view and after the last, and the mean step.
    start: Scalar
    end: Scalar
    step: Scalar

    @staticmethod
    def of(geometry: ConeBeam) -> "Helix":
        xp, angles, radius = namespace(geometry), geometry.angles, geometry.source_to_isocenter
        spacing = geometry.row_size / geometry.magnification()
        low, high = geometry.row_offset.min(), geometry.row_offset.max()
        side = (geometry.num_bins / 2 - abs(geometry.offset).max()) * geometry.bin_size
        fan, is_arc = side / geometry.source_to_detector, geometry.detector == "arc"
        step = xp.ptp(angles) / max(geometry.num_views - 1, 1)
        return Helix(
            radius,
            geometry.table_feed / TURN,
            geometry.table_position,
            (low + high) / 2 * spacing,
            (geometry.num_rows - (high - low)) / 2 * spacing,
            radius * xp.sin(fan if is_arc else xp.arctan(fan)),
            xp.full((), not is_arc, angles.dtype),
            angles.min() - step / 2,
            angles.max() + step / 2,
            step,
        )

    def half_turns(self) -> Scalar:
        """The most half turns between two views that see one voxel along one line."""
        xp, ratio = namespace(self), abs(self.field_radius) / self.radius
        beam = 2 * (self.half_width + abs(self.middle)) * (1 + ratio)
        scanned = self.end - self.start + 2 * xp.arcsin(ratio)
        return xp.minimum(beam / xp.maximum(abs(self.rise), 1e-9), scanned) / np.pi

    def _presence(self, angle: Array) -> Array:
        inside = namespace(self, angle).minimum(angle - self.start, self.end - angle)
        # Whole turns of a circle join up, and need no fade.
        length = self.end - self.start
        seam = abs(length - TURN * (length / TURN).round()) / self.step
        is_open = smoothstep(seam**2 + (50 * self.rise * length / self.half_width) ** 2)
        faded = smoothstep(inside / (END_FADE_STEPS * self.step))
        return (inside > 0) * (1 - is_open * (1 - faded))

    def line(self, angle: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """From the source at `angle` to (x, y): the fan angle, its cosine and the distance."""
        xp = namespace(self, angle, x, y)
        sin, cos = xp.sin(angle), xp.cos(angle)
        across, depth = x * cos - y * sin, self.radius - x * sin - y * cos
        distance = xp.sqrt(across**2 + depth**2)
        return xp.arctan(across / depth), depth / distance, distance

    def sight(self, angle: Array, line: tuple[Array, ...], half_turns: Real) -> Sight:
        """From the source that lies on the same `line`, about `half_turns` later."""
        (fan_angle, cosine, distance), is_opposite = line, half_turns % 2
        angle = angle + np.pi * half_turns - 2 * is_opposite * fan_angle
        distance = distance + 2 * is_opposite * (self.radius * cosine - distance)
        slope = self.radius / (self.half_width * distance * (1 + self.flatness * (cosine - 1)))
        height = self.table_position + self.rise * (angle - (self.start + self.end) / 2)
        return Sight(-height * slope - self.middle / self.half_width, slope, self._presence(angle))

    def covers(self, points: Float[Array, "3 point"], half_turns: int) -> Bool[Array, ""]:
        """Whether each point is seen along every direction in the plane."""
        xp, (x, y, z) = namespace(self, points), points[..., None]
        shrink = self.field_radius / xp.maximum(xp.hypot(x, y), self.field_radius)
        # One turn about the nearest source holds every direction.
        rise = xp.where(self.rise == 0, np.inf, self.rise)
        nearest = (self.start + self.end) / 2 + (z - self.table_position) / rise
        turn = np.linspace(-np.pi, np.pi, 180, dtype=x.dtype)
        angle = xp.clip(nearest, self.start, self.end) + turn
        line = self.line(angle, x * shrink, y * shrink)
        others = np.arange(-half_turns, half_turns + 1, dtype=x.dtype)[:, None, None]
        return self.sight(angle, line, others).claim(z, 0.2).sum(axis=0).min() > LEAST_CLAIM

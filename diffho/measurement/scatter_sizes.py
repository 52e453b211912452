"""How finely scatter is tallied, along the orbit and across the detector, to meet a tolerance."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.arrays import Real, namespace
from ..geometry import AbstractGeometry, Views
from ..phantoms import AbstractPhantom
from .transport.view_nodes import MAX_STRETCH, measure_orbit

# The spacings below keep each interpolation's error under half of this tolerance.
REFERENCE_TOLERANCE = 0.02
# Between the views at which scatter is tallied, in radians.
NODE_SPACING = 0.1
# Between points of the detector: this fraction of the air gap, plus a length in mm.
POINT_SPACING_PER_GAP, MIN_POINT_SPACING = 0.12, 12.5
# Scatter is constant along a side of the detector that is shorter than this many intervals.
MIN_INTERVAL_COUNT = 0.3
# For one row and for several, where the geometry or the body is not known.
TRACED_POINT_COUNTS = {False: (1, 33), True: (13, 25)}


def compute_node_spacing(tolerance: float) -> float:
    """The error of linear interpolation grows as the square of the spacing."""
    return NODE_SPACING * math.sqrt(tolerance / REFERENCE_TOLERANCE)


class ScatterNeeds(NamedTuple):
    """What one scan needs, not yet rounded. The default is for no computed scatter."""

    nodes_per_view: float = 0.0
    row_intervals: float = 0.0
    column_intervals: float = 0.0

    @staticmethod
    def from_scan(
        background: AbstractPhantom, geometry: AbstractGeometry, tolerance: float
    ) -> "ScatterNeeds":
        """For NumPy leaves."""
        views = geometry.views()
        _, distances = measure_orbit(views, compute_node_spacing(tolerance))
        nodes_per_view = max(float(distances[-1]), 1) / max(len(views) - 1, 1)
        return ScatterNeeds(nodes_per_view, *_count_intervals(background, views, tolerance))


def _count_intervals(background: AbstractPhantom, views: Views, tolerance: float) -> list[Any]:
    """The spline's intervals up and across the detector. It also runs on NumPy leaves."""
    xp = namespace(background, views)
    spacing = POINT_SPACING_PER_GAP * _measure_air_gap(background, views) + MIN_POINT_SPACING
    # The error of a cubic spline grows as the fourth power of the spacing.
    spacing *= (tolerance / REFERENCE_TOLERANCE) ** 0.25
    return [
        xp.linalg.norm(step, axis=1).max() * (size - 1) / spacing
        for step, size in ((views.row_step, views.num_rows), (views.bin_step, views.num_bins))
    ]


def _measure_air_gap(background: AbstractPhantom, views: Views) -> Real:
    """The least distance, in mm, from the body to the detector's plane."""
    xp = namespace(background, views)
    normals = xp.cross(views.bin_step, views.row_step)
    facing = xp.sign((normals * (views.detector_center - views.source)).sum(1))
    normals = normals * (facing / xp.linalg.norm(normals, axis=1))[:, None]
    gaps = []
    for shape in background.shapes():
        center, half_sides, radius = shape.extent()
        in_plane = xp.minimum((abs(normals[:, :2]) * half_sides[:2]).sum(1), radius)
        along_z = abs(normals[:, 2]) * xp.minimum(half_sides[2], radius)
        gaps.append(((views.detector_center - center) * normals).sum(1) - in_plane - along_z)
    return xp.maximum(xp.stack(gaps).min(), 0)


class ScatterSizes(NamedTuple):
    """The default serves a study that is built from traced values."""

    # The views for each node along the orbit.
    stride: int = 1
    # Points up and across the detector.
    point_counts: tuple[int, int] | None = None

    @staticmethod
    def from_needs(needs: ScatterNeeds) -> "ScatterSizes":
        if not (needs.nodes_per_view > 0 and np.isfinite(needs).all()):
            return ScatterSizes()
        stride = max(int(1 / needs.nodes_per_view), 1)
        return ScatterSizes(stride, (_count_points(needs[1]), _count_points(needs[2])))

    def union(self, other: "ScatterSizes") -> "ScatterSizes":
        if self.point_counts is None or other.point_counts is None:
            return other if self.point_counts is None else self
        rows, columns = map(max, self.point_counts, other.point_counts)
        return ScatterSizes(min(self.stride, other.stride), (rows, columns))

    def get_point_counts(self, views: Views) -> tuple[int, int]:
        return self.point_counts or TRACED_POINT_COUNTS[views.num_rows > 1]

    def has_enough_points(
        self, background: AbstractPhantom, views: Views, tolerance: float
    ) -> Bool[Array, ""]:
        """Whether traced values still fit these sizes."""
        needed = jnp.stack(_count_intervals(background, views, tolerance))
        available = np.maximum(np.subtract(self.get_point_counts(views), 1), MIN_INTERVAL_COUNT)
        return (needed <= MAX_STRETCH * available).all()


def _count_points(interval_count: float) -> int:
    """An odd number, so that one is in the middle."""
    return 1 if interval_count < MIN_INTERVAL_COUNT else 2 * math.ceil(interval_count / 2) + 1

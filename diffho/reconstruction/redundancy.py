"""How much each ray counts: the rays that measure a line share it.

The default rule serves full, short, many-turn, sparse and half-fan scans. It is continuous in the
angles and in the detector's offset, so that an optimiser meets no jump.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, safe_divide
from .._core.parts import Requirement
from ..geometry import AbstractGeometry, Patch
from ..geometry.angles import TURN, smoothstep
from ..geometry.gantry import CENTRED
from ..measurement import Scan
from .parker import compute_parker_fractions, list_parker_requirements

PerView = Float[Array, " view"]
PerRay = Float[Array, "view 1 bin"]

# The most gaps between views that count as holes in the scan. More of them are its sampling.
MOST_HOLES = 4
# The views across the circle start to take over a gap's lines at this many steps, and have all
# of them at twice that.
NARROWEST_HOLE = 1.5
# The views on either side stand in for a gap of up to three steps, within these angles. From
# twice that they do not, and a line that no other view measures is missing.
BRIDGED = np.deg2rad([6.0, 60.0]).tolist()
# Gaps much wider than this say little about the step between views.
WIDEST_USUAL_STEP = np.deg2rad(20.0).item()
# The steps over which a view's share fades towards a hole. More would waste dose. Fewer leave
# streaks: on a short scan, a uniform disc is off by 0.5% with four and by 2% with two.
FADE_STEPS = 4


class _Coverage(NamedTuple):
    """The angle that each view stands for, and the holes between the views."""

    spans: PerView
    step: Scalar
    hole_middles: Float[Array, " hole"]
    hole_widths: Float[Array, " hole"]

    @staticmethod
    def of(angles: PerView) -> "_Coverage":
        order = jnp.argsort(angles)
        # Starting after the widest gap keeps views that repeat an angle together.
        order = jnp.roll(order, -1 - jnp.argmax(_gaps_after(angles[order])))
        gaps = _gaps_after(angles[order])
        widest, places = jax.lax.top_k(gaps, min(MOST_HOLES + 1, len(gaps)))
        step = _usual_step(gaps[:-1])
        if len(gaps) > MOST_HOLES:
            step = jnp.maximum(step, widest[-1] / NARROWEST_HOLE)
        bridged = jnp.maximum(jnp.clip(3 * step, *BRIDGED), NARROWEST_HOLE * step)
        covered = gaps + smoothstep(gaps / bridged - 1) * (step - gaps)
        repeats = 1 - smoothstep(2 * gaps[:-1] / step)
        spans = (covered + jnp.roll(covered, 1)) / 2
        spans = _sums_over_repeats(
            spans / _sums_over_repeats(jnp.ones_like(spans), repeats), repeats
        )
        middles, widths = (angles[order][places] + widest / 2)[:MOST_HOLES], widest[:MOST_HOLES]
        return _Coverage(jnp.zeros_like(spans).at[order].set(spans), step, middles, widths)

    def claim(self, angle: Array) -> Array:
        """The claim on a line of a ray from this angle: 1 within the scan, and 0 in a hole."""
        claim = jnp.ones_like(angle)
        for middle, width in zip(self.hole_middles, self.hole_widths, strict=True):
            apart = angle - middle
            outside = abs(apart - TURN * jnp.round(apart / TURN)) - (width - self.step) / 2
            depth = smoothstep(width / (NARROWEST_HOLE * self.step) - 1)
            claim *= 1 - depth * (1 - smoothstep(outside / (FADE_STEPS * self.step)))
        return claim


def _gaps_after(angles: PerView) -> PerView:
    """For angles in their order round the circle."""
    gaps = jnp.diff(angles)
    gaps = jnp.where(gaps < 0, gaps + TURN, gaps)
    return jnp.append(gaps, TURN - gaps.sum())


def _usual_step(gaps: Array) -> Scalar:
    """The mean gap, with each weighted by its width so that repeated angles do not count."""
    votes = gaps / (1 + (gaps / WIDEST_USUAL_STEP) ** 4)
    # Views that are all at one angle stand for the whole circle.
    return (jnp.sum(votes * gaps) + 1e-9 * TURN) / (jnp.sum(votes) + 1e-9)


def _sums_over_repeats(values: PerView, links: Float[Array, " view-1"]) -> PerView:
    """Each value plus all the others, each times the product of the links between the two."""
    both_ways = jnp.stack([values, values[::-1]], axis=1)
    to_next = jnp.pad(jnp.stack([links, links[::-1]], axis=1), ((0, 1), (0, 0)))

    def step(carried: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        return (carried + item[0]) * item[1], carried

    _, earlier = jax.lax.scan(step, jnp.zeros(2, values.dtype), (both_ways, to_next))
    return values + earlier[:, 0] + earlier[::-1, 1]


class _Detector(NamedTuple):
    """The bins that all views have: their middle and nearer end, from the origin's shadow."""

    shift: Scalar
    short_side: Scalar

    @staticmethod
    def of(geometry: AbstractGeometry) -> "_Detector":
        offset, half = geometry.half_fan_offset(), geometry.num_bins / 2
        before, after = half - offset.max(), half + offset.min()
        return _Detector((after - before) / 2, jnp.minimum(before, after))

    def half_fan(self) -> Scalar:
        """From 0 for a centred detector to 1 for one whose far side must stand in for the near."""
        return smoothstep(abs(self.shift) / CENTRED - 1)

    def claim(self, bins: Array) -> Array:
        """The claim on a line of the ray at these bins from the origin's shadow."""
        inside = jnp.sign(self.shift) * bins + self.short_side
        fade = jnp.maximum(jnp.minimum(2 * abs(self.shift), self.short_side), 1)
        return 1 - self.half_fan() * (1 - smoothstep(inside / fade))


def mirrored_bins(geometry: AbstractGeometry) -> tuple[Scalar, Scalar]:
    """How far before the first bin and after the last a half fan's filtered data are read."""
    detector = _Detector.of(geometry)
    reach = 2 * detector.shift * detector.half_fan()
    return jnp.maximum(reach, 0), jnp.maximum(-reach, 0)


def _compute_source_angles(scan: Scan) -> PerView:
    return jnp.arctan2(scan.all_views.source[:, 0], scan.all_views.source[:, 1])


def _compute_automatic_fractions(
    scan: Scan, patch: Patch, coverage: _Coverage | None
) -> PerRay | float:
    if coverage is None:
        return 0.5
    angles, view = _compute_source_angles(scan), patch.views.index[:, None, None]
    detector = _Detector.of(scan.geometry)
    # The ray (t, γ) is measured again as (t + π − 2γ, −γ).
    opposite = angles[view] + np.pi - 2 * patch.rays().fan_angle
    bins = patch.bins() - patch.views.upright.middle_bin[:, None, None]
    own = coverage.claim(angles[view]) * detector.claim(bins)
    return safe_divide(own, own + coverage.claim(opposite) * detector.claim(-bins))


class Redundancy(NamedTuple):
    """A rule for each ray's fraction of its line, and the geometries for which it is defined."""

    compute_fractions: Callable[[Scan, Patch, _Coverage | None], PerRay | float]
    list_requirements: Callable[[AbstractGeometry], Iterable[Requirement]] = lambda geometry: ()


REDUNDANCIES = {
    "auto": Redundancy(_compute_automatic_fractions),
    "full": Redundancy(lambda scan, patch, coverage: 0.5),
    "parker": Redundancy(
        lambda scan, patch, coverage: compute_parker_fractions(scan, patch),
        list_parker_requirements,
    ),
}


def ray_weights(
    scan: Scan, patch: Patch, *, redundancy: str = "auto", view_weights: PerView | None = None
) -> PerRay:
    """The angle that each ray stands for, times its fraction of its line.

    That is π/views for an evenly spaced full scan.
    """
    everything, view = scan.all_views, patch.views.index[:, None, None]
    coverage = None if scan.layout.is_even_scan else _Coverage.of(_compute_source_angles(scan))
    if coverage is None:
        spans = jnp.full(len(everything), TURN / len(everything), everything.source.dtype)
    else:
        spans = coverage.spans
    if view_weights is not None:
        spans *= view_weights * (spans.sum() / (spans * view_weights).sum())
    fractions = REDUNDANCIES[redundancy].compute_fractions(scan, patch, coverage)
    return jnp.broadcast_to(spans[view] * fractions, (len(view), 1, patch.shape[1]))

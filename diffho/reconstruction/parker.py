"""Parker's redundancy weights for a short scan (Med. Phys. 9, 254, 1982).

The arc from the first view to the last is π + 2δ. Where it exceeds the minimum, δ takes the place
of half the fan angle, so that every view between the two ends is used.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, namespace
from .._core.parts import Requirement
from ..geometry import AbstractGeometry, Patch, Views
from ..geometry.angles import TURN
from ..geometry.gantry import CENTRED
from ..measurement import Scan

# The gap between the arc's ends is at least this many times any gap inside the arc.
MIN_END_GAP_RATIO = 1.5
# A gap inside the arc may be this many times the mean step, or this wide in radians.
MAX_INNER_GAP_STEPS, MAX_INNER_GAP = 3.0, np.deg2rad(6.0).item()
# In radians. It covers the rounding of float32 angles.
ANGLE_TOLERANCE = 1e-5


class _Arc(NamedTuple):
    """The source's arc, which is the circle without its widest gap. Angles are in radians."""

    view_angles: Float[Array, " view"]  # from the arc's start
    length: Scalar
    widest_inner_gap: Scalar


def _find_arc(views: Views) -> _Arc:
    """It also runs on NumPy leaves."""
    xp = namespace(views)
    angles = xp.arctan2(views.source[:, 0], views.source[:, 1])
    ordered = xp.sort(angles)
    gaps = xp.diff(ordered, prepend=ordered[-1:] - TURN)
    is_widest = np.arange(len(gaps)) == gaps.argmax()
    from_start = angles - ordered[gaps.argmax()]
    from_start = xp.where(from_start < 0, from_start + TURN, from_start)
    return _Arc(from_start, TURN - gaps.max(), xp.where(is_widest, 0, gaps).max())


def list_parker_requirements(geometry: AbstractGeometry) -> Iterator[Requirement]:
    """The conditions under which the weights are defined. It also runs on NumPy leaves."""
    views = geometry.views().as_upright()
    xp, arc, zero = namespace(views), _find_arc(views), 0 * views.index
    step = arc.length / max(len(views) - 1, 1)
    fan_angle = 2 * abs(Patch(views, zero, zero, (1, views.num_bins)).rays().fan_angle).max()
    message = "redundancy='parker' needs {}. Use redundancy='auto', which serves every scan."
    yield (
        TURN - arc.length >= MIN_END_GAP_RATIO * arc.widest_inner_gap,
        message.format("a short scan, but geometry.angles cover the whole circle"),
    )
    # The two end views stand for half a step beyond the arc each.
    actual, expected = arc.length + step, np.pi + fan_angle
    sizes = f" ({expected:.3f} rad), but they cover {actual:.3f} rad" if xp is np else ""
    yield (
        actual >= expected - ANGLE_TOLERANCE,
        message.format(f"geometry.angles to cover π plus the fan angle{sizes}"),
    )
    yield (
        arc.widest_inner_gap <= xp.maximum(MAX_INNER_GAP_STEPS * step, MAX_INNER_GAP),
        message.format("one unbroken arc, but geometry.angles have a gap inside theirs"),
    )
    yield (
        abs(geometry.half_fan_offset()).max() <= CENTRED,
        message.format(f"a centred detector, but geometry.offset exceeds {CENTRED:g} bin"),
    )


def _compute_ramp(distance: Array, width: Array) -> Array:
    """sin², from 0 at a `distance` of 0 to 1 at `width`. Without a width there is no redundancy."""
    has_width = width > ANGLE_TOLERANCE
    phase = jnp.clip(distance / jnp.where(has_width, width, 1), 0, 1)
    return jnp.where(has_width, jnp.sin(np.pi / 2 * phase) ** 2, 1)


def compute_parker_fractions(scan: Scan, patch: Patch) -> Float[Array, "view 1 bin"]:
    """Each ray's fraction of its line. The ray (β, γ) is measured again as (β + π − 2γ, −γ)."""
    arc, gamma = _find_arc(scan.all_views), patch.rays().fan_angle
    beta, overscan = arc.view_angles[patch.views.index[:, None, None]], arc.length - np.pi
    rising = _compute_ramp(beta, overscan + 2 * gamma)
    return rising * _compute_ramp(arc.length - beta, overscan - 2 * gamma)

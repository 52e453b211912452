"""The range that a list of view angles covers."""

import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import namespace

TURN = 2 * np.pi
# Views are a short scan if their widest gap is at least this wide, and this many times the next.
SHORT_SCAN_GAP = np.pi / 6
SHORT_SCAN_RATIO = 2.5


def smoothstep(x: Array) -> Array:
    """Rises from 0 at x = 0 to 1 at x = 1, with no slope at either end."""
    x = namespace(x).clip(x, 0, 1)
    return x * x * (3 - 2 * x)


def respaced(angles: Float[Array, " view"], num_views: int) -> Float[Array, " num_views"]:
    """`num_views` even angles over the range of these, or round the circle if that is unclear."""
    if len(angles) == num_views:
        return angles
    xp, steps = namespace(angles), np.arange(num_views)
    circle, fractions = xp.asarray(TURN * steps / num_views), steps / max(num_views - 1, 1)
    if len(angles) == 1:
        return circle
    angles = xp.unwrap(angles.astype(float))
    step = (angles[-1] - angles[0]) / (len(angles) - 1)
    closes = abs(abs(step) * len(angles) - TURN) < 0.1 * abs(step)
    even = angles[0] + xp.where(
        closes, xp.sign(step) * circle, (angles[-1] - angles[0]) * fractions
    )
    around = xp.sort(angles % TURN)
    gaps = xp.diff(around, prepend=around[-1:] - TURN)
    next_gap, widest = xp.sort(gaps)[-2:]
    is_short = (widest > SHORT_SCAN_GAP) & (widest > SHORT_SCAN_RATIO * next_gap)
    uneven = xp.where(is_short, around[gaps.argmax()] + (TURN - widest) * fractions, circle)
    # Scanners record their angles rounded, and with some jitter.
    return xp.where(xp.allclose(xp.diff(angles), step, rtol=0.2), even, uneven)

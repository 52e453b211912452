"""Short filters."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float


def correlate(data: Array, taps: Float[Array, " taps"], axis: int) -> Array:
    """Correlate with an odd number of centred taps along `axis`; zero lies beyond the ends."""
    size, half = data.shape[axis], len(taps) // 2
    padding = [(0, 0)] * data.ndim
    padding[axis] = (half, half)
    padded = jax.numpy.pad(data, padding)
    shifted = (jax.lax.slice_in_dim(padded, k, k + size, axis=axis) for k in range(len(taps)))
    return sum((taps[k] * part for k, part in enumerate(shifted)), jax.numpy.zeros_like(data))


def faded(by_lag: Array, fade: Callable[[np.ndarray, int], np.ndarray]) -> Array:
    """Values at lags 0, 1, …, −1, times `fade(lags, length)` along each axis."""
    for axis, n in enumerate(by_lag.shape[::-1]):
        by_lag *= fade(np.fft.fftfreq(n, 1 / n), n).astype(by_lag.dtype).reshape(-1, *[1] * axis)
    return by_lag

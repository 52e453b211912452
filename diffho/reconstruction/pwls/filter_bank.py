"""A preconditioner for H = PᵀWP + R, from the filters that H resembles at each place."""

import functools
import math
import operator
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._core.arrays import safe_divide
from ...phantoms.lines import total
from ..base import Image
from .block_gradients import Stack
from .field import Field, along_axes, linear_weights, on_axis
from .penalty import Penalty

Spectrum = Float[Array, "*frequency"]

# The filters in a bank, and the widest range of data's weight over penalty's that they span.
FILTERS, RATIOS = 3, 1e3
# The FFT's size, and the width of the window on a pixel's response, in sides of the field.
PADDING, FADE = 1.25, 0.25
# The width, in pixels, over which the shares are smoothed.
BLUR = 2.0


def padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Room between opposite edges, in sizes that the FFT is fast at."""
    fast = sorted(odd << power for odd in (1, 3, 5, 7, 9, 15) for power in range(22))
    return tuple(next(n for n in fast if n >= math.floor(PADDING * size)) for size in shape)


def local_spectrum(
    product: Callable[[Stack], Stack], pixel: Int[Array, " axis"], like: Image
) -> Spectrum:
    """The filter that a symmetric map resembles at `pixel`, on a padded field's frequencies."""
    shape, padded = like.shape, padded_shape(like.shape)
    lags = [
        on_axis(np.arange(size), axis, like.ndim) - pixel[axis] for axis, size in enumerate(shape)
    ]
    impulse = functools.reduce(operator.and_, (lag == 0 for lag in lags))
    # Fading out long lags blurs the views' spokes, whose directions change from place to place.
    distance = sum((lag.astype(like.dtype) / (FADE * max(shape))) ** 2 for lag in lags)
    response = product(impulse[None].astype(like.dtype))[0] * jnp.exp(-distance / 2)
    response = jnp.pad(response, [(0, extra) for extra in np.subtract(padded, shape)])
    spectrum = jnp.fft.rfftn(jnp.roll(response, -pixel, tuple(range(like.ndim))))
    # What few views or a short arc miss at this pixel they see at another. A floor at the mean
    # allows for that, and halves their steps under a weak penalty.
    return abs(spectrum) + response.max()


def penalty_spectrum(strengths: list[Array], shape: tuple[int, ...]) -> Spectrum:
    """That of R, with one strength for each array axis."""
    padded, spectrum = padded_shape(shape), jnp.zeros((), strengths[0].dtype)
    for axis, (strength, size) in enumerate(zip(strengths, padded, strict=True)):
        frequencies = (np.fft.rfftfreq if axis == len(shape) - 1 else np.fft.fftfreq)(size)
        # Half a step stands for zero, where R vanishes but the data may not fill in for it.
        gains = 4 * np.sin(np.pi * np.maximum(abs(frequencies), 0.25 / max(padded))) ** 2
        spectrum += strength * on_axis(gains.astype(spectrum.dtype), axis, len(shape))
    return spectrum


def _smoothed(image: Image, mask: Image) -> Image:
    """The mean of the nearby pixels of the field."""
    lags = (np.subtract.outer(np.arange(size), np.arange(size)) for size in image.shape)
    bells = [np.exp(-((lag / BLUR) ** 2) / 2) * (abs(lag) < 4 * BLUR) for lag in lags]
    matrices = [jnp.asarray(bell, image.dtype) for bell in bells]
    return safe_divide(*along_axes(matrices, jnp.stack([image * mask, mask])))


@final
class FilterBank(eqx.Module):
    """M⁻¹ = TᵀT, where T = Σₖ filterₖ·diag(shareₖ).

    Near a pixel, H is about a·F + b·R for fixed filters F and R. The data's weight a changes a
    hundredfold from the body to the air, and b does not follow it, so no one filter fits however
    it is scaled. Each pixel is therefore shared between the filters for the two nearest a/b.
    """

    shares: Float[Array, "filter *image"]
    filters: Float[Array, "filter *frequency"]

    @staticmethod
    def of(
        of_data: Callable[[Stack], Stack], coverage: Image, penalty: Penalty, field: Field
    ) -> "FilterBank":
        """`of_data` applies PᵀWP, and `coverage` is PᵀW·1."""
        shape, mask = coverage.shape, field.mask().astype(coverage.dtype)
        middle = field.counts // 2
        best = jnp.stack(jnp.unravel_index(jnp.argmax(coverage), shape)).astype(middle.dtype)
        pixel = jnp.where(coverage[*middle] > 0, middle, best)
        coverage = _smoothed(coverage, mask)
        data = local_spectrum(of_data, pixel, coverage)
        a = safe_divide(coverage, coverage[*pixel])
        # A trace of penalty keeps the filters finite where there is none.
        least = 1e-4 * data.mean() + jnp.finfo(data.dtype).tiny ** 0.25
        strengths = [_smoothed(mask * (strength + least), mask) for strength in penalty.strengths]
        roughness = penalty_spectrum([strength[*pixel] for strength in strengths], shape)
        b = safe_divide(total(strengths), total(strengths)[*pixel]) + 1 - mask
        highest = jnp.maximum(jnp.max(a / b * mask), 1)
        lowest = jnp.clip(jnp.min(a / b, where=mask > 0, initial=1), highest / RATIOS, highest / 2)
        ratios = jnp.clip(a / b, lowest, highest)
        places = jnp.log(ratios / lowest) / jnp.log(highest / lowest) * (FILTERS - 1)
        shares = linear_weights(places.ravel(), FILTERS).T.reshape(FILTERS, *shape)
        nodes = lowest * (highest / lowest) ** np.linspace(0, 1, FILTERS, dtype=data.dtype)
        nodes = on_axis(nodes, 0, 1 + len(shape))

        def diagonal(ratio: Array) -> Array:
            return ratio * data.mean() + roughness.mean()

        return FilterBank(
            shares * mask / jnp.sqrt(b * diagonal(ratios)),
            jnp.sqrt(diagonal(nodes) / (nodes * data + roughness)),
        )

    def __call__(self, residuals: Stack) -> Stack:
        shape = residuals.shape[1:]
        padded, axes = padded_shape(shape), tuple(range(-len(shape), 0))
        parts = jnp.fft.rfftn(residuals[:, None] * self.shares, padded, axes)
        whitened = jnp.sum(parts * self.filters, axis=1, keepdims=True)
        parts = jnp.fft.irfftn(whitened * self.filters, padded, axes)
        return jnp.sum(parts[..., *map(slice, shape)] * self.shares, axis=1)

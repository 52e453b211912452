"""Filtering along the detector's rows, from all the data to a window of the result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.arrays import HIGHEST, take
from ..geometry import Views
from .filters import AbstractFilter

# Up to this many outputs a matrix product beats the FFT.
MATRIX_OUTPUTS = 512


def period_for(bins: int) -> int:
    return 1 << (2 * bins - 1).bit_length()


def ramp_kernel(
    filter: AbstractFilter, views: Views, overhang: int
) -> Float[Array, "*view period"]:
    """The windowed Ram-Lak kernel for bins of unit size, at lags 0, 1, …, −1.

    It is long enough to give `overhang` bins past the detector's ends.
    """
    return _kernel(filter, views, overhang, is_hilbert=False)


def hilbert_kernel(
    filter: AbstractFilter, views: Views, overhang: int
) -> Float[Array, "*view period"]:
    """The same for the Hilbert transform, whose kernel is −2π·lag times Ram-Lak's."""
    return _kernel(filter, views, overhang, is_hilbert=True)


def _kernel(filter: AbstractFilter, views: Views, overhang: int, *, is_hilbert: bool) -> Array:
    def factor(lags: np.ndarray) -> np.ndarray | float:
        return -2 * np.pi * lags if is_hilbert else 1.0

    period, dtype = period_for(views.num_bins), views.source.dtype
    lags = np.fft.fftfreq(period, 1 / period)
    ram_lak = np.where(lags == 0, 1 / 4, -(lags % 2) / (np.pi * np.maximum(abs(lags), 1)) ** 2)
    spectrum = np.fft.rfft(ram_lak * factor(lags))
    spectrum = 1j * spectrum.imag.astype(dtype) if is_hilbert else spectrum.real.astype(dtype)
    kernel = jnp.fft.irfft(spectrum * filter.sampled(period, dtype), period)
    if (longer := period_for(views.num_bins + overhang)) > period:
        # Every window leaves the same far tail, so the shorter lags stay as they are.
        lags = np.fft.fftfreq(longer, 1 / longer)
        tail = (-0.5 * factor(lags) / (np.pi * np.maximum(abs(lags), 1)) ** 2).astype(dtype)
        kernel = jnp.where(abs(lags) <= period // 2, jnp.tile(kernel, longer // period), tail)
    view = views.upright
    if not view.is_arc:
        return kernel
    angles = lags.astype(dtype) * (view.bin_spacing * view.convergence)[0]
    # Longer lags join no two bins, and could reach the pole at half a circle.
    is_used = (abs(lags) < views.num_bins) | (
        (abs(lags) < views.num_bins + overhang) & (abs(angles) < 3)
    )
    return kernel / jnp.sinc(jnp.where(is_used, angles, 0) / np.pi) ** (1 if is_hilbert else 2)


def toeplitz(kernel: Float[Array, " period"], shape: tuple[int, int], lead: Array | int) -> Array:
    """The matrix kernel[i + lead − j]. Whole rows are copied, which is fast both ways."""
    rows, columns = shape
    length = rows + columns
    backwards = jnp.roll(kernel[::-1], lead + rows)
    line = jnp.concatenate([backwards] * -(-length // len(kernel)))[:length]
    starts = jnp.arange(rows - 1, -1, -1, dtype=np.int32)
    return jax.vmap(lambda start: jax.lax.dynamic_slice(line, (start,), (columns,)))(starts)


class Convolution(eqx.Module):
    """out[i] = Σⱼ kernel[i + lead − j]·data[j] along the last axis, for i below `shape[0]`."""

    kernel: Float[Array, "*view period"]
    lead: Int[Array, ""] | int
    # The matrix itself, or the kernel's spectrum.
    weights: Array
    shape: tuple[int, int] = eqx.field(static=True)

    @staticmethod
    def of(kernel: Array, lead: Array | int, shape: tuple[int, int]) -> "Convolution":
        if kernel.ndim == 1 and shape[0] <= MATRIX_OUTPUTS:
            return Convolution(kernel, lead, toeplitz(kernel, shape, lead), shape)
        spectrum = jnp.fft.rfft(jnp.roll(kernel, -lead, axis=-1))
        return Convolution(kernel, lead, spectrum[..., None, :], shape)

    def _apply(self, data: Array, transposed: bool) -> Array:
        if not jnp.iscomplexobj(self.weights):
            # With more than two axes, the gradient in the matrix would transpose the data twice.
            rows, axes = data.reshape(-1, data.shape[-1]), ((1,), (0 if transposed else 1,))
            product = jax.lax.dot_general(rows, self.weights, (axes, ((), ())), precision=HIGHEST)
            return product.reshape(*data.shape[:-1], -1)
        period = self.kernel.shape[-1]
        spectrum = self.weights.conj() if transposed else self.weights
        result = jnp.fft.irfft(jnp.fft.rfft(data, period) * spectrum, period)
        return result[..., : self.shape[transposed]]

    def __call__(self, data: Float[Array, "view row bin"]) -> Float[Array, "view row window"]:
        return self._apply(data, transposed=False)

    def of_part(self, data: Float[Array, "view row part"], first: Int[Array, " view"]) -> Array:
        """The result for data that are zero but for a few bins, from `first` on in each view."""
        lags = np.subtract.outer(np.arange(self.shape[0]), np.arange(data.shape[-1])).astype(
            np.int32
        )
        index = (lags + self.lead - first[:, None, None]) % self.kernel.shape[-1]
        if self.kernel.ndim == 2:
            index += self.kernel.shape[-1] * np.arange(len(first), dtype=np.int32)[:, None, None]
        taps = take(self.kernel.ravel(), index)
        return jnp.einsum("vij,vrj->vri", taps, data, precision=HIGHEST)

    def transpose(self, data: Float[Array, "view row window"]) -> Float[Array, "view row bin"]:
        return self._apply(data, transposed=True)

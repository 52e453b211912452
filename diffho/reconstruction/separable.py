"""A cheap model of the noise in a filtered backprojection.

Each view's noise is taken to follow one trend along the bins, and every column of voxels to be
alike. That gives the mean pixel variance and the matrices that precondition the exact solve.
"""

import functools
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Scalar, inner, safe_divide, take
from .._core.batching import batch_size, map_batches, sum_batches
from ..geometry import Patch
from ..measurement import RayNoise
from .assembly import upper_covariance
from .convolution import Convolution, period_for, toeplitz
from .explicit import bin_weights, row_weights
from .interpolation import PADDING, Columns

if TYPE_CHECKING:
    from .operator import FilteredBackprojection

# The most e-foldings of variance across a window. More than this is an edge, and not a trend.
STEEPEST = 2.0


class SeparableNoise(eqx.Module):
    """What the views of `operator` contribute, for weighted data with `noise`."""

    operator: "FilteredBackprojection"
    noise: RayNoise
    # The data variance that the grid sees, averaged over its rows, times their gain.
    variance: Float[Array, "view bin"]
    # How much the pixels weigh each filtered bin's variance, and its covariance with the next.
    usage: Float[Array, "2 view window"]

    @staticmethod
    def of(operator: "FilteredBackprojection", noise: RayNoise) -> "SeparableNoise":
        backprojector = operator.backprojector
        variance = noise.diagonal()
        if backprojector.grid.ndim == 3:
            gains = _row_gains(operator)
            variance = jnp.sum(gains[:, :, None] * variance, axis=1, keepdims=True)
        bins = backprojector.window.shape[1]
        plane = len(backprojector.x)

        def usage(window: Patch) -> Float[Array, "view 3 padded"]:
            index, left, right = backprojector.columns(window)[:3]
            terms = jnp.stack([left**2, right**2, 2 * left * right], axis=-1) / plane
            return jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=bins + 2))(
                terms, index
            )

        size = batch_size(len(variance), 3 * plane)
        sums = map_batches(usage, backprojector.window, size)
        own = sums[:, 1:-1, 0] + sums[:, :-2, 1]
        with_next = sums[:, 1:-1, 2] * (np.arange(bins) < bins - 1)
        return SeparableNoise(operator, noise, variance[:, 0], jnp.stack([own, with_next]))

    def mean_variance(self) -> Scalar:
        """Exact for a fan beam with uncorrelated data."""
        convolution = self.operator.convolution
        kernel = convolution.kernel

        def total(products: Array, usage: Array) -> Scalar:
            summed = Convolution.of(products, convolution.lead, convolution.shape)
            return inner(usage, summed(self.variance[:, None])[:, 0])

        # `total` is linear in the kernel's products. Its coefficients do not depend on the
        # filter, so a search over filters computes them once.
        zeros = jnp.zeros(kernel.shape, kernel.dtype)
        own, with_next = (jax.grad(total)(zeros, usage) for usage in self.usage)
        return inner(kernel, own * kernel + with_next * jnp.roll(kernel, -1, axis=-1))

    def _profile(self) -> Float[Array, "view padded"]:
        """Each view's data variance across the window, as the exponential that fits its trend.

        Only an exponential passes through the filter without leaking into its stop band.
        """
        usage, bins = self.usage[0], self.usage.shape[-1]
        # A half fan's window may hang over either end of the rows.
        padded = jnp.pad(self.variance, ((0, 0), (bins, bins)))
        near = jax.lax.dynamic_slice_in_dim(padded, bins + self.operator.convolution.lead, bins, 1)
        shares = jnp.pad(safe_divide(usage, usage.sum(axis=1, keepdims=True)), ((0, 0), PADDING))

        def mean(values: Array) -> Float[Array, "view 1"]:
            return jnp.sum(shares * values, axis=1, keepdims=True)

        near = jnp.pad(near, ((0, 0), PADDING))
        place = jnp.arange(shares.shape[1], dtype=near.dtype)
        place -= mean(place)
        # The kernel's tails bring in noise even where the nearest rays have no weight.
        level = mean(near) + 1e-4 * self.variance.mean(axis=1, keepdims=True)
        rate = safe_divide(mean(place * near), level * mean(place**2))
        trend = jnp.exp(rate.clip(-STEEPEST / bins, STEEPEST / bins) * place)
        return level * trend / jnp.maximum(mean(trend), 1)

    def noisy_columns(self) -> Columns:
        """How the pixels read filtered data of unit variance that stand for the real ones."""
        columns, deviation = self.operator.backprojector.columns(), jnp.sqrt(self._profile())
        left, right = (jax.vmap(take)(deviation, columns.bin + k) for k in (0, 1))
        return columns._replace(left=left * columns.left, right=right * columns.right)  # type: ignore[return-value]

    def _correlation(self, axis: int, period: int) -> Float[Array, " frequency"] | float:
        """The data noise's normalised power spectrum along the bins (−1) or rows (−2)."""
        if self.noise.blur is None:
            return 1.0
        taps = self.noise.blur.along_rows if axis == -1 else self.noise.blur.across_rows
        power = abs(jnp.fft.rfft(taps, max(period, 2 * len(taps)))) ** 2 / inner(taps, taps)
        shared = safe_divide(self.noise.shared_variance().sum(), self.noise.diagonal().sum())
        return 1 - shared + shared * power[: period // 2 + 1]

    def power_spectrum(self) -> Float[Array, "*view frequency"]:
        """Of a filtered row, for data of unit variance."""
        kernel, half = (
            self.operator.convolution.kernel,
            period_for(self.operator.patch.views.num_bins) // 2,
        )
        # A half fan's far tail would leak into the stop band, though few pixels reach it.
        kernel = jnp.concatenate([kernel[..., :half], kernel[..., -half:]], axis=-1)
        return abs(jnp.fft.rfft(kernel)) ** 2 * self._correlation(-1, kernel.shape[-1])

    def bin_tables(self) -> Float[Array, "#view padded padded"]:
        """The covariance of the filtered bins in the window, for data of unit variance."""
        lags = jnp.atleast_2d(jnp.fft.irfft(self.power_spectrum()))
        bins = self.operator.backprojector.window.shape[1]
        return jax.vmap(lambda row: jnp.pad(toeplitz(row, (bins, bins), 0), PADDING))(lags)

    def _coloured(self, weights: Float[Array, "... row"]) -> Float[Array, "... row"]:
        """`weights` times the data's correlation between rows."""
        rows = weights.shape[-1]
        if self.noise.blur is None:
            return weights
        lags = jnp.fft.irfft(self._correlation(-2, 2 * rows))
        return jnp.matmul(weights, toeplitz(lags, (rows, rows), 0), precision=HIGHEST)

    def plane_matrix(self, shift: Scalar) -> Float[Array, "pixel pixel"]:
        """The upper triangle of a plane's mean covariance, plus shift·I."""
        return upper_covariance(self.bin_tables(), self.noisy_columns(), shift)

    def column_matrix(self) -> Float[Array, "z z"]:
        """The mean covariance along a column, up to a factor."""
        weights = row_weights(self.operator, _sampled_columns(self.operator))
        levels = jnp.sum(self._profile()[:, PADDING[0] : -PADDING[1]] * self.usage[0], axis=1)
        coloured = self._coloured(weights)
        return jnp.einsum("v,vczr,vcwr->zw", levels, weights, coloured, precision=HIGHEST)

    def volume_matrix(self) -> Float[Array, "voxel voxel"]:
        """The covariance of a small volume, in which no two columns need be alike."""
        backprojector, tables = self.operator.backprojector, self.bin_tables()
        slices, size = backprojector.grid.shape[0], backprojector.grid.size
        gains = jnp.sum(_row_gains(self.operator), axis=1)

        def of_views(part: tuple[Array, Array, Columns]) -> Array:
            table, level, columns = part
            along = bin_weights(columns, backprojector.window.shape[1])
            in_plane = jnp.einsum(
                "vci,vij,vdj->vcd", along, tables[table], along, precision=HIGHEST
            )
            up = row_weights(self.operator, columns).swapaxes(1, 2).reshape(len(level), size, -1)
            across = jnp.einsum(
                "vpr,vqr->vpq", level[:, None, None] * up, self._coloured(up), precision=HIGHEST
            )
            across = across.reshape(len(level), slices, -1, slices, size // slices)
            return jnp.sum(across * in_plane[:, None, :, None, :], axis=0)

        which = jnp.arange(len(gains), dtype=np.int32) % len(tables)
        parts = (which, safe_divide(jnp.ones_like(gains), gains), self.noisy_columns())
        return sum_batches(of_views, parts, batch_size(len(gains), size**2)).reshape(size, size)


def _sampled_columns(operator: "FilteredBackprojection") -> Columns:
    """A few columns spread over the grid, to stand for them all."""
    backprojector = operator.backprojector
    y, x = (
        np.linspace(0, n - 1, 7).round().astype(int)[1::2] for n in backprojector.grid.shape[1:]
    )
    return backprojector.columns(chosen=(y[:, None] * backprojector.grid.shape[2] + x).ravel())  # type: ignore[return-value]


def _row_gains(operator: "FilteredBackprojection") -> Float[Array, "view row"]:
    """How much of each data row's variance reaches the mean voxel."""

    def of_views(columns: Columns) -> Array:
        return jnp.mean(row_weights(operator, columns) ** 2, axis=(1, 2))

    columns, (rows, _) = _sampled_columns(operator), operator.backprojector.window.shape
    each = columns.bin.shape[1] * operator.backprojector.grid.shape[0] * rows
    return map_batches(of_views, columns, batch_size(len(columns.bin), each, cpu=2**22))

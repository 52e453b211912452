"""The cheap model of a filtered backprojection's noise, with a term such as clutter added.

To a region much smaller than the body, views that share their noise look like independent ones
with that many times the power. The term then only colours each view's noise.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.arrays import HIGHEST, T, safe_divide
from ..measurement import DataCovariance, RayNoise
from ..measurement.covariance import AbstractSpectra
from .convolution import toeplitz
from .separable import SeparableNoise

if TYPE_CHECKING:
    from .operator import FilteredBackprojection

# A power law is no product of one spectrum along the bins and one across the rows. It is taken as
# a sum of products, which are right at these frequencies in cycles a row and linear between them.
BANDS = np.array([0.0, 0.06, 0.12, 0.2, 0.32, 0.5])


def separable_noise(operator: "FilteredBackprojection", noise: DataCovariance) -> SeparableNoise:
    own = SeparableNoise.of(operator, noise.rays)
    if (model := noise.stationary()) is None:
        return own
    shared = SeparableNoise.of(operator, RayNoise(model.strength))
    ratio = safe_divide(shared._profile().mean(axis=1), own._profile().mean(axis=1))
    return ColouredNoise(**vars(own), spectra=model.spectra, ratio=ratio, band=None)


@final
class ColouredNoise(SeparableNoise):
    """With `ratio` times `spectra` added in each view; in a cone beam, one `band` of it all."""

    spectra: AbstractSpectra
    ratio: Float[Array, " view"]
    band: Int[Array, ""] | None

    def power_spectrum(self) -> Float[Array, "view frequency"]:
        own, index = super().power_spectrum(), self.operator.patch.views.index
        along = jnp.linspace(0, 0.5, own.shape[-1], dtype=own.dtype)
        up = jnp.asarray(BANDS, own.dtype)[0 if self.band is None else self.band]
        shared = self.spectra.own(index, up[None], along)[:, 0] * self.spectra.overlap(index, along)
        return own * (1 + self.ratio[:, None] * shared)

    def _coloured(self, weights: Float[Array, "... row"]) -> Float[Array, "... row"]:
        rows = weights.shape[-1]
        period = max(2 * rows, 64)
        hats = [np.interp(np.fft.rfftfreq(period), BANDS, peak) for peak in np.eye(len(BANDS))]
        power = jnp.asarray(np.array(hats), weights.dtype)[self.band] * self._correlation(
            -2, period
        )
        lags = jnp.fft.irfft(power)
        return jnp.matmul(weights, toeplitz(lags, (rows, rows), 0), precision=HIGHEST)

    def _each_band(self, function: Callable[["ColouredNoise"], T]) -> T:
        bands = jnp.arange(len(BANDS))
        return jax.lax.map(lambda band: function(dataclasses.replace(self, band=band)), bands)

    def summed_volume(self) -> Float[Array, "voxel voxel"]:
        def add(band: Array, matrix: Array) -> Array:
            return matrix + dataclasses.replace(self, band=band).volume_matrix()

        zero = jnp.zeros((self.operator.grid.size,) * 2, self.ratio.dtype)
        return jax.lax.fori_loop(0, len(BANDS), add, zero)

    def columns_and_planes(
        self,
    ) -> tuple[Float[Array, "band z z"], Float[Array, "band pixel pixel"]]:
        """Each band's `column_matrix` and `plane_matrix`."""
        zero = jnp.zeros((), self.ratio.dtype)
        return self._each_band(lambda x: (x.column_matrix(), jnp.triu(x.plane_matrix(zero))))

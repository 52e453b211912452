"""A preconditioner for data whose views share noise, from a stationary model of it.

In units of each ray's own noise, the model is diagonal in waves along the bins, cosines across
the rows, and modes across the views. Neighbouring views see a long wave of the body in phase, so
few modes hold it, and the rest hold only the rays' own noise.
"""

from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.fft import dct, idct
from jaxtyping import Array, Complex, Float

from .._core.arrays import HIGHEST, safe_divide
from .._core.batching import lapack_call
from ..geometry.patches import PatchData
from ..measurement.covariance import AbstractSpectra, StationaryModel
from ..observers.preconditioners import AbstractPreconditioner

# Up to this many views, at any angles, get their own modes. More get cosines, whose cost grows
# no faster than the data.
FEW_VIEWS = 64
# The model leaks at least this fraction of the strongest mode into every other.
LEAK = 0.001
# Views agree with each other in more ways than the model knows, which leaves modes with no shared
# noise at all. Taking this fraction of its power halves the steps at a high dose.
UNDERSTATED = 0.3

Strengths = Float[Array, "mode along"]


def _own_modes(
    spectra: AbstractSpectra, along: Float[Array, " along"], levels: Float[Array, " view"]
) -> tuple[Strengths, Float[Array, "along view mode"]]:
    shared = spectra.coherence(along) * jnp.sqrt(levels) * jnp.sqrt(levels)[:, None]
    strengths, modes = lapack_call(lambda x: tuple(jax.lax.map(jnp.linalg.eigh, x)), shared)
    return strengths.T, modes


def _cosine_modes(spectra: AbstractSpectra, along: Float[Array, " along"], views: int) -> Strengths:
    lags = abs(np.fft.fftfreq(2 * views, 1 / (2 * views))).astype(along.dtype)
    return jnp.fft.rfft(spectra.coherence_by_lag(along, jnp.asarray(lags))).real[:, :views].T


@final
class Whitening(AbstractPreconditioner):
    """M⁻¹ = `scale`·Tᴴ·`gains`·T·`scale` + `rest`, which is for rays that share no noise."""

    scale: PatchData
    rest: PatchData
    phases: Complex[Array, "view 1 along"]
    modes: Float[Array, "along view mode"] | None
    gains: Float[Array, "mode up along"]

    @staticmethod
    def of(variance: PatchData, model: StationaryModel) -> "Whitening":
        """For the whole detector, whose rays have this `variance` of their own."""
        (views, rows, bins), dtype, (strength, spectra) = variance.shape, variance.dtype, model
        up = jnp.arange(rows, dtype=dtype) / (2 * rows)
        along = jnp.arange(bins // 2 + 1, dtype=dtype) / bins
        ratios = safe_divide((strength**2 / variance).sum((1, 2)), strength.sum((1, 2)))
        power = jnp.mean(ratios[:, None, None] * spectra.own(jnp.arange(views), up, along), axis=0)
        if views <= FEW_VIEWS:
            strengths, modes = _own_modes(spectra, along, safe_divide(ratios, ratios.mean()))
        else:
            strengths, modes = _cosine_modes(spectra, along, views), None
        strengths = jnp.maximum(strengths, 0) + LEAK * strengths.max(axis=0)
        # The wave at the Nyquist frequency must stay real.
        turns = (spectra.centers()[:, None, None] + (bins - 1) / 2) * along * (along < 0.5)
        gains = 1 / (1 + UNDERSTATED * power * strengths[:, None])
        # Cut off abruptly, the filter would weigh the body's rim far too heavily.
        shares = safe_divide(strength, strength.max(axis=2, keepdims=True))
        return Whitening(
            scale=jnp.sqrt(shares / variance),
            rest=jnp.where(shares > 0, (1 - shares) * gains.min(), 1) / variance,
            phases=jax.lax.complex(jnp.cos(2 * np.pi * turns), jnp.sin(2 * np.pi * turns)),
            modes=modes,
            gains=gains,
        )

    def _across_views(self, waves: Float[Array, "view up along"]) -> Float[Array, "view up along"]:
        if self.modes is None:
            return idct(self.gains * dct(waves, axis=0, norm="ortho"), axis=0, norm="ortho")
        by_mode = self.gains * jnp.einsum("fvm,vrf->mrf", self.modes, waves, precision=HIGHEST)
        return jnp.einsum("fvm,mrf->vrf", self.modes, by_mode, precision=HIGHEST)

    def __call__(self, residual: PatchData) -> PatchData:
        data, (_, rows, bins) = self.scale * residual, residual.shape
        waves = jnp.fft.rfft(data if rows == 1 else dct(data, axis=1, norm="ortho")) * self.phases
        waves = jax.lax.complex(self._across_views(waves.real), self._across_views(waves.imag))
        data = jnp.fft.irfft(waves * self.phases.conj(), bins)
        data = data if rows == 1 else idct(data, axis=1, norm="ortho")
        return self.scale * data + self.rest * residual

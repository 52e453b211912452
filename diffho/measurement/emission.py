"""The photons that a source sends, by view, fan angle and energy."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from .._core.arrays import Real
from ..geometry.upright import PerView
from .bowtie import Bowtie
from .spectra import PerEnergy


class SearchSampling(eqx.Module):
    """How a search samples a source's photons. All are arrays, so new values never recompile."""

    # Added to every seed, so that a search's photons are independent of those that confirm it.
    seed_offset: UInt32[np.ndarray, ""]
    # Whether each view meets the tolerance on its own, with the same random numbers as the others.
    resolves_views: Bool[np.ndarray, ""]
    # If the tube current is free: the one at which a run's error is judged, in place of each trial.
    tube_current: PerView | None


class Emission(eqx.Module):
    """`per_view` counts photons before the bowtie: in a view's whole beam, or per steradian."""

    energies: PerEnergy
    shares: PerEnergy
    per_view: PerView
    bowtie: Bowtie | None = None
    per_steradian: bool = eqx.field(static=True, default=False)
    # The least and the greatest energy at which a spectrum of many lines may end.
    voltages: tuple[Real, Real] = (0.0, 0.0)
    # `per_view` without its scale, so that a run does not depend on the exposure. None if even.
    tube_current: PerView | None = None
    search: SearchSampling | None = None

    def transmission(self, fan_angle: Array, energies: PerEnergy) -> Float[Array, "*ray energy"]:
        """The bowtie's, if there is one."""
        if self.bowtie is None:
            return jnp.ones((*fan_angle.shape, len(energies)), energies.dtype)
        return self.bowtie.transmission(fan_angle, energies)

"""Water correction: log data made proportional to the thickness of water that would give them."""

import math

import jax.numpy as jnp

from .._core.arrays import Scalar
from .._core.batching import batch_size, map_batches
from ..geometry import Patch
from ..geometry.patches import PatchData
from ..phantoms.materials import unit_attenuation
from .bowtie import Bowtie
from .spectra import PerEnergy

# Log data are concave in the thickness, so Newton's steps from zero never overshoot. The first is
# free, and these leave under 1e-5 of 400 mm of water for a tungsten tube behind 1 mm of aluminium.
NEWTON_STEPS = 3


def water_corrected(
    data: PatchData,
    patch: Patch,
    energies: PerEnergy,
    weights: PerEnergy,
    bowtie: Bowtie | None,
    nominal_energy: Scalar,
) -> tuple[PatchData, PatchData]:
    """Water's line integrals at `nominal_energy`, and their slope against `data`.

    `weights` are each energy's part of a reading, before the bowtie.
    """
    water = unit_attenuation("water", energies)
    nominal = unit_attenuation("water", nominal_energy)
    # Taken out of the sum, so that a thick ray's terms do not all round to zero.
    least = jnp.where(abs(weights) > 1e-9 * abs(weights).sum(), water, jnp.inf).min()
    excess = jnp.maximum(water - least, 0)

    def of_views(batch: tuple[PatchData, Patch]) -> tuple[PatchData, PatchData]:
        data, patch = batch
        shares = weights
        if bowtie is not None:
            shares *= bowtie.transmission(patch.rays().fan_angle, energies)
        shares /= shares.sum(-1, keepdims=True)
        thickness = jnp.maximum(data, 0) / (shares * water).sum(-1)
        for _ in range(NEWTON_STEPS):
            passed = shares * jnp.exp(-jnp.maximum(thickness, 0)[..., None] * excess)
            slope = (passed * water).sum(-1) / passed.sum(-1)
            reached = least * jnp.maximum(thickness, 0) - jnp.log(passed.sum(-1))
            thickness = jnp.maximum(thickness, 0) + (data - reached) / slope
        return nominal * thickness, nominal / slope

    size = batch_size(len(data), math.prod(patch.shape) * len(energies), cpu=2**20)
    return map_batches(of_views, (data, patch), size)

"""The energies at which an emission is transported, and the weight of each cell afterwards."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.arrays import HIGHEST
from ..collimation import Collimation
from ..emission import Emission
from ..spectra import PerEnergy
from .source import Cells

# A spectrum with up to MAX_LINE_COUNT lines is transported at its own. Any other is interpolated
# between nodes that are even in log E, from LOWEST_FRACTION of its least voltage to its greatest.
MAX_LINE_COUNT, ENERGY_NODE_COUNT, LOWEST_FRACTION = 8, 48, 0.1
# A run is judged on three spectra shaped like a tube's: Gaussians of this width in log E, with
# peaks from this fraction of the least voltage to this one of the greatest.
REFERENCE_WIDTH, PEAKS = 0.28, (0.45, 0.55)


class Plan(NamedTuple):
    energies: PerEnergy
    references: Float[Array, "spectrum energy"]
    cells: Cells
    # The fraction of a view's photons that each cell stands for.
    weights: Float[Array, "fan energy"]

    @staticmethod
    def from_emission(emission: Emission, beam: Collimation, fan_count: int) -> "Plan":
        energies, shares, dtype = emission.energies, emission.shares, emission.shares.dtype
        if len(energies) <= MAX_LINE_COUNT:
            references, importance = jnp.eye(len(energies), dtype=dtype), jnp.ones_like(energies)
        else:
            low, high = (jnp.log(jnp.asarray(x, dtype)) for x in emission.voltages)
            first = low + math.log(LOWEST_FRACTION)
            # The cubic needs one more node at each end.
            step = (high - first) / (ENERGY_NODE_COUNT - 3)
            nodes = first + step * jnp.arange(-1, ENERGY_NODE_COUNT - 1, dtype=dtype)
            positions = jnp.clip(jnp.log(jnp.maximum(energies, 1e-3)), first, high)
            basis = _evaluate_cubic_kernel((positions[:, None] - nodes) / step)
            # The score over the energy varies more slowly than the score, so it is interpolated.
            carried, energies = shares * energies, jnp.exp(nodes)
            shares = jnp.matmul(carried, basis, precision=HIGHEST) / energies
            peaks = jnp.linspace(low + math.log(PEAKS[0]), high + math.log(PEAKS[1]), 3)[:, None]
            references = jnp.exp(-0.5 * ((nodes - peaks) / REFERENCE_WIDTH) ** 2)
            importance = references.sum(0) + 0.15
        fan_count = 1 if emission.bowtie is None else fan_count
        cells = Cells.from_beam(jax.lax.stop_gradient(beam), importance, fan_count)
        angles, projection = cells.get_fan_quadrature()
        passed = jnp.matmul(projection, emission.transmission(angles, energies), precision=HIGHEST)
        references /= jnp.maximum(jax.lax.stop_gradient(energies), 1)
        return Plan(energies, references, cells, shares * passed)


def _evaluate_cubic_kernel(offset: Array) -> Array:
    """Catmull-Rom weights. Linear ones would overstate a score that is steep in the energy."""
    x = jnp.minimum(abs(offset), 2)
    return jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)

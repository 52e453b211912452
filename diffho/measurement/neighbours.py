"""Noise that neighbouring bins share because both have counted one photon."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..geometry.patches import PatchData
from ..phantoms.lines import total

Correlations = Float[Array, "channel channel view row bin"]

# Terms of the series for a square root. They leave 1e-4 when a bin shares 90% of its noise.
ROOT_TERMS = 32


def around(values: Array, beyond: str = "constant") -> Array:
    """The sum over each bin's four neighbours. `beyond` is how `jnp.pad` fills in missing ones."""
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 2) + [(1, 1)] * 2, beyond)
    return (
        padded[..., 1:-1, 2:]
        + padded[..., 1:-1, :-2]
        + padded[..., 2:, 1:-1]
        + padded[..., :-2, 1:-1]
    )


class Neighbours(eqx.Module):
    """S·B·S, for S = diag(`deviation`). B joins neighbours by the mean of their `correlations`."""

    deviation: PatchData
    correlations: Correlations

    def _correlated(self, units: PatchData) -> PatchData:
        def mixed(values: PatchData) -> PatchData:
            # Written out, this sum fuses with its neighbours, which a reduction does not.
            channels = values.reshape(-1, *values.shape[-3:])
            terms = map(jnp.multiply, self.correlations.swapaxes(0, 1), channels)
            return total(terms).reshape(units.shape)

        return (mixed(around(units)) + around(mixed(units))) / 2

    def __call__(self, data: PatchData) -> PatchData:
        return self.deviation * self._correlated(self.deviation * data)

    def coloured(self, noise: PatchData) -> PatchData:
        """Independent noise of this `deviation`, times √(1 + B)."""
        is_read = self.deviation != 0

        def add_term(
            order: Array, state: tuple[PatchData, PatchData]
        ) -> tuple[PatchData, PatchData]:
            factor = ((1.5 - order) / order).astype(noise.dtype)
            term = jnp.where(is_read, self._correlated(state[1]) * factor, 0)
            return state[0] + term, term

        units = jnp.where(is_read, noise / jnp.where(is_read, self.deviation, 1), 0)
        orders = jnp.arange(1, ROOT_TERMS)
        (summed, _), _ = jax.lax.scan(lambda x, k: (add_term(k, x), None), (units, units), orders)
        return jnp.where(is_read, summed * self.deviation, noise)

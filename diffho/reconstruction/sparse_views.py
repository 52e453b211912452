"""A preconditioner for a large plane that has more pixels than its views have bins under it.

Its covariance B·T·Bᵀ + floor·I is then singular but for the floor, and far from stationary.
Woodbury's identity inverts it with one matrix over those bins: Bᵀ·B + floor·T⁻¹.
"""

from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.arrays import HIGHEST, Scalar, add_at, take
from .._core.batching import lapack_call
from ..observers.preconditioners import AbstractPreconditioner, Cholesky
from .interpolation import PADDING, Columns

# A filter's stop band makes T singular. This much of its diagonal is far below the floor.
STOP_BAND = 1e-13


@final
class Woodbury(AbstractPreconditioner):
    """Row p of B has `weights[..., p]` at `index[..., p]`, in one list of all the views' bins."""

    index: Int[Array, "view 2 pixel"]
    weights: Float[Array, "view 2 pixel"]
    inner: Cholesky
    floor: Scalar

    @staticmethod
    def of(
        tables: Float[Array, "#view padded padded"], columns: Columns, floor: Scalar, samples: int
    ) -> "Woodbury":
        """For the Toeplitz `tables` of T. Any bins past the first `samples` are left out."""
        tables = tables[:, PADDING[0] : -PADDING[1], PADDING[0] : -PADDING[1]]
        width = min(tables.shape[-1], samples)
        bins = jnp.stack([columns.bin, columns.bin + 1], axis=1) - PADDING[0]
        is_read = (bins >= 0) & (bins < tables.shape[-1])
        bins = bins.clip(0, tables.shape[-1] - 1)
        bins -= bins.min(axis=(1, 2), keepdims=True)
        ends = jnp.minimum(jnp.cumsum(jnp.minimum(bins.max(axis=(1, 2)) + 1, width)), samples)
        starts = jnp.pad(ends[:-1], (1, 0)).astype(np.int32)
        index = starts[:, None, None] + bins
        is_read &= index < ends[:, None, None]
        weights = jnp.where(is_read, jnp.stack([columns.left, columns.right], axis=1), 0)
        index = jnp.minimum(index, samples - 1)
        # The inverse of a leading block of T comes from the leading rows of L⁻¹, for T = L·Lᵀ.
        whitening = lapack_call(_inverse_factors, tables[:, :width, :width])

        def add_view(view: Array, matrix: Array) -> Array:
            # The last views' rows are moved back to end at the last sample.
            top = jnp.minimum(starts[view], samples - width)
            rows = jnp.clip(index[view] - top, 0, width - 1) * samples

            def add_pair(other: Array, block: Array) -> Array:
                products = weights[view][:, None] * weights[other]
                return add_at(block, rows[:, None] + index[other], products)

            # Only the upper triangle is read.
            block = jax.lax.fori_loop(view, len(index), add_pair, jnp.zeros(width * samples))
            kept = (jnp.arange(width) < ends[view] - starts[view])[:, None]
            own = jnp.roll(kept * whitening[view % len(tables)], starts[view] - top, axis=1)
            block = _added(block.reshape(width, samples), floor * _gram(own), (0, top))
            return _added(matrix, block, (top, 0))

        is_unused = jnp.arange(samples) >= ends[-1]
        start = jnp.where(jnp.identity(samples, bool) & is_unused, 1.0, 0.0)
        matrix = jax.lax.fori_loop(np.int32(0), np.int32(len(index)), add_view, start)
        return Woodbury(index, weights, Cholesky.of_upper(matrix), floor)

    def __call__(self, residual: Array) -> Array:
        zeros = jnp.zeros(len(self.inner.factor), residual.dtype)
        solved = self.inner(add_at(zeros, self.index, self.weights * residual.ravel()))
        explained = jnp.sum(self.weights * take(solved, self.index), axis=(0, 1))
        return (residual - explained.reshape(residual.shape)) / self.floor

    def is_nearly_exact(self) -> bool:
        return True


def _inverse_factors(tables: Float[Array, "view bin bin"]) -> Float[Array, "view bin bin"]:
    identity = jnp.identity(tables.shape[-1], tables.dtype)

    def of_one(table: Array) -> Array:
        factor = jnp.linalg.cholesky(table + STOP_BAND * table[0, 0] * identity)
        return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)

    return jax.lax.map(of_one, tables)


def _gram(rows: Array) -> Array:
    return jnp.matmul(rows.T, rows, precision=HIGHEST)


def _added(matrix: Array, block: Array, corner: tuple[Array | int, Array | int]) -> Array:
    start = [jnp.int32(index) for index in corner]
    present = jax.lax.dynamic_slice(matrix, start, block.shape)
    return jax.lax.dynamic_update_slice(matrix, present + block, start)

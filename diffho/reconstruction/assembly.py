"""The covariance of backprojected pixels, from that of the filtered bins that they read."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, take
from .._core.batching import batch_size, sum_batches
from .interpolation import Columns

# A sum of this many views' gathers still compiles to one vectorised loop.
UNROLLED_VIEWS = 10
# Pixels a side of a tile: what a CPU's cache holds, and what fills an accelerator.
CPU_TILE, ACCELERATOR_TILE = 200, 2048


def upper_covariance(
    tables: Float[Array, "#view bin bin"], columns: Columns, shift: Scalar | float
) -> Float[Array, "pixel pixel"]:
    """Σᵥ Bᵥ·tables[v]·Bᵥᵀ + shift·I, for the sparse backprojection Bᵥ of `columns`.

    Only the tiles that touch the upper triangle are filled.
    """
    views, pixels = columns.bin.shape
    bins = tables.shape[-1]
    largest = CPU_TILE if jax.default_backend() == "cpu" else ACCELERATOR_TILE
    tiles = 1 if pixels < 2 * largest else -(-pixels // largest)
    side = -(-pixels // tiles)
    view = np.arange(views, dtype=np.int32)[:, None]
    unrolled = batch_size(views, 1, cpu=UNROLLED_VIEWS, other=UNROLLED_VIEWS)

    def numbers(tile: Array | int) -> Array:
        return jnp.minimum(tile * side, pixels - side) + np.arange(side)

    def part(tile: Array | int) -> list[Array]:
        # The last tile is moved back to end at the last pixel.
        return [jax.lax.dynamic_slice_in_dim(x, tile * side, side, 1) for x in columns[:3]]

    def with_bins(tile: Array | int) -> Float[Array, "view*bin side"]:
        """The covariance of each filtered bin with each of a tile's pixels."""
        index, left, right = part(tile)
        starts = (view % len(tables) * bins + np.arange(bins, dtype=np.int32)) * bins
        place, flat = starts[:, :, None] + index[:, None], tables.ravel()
        left, right = left[:, None], right[:, None]
        return (left * take(flat, place) + right * take(flat, place + 1)).reshape(-1, side)

    def block(tile: Array | int, other: Array | int, cross: Array) -> Float[Array, "side side"]:
        def of_views(batch: list[Array]) -> Array:
            terms = (
                left[:, None] * take(cross, index) + right[:, None] * take(cross, index + 1)
                for index, left, right in zip(*batch, strict=True)
            )
            return sum(terms, jnp.zeros((side, side), cross.dtype))

        index, left, right = part(tile)
        total = sum_batches(of_views, [index + view * bins, left, right], unrolled)
        return total + shift * (numbers(tile)[:, None] == numbers(other))

    if tiles == 1:
        return block(0, 0, with_bins(0))

    def fill_column(column: Array, matrix: Array) -> Array:
        cross = with_bins(column)

        def fill(row: Array, matrix: Array) -> Array:
            corner = (row * side, column * side)
            return jax.lax.dynamic_update_slice(matrix, block(row, column, cross), corner)

        return jax.lax.fori_loop(0, column + 1, fill, matrix)

    return jax.lax.fori_loop(0, tiles, fill_column, jax.lax.empty((pixels, pixels), tables.dtype))

"""A filtered backprojection's weights as dense arrays, and the exact covariance that they give."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, take
from .._core.batching import batch_size, map_batches, sum_batches
from ..measurement import RayNoise
from .interpolation import PADDING, Columns, for_reading

if TYPE_CHECKING:
    from .operator import FilteredBackprojection

# The most entries in the filtered rows' covariance tables.
LARGEST_TABLES = 2**26


def bin_weights(columns: Columns, bins: int) -> Float[Array, "view column padded"]:
    """The weight of each filtered bin in each column of pixels."""
    left, right = (
        jax.nn.one_hot(columns.bin + k, bins + sum(PADDING), dtype=columns.left.dtype)
        for k in (0, 1)
    )
    return columns.left[..., None] * left + columns.right[..., None] * right


def row_weights(
    operator: "FilteredBackprojection", columns: Columns
) -> Float[Array, "view column z row"]:
    """The weight of each data row in each voxel."""
    rows, grid = operator.backprojector.window.shape[0], operator.backprojector.grid
    impulses = for_reading(operator.across_rows(jnp.eye(rows, dtype=grid.center.dtype)), grid)

    def read(impulse: Array) -> Array:
        return operator.backprojector.read_rows(lambda row: take(impulse, row), columns)  # type: ignore[arg-type]

    return jax.vmap(read, out_axes=-1)(impulses)


def has_explicit_covariance(operator: "FilteredBackprojection", noise: RayNoise) -> bool:
    """Whether the filtered rows are independent, and narrow enough to be worth tabulating."""
    backprojector = operator.backprojector
    views, rows, bins = backprojector.window.data_shape
    has_one_term = not operator.adds_hu_term and operator.hilbert is None
    independent = has_one_term and (noise.blur is None or rows == 1)
    return (
        independent and bins < backprojector.grid.size and views * rows * bins**2 <= LARGEST_TABLES
    )


def explicit_covariance(
    operator: "FilteredBackprojection", noise: RayNoise
) -> Float[Array, "pixel pixel"]:
    """A·K·Aᵀ, with the data filtered once for each bin of the window and not for each pixel."""
    backprojector, convolution = operator.backprojector, operator.convolution
    shape, grid = backprojector.window.data_shape, backprojector.grid
    views, rows, bins = shape

    def with_bin(impulse: Float[Array, " bin"]) -> Float[Array, "view row bin"]:
        return convolution(noise(convolution.transpose(jnp.broadcast_to(impulse, shape))))

    def of_views(part: tuple[Float[Array, "view row bin bin"], Columns]) -> Array:
        tables, columns = part
        along = bin_weights(columns, bins)[..., PADDING[0] : -PADDING[1]].swapaxes(1, 2)
        weights = along[:, None, :, None]
        if grid.ndim == 3:
            weights *= row_weights(operator, columns).transpose(0, 3, 2, 1)[:, :, None]
        weights = weights.reshape(*tables.shape[:3], grid.size)
        coloured = jnp.matmul(tables, weights, precision=HIGHEST).reshape(-1, grid.size)
        return jnp.matmul(weights.reshape(-1, grid.size).T, coloured, precision=HIGHEST)

    impulses = jnp.eye(bins, dtype=noise.variance.dtype)
    tables = map_batches(jax.vmap(with_bin), impulses, batch_size(bins, noise.variance.size))
    parts = (jnp.moveaxis(tables, 0, -1), backprojector.columns())
    return sum_batches(of_views, parts, batch_size(views, rows * bins * grid.size, cpu=2**21))

"""Pixel-driven backprojection, and its transpose."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._core.arrays import add_at, per_axis, take
from .._core.batching import batch_size, map_batches, sum_batches
from ..geometry import Grid, Patch
from ..geometry.patches import PatchData
from .interpolation import PADDING, Columns, for_reading, read_rows

# From this many pixels, a CPU is fastest one view at a time: that vectorises, and a sum does not.
ONE_VIEW_PIXELS = 4096
KEPT_COLUMNS = 2**18

ByColumn = Float[Array, "column z"]


class Backprojector(eqx.Module):
    """The sum over views of SID·SDD/distance² times the data where each pixel's ray lands."""

    window: Patch
    grid: Grid
    # Each upright column's place. Flat arrays vectorise in the loop over views; reshapes do not.
    x: Float[Array, " column"]
    y: Float[Array, " column"]
    # How a small grid reads every view. Loops and searches then work that out once.
    kept: Columns | None
    # How far past its ends a half fan's filtered data are read.
    mirrored: tuple[Array, Array] | None

    @staticmethod
    def of(window: Patch, grid: Grid, mirrored: tuple[Array, Array] | None) -> "Backprojector":
        x, y = (axis.ravel() for axis in jnp.meshgrid(*grid.axes()[:2]))
        is_small = grid.size < ONE_VIEW_PIXELS and len(window.views) * len(x) <= KEPT_COLUMNS
        kept = Columns.of(window, x, y, mirrored) if is_small else None
        return Backprojector(window, grid, x, y, kept, mirrored)

    def columns(self, window: Patch | None = None, chosen: np.ndarray | None = None) -> Columns:
        """For some of `self.window`'s views and some of the columns; by default all."""
        window = self.window if window is None else window
        if chosen is not None:
            return Columns.of(window, self.x[chosen], self.y[chosen], self.mirrored)
        if self.kept is not None and len(window.views) == len(self.window.views):
            return self.kept
        return Columns.of(window, self.x, self.y, self.mirrored)

    def read_rows(
        self, read: Callable[[Array], Array], columns: Columns
    ) -> Float[Array, "view column z"]:
        """Each slice's value, given `read(index)` into the result of `for_reading`."""
        return read_rows(read, self.window.shape[0], columns, self.grid)

    def _batch(self, elements: int) -> int:
        cpu = 0 if self.grid.size >= ONE_VIEW_PIXELS else 2**18
        return batch_size(len(self.window.views), elements, cpu=cpu, other=2**28)

    def _padded(self, data: PatchData) -> Float[Array, "view bin *row"]:
        if self.grid.ndim == 2:
            return jnp.pad(data[:, 0], ((0, 0), PADDING))
        return jnp.pad(for_reading(data.transpose(0, 2, 1), self.grid), ((0, 0), PADDING, (0, 0)))

    def _gathered(self, window: Patch, padded: Array) -> Float[Array, "column *z"]:
        columns, flat = self.columns(window), padded.ravel()
        first = padded.shape[1] * np.arange(len(padded), dtype=np.int32)[:, None]
        columns = columns._replace(bin=columns.bin + first)
        if self.grid.ndim == 2:
            index, left, right = columns[:3]
            return jnp.sum(left * take(flat, index) + right * take(flat, index + 1), axis=0)
        stride = padded.shape[2]
        index, left, right = (values[..., None] for values in columns[:3])

        def at_row(row: Array) -> Array:
            place = index * stride + row
            return left * take(flat, place) + right * take(flat, place + stride)

        return self.read_rows(at_row, columns).sum(axis=0)

    def __call__(self, data: PatchData) -> Float[Array, "*image"]:
        parts = (self.window, self._padded(data))
        image = sum_batches(lambda part: self._gathered(*part), parts, self._batch(self.grid.size))
        return image.T.reshape(self.grid.shape)

    def transpose(self, image: Float[Array, "*image"]) -> PatchData:
        if self.grid.ndim == 2:
            return self._onto_bins(lambda columns: image.reshape(-1, 1), 1)
        by_column = image.reshape(len(image), -1).T
        covers_rows = 4 * len(image) >= self.window.shape[0]
        if self.grid.slice_thickness is None and covers_rows:
            return _gathering_transpose(self, by_column)
        return _derived_transpose(self, by_column)

    def _onto_bins(self, rows_of: Callable[[Columns], Array], rows: int) -> PatchData:
        """Share each column's rows, as `rows_of(columns)` gives them, between its two bins."""
        size = self.window.shape[1] + sum(PADDING)

        def of_views(window: Patch) -> PatchData:
            columns, views = self.columns(window), len(window.views)
            values = rows_of(columns)
            index = columns.bin + size * np.arange(views, dtype=np.int32)[:, None]
            sums = jnp.zeros((views * size, rows), values.dtype)
            for side, weight in enumerate((columns.left, columns.right)):
                sums = add_at(sums, index + side, weight[..., None] * values)
            return sums.reshape(views, size, rows)[:, PADDING[0] : -PADDING[1]].transpose(0, 2, 1)

        return map_batches(of_views, self.window, self._batch(2 * rows * len(self.x)))


def _derived_transpose(backprojector: Backprojector, image: ByColumn) -> PatchData:
    def of_views(window: Patch) -> PatchData:
        def forward(data: PatchData) -> ByColumn:
            return backprojector._gathered(window, backprojector._padded(data))

        like = jax.ShapeDtypeStruct(window.data_shape, image.dtype)
        return jax.linear_transpose(forward, like)(image)[0]

    return map_batches(of_views, backprojector.window, backprojector._batch(8 * image.size))


@eqx.filter_custom_jvp
def _gathering_transpose(backprojector: Backprojector, image: ByColumn) -> PatchData:
    """The same, several times faster: each row looks up the few voxels that read it."""
    rows, (count, slices) = backprojector.window.shape[0], image.shape
    z, flat = backprojector.grid.axes()[2], image.ravel()
    step = per_axis(backprojector.grid.pixel_size, 3)[2]
    starts = slices * np.arange(count, dtype=np.int32)[:, None]

    def rows_of(columns: Columns) -> Float[Array, "view column row"]:
        per_slice = columns.rows_per_mm[..., None] * step
        lowest = (columns.level_row + columns.rows_per_mm * z[0])[..., None]

        def add_two(pair: Array, total: Array) -> Array:
            # The loop's counter keeps these from being hoisted, stored and read back.
            distance = np.arange(rows, dtype=image.dtype) - (lowest + 0 * pair.astype(image.dtype))
            first = jnp.clip(jnp.floor((distance - 1) * (1 / per_slice)) + 1, 0, slices)
            for voxel in (first + 2 * pair, first + 2 * pair + 1):
                weight = jnp.maximum(1 - abs(voxel * per_slice - distance), 0)
                index = starts + jnp.minimum(voxel, slices - 1).astype(np.int32)
                total += jnp.where(voxel < slices, weight, 0) * take(flat, index)
            return total

        pairs = jnp.ceil(jnp.minimum(1 / per_slice.min(), slices / 2)).astype(np.int32)
        return jax.lax.fori_loop(
            np.int32(0), pairs, add_two, jnp.zeros((*lowest.shape[:2], rows), image.dtype)
        )

    return backprojector._onto_bins(rows_of, rows)


@_gathering_transpose.def_jvp
def _gathering_transpose_jvp(
    primals: tuple[Backprojector, ByColumn], tangents: tuple[PyTree, ...]
) -> tuple[PatchData, PatchData]:
    # A loop of traced length has no reverse mode, so derivatives come from the plain form.
    return _gathering_transpose(*primals), eqx.filter_jvp(_derived_transpose, primals, tangents)[1]

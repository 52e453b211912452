"""Joseph's method and its transpose, for an image that is square in the plane, in voxel units.

A ray meets each slice across x or y, whichever it follows more closely, and reads the image
there by linear interpolation. One that climbs s > 1 voxels from slice to slice reads the mean
of those s voxels, so that it skips none.

Where a ray meets a slice in the plane is the same for all rows. So whole columns along z are
interpolated first, as vectors, and only the reading of a column is done ray by ray.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._core.batching import batch_size, map_batches
from ..geometry.patches import PatchData
from ..geometry.upright import Vector
from .lines import total

# Entry i holds slice i across x and then slice i across y.
Slices = Float[Array, "slice column *z"]
PerBin = Float[Array, "view bin"]
PerRay = Float[Array, "view bin *row"]

# Zeros before and after an axis, on which clipped indices land.
BEFORE, AFTER = MARGIN = (1, 2)
# Slices in one pass over the rays. A CPU is otherwise limited by memory, or scatters on one core.
READ_TOGETHER, WRITTEN_TOGETHER = 8, 4
# With fewer slices, that takes longer to compile than it saves.
MANY_SLICES = 64
# Rows that the transpose reads in one pass, which is enough for voxels up to 1.5 rows tall.
TAPS = 3

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _sliced(values: Float[Array, "*z n n"]) -> Slices:
    """The image in the order in which rays read it."""
    across_x, across_y = values.T, values.T.swapaxes(0, 1)
    padding = [(0, 0)] + [MARGIN] * (values.ndim - 1)
    return jnp.concatenate([jnp.pad(across_x, padding), jnp.pad(across_y, padding)], axis=1)


class _Lines(NamedTuple):
    """In slice i a ray is at column `column` + i·`slope` and at t = `first` + i·`step`.

    Its height in that column is `z` + t·`climb`. Columns and heights count the margins.
    """

    skipped_columns: Int[Array, "view bin"]
    column: PerBin
    slope: PerBin
    first: PerBin
    step: PerBin
    z: Float[Array, "view 1 row"]
    climb: Float[Array, "view 1 row"]

    def heights(self, index: Array | int) -> PerRay:
        return self.z + (self.first + index * self.step)[..., None] * self.climb

    def meet(self, index: Array, count: int) -> tuple[Int[Array, "view bin"], PerBin]:
        """The column before each ray in slice `index` of `count`, and the fraction past it."""
        column, fraction = _split(self.column + index * self.slope, count + BEFORE)
        return column + self.skipped_columns, fraction

    def is_steep(self) -> Bool[Array, ""]:
        return jnp.any(abs(self.step).max(axis=1) * abs(self.climb).max(axis=(1, 2)) > 1)


def _lines(origin: Vector, direction: Vector, shape: tuple[int, ...]) -> _Lines:
    x, y = (part[:, 0] + (shape[-1] - 1) / 2 for part in origin[:2])
    dx, dy = (part[:, 0] for part in direction[:2])
    follows_y = abs(dy) > abs(dx)
    step = 1 / jnp.where(follows_y, dy, dx)
    slope = jnp.where(follows_y, dx, dy) * step
    along, across = jnp.where(follows_y, y, x), jnp.where(follows_y, x, y)
    return _Lines(
        skipped_columns=follows_y.astype(jnp.int32) * (BEFORE + shape[-1] + AFTER),
        column=BEFORE + across - along * slope,
        slope=slope,
        first=-along * step,
        step=step,
        z=BEFORE + (shape[0] - 1) / 2 + origin[2].swapaxes(1, 2),
        climb=direction[2].swapaxes(1, 2),
    )


def _split(place: Array, last: int) -> tuple[Int[Array, "..."], Array]:
    """The whole and fractional parts of a place that is held between 0 and `last`."""
    place = jnp.where(place < 0, 0, jnp.where(place > last, last, place))
    index = place.astype(jnp.int32)
    return index, place - index.astype(place.dtype)


def _take(values: Array, index: Array) -> Array:
    return values.at[index].get(**_IN_BOUNDS)


_take_per_bin = jax.vmap(jax.vmap(_take))


def _between(take: Callable, values: Array, index: Array, fraction: Array) -> Array:
    before = take(values, index)
    return before + fraction * (take(values, index + 1) - before)


def _sum_slices(slices: Slices, lines: _Lines, steep: bool) -> PerRay:
    """What each ray reads from all slices, which hold running sums along z if `steep`."""

    def interpolate(columns: Array, z: Array) -> Array:
        return _between(_take_per_bin, columns, *_split(z, columns.shape[-1] - AFTER))

    @partial(jax.checkpoint, prevent_cse=False)
    def term(pair: Array, index: Array) -> PerRay:
        column, fraction = lines.meet(index, len(slices))
        if slices.ndim == 2:
            return _between(_take, pair, column, fraction)
        columns, z = _between(_take, pair, column, fraction[..., None]), lines.heights(index)
        if not steep:
            return interpolate(columns, z)
        # Entry k of a running sum is the integral up to k + ½.
        rise = abs(lines.step[..., None] * lines.climb)
        rise = jnp.where(rise > 1, rise, 1)
        return (
            interpolate(columns, z + (rise - 1) / 2) - interpolate(columns, z - (rise + 1) / 2)
        ) / rise

    indices = np.arange(len(slices), dtype=slices.dtype)
    return jax.lax.scan(
        lambda sums, step: (sums + term(*step), None),
        jnp.zeros_like(lines.step if slices.ndim == 2 else lines.heights(0)),
        (slices, indices),
        unroll=1 if steep or len(slices) < MANY_SLICES else READ_TOGETHER,
    )[0]


def _views_together(lines: _Lines, shape: tuple[int, ...]) -> int:
    views, bins = lines.step.shape
    height = 1 if len(shape) == 2 else max(shape[0], lines.z.shape[-1])
    return batch_size(views, bins * height, cpu=2**19, other=2**24)


def _sum(values: Array, lines: _Lines) -> PerRay:
    size = _views_together(lines, values.shape)

    def run(slices: Slices, steep: bool = False) -> PerRay:
        slices = jnp.cumsum(slices, axis=-1) if steep else slices
        return map_batches(lambda some: _sum_slices(slices, some, steep), lines, size)

    if values.ndim == 2:
        return run(_sliced(values))
    return jax.lax.cond(lines.is_steep(), partial(run, steep=True), run, _sliced(values))


def integrate(values: Float[Array, "*z n n"], origin: Vector, direction: Vector) -> PatchData:
    """∫ values(origin + t·direction) dt, with zero at the image's middle."""
    lines = _lines(origin, direction, values.shape)
    return jnp.atleast_3d(_sum(values, lines)).swapaxes(1, 2) * abs(lines.step)[:, None]


def _voxels_per_row(lines: _Lines, index: Array | int) -> Float[Array, "view bin 1"]:
    ends = lines._replace(z=lines.z[..., [0, -1]], climb=lines.climb[..., [0, -1]])
    return jnp.diff(ends.heights(index)) / (lines.z.shape[-1] - 1)


def _gather_rows(padded: Array, lines: _Lines, index: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of reading columns: each voxel gathers the evenly spaced rows near it."""
    spacing = _voxels_per_row(lines, index)
    rows_per_voxel = 1 / spacing
    # The row of `padded` that is one voxel below the lowest.
    lowest = TAPS - lines.heights(index)[..., :1] * rows_per_voxel

    def taps(first: Array | int, count: int) -> Array:
        place = np.arange(shape[0], dtype=padded.dtype) * rows_per_voxel + (lowest + first + 1)
        row, _ = _split(place, padded.shape[-1] - TAPS)
        distance = (row.astype(place.dtype) - place) * spacing + ((first + 1) * spacing - 1)
        return total(
            _take_per_bin(padded, row + k) * jnp.maximum(1 - abs(distance + k * spacing), 0)
            for k in range(count)
        )

    reach = (shape[-1] + 1) / 2
    hit = abs(lines.column + index * lines.slope - reach) < reach
    needed = jnp.ceil(2 * jnp.where(hit, rows_per_voxel[..., 0], 0).max()).astype(jnp.int32)
    return jax.lax.fori_loop(
        np.int32(TAPS), needed, lambda k, sums: sums + taps(k.astype(sums.dtype), 1), taps(0, TAPS)
    )


def _add_to_slices(slices: Slices, data: PerRay, lines: _Lines, shape: tuple[int, ...]) -> Slices:
    """Add the transpose of `_sum_slices` to slices that have no margins along z."""
    if len(shape) == 2:
        # Neighbouring bins add to one pixel, and each would wait for the last.
        data, lines = jax.tree.map(lambda x: x.swapaxes(0, 1), (data, lines))
    else:
        data = jnp.pad(data, ((0, 0), (0, 0), (TAPS, TAPS)))

    def add(slices: Slices, step: tuple[Array, Array]) -> tuple[Slices, None]:
        number, index = step
        column, fraction = lines.meet(index, len(slices))
        weights = jnp.where(np.array([True, False]), 1 - fraction[..., None], fraction[..., None])
        if len(shape) == 2:
            contributions = weights * data[..., None]
        else:
            contributions = (
                weights[..., None] * _gather_rows(data, lines, index, shape)[..., None, :]
            )
        sums = jnp.zeros((slices.shape[1], *contributions.shape[2:]), data.dtype)
        sums = sums.at[column].add(contributions, **_IN_BOUNDS)
        pair = _take(slices, number) + sums[:, 0] + jnp.roll(sums[:, 1], 1, axis=0)
        return jax.lax.dynamic_update_index_in_dim(slices, pair, number, 0), None

    numbers = jnp.arange(len(slices), dtype=np.int32)
    steps = (numbers, numbers.astype(data.dtype))
    return jax.lax.scan(
        add, slices, steps, unroll=1 if len(slices) < MANY_SLICES else WRITTEN_TOGETHER
    )[0]


def _tuned_transpose(data: PerRay, lines: _Lines, shape: tuple[int, ...]) -> Array:
    size, n = _views_together(lines, shape), shape[-1]

    def add(slices: Slices, views: Int[Array, " view"]) -> tuple[Slices, None]:
        some = jax.tree.map(lambda x: x.at[views].get(mode="clip"), lines)
        return _add_to_slices(
            slices, data.at[views].get(mode="fill", fill_value=0), some, shape
        ), None

    batches = jnp.arange(0, len(data), size)[:, None] + np.arange(size)
    zero = jnp.zeros((n, 2 * (BEFORE + n + AFTER), *shape[:-2]), data.dtype)
    across_x, across_y = jnp.split(jax.lax.scan(add, zero, batches)[0], 2, axis=1)
    return (across_x[:, BEFORE:-AFTER] + across_y[:, BEFORE:-AFTER].swapaxes(0, 1)).T


def _derived_transpose(data: PerRay, lines: _Lines, shape: tuple[int, ...]) -> Array:
    return jax.vjp(lambda values: _sum(values, lines), jnp.zeros(shape, data.dtype))[1](data)[0]


@eqx.filter_custom_jvp
def _transpose(data: PerRay, lines: _Lines, *, shape: tuple[int, ...]) -> Array:
    tuned, derived = (partial(way, shape=shape) for way in (_tuned_transpose, _derived_transpose))
    if len(shape) == 2:
        return tuned(data, lines)
    if (rows := data.shape[-1]) <= TAPS:
        return derived(data, lines)
    # Gathering does not pay once a voxel spans all the rows, as it does at the source.
    spacing = jnp.minimum(_voxels_per_row(lines, 0), _voxels_per_row(lines, shape[-1] - 1)).min()
    return jax.lax.cond(lines.is_steep() | (spacing * rows < 2), derived, tuned, data, lines)


@_transpose.def_jvp
def _transpose_jvp(
    primals: tuple[PerRay, _Lines], tangents: tuple[PyTree, ...], *, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    # The loop over taps has a traced length, which reverse mode cannot pass.
    _, tangent = eqx.filter_jvp(partial(_derived_transpose, shape=shape), primals, tangents)
    return _transpose(*primals, shape=shape), tangent


def integrate_transposed(
    data: PatchData, origin: Vector, direction: Vector, shape: tuple[int, ...]
) -> Float[Array, "*z n n"]:
    """The transpose of `integrate`, for rays whose rows are evenly spaced."""
    lines = _lines(origin, direction, shape)
    data = (data * abs(lines.step)[:, None]).swapaxes(1, 2)
    return _transpose(data.sum(axis=-1) if len(shape) == 2 else data, lines, shape=shape)


def _planes_together(lines: _Lines, count: int) -> int:
    """The views in a batch, for `count` planes."""
    views, bins = lines.step.shape
    return batch_size(views, bins * count, cpu=2**15, other=2**24)


def integrate_planes(
    planes: Float[Array, "count n n"], origin: Vector, direction: Vector
) -> Float[Array, "count view 1 bin"]:
    """`integrate` for each of many planes. They lie innermost, so that a ray reads vectors."""
    lines = _lines(origin, direction, planes.shape[1:])
    slices = _sliced(planes)[..., BEFORE:-AFTER]

    def of_views(lines: _Lines) -> PerRay:
        def add(sums: PerRay, step: tuple[Array, Array]) -> tuple[PerRay, None]:
            column, fraction = lines.meet(step[1], len(slices))
            return sums + _between(_take, step[0], column, fraction[..., None]), None

        zero = jnp.zeros((*lines.step.shape, len(planes)), planes.dtype)
        steps = (slices, jnp.arange(len(slices), dtype=slices.dtype))
        return jax.lax.scan(add, zero, steps, unroll=WRITTEN_TOGETHER)[0]

    sums = map_batches(of_views, lines, _planes_together(lines, len(planes)))
    return jnp.moveaxis(sums * abs(lines.step)[..., None], -1, 0)[:, :, None]


def integrate_planes_transposed(
    data: Float[Array, "count view 1 bin"], origin: Vector, direction: Vector, n: int
) -> Float[Array, "count n n"]:
    """The transpose of `integrate_planes`."""
    lines = _lines(origin, direction, (n, n))
    data = jnp.moveaxis(data[:, :, 0], 0, -1) * abs(lines.step)[..., None]
    size, columns = _planes_together(lines, data.shape[-1]), 2 * (BEFORE + n + AFTER)

    def add_views(slices: Slices, views: Int[Array, " view"]) -> tuple[Slices, None]:
        some = jax.tree.map(lambda x: x.at[views].get(mode="clip"), lines)
        values = data.at[views].get(mode="fill", fill_value=0)

        def add(slices: Slices, number: Array) -> tuple[Slices, None]:
            column, fraction = some.meet(number.astype(values.dtype), n)
            column, after = column + number * columns, fraction[..., None] * values
            slices = slices.at[column].add(values - after, **_IN_BOUNDS)
            return slices.at[column + 1].add(after, **_IN_BOUNDS), None

        return jax.lax.scan(add, slices, jnp.arange(n, dtype=np.int32))[0], None

    batches = jnp.arange(0, len(data), size)[:, None] + np.arange(size)
    slices = jax.lax.scan(add_views, jnp.zeros((n * columns, data.shape[-1]), data.dtype), batches)
    across_x, across_y = jnp.split(slices[0].reshape(n, columns, -1), 2, axis=1)
    return (across_x[:, BEFORE:-AFTER] + across_y[:, BEFORE:-AFTER].swapaxes(0, 1)).T

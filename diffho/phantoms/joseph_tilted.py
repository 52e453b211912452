"""Joseph's method and its transpose for rays in any direction, in voxel units.

A ray meets each slice across the axis that it follows most closely, and reads it by bilinear
interpolation. Each axis has a pass of its own, in which a batch of neighbouring rays visits only
the slices where one of them follows that axis and is inside the image.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._core.arrays import add_at, take
from .._core.batching import batch_size, map_batches
from ..geometry.patches import PatchData
from ..geometry.upright import Vector
from .lines import total

Volume = Float[Array, "z y x"]
PerRay = Float[Array, "*batch ray"]

# For rays that follow x, y and z: the order of the image's axes as (slice, outer, inner).
# Neighbouring rays lie in neighbouring rows, which mostly run along z.
ORDERS = ((2, 1, 0), (1, 2, 0), (0, 1, 2))
# Zeros before and after each axis of a slice, on which rays that miss it land.
BEFORE, AFTER = MARGIN = (1, 2)
# Slices in one pass over the rays, and rays in a batch on a CPU.
READ_TOGETHER, CPU_RAYS = 3, 2**13


class _Lines(NamedTuple):
    """In slice i a ray is at `outer` + i·`outer_slope`, counting the margin, and likewise `inner`.

    `step` is its t from slice to slice, or zero if it follows another axis.
    """

    outer: PerRay
    outer_slope: PerRay
    inner: PerRay
    inner_slope: PerRay
    step: PerRay

    @staticmethod
    def of(origin: Vector, direction: Vector, shape: tuple[int, ...], axis: int) -> "_Lines":
        x, y, z = map(abs, direction)
        follows = ((x >= y) & (x >= z), (y > x) & (y >= z), (z > x) & (z > y))[axis]
        places = [origin[2 - k] + (shape[k] - 1) / 2 for k in ORDERS[axis]]
        along, *others = (direction[2 - k] for k in ORDERS[axis])
        step = 1 / jnp.where(follows, along, 1)
        outer, inner = (part * step for part in others)
        return _Lines(
            *(BEFORE + places[1] - places[0] * outer, outer),
            *(BEFORE + places[2] - places[0] * inner, inner),
            jnp.where(follows, abs(step), 0),
        )

    def meet(self, index: Array, sides: tuple[int, ...]) -> tuple[Array, PerRay, PerRay]:
        """The first corner of each ray's cell in a flat slice, and the two fractions past it."""
        outer, over = _split(self.outer + index * self.outer_slope, sides[0])
        inner, past = _split(self.inner + index * self.inner_slope, sides[1])
        return outer * (sides[1] + sum(MARGIN)) + inner, over, past

    def slices_met(self, shape: tuple[int, ...]) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The first slice that any of the rays reads, and the one after the last."""
        lines, first = jax.lax.stop_gradient(self), jnp.zeros_like(self.step)
        last = first + (shape[0] - 1)
        for start, slope, side in ((*lines[:2], shape[1]), (*lines[2:4], shape[2])):
            slope = jnp.where(abs(slope) < 1e-9, 1e-9, slope)
            ends = (-0.01 - start) / slope, (side + BEFORE + 0.01 - start) / slope
            first = jnp.maximum(first, jnp.minimum(*ends))
            last = jnp.minimum(last, jnp.maximum(*ends))
        meets = (lines.step > 0) & (first <= last)
        first, last = jnp.where(meets, first, shape[0]).min(), jnp.where(meets, last, -1).max()
        return first.astype(np.int32), last.astype(np.int32) + 1


def _split(place: Array, side: int) -> tuple[Int[Array, "..."], Array]:
    place = jnp.where(place < 0, 0, jnp.where(place > side + BEFORE, side + BEFORE, place))
    index = place.astype(np.int32)
    return index, place - index.astype(place.dtype)


def _by_bins(values: PatchData) -> Float[Array, " ray"]:
    return values.swapaxes(1, 2).ravel()


def _flat_rays(origin: Vector, direction: Vector) -> tuple[Vector, Vector]:
    x, y, z, dx, dy, dz = map(_by_bins, jnp.broadcast_arrays(*origin, *direction))
    return (x, y, z), (dx, dy, dz)


def _rays_together(count: int) -> int:
    return batch_size(count, 1, cpu=CPU_RAYS, other=2**24)


def _sum_slices(flat: Float[Array, " voxel"], shape: tuple[int, ...], lines: _Lines) -> PerRay:
    """What each ray reads from an image of `shape`, padded as in `_sum`."""
    width = shape[2] + sum(MARGIN)
    area, (first, end) = (shape[1] + sum(MARGIN)) * width, lines.slices_met(shape)

    def term(number: Array) -> PerRay:
        cell, over, past = lines.meet(number.astype(flat.dtype), shape[1:])
        a, b, c, d = (take(flat, cell + (number * area + k)) for k in (0, 1, width, width + 1))
        near = a + past * (b - a)
        return near + over * (c + past * (d - c) - near)

    @partial(jax.checkpoint, prevent_cse=False)
    def add(sums: PerRay, start: Array) -> tuple[PerRay, None]:
        def added() -> PerRay:
            return sums + total(term(start + np.int32(k)) for k in range(READ_TOGETHER))

        return jax.lax.cond(
            (start < end) & (start + READ_TOGETHER > first), added, lambda: sums
        ), None

    starts = np.arange(0, shape[0], READ_TOGETHER, dtype=np.int32)
    return jax.lax.scan(add, jnp.zeros_like(lines.step), starts)[0] * lines.step


def _sum(values: Volume, rays: tuple[Vector, Vector]) -> Float[Array, " ray"]:
    def along(axis: int) -> Float[Array, " ray"]:
        turned = values.transpose(ORDERS[axis])
        flat = jnp.pad(turned, [(0, -len(turned) % READ_TOGETHER), MARGIN, MARGIN]).ravel()
        return map_batches(
            lambda some: _sum_slices(
                flat, turned.shape, _Lines.of(some[0], some[1], values.shape, axis)
            ),
            rays,
            _rays_together(len(rays[0][0])),
        )

    return total(map(along, range(3)))


def integrate(values: Volume, origin: Vector, direction: Vector) -> PatchData:
    """∫ values(origin + t·direction) dt, with zero at the image's middle."""
    views, rows, bins = jnp.broadcast_shapes(*(x.shape for x in (*origin, *direction)))
    return _sum(values, _flat_rays(origin, direction)).reshape(views, bins, rows).swapaxes(1, 2)


def _spread(data: PerRay, rays: tuple[Vector, Vector], shape: tuple[int, ...], axis: int) -> Volume:
    """One axis's part of the transpose. A ray adds one vector to a cell: its four corners'."""
    turned = tuple(shape[k] for k in ORDERS[axis])
    sides = tuple(side + sum(MARGIN) for side in turned[1:])
    is_over, is_past = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)

    def add_batch(cells: Array, batch: tuple[PerRay, tuple[Vector, Vector]]) -> tuple[Array, None]:
        lines = _Lines.of(*batch[1], shape, axis)
        weighted = batch[0] * lines.step

        def add_slice(number: Array, cells: Array) -> Array:
            cell, over, past = lines.meet(number.astype(data.dtype), turned[1:])
            shares = jnp.where(is_over, over[:, None], 1 - over[:, None])
            shares *= jnp.where(is_past, past[:, None], 1 - past[:, None])
            return add_at(cells, cell + number * (sides[0] * sides[1]), weighted[:, None] * shares)

        return jax.lax.fori_loop(*lines.slices_met(turned), add_slice, cells), None

    size = _rays_together(len(data))
    # The last batch is filled with real rays and no data, since a zero direction would give NaN.
    filling = (0, -len(data) % size)
    filled = jnp.pad(data, filling), jax.tree.map(lambda x: jnp.pad(x, filling, "edge"), rays)
    batches = jax.tree.map(lambda x: x.reshape(-1, size), filled)
    zeros = jnp.zeros((turned[0] * sides[0] * sides[1], 4), data.dtype)
    cells = jax.lax.scan(add_batch, zeros, batches)[0].reshape(turned[0], *sides, 4)
    image = total(
        cells[:, BEFORE - i : -AFTER - i, BEFORE - j : -AFTER - j, 2 * i + j]
        for i, j in np.ndindex(2, 2)
    )
    return image.transpose(np.argsort(ORDERS[axis]))


@eqx.filter_custom_jvp
def _transpose(data: PerRay, rays: tuple[Vector, Vector], *, shape: tuple[int, ...]) -> Volume:
    return total(_spread(data, rays, shape, axis) for axis in range(3))


@_transpose.def_jvp
def _transpose_jvp(
    primals: tuple[PerRay, tuple[Vector, Vector]], tangents: PyTree, *, shape: tuple[int, ...]
) -> tuple[Volume, Volume]:
    # The loop over slices has a traced length, which reverse mode cannot pass.
    def derived(data: PerRay, rays: tuple[Vector, Vector]) -> Volume:
        return jax.vjp(lambda values: _sum(values, rays), jnp.zeros(shape, data.dtype))[1](data)[0]

    return _transpose(*primals, shape=shape), eqx.filter_jvp(derived, primals, tangents)[1]


def integrate_transposed(
    data: PatchData, origin: Vector, direction: Vector, shape: tuple[int, ...]
) -> Volume:
    """The transpose of `integrate`."""
    return _transpose(_by_bins(data), _flat_rays(origin, direction), shape=shape)

"""The pixels that are solved for, and how the ROI reads them."""

import functools
import operator
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import HIGHEST, Real, namespace, per_axis
from ...geometry import Grid
from ..base import Image
from .body import Box

# The default field's outermost centres lie at least this many pixels outside the body. It is no
# round number, so that a body of round sizes does not sit just where the field gains a row.
MARGIN = 0.27
# What rounding may put between two edges that are meant to meet, in pixels.
SLACK = 1e-3

Matrices = Sequence[Float[Array, "to from"]]


def along_axes(matrices: Matrices, images: Float[Array, "*stack"]) -> Array:
    """`images` with one matrix applied along each of its last axes."""
    for axis, matrix in enumerate(matrices, -len(matrices)):
        product = jnp.tensordot(matrix, images, (1, axis), precision=HIGHEST)
        images = jnp.moveaxis(product, 0, axis)
    return images


def on_axis(values: Array | np.ndarray, axis: int, ndim: int) -> Array:
    """A vector, shaped to broadcast along one array axis of an image."""
    return jnp.reshape(values, (-1, *[1] * (ndim - 1 - axis)))


def linear_weights(places: Array, count: int, width: Real | None = None) -> Array:
    """The matrix that interpolates `count` samples at `places`, or averages that over `width`."""
    apart = places[:, None] - np.arange(count, dtype=places.dtype)
    if width is None:
        # Where a place meets a sample, this form has the mean of the two slopes as its derivative.
        return jnp.maximum(jnp.minimum(1 - apart, 1 + apart), 0)
    above, below = (jnp.clip(apart + side * width / 2, -1, 1) for side in (1, -1))
    return (above - below - (above * abs(above) - below * abs(below)) / 2) / width


def _in_pixels(point: Array, grid: Grid) -> Array:
    """As (x, y[, z]) from the first pixel of `grid`."""
    middle = (np.array(grid.shape[::-1], grid.center.dtype) - 1) / 2
    return (point - grid.center) / grid.pixel_size + middle


def _slab(roi: Grid) -> Array:
    """How far the ROI reads past its outermost centres, as (x, y[, z]) in mm."""
    thickness = 0.0 if roi.slice_thickness is None else roi.slice_thickness
    return thickness * np.array([0, 0, 0.5][: roi.ndim], roi.center.dtype)


def _ends(body: Box, roi: Grid, spare: float = 0.0) -> tuple[Array, Array]:
    """The first and last index that the body and the ROI need, on the ROI's lattice."""
    xp = namespace(body, roi)
    slab = xp.ceil(_slab(roi) / roi.pixel_size)
    low, high = _in_pixels(body.low, roi) - MARGIN, _in_pixels(body.high, roi) + MARGIN
    last = np.array(roi.shape[::-1], roi.center.dtype) - 1
    return xp.minimum(low - spare, -slab), xp.maximum(high + spare, last + slab)


def pixels_needed(body: Box, roi: Grid) -> np.ndarray:
    """The most pixels along x, y[, z] that the default field has, wherever its lattice falls."""
    low, high = _ends(body, roi, spare=1.0)
    return np.floor(high - low + 1 + SLACK)


def holds(field: Grid, box: Box, overhang: float) -> Bool[Array, ""]:
    """Whether `box` reaches no more than `overhang` pixels past the field's outermost centres."""
    low, high = _in_pixels(box.low, field), _in_pixels(box.high, field)
    past = namespace(field, box).maximum(-low, high + 1 - np.array(field.shape[::-1]))
    return (past <= overhang + SLACK).all()


@final
class Field(eqx.Module):
    """The first `counts` pixels along each array axis of `grid`. Any others are held at zero.

    So a figure does not depend on the room that a layout has left. `readers` interpolate the
    field at the ROI's pixels, one array axis each.
    """

    grid: Grid
    counts: Int[Array, " axis"]
    readers: tuple[Float[Array, "roi field"], ...]

    @staticmethod
    def given(grid: Grid, roi: Grid) -> "Field":
        first = _in_pixels(jnp.stack([centres[0] for centres in roi.axes()]), grid)
        counts = jnp.array(grid.shape, np.int32)
        return Field(grid, counts, _readers(grid, roi, first, roi.pixel_size / grid.pixel_size))

    @staticmethod
    def itself(grid: Grid) -> "Field":
        plain = Grid.unchecked(**vars(grid) | {"slice_thickness": None})
        readers = _readers(plain, grid, jnp.zeros_like(grid.center), 1.0)
        return Field(plain, jnp.array(grid.shape, np.int32), readers)

    @staticmethod
    def least(body: Box, roi: Grid) -> Grid:
        """The pixels that `round` solves for, from values on the host."""
        low, high = _ends(body, roi)
        first, last = np.floor(low), np.ceil(high)
        center = roi.center + (first + last + 1 - roi.shape[::-1]) / 2 * roi.pixel_size
        shape = tuple(map(int, last - first + 1))[::-1]
        return Grid(shape=shape, pixel_size=roi.pixel_size, center=center).astype(roi.center.dtype)

    @staticmethod
    def round(body: Box, roi: Grid, shape: tuple[int, ...]) -> "Field":
        """On the ROI's lattice, over the body and the ROI, in an array of `shape`."""
        low, high = _ends(*jax.lax.stop_gradient((body, roi)))
        first, last = jnp.floor(low).astype(roi.center.dtype), jnp.ceil(high)
        shift = first + np.subtract(shape, roi.shape)[::-1].astype(first.dtype) / 2
        center = roi.center + shift * roi.pixel_size
        changes = {"shape": shape, "center": center, "slice_thickness": None}
        grid = Grid.unchecked(**vars(roi) | changes)
        counts = (last - first + 1).astype(np.int32)[::-1]
        return Field(grid, counts, _readers(grid, roi, -first, 1.0))

    def fits(self) -> Bool[Array, ""]:
        return jnp.all(self.counts <= np.array(self.grid.shape))

    def mask(self) -> Bool[Array, "*image"]:
        shape = self.grid.shape
        inside = (
            on_axis(np.arange(size), axis, len(shape)) < self.counts[axis]
            for axis, size in enumerate(shape)
        )
        return functools.reduce(operator.and_, inside)

    def read(self, images: Image) -> Image:
        return along_axes(self.readers, images)

    def spread(self, images: Image) -> Image:
        """The transpose of `read`."""
        return along_axes([reader.T for reader in self.readers], images) * self.mask()


def _readers(grid: Grid, roi: Grid, first: Array, steps: Real) -> tuple[Array, ...]:
    """For an ROI whose pixel k is at index `first` + k·`steps` of `grid`, along x, y[, z]."""
    readers = []
    for axis, step in enumerate(per_axis(steps, grid.ndim)):
        places = first[axis] + step * jnp.arange(roi.shape[-1 - axis], dtype=first.dtype)
        width = None
        if axis == 2 and roi.slice_thickness is not None:
            width = roi.slice_thickness / per_axis(grid.pixel_size, 3)[2]
        readers.append(linear_weights(places, grid.shape[-1 - axis], width))
    return tuple(readers[::-1])

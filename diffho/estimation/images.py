"""Stacks of sample images: checking them, cropping them and placing their pixels."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Array, Float, Real
from numpy.typing import ArrayLike

from .._core.arrays import per_axis
from .._core.fields import SCALAR_OR_POINT, Count, Quantity
from ..geometry.grids import MAX_PIXELS_PER_AXIS
from ..observers.located import Center, LocatedImages, center_of, middle

Stack = Real[np.ndarray, "image *pixel"]
# One number for every axis, or one for each as (x, y[, z]).
PerAxis = float | Sequence[float] | np.ndarray | Array

BATCH_ELEMENTS = 2**17


def batches(length: int, elements_each: int, fewest: int = 1) -> Iterator[slice]:
    """Slices that cover `length` items, a cache's worth at a time."""
    size = max(fewest, BATCH_ELEMENTS // elements_each)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def real_array(values: ArrayLike, name: str) -> np.ndarray:
    """`values` in their own dtype, so that a large stack is not copied."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The items of `{name}` must all have one shape.") from error
    if array.dtype.kind not in "fiub":
        raise ValueError(f"`{name}` must hold real numbers; got dtype {array.dtype}.")
    return array


def require_finite(array: np.ndarray, name: str) -> None:
    finite = np.isfinite(array)
    if not finite.all():
        first = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
        raise ValueError(
            f"`{name}` has {array.size - finite.sum():,} NaN or infinite values, the first at "
            f"index {first}. Every value must be finite: crop or drop the images that hold them."
        )


def _stack(images: ArrayLike, name: str) -> Stack:
    stack = real_array(images, name)
    if stack.ndim not in (3, 4) or not stack.size:
        raise ValueError(
            f"`{name}` must be a stack of images, [image, y, x] or [image, z, y, x]; "
            f"got shape {stack.shape}."
        )
    return stack


def checked_stacks(**named: ArrayLike) -> list[Stack]:
    """Finite stacks whose images all have one shape."""
    stacks = {name: _stack(images, name) for name, images in named.items()}
    if len({stack.shape[1:] for stack in stacks.values()}) > 1:
        shapes = " and ".join(f"{stack.shape[1:]} in `{name}`" for name, stack in stacks.items())
        raise ValueError(f"All images must have one shape; got {shapes}. Crop them alike.")
    for name, stack in stacks.items():
        require_finite(stack, name)
    return list(stacks.values())


def _along_axes(value: PerAxis, ndim: int, name: str) -> np.ndarray:
    if np.shape(value) not in ((), (ndim,)):
        raise ValueError(f"{name} must have one value or {ndim} for {ndim}-D images; got {value}.")
    return np.array(per_axis(value, ndim))


def pixel_sizes(pixel_size: PerAxis, ndim: int) -> Float[np.ndarray, " axis"]:
    Quantity("mm", "positive", SCALAR_OR_POINT).convert(pixel_size, "pixel_size")
    return _along_axes(pixel_size, ndim, "pixel_size").astype(float)


def convert_center(center: PerAxis | None, shape: tuple[int, ...]) -> Center:
    if center is None:
        return middle(shape)
    Quantity("pixels", "any", SCALAR_OR_POINT).convert(center, "center")
    indices = _along_axes(center, len(shape), "center").astype(float)
    if np.any(np.abs(indices - middle(shape)) > np.array(shape[::-1]) / 2):
        raise ValueError(
            f"center {center} lies outside images of shape {shape}. Give it in pixels from 0, as "
            "(x, y[, z]), within the images that are passed."
        )
    return indices


def offsets(shape: tuple[int, ...], pixel_size: PerAxis, center: Center) -> tuple[np.ndarray, ...]:
    """The pixel centres along x, y[, z], in mm from the signal at the pixel index `center`."""
    axes = zip(shape[::-1], center, pixel_sizes(pixel_size, len(shape)), strict=True)
    return tuple((np.arange(size) - index) * step for size, index, step in axes)


def crop(images: ArrayLike, *, center: PerAxis, size: PerAxis) -> Stack:
    """The `size` pixels nearest `center` in each image of a stack [image, (z,) y, x].

    Both are in pixels, as (x, y[, z]): column first, from 0. One `size` serves every axis. The
    ROI's middle is exactly `center` for an odd size round a whole index, or an even size round
    a half; otherwise it is up to half a pixel off, and a tie goes to the lower index. The result
    remembers where the signal is: at `center`, unless `images` remember another place.
    """
    stack = _stack(images, "images")
    shape, remembered = stack.shape[1:], center_of(images)
    starts = crop_start(shape, center, size)
    cropped = stack[:, *map(slice, starts[::-1], (starts + np.asarray(size, int))[::-1])]
    signal = convert_center(center, shape) if remembered is None else remembered
    return cropped.view(LocatedImages).at_center(signal - starts)


def crop_start(shape: tuple[int, ...], center: PerAxis, size: PerAxis) -> np.ndarray:
    """The index, as (x, y[, z]), of the first pixel that `crop` keeps."""
    size = Count(1, MAX_PIXELS_PER_AXIS, per_axis=True).convert(size, "size")
    sizes = _along_axes(size, len(shape), "size")
    starts = np.ceil(convert_center(center, shape) - sizes / 2).astype(int)
    if np.any(starts < 0) or np.any(starts + sizes > shape[::-1]):
        raise ValueError(
            f"An ROI of size {size} round (x, y[, z]) = {center} leaves images of shape {shape}. "
            "Make it smaller or move it."
        )
    return starts

"""Which regions are small enough for dense matrices."""

import math

from .._core.memory import device_memory

# The most pixels in a plane that get a dense preconditioner, in 2-D (0.9 GB) and in 3-D.
DENSE_PLANE = {2: 104**2, 3: 48**2}
# The most voxels that get one dense preconditioner between them, and the most voxels² × views.
DENSE_VOLUME, DENSE_VOLUME_WORK = 6000, 5e8
# The most pixels whose exact covariance is worth assembling, column by column.
DENSE_PROBED = 4096
# Past this many voxels, or past DENSE_PLANE, a region counts as a whole volume.
LARGE = 2**16
# A larger plane with few views is still factored, over its pixels or the bins under them, up to
# this many of either (7.2 GB) and this many pixels × views².
FACTORED, FACTORED_WORK = 30_000, 2e9


def has_dense_plane(shape: tuple[int, ...]) -> bool:
    return math.prod(shape[-2:]) <= DENSE_PLANE[len(shape)]


def has_dense_volume(shape: tuple[int, ...], views: int) -> bool:
    """Few views make a covariance singular, which needs this most; they also make it cheap."""
    size = math.prod(shape)
    return len(shape) == 3 and size <= DENSE_VOLUME and views * size**2 <= DENSE_VOLUME_WORK


def is_worth_factoring(shape: tuple[int, ...], views: int, samples: int) -> bool:
    """For a plane past `DENSE_PLANE` with `samples` bins under it in all its views.

    With over twice as many bins as pixels, its noise is stationary enough to do without.
    """
    pixels = math.prod(shape)
    order = min(pixels, samples)
    fits = order <= FACTORED and 2 * 8 * order**2 < device_memory()
    return fits and samples < 2 * pixels and pixels * views**2 <= FACTORED_WORK


def is_large(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) > LARGE or not has_dense_plane(shape)


def dense_entries(shape: tuple[int, ...], views: int) -> int:
    """The size of the matrix that preconditions this region."""
    if has_dense_volume(shape, views):
        return math.prod(shape) ** 2
    return math.prod(shape[-2:]) ** 2 if has_dense_plane(shape) else 0

"""Reading single voxels of an image, at points in the scanner."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.arrays import Real, per_axis, take
from ..geometry.upright import Vector
from .voxels import AbstractVoxels


def sample_voxel(
    image: AbstractVoxels, point: Vector, jitter: Sequence[Real] = (0.0, 0.0, 0.0)
) -> tuple[Array, Vector]:
    """The value of the voxel nearest to `point` + `jitter`, and its centre + `jitter`.

    With `jitter` uniform on ±½ voxel, each voxel is drawn with its weight in `profile`.
    """
    local, pitches = list(image._local(point)), per_axis(image.pixel_size, 3)
    flat_index, is_inside = jnp.int32(0), jnp.array(True)
    for axis in reversed(range(image.values.ndim)):
        size = image.values.shape[-1 - axis]
        index = jnp.floor(local[axis] * (1 / pitches[axis]) + (jitter[axis] + size / 2))
        is_inside &= (index >= 0) & (index < size)
        flat_index = flat_index * size + jnp.clip(index, 0, size - 1).astype(np.int32)
        # The factor keeps rounding from moving the point into the next voxel.
        local[axis] = (index - (size - 1) / 2 + 0.99 * jitter[axis]) * pitches[axis]
    value = jnp.where(is_inside, take(image.values.ravel(), flat_index), 0)
    return value, image.in_scanner(tuple(local))

"""The voxel projector P, with one ray a bin, for stacks of images."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.arrays import per_axis
from ...geometry import Grid, Patch
from ...geometry.patches import PatchData
from ...geometry.upright import Vector
from ...phantoms import Voxels, joseph
from ...phantoms.voxels import transposed_line_integrals
from ..base import Image
from .block_gradients import Stack

DataStack = Float[Array, "count view row bin"]


@final
class Projection(eqx.Module):
    patch: Patch
    grid: Grid

    def __call__(self, images: Stack) -> DataStack:
        if len(images) == 1:
            return self._project(images[0])[None]
        if self.grid.ndim == 3:
            return jax.lax.map(self._project, images)
        side = max(self.grid.shape)
        squares = jnp.pad(images, [(0, 0), *((0, side - size) for size in self.grid.shape)])
        return joseph.integrate_planes(squares, *self._in_square()) * self.patch.rays().length()

    def transpose(self, data: DataStack) -> Stack:
        if len(data) == 1:
            return self._spread(data[0])[None]
        if self.grid.ndim == 3:
            return jax.lax.map(self._spread, data)
        (height, width), data = self.grid.shape, data * self.patch.rays().length()
        squares = joseph.integrate_planes_transposed(data, *self._in_square(), max(height, width))
        return squares[:, :height, :width]

    def _project(self, image: Image) -> PatchData:
        voxels = Voxels(values=image, pixel_size=self.grid.pixel_size, center=self.grid.center)
        lengths = voxels.astype(image.dtype).path_lengths(self.patch.rays())
        return jnp.broadcast_to(lengths, self.patch.data_shape)

    def _spread(self, data: PatchData) -> Image:
        return transposed_line_integrals(data, self.patch.rays(), self.grid)

    def _in_square(self) -> tuple[Vector, Vector]:
        """The rays, in pixels from the middle of the square that a plane is padded to."""
        rays, grid = self.patch.rays(), self.grid
        (x, y, z), (dx, dy, dz) = rays.origin, rays.direction
        (width, height), side = per_axis(grid.pixel_size, 2), max(grid.shape)
        x = (x - grid.center[0]) / width - (side - grid.shape[1]) / 2
        y = (y - grid.center[1]) / height - (side - grid.shape[0]) / 2
        return (x, y, z), (dx / width, dy / height, dz)

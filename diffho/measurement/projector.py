"""Noise-free data for the whole detector, and the transpose of that map for an image."""

import functools
import math
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.batching import batch_size, map_batches, sum_batches
from .._core.fields import component
from .._core.memory import require_memory
from .._core.parts import Part
from .._core.programs import compiled
from ..geometry import AbstractGeometry, Grid, Patch
from ..phantoms import AbstractPhantom, Sum
from ..phantoms.lines import total
from ..phantoms.voxels import Image, transposed_line_integrals
from .bins import bin_means, even_places

# Tilted rays share nothing between rows, so they are made this many at a time.
TILTED_RAYS = 2**21


@final
class Projector(Part):
    """Line integrals of a phantom, averaged over each bin.

    It computes in float32 if the geometry, the data or the values of `Voxels` are in float32.
    """

    geometry: AbstractGeometry = component("the scanner", AbstractGeometry)

    def __call__(self, phantom: AbstractPhantom) -> Float[Array, "view *row bin"]:
        if not isinstance(phantom, AbstractPhantom):
            raise ValueError(
                "Projector needs a phantom, such as Voxels(image, pixel_size); "
                f"got {type(phantom).__name__}."
            )
        images = [image for shape in phantom.shapes() if (image := shape.voxels()) is not None]
        geometry = self._matching(*images)
        _require_memory(geometry, sum(image.size for image in images))
        return _project(geometry, phantom)

    def transpose(self, data: ArrayLike, grid: Grid) -> Image:
        """The exact transpose of projecting `Voxels(image, grid.pixel_size, center=grid.center)`.

        It is no reconstruction: it spreads each datum along its ray, weighted by lengths in mm.
        """
        if not isinstance(grid, Grid):
            raise ValueError(f"grid must be a Grid, such as study.grid; got {type(grid).__name__}.")
        if grid.slice_thickness is not None:
            raise ValueError("Voxels are as thick as their pitch. Leave out grid.slice_thickness.")
        data, expected = jnp.asarray(data), self.geometry.data_shape
        if data.shape != expected or jnp.iscomplexobj(data):
            raise ValueError(
                f"The data must be real, of shape {expected}; got {data.dtype} {data.shape}."
            )
        geometry = self._matching(data)
        _require_memory(geometry, grid.size)
        return _transpose(geometry, data, grid)

    def _matching(self, *arrays: Array) -> AbstractGeometry:
        single = any(array.dtype == np.float32 for array in arrays)
        return self.geometry.astype(np.float32) if single else self.geometry


def _require_memory(geometry: AbstractGeometry, voxels: int) -> None:
    samples = math.prod(geometry.data_shape)
    require_memory(
        (3 * samples + 5 * voxels if voxels else 2 * samples) * geometry.angles.dtype.itemsize,
        f"Data of shape {geometry.data_shape}" + (f" with {voxels:,} voxels" if voxels else ""),
        "Lower geometry.num_views, num_rows or num_bins" + (", or the voxels." if voxels else "."),
    )


def _views_together(patch: Patch) -> int:
    each = 0 if patch.views.is_upright else math.prod(patch.shape)
    return batch_size(len(patch.views), each, cpu=TILTED_RAYS)


@compiled
def _project(geometry: AbstractGeometry, phantom: AbstractPhantom) -> Array:
    patch, shapes = Patch.whole(geometry.views()), phantom.astype(geometry.angles.dtype).shapes()
    rays = geometry.subsamples or 1
    # Voxels batch their own views, and would lay out their image again for each batch made here.
    means = functools.partial(bin_means, geometry=geometry, sampling=rays, cost=0)
    terms = [
        map_batches(functools.partial(means, shape.line_integrals), patch, _views_together(patch))
        for shape in shapes
        if shape.voxels() is not None
    ]
    if analytic := tuple(shape for shape in shapes if shape.voxels() is None):
        # A study's own geometry integrates over the bins, as the study does.
        follows_edges = geometry.subsamples is None and geometry.automatic_subsamples
        line_integrals = Sum.unchecked(parts=analytic).line_integrals
        terms.append(
            bin_means(line_integrals, patch, geometry, analytic if follows_edges else rays)
        )
    return total(terms).reshape(geometry.data_shape)


@compiled
def _transpose(geometry: AbstractGeometry, data: Array, grid: Grid) -> Image:
    patch, dtype = Patch.whole(geometry.views()), geometry.angles.dtype
    data, grid = data.reshape(patch.data_shape).astype(dtype), grid.astype(dtype)
    places = even_places(geometry.subsamples or 1, geometry)

    def of_views(part: tuple[Patch, Array]) -> Image:
        patch, data = part
        return sum_batches(
            lambda one: transposed_line_integrals(data, patch.rays(*one[0]), grid), places, 1
        )

    return sum_batches(of_views, (patch, data), _views_together(patch)) / len(places)

"""Clutter as the rays see it: a covariance term P·C·Pᵀ."""

import math
from typing import TYPE_CHECKING, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import Real, per_axis, safe_divide
from .._core.batching import batch_size, map_views
from ..geometry import AbstractGeometry, Grid, Patch, Rays, Views
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom, Voxels
from ..phantoms.lines import total
from ..phantoms.voxels import Image, transposed_line_integrals
from .base import AbstractMeasurement
from .bins import bin_means
from .clutter import PowerLaw, coverage, cycles_per_cell, hartley, require_room
from .clutter_model import ClutterModel, seen_from
from .covariance import AbstractCovarianceTerm, StationaryModel
from .lattice import bin_transfer
from .layout import Layout
from .noise import Blur
from .response import response

if TYPE_CHECKING:
    from ..study import Task

# A bin that the region only touches may have a middle ray that all but misses the grid's copy.
MOST_GAIN = 2.0


def placed_lattice(
    task: "Task", geometry: AbstractGeometry, layout: Layout
) -> tuple[Grid, tuple[int, ...], Bool[Array, ""]]:
    """The field's cells, its period, and whether the layout's are still fine enough."""
    if layout.clutter is None:
        raise ValueError(
            "The grid for task.clutter cannot be sized from traced values. Build the study with "
            "its clutter outside jit or vmap, and change it inside with `replace`."
        )
    cure = "Raise task.clutter.shortest or task.clutter.pixel_size, or give task.clutter.within."
    require_room(layout.clutter.period, task.position.dtype, cure)
    grid, fits = layout.clutter.placed(task, geometry)
    return grid, layout.clutter.period, fits


@final
class ClutterField(eqx.Module):
    """The field `inside`·hartley(`amplitudes`·normals) on `grid`, to be read by one ray a bin.

    Its amplitudes undo the projector's interpolation. They also hold the blur of a bin's area, of
    the detector and of the focal spot, at the size that these have where the signal lies.
    """

    clutter: PowerLaw
    grid: Grid
    amplitudes: Image
    inside: Image
    model: ClutterModel

    @staticmethod
    def of(
        task: "Task",
        geometry: AbstractGeometry,
        layout: Layout,
        measurement: AbstractMeasurement,
        blur: Blur | None,
    ) -> tuple["ClutterField", Bool[Array, ""]]:
        """The field, and whether it fits `layout`."""
        clutter, background, position = task.clutter, task.background, task.position
        assert clutter is not None
        grid, period, fits = placed_lattice(task, geometry, layout)
        views, point = geometry.views(), jnp.asarray(per_axis(position, 3, 0.0), position.dtype)
        x, y, *z = cycles_per_cell(period, position.dtype)
        # A ray is interpolated across the axis that it follows less, and sees waves across itself.
        transfer = 1 / jnp.sinc(jnp.maximum(abs(x), abs(y))) ** 2
        transfer /= math.prod(jnp.sinc(cycles) ** 2 for cycles in z)
        taps = (None, None) if blur is None else (blur.along_rows, blur.across_rows)
        seen = seen_from(views, point)
        for axis, cycles in enumerate([jnp.sqrt(x * x + y * y), *z]):
            width, spot = seen.apertures(views, axis, measurement.focal_size()[axis])
            per_mm = cycles / grid.pixel_size
            transfer *= bin_transfer(per_mm * width, geometry)
            transfer *= _blur_transfer(per_mm * width, taps[axis])
            transfer *= jnp.sinc(per_mm * spot)
        amplitudes = clutter.amplitudes(period, [grid.pixel_size] * grid.ndim) * transfer
        inside = coverage(clutter.region(background), grid)
        model = ClutterModel.of(*jax.lax.stop_gradient((clutter, views, point, grid, inside)))
        return ClutterField(clutter, grid, amplitudes, inside, model), fits

    def term(
        self,
        measurement: AbstractMeasurement,
        background: AbstractPhantom,
        geometry: AbstractGeometry,
        patch: Patch,
        rays: int,
    ) -> "ProjectedClutter":
        """Its part of the covariance on a patch of whole rows, with `rays` each way in a bin."""

        def of_views(rows: Patch) -> PatchData:
            return response(measurement, background, self.clutter.materials, geometry, rows)

        rows, region = patch.whole_rows(), self.clutter.region(background)
        gains = map_views(of_views, rows, batch_size(len(rows.views), math.prod(rows.shape)))
        if all(shape.voxels() is None for shape in region.shapes()):
            gains *= self._sharpening(region, geometry, rows, rays)
        return ProjectedClutter.unchecked(field=self, response=gains)

    def _sharpening(
        self, region: AbstractPhantom, geometry: AbstractGeometry, rows: Patch, rays: int
    ) -> PatchData:
        """Each ray's true path through the region, over its path through the grid's soft copy.

        Without it, rays that just miss the region would have clutter. Weighing each shape by its
        section keeps those that are too small for the grid from disturbing the rays.
        """
        shapes = region.shapes()

        def paths(rays: Rays) -> PatchData:
            return total(shape.path_lengths(rays) * shape.section() for shape in shapes)

        soft = total(coverage(shape, self.grid) * shape.section() for shape in shapes)
        true = bin_means(paths, rows, geometry, rays)
        return safe_divide(true, jnp.maximum(self.line_integrals(soft, rows), true / MOST_GAIN))

    def line_integrals(self, values: Image, rows: Patch) -> PatchData:
        empty = dict.fromkeys(("attenuation", "material", "hounsfield", "displaces"))
        place = {"center": self.grid.center, "angle": np.zeros((), values.dtype)}
        voxels = Voxels.unchecked(values=values, pixel_size=self.grid.pixel_size, **place, **empty)
        return voxels.path_lengths(rows.rays())


def _blur_transfer(cycles: Array, taps: Float[Array, " tap"] | None) -> Real:
    if taps is None:
        return 1.0
    lags = np.arange(len(taps), dtype=cycles.dtype) - len(taps) // 2
    return (taps * jnp.cos(2 * np.pi * cycles[..., None] * lags)).sum(-1)


@final
class ProjectedClutter(AbstractCovarianceTerm):
    """F = `response`·P·field, for the rows on which `response` was computed."""

    is_derived: ClassVar[bool] = True
    is_modelled: ClassVar[bool] = True
    has_channels: ClassVar[bool] = True

    field: ClutterField
    # What each ray's datum gains from a unit line integral of the field.
    response: PatchData

    def sources(self, views: Views) -> tuple[int, ...]:
        return self.field.amplitudes.shape

    def __call__(self, normals: Array, patch: Patch) -> PatchData:
        field = self.field
        values = hartley(field.amplitudes * normals)[tuple(map(slice, field.grid.shape))]
        data = field.line_integrals(field.inside * values, patch.whole_rows())
        return patch.from_whole_rows(self.response * data)

    def transpose(self, data: PatchData, patch: Patch) -> Array:
        field = self.field
        (rows,) = jax.linear_transpose(patch.from_whole_rows, self.response)(data)
        rays = patch.whole_rows().rays()
        rows = (self.response * rows).reshape(-1, *rows.shape[-3:]).sum(0)
        values = field.inside * transposed_line_integrals(rows, rays, field.grid)
        sizes = zip(field.amplitudes.shape, values.shape, strict=True)
        return field.amplitudes * hartley(jnp.pad(values, [(0, n - kept) for n, kept in sizes]))

    def channel(self, index: Int[Array, ""]) -> "ProjectedClutter":
        return self.unchecked(field=self.field, response=self.response[..., index, :, :, :])

    def stationary(self, patch: Patch) -> StationaryModel:
        depth = self.field.line_integrals(self.field.inside**2, patch.whole_rows())
        strength = patch.from_whole_rows(self.response**2 * depth)
        return StationaryModel(strength, self.field.model)

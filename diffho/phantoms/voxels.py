"""A pixel image as an object."""

import dataclasses
import functools
import math
from typing import Any, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import Real, namespace, per_axis, safe_sqrt, to_device
from .._core.batching import map_batches, sum_batches
from .._core.fields import SCALAR_OR_POINT, quantity
from ..geometry import Grid, Rays
from ..geometry.patches import PatchData
from ..geometry.upright import FAR, UprightViews, Vector, are_upright
from . import joseph, joseph_tilted
from .base import FILLINGS, PROBES, AbstractShape
from .edges import Crossing
from .lines import slab_crossings
from .silhouettes import Contour

Image = Float[Array, "*z y x"]
VoxelsType = TypeVar("VoxelsType", bound="AbstractVoxels")

# In tilted views, the bins under a signal are cut at no more than this many shells round it.
MOST_SHELLS = 12
# A scanned image's air is not exactly zero. Values below this fraction of the tissue's, which is
# −950 HU for water, attenuate but lie outside the body.
AIR_THRESHOLD = 0.05


class AbstractVoxels(AbstractShape):
    """A profile that is interpolated linearly from an image."""

    values: Image = quantity("the image, as [(z,) y, x]", shapes=((None,) * 2, (None,) * 3))
    pixel_size: Float[Array, "*#axis"] = quantity(
        "pixel pitch, once or as (x, y[, z])", "mm", "positive", shapes=SCALAR_OR_POINT
    )

    @classmethod
    def converted(cls, name: str, value: Any) -> object:
        is_mask = name == "values" and getattr(value, "dtype", None) == np.dtype(bool)
        return super().converted(name, value.astype(float) if is_mask else value)

    def completed(self) -> dict[str, Any]:
        ndim = self.values.ndim
        if self.pixel_size.shape not in ((), (ndim,)):
            name = type(self).__name__
            raise ValueError(f"{name}.pixel_size must have one value or {ndim} in {ndim}-D.")
        if not self.displaces and all(getattr(self, filling) is None for filling in FILLINGS):
            return {"attenuation": to_device(1.0, self.pixel_size.dtype)}
        return super().completed()

    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        pitches = _pitches(self.pixel_size, self.values.ndim)
        origin, direction = _in_voxels(origin, pitches), _in_voxels(direction, pitches)
        values = self.values.astype(origin[0].dtype)
        if not are_upright(origin, direction) and values.ndim == 3:
            return joseph_tilted.integrate(values, origin, direction)
        shape, tiles = jnp.broadcast_shapes(*(x.shape for x in origin)), _tiled(values)
        origin, direction = _row_by_row(origin, direction)

        def of_tile(one: tuple[Array, Array]) -> PatchData:
            return joseph.integrate(one[0][0], _from(one[1][0], origin), direction)

        sums = sum_batches(of_tile, (tiles, _tile_centers(self.values.shape, tiles.dtype)), 1)
        return sums.reshape(shape[0], -1, sums.shape[-1])

    def local_profile(self, point: Vector) -> Array:
        places = _in_voxels(point, _pitches(self.pixel_size, self.values.ndim))
        indices = [
            p + (size - 1) / 2 for p, size in zip(places, self.values.shape[::-1], strict=False)
        ]
        return map_coordinates(self.values, jnp.broadcast_arrays(*indices[::-1]), order=1)

    def local_span(self, origin: Vector, direction: Vector) -> tuple[Array, Array]:
        axes = zip(origin, direction, self._half_sides(), strict=False)
        enters, leaves = zip(*(slab_crossings(x, d, -h, h) for x, d, h in axes), strict=True)
        return functools.reduce(jnp.maximum, enters), functools.reduce(jnp.minimum, leaves)

    def profile_range(self) -> tuple[Real, Real]:
        return self.values.min(initial=0), self.values.max(initial=0)

    def local_volume(self, low: Real, high: Real) -> Real:
        x, y, z = _pitches(self.pixel_size, self.values.ndim)
        areas = self.values.sum((-2, -1)) * x * y
        if self.is_endless:
            return areas * (high - low)
        levels = np.arange(len(areas), dtype=areas.dtype) - (len(areas) - 1) / 2
        # Each slice fades linearly into its neighbours.
        ends = [jnp.clip(end / z - levels, -1, 1) for end in (low, high)]
        below, above = (t - t * abs(t) / 2 for t in ends)
        return (areas * (above - below)).sum() * z

    def _build_image(self, kind: type[VoxelsType], values: Image) -> VoxelsType:
        """`values` on the same grid, as an instance of `kind`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}
        return kind.unchecked(**fields | {"values": values})

    def compute_tissue_level(self) -> Real:
        """The typical magnitude of its values. It also runs on NumPy leaves.

        This geometric mean, weighted by magnitude, is insensitive to both air and metal.
        """
        xp, magnitudes = namespace(self), abs(self.values)
        tiny = np.finfo(magnitudes.dtype).tiny
        weighted_sum = (magnitudes * xp.log(xp.maximum(magnitudes, tiny))).sum()
        return xp.exp(weighted_sum / xp.maximum(magnitudes.sum(), tiny))

    def _exceeds_air(self, values: Array) -> Bool[Array, "..."]:
        return abs(values) > AIR_THRESHOLD * self.compute_tissue_level()

    def compute_body_mask(self) -> Bool[Array, "*z y x"]:
        """The voxels that hold tissue."""
        return self._exceeds_air(self.values)

    def as_body(self) -> "Voxels":
        # Lungs and cavities are filled, as they are in a body that is made of nested shapes.
        fraction = jnp.clip(abs(self.values) * (4 / self.compute_tissue_level()) - 1, 0, 1)
        return self._build_image(Voxels, jnp.where(fill_interior(fraction == 1), 1, fraction))

    def _half_sides(self) -> list[Real]:
        pitches = _pitches(self.pixel_size, self.values.ndim)
        sides = zip(pitches, self.values.shape[::-1], strict=False)
        return [pitch * (size + 1) / 2 for pitch, size in sides]

    def _local_place(self, voxel: Int[Array, "..."]) -> Vector:
        """The centres, in the image's own axes, of the voxels at indices into its flat values."""
        shape, pitches = (1, *self.values.shape)[-3:], _pitches(self.pixel_size, self.values.ndim)
        axes = zip(jnp.unravel_index(voxel, shape), shape, pitches[::-1], strict=True)
        z, y, x = ((i.astype(self.center.dtype) - (n - 1) / 2) * pitch for i, n, pitch in axes)
        return x, y, z

    def outline(self) -> tuple[Real, Real, Real]:
        x, y, z = per_axis(self._half_sides(), 3, np.inf)
        radius = (x * x + y * y) ** 0.5
        return radius, radius, z

    def extent(self) -> tuple[Array, Array, Real]:
        """Of the voxels that are not air."""
        xp, ndim = namespace(self), self.values.ndim
        is_filled, middle, half = self._exceeds_air(self.values), [], []
        for axis, pitch in enumerate(per_axis(self.pixel_size, ndim)):
            along = is_filled.any(axis=tuple(k for k in range(ndim) if k != ndim - 1 - axis))
            before, after = xp.argmax(along), xp.argmax(along[::-1])
            middle.append((before - after) * pitch / 2)
            half.append((len(along) - before - after) * pitch / 2)
        (a, b, c), cos, sin = per_axis(half, 3, FAR), xp.cos(self.angle), xp.sin(self.angle)
        sides = [abs(a * cos) + abs(b * sin), abs(a * sin) + abs(b * cos), c]
        center = self.in_scanner(per_axis(middle, 3, 0.0))
        return xp.asarray(center), xp.asarray(sides), xp.hypot(a, b)

    def compute_bounding_circle(self) -> tuple[tuple[Real, ...], Real]:
        middle, plane_shape = self.extent()[0], self.values.shape[-2:]
        x, y, _ = self.in_scanner(self._local_place(jnp.arange(math.prod(plane_shape))))
        is_filled = self._exceeds_air(self.values).reshape(-1, len(x)).any(axis=0)
        squared_radius = jnp.where(is_filled, (x - middle[0]) ** 2 + (y - middle[1]) ** 2, 0).max()
        fade_width = jnp.hypot(*per_axis(self.pixel_size, self.values.ndim)[:2])
        return (middle[0], middle[1]), safe_sqrt(squared_radius) + fade_width

    def _sides(self) -> tuple[Real, Real]:
        xp, sizes = namespace(self), self.values.shape[::-1]
        a, b = (x * (n + 1) / 2 for x, n in zip(per_axis(self.pixel_size, 2), sizes, strict=False))
        cos, sin = abs(xp.cos(self.angle)), abs(xp.sin(self.angle))
        return a * cos + b * sin, a * sin + b * cos

    def coverage(self, point: tuple[Real, ...], pitch: Real, in_plane: bool) -> Array:
        mask = self.compute_body_mask().astype(self.center.dtype)
        return self._build_image(Voxels, mask).profile(point)

    def finest_detail(self) -> Real:
        return self.pixel_size.min()

    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        steps = math.ceil(math.hypot(*self.values.shape[-2:]) / 2) + 1
        return self._grazing_bins(views, [*np.arange(1, steps + 1) / steps])

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        if self.values.ndim == 2:
            return []
        levels = np.linspace(-1, 1, len(self.values) + 2, dtype=self.center.dtype)[1:-1, None]
        ends = [crossing.flat_end(side * crossing.half_height) for side in (-1, 1)]
        return [crossing.row_at(0.0, levels * crossing.half_height), *ends]

    def contours(self) -> list[Contour]:
        """Shells that are about a voxel apart."""
        radius, _, height = self.outline()
        radii = (radius, radius) if self.values.ndim == 2 else (jnp.hypot(radius, height),) * 3
        steps = min(math.ceil(math.hypot(*self.values.shape) / 2) + 1, MOST_SHELLS)
        return [self._contour([x * (k + 1) / steps for x in radii]) for k in range(steps)]

    def contains(self, point: tuple[Real, ...]) -> Bool[Array, "*point"]:
        xp, places = namespace(self, point), self._local(point)
        places = _in_voxels(places, _pitches(self.pixel_size, self.values.ndim))
        inside, nearest = xp.asarray(True), []
        for place, size in zip(places, self.values.shape[::-1], strict=False):
            inside = inside & (abs(place) < size / 2)
            nearest.append(xp.clip(place + size / 2, 0, size - 1).astype(np.int32))
        return inside & self._exceeds_air(self.values[tuple(nearest[::-1])])

    def voxels(self) -> Image:
        return self.values

    def section(self) -> Real:
        filled = self.compute_body_mask().reshape(-1, math.prod(self.values.shape[-2:])).any(axis=0)
        return filled.sum() * math.prod(per_axis(self.pixel_size, 2)) / np.pi

    def core(self) -> tuple[Real, ...]:
        """Its first highest voxel, since a map may be empty in the middle."""
        return self.in_scanner(self._local_place(jnp.argmax(abs(self.values))))

    def probes(self) -> tuple[Vector, Array]:
        # A map may be mostly empty, so its voxels are picked in proportion to their values.
        running, count = jnp.cumsum(abs(self.values)), math.prod(PROBES)
        wanted = (np.arange(count, dtype=running.dtype) + 0.5) / count * running[-1]
        points = self._local_place(jnp.searchsorted(running, wanted))
        return points, jnp.full(count, running[-1] > 0, running.dtype)

    def rough_line_integral(self) -> Real:
        return super().rough_line_integral() * abs(self.values).max()


@final
class Voxels(AbstractVoxels):
    """An image with index (n − 1)/2 at `center`. A 2-D one is uniform along z.

    `attenuation` is that of a value of 1, and is 1/mm by default. The profile is linear between
    voxel centres and falls to zero one voxel past the outermost ones. Line integrals are by
    Joseph's method.
    """


def fill_interior(mask: Bool[Array, "*z y x"]) -> Bool[Array, "*z y x"]:
    """`mask`, and the voxels that have a voxel of `mask` on both sides along x and along y."""
    interior = jnp.ones_like(mask)
    for axis in (mask.ndim - 2, mask.ndim - 1):
        index = jax.lax.broadcasted_iota(np.int32, mask.shape, axis)
        first = jnp.where(mask, index, mask.shape[axis]).min(axis, keepdims=True)
        last = jnp.where(mask, index, -1).max(axis, keepdims=True)
        interior &= (first <= index) & (index <= last)
    return interior


def transposed_line_integrals(data: PatchData, rays: Rays, grid: Grid) -> Image:
    """The transpose of the map from the values of `Voxels` on `grid` to their line integrals."""
    pitches = _pitches(grid.pixel_size, grid.ndim)
    origin = _in_voxels(_from(grid.center, rays.origin), pitches)
    direction = _in_voxels(rays.direction, pitches)
    image = jax.ShapeDtypeStruct(grid.shape, data.dtype)
    shape, weighted = jax.eval_shape(_tiled, image).shape[1:], data * rays.length()
    if not are_upright(origin, direction) and grid.ndim == 3:
        return joseph_tilted.integrate_transposed(weighted, origin, direction, grid.shape)
    origin, direction = _row_by_row(origin, direction)
    weighted = weighted.reshape(len(origin[0]), -1, weighted.shape[-1])

    def to_tile(center: Array) -> Array:
        return joseph.integrate_transposed(weighted, _from(center[0], origin), direction, shape)[
            None
        ]

    tiles = map_batches(to_tile, _tile_centers(grid.shape, data.dtype), 1)
    return jax.linear_transpose(_tiled, image)(tiles)[0]


def _row_by_row(origin: Vector, direction: Vector) -> tuple[Vector, Vector]:
    """Upright rays. An image that is uniform along z can take each tilted row as a view."""
    if are_upright(origin, direction):
        return origin, direction
    parts = jnp.broadcast_arrays(*origin[:2], *direction[:2])
    x, y, dx, dy = (part.reshape(-1, 1, part.shape[-1]) for part in parts)
    zero = jnp.zeros_like(x[..., :1])
    return (x, y, zero), (dx, dy, zero)


def _pitches(pixel_size: Array, ndim: int) -> tuple[Real, ...]:
    return per_axis(per_axis(pixel_size, ndim), 3, 1.0)


def _in_voxels(vector: Vector, pitches: tuple[Real, ...]) -> Vector:
    return vector[0] / pitches[0], vector[1] / pitches[1], vector[2] / pitches[2]


def _from(center: Float[Array, " axis"], point: Vector) -> Vector:
    x, y, z = per_axis(center, 3, 0.0)
    return point[0] - x, point[1] - y, point[2] - z


def _tiling(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The side of square tiles that cover an image with little waste, and how many along y and x.

    One square round a long, thin image would cost far more than the image.
    """
    short, long = sorted(shape[-2:])
    side = max(short, math.ceil(long / round(long / short)))
    return side, math.ceil(shape[-2] / side), math.ceil(shape[-1] / side)


def _tiled(values: Image) -> Float[Array, "tile *z side side"]:
    side, down, across = _tiling(values.shape)
    *z, ny, nx = values.shape
    padded = jnp.pad(values, [(0, 0)] * len(z) + [(0, down * side - ny), (0, across * side - nx)])
    tiles = jnp.moveaxis(padded.reshape(*z, down, side, across, side), (-4, -2), (0, 1))
    return tiles.reshape(-1, *z, side, side)


def _tile_centers(shape: tuple[int, ...], dtype: np.dtype) -> Float[np.ndarray, "tile 2"]:
    """Each tile's middle, as (x, y) in voxels from the image's."""
    side, down, across = _tiling(shape)
    y, x = (np.indices((down, across)).reshape(2, -1) + 0.5) * side
    return np.stack([x - shape[-1] / 2, y - shape[-2] / 2], axis=1).astype(dtype)

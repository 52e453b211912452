"""Backprojection in which each voxel has its own share of each view."""

import functools
from collections.abc import Callable
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar, take
from .._core.batching import batch_size, map_batches, sum_batches
from ..geometry import Grid, Patch
from ..geometry.helix import Helix, Sight
from ..geometry.patches import PatchData
from .base import Image
from .interpolation import PADDING, Columns, for_reading, slab_mean, split

ByVoxel = Float[Array, "view z column"]
# A sight, and its derivative in the view's angle.
Sights = tuple[Sight, Sight]

# A thick slice is the mean of this many thinner ones, each with its own shares.
THIN_SLICES = 4
# A volume is made in slabs of up to this many slices. Each skips the runs of views that miss it.
SLAB_SLICES, RUN_OF_VIEWS = 32, 16
# Up to this many rays on a line are summed in one pass, which is faster than a loop.
UNROLLED_RAYS = 13
# Claims on a line that add up to less than this leave it unseen.
NO_CLAIM = 1e-6
# From this many columns, each view's lines are worked out once and its slices are taken in turn.
SLICE_BY_SLICE = 1024
# From this many voxels in a slab, a CPU is fastest one view at a time.
ONE_VIEW_VOXELS = 4096


@final
class Sharing(eqx.Module):
    """How the rays through a voxel that lie on one line in the plane share it."""

    helix: Helix
    taper: Scalar
    half_turns: int = eqx.field(static=True)

    def sights(self, angle: Array, x: Array, y: Array) -> list[Sights]:
        """From each source on the line, its own first. Too many to unroll are stacked as one."""
        others = [k for k in range(-self.half_turns, self.half_turns + 1) if k]
        stacked = np.array(others, angle.dtype).reshape(-1, *[1] * angle.ndim)
        turns: list[Real] = [0, *others] if len(others) < UNROLLED_RAYS else [0, stacked]

        def at(angle: Array) -> list[Sight]:
            line = self.helix.line(angle, x, y)
            return [self.helix.sight(angle, line, k) for k in turns]

        return [*zip(*jax.jvp(at, (angle,), (jnp.ones_like(angle),)), strict=True)]

    def shares(self, sights: list[Sights], z: Array) -> tuple[ByVoxel, ByVoxel]:
        """w and ∂w/∂t at the heights `z`."""

        def total(terms: list[Array]) -> Array:
            return sum((x.sum(axis=0) if x.ndim > 3 else x for x in terms[1:]), terms[0])

        claims = [sight.claim(z[:, None], self.taper) for sight, _ in sights]
        rates = [sight.claim_rate(rate, z[:, None], self.taper) for sight, rate in sights]
        inverse = 1 / jnp.maximum(total(claims), NO_CLAIM)
        share = claims[0] * inverse
        return share, (rates[0] - share * total(rates)) * inverse


class HelicalColumns(NamedTuple):
    """`Columns`, with what is needed to work out their shares. Each is [view, column]."""

    bin: Array
    left: Array
    right: Array
    level_row: Array
    rows_per_mm: Array
    # Where the detector's first row lies in the window.
    lowest_row: Array
    angle: Array
    x: Array
    y: Array


@final
class HelicalBackprojector(eqx.Module):
    """The sum over views of SID·SDD/distance²·(w·ramp − ∂w/∂t·distance/(2π·SID·SDD)·hilbert)."""

    window: Patch
    grid: Grid
    x: Float[Array, " column"]
    y: Float[Array, " column"]
    angles: Float[Array, " view"]
    sharing: Sharing
    # Whether the window may reach past the detector's ends, where nothing is to be read.
    overhangs: bool = eqx.field(static=True)

    @staticmethod
    def of(
        window: Patch, grid: Grid, angles: Array, sharing: Sharing, *, overhangs: bool
    ) -> "HelicalBackprojector":
        x, y = (axis.ravel() for axis in jnp.meshgrid(*grid.axes()[:2]))
        return HelicalBackprojector(window, grid, x, y, angles, sharing, overhangs)

    def columns(
        self, window: Patch | None = None, chosen: np.ndarray | None = None
    ) -> HelicalColumns:
        """For some of `self.window`'s views and some of the columns; by default all."""
        window = self.window if window is None else window
        x, y = (self.x, self.y) if chosen is None else (self.x[chosen], self.y[chosen])
        zero = jnp.zeros((), x.dtype)
        columns = Columns.of(window, x, y, (zero, zero) if self.overhangs else None)
        angle = take(self.angles, window.views.index - self.window.views.index[0])
        lowest = -window.first_row.astype(x.dtype)
        extras = jnp.broadcast_arrays(lowest[:, None], angle[:, None], x, y)
        return HelicalColumns(*columns, *extras)

    def _thin_slices(self, z: Float[Array, " z"]) -> Float[Array, " thin"]:
        if self.grid.slice_thickness is None:
            return z
        steps = (np.arange(THIN_SLICES, dtype=z.dtype) + 0.5) / THIN_SLICES - 0.5
        return (z[:, None] + self.grid.slice_thickness * steps).ravel()

    def _thick_slices(self, values: Float[Array, "*view thin column"]) -> Array:
        if self.grid.slice_thickness is None:
            return values
        return values.reshape(*values.shape[:-2], -1, THIN_SLICES, values.shape[-1]).mean(axis=-2)

    def _reader(self, columns: HelicalColumns, z: Array) -> Callable[[Callable], ByVoxel]:
        """A function from `read(index)`, as in `read_rows`, to the values at heights `z`.

        The first and last row stand for the rest of their own height, so nothing fades there.
        """
        rows, last = self.window.shape[0], self.window.views.num_rows - 1
        per_mm, lowest = columns.rows_per_mm[:, None], columns.lowest_row[:, None]
        place = columns.level_row[:, None] + per_mm * z[:, None]
        if self.grid.slice_thickness is None:
            index, fraction = split(jnp.clip(place, lowest, lowest + last), rows)
            return lambda read: (1 - fraction) * read(index) + fraction * read(index + 1)
        half = jnp.minimum(per_mm * self.grid.slice_thickness / THIN_SLICES, last + 1e-3) / 2
        place = jnp.clip(place, lowest + half, lowest + last - half)
        return lambda read: slab_mean(read, rows, place, half)

    def _sights(self, columns: HelicalColumns) -> list[Sights]:
        return self.sharing.sights(
            columns.angle[:, None, :1], columns.x[:1, None], columns.y[:1, None]
        )

    def read_rows(
        self, read: Callable[[Array], Array], columns: HelicalColumns
    ) -> Float[Array, "view column z"]:
        """Each slice's value in the ramp's term, given `read(index)` into `for_reading`'s rows."""
        z = self._thin_slices(self.grid.axes()[2])
        values = self.sharing.shares(self._sights(columns), z)[0] * self._reader(columns, z)(read)
        return self._thick_slices(values).swapaxes(1, 2)

    def _padded(self, ramp: PatchData, hilbert: PatchData) -> Float[Array, "view 2 row bin"]:
        rows = for_reading(jnp.stack([ramp, hilbert], axis=1).swapaxes(2, 3), self.grid)
        return jnp.pad(rows.swapaxes(2, 3), ((0, 0), (0, 0), (0, 0), PADDING))

    def _gathered(self, window: Patch, padded: Array, z: Array) -> Float[Array, "z column"]:
        columns = self.columns(window)
        return self._slices(window, padded, columns, self._sights(columns), z)

    def _by_slice(self, window: Patch, padded: Array, z: Array) -> Float[Array, "z column"]:
        """`_gathered`, without work on the slices that these views miss."""
        columns = self.columns(window)
        at = functools.partial(self._slices, window, padded, columns, self._sights(columns))

        def of_slice(z: Array) -> Array:
            return jax.lax.cond(self._reaches(window, z), at, lambda _: 0 * self.x[None], z)

        return map_batches(of_slice, z, 1)

    def _slices(
        self, window: Patch, padded: Array, columns: HelicalColumns, sights: list[Sights], z: Array
    ) -> Float[Array, "z column"]:
        flat, z = padded.ravel(), self._thin_slices(z)
        (views, _, rows, bins), view = padded.shape, window.views.upright.expanded(1)
        first = columns.bin + 2 * rows * bins * np.arange(views, dtype=np.int32)[:, None]
        left, right, reader = (
            columns.left[:, None],
            columns.right[:, None],
            self._reader(columns, z),
        )

        def term(number: int) -> ByVoxel:
            def at_row(row: Array) -> Array:
                place = first[:, None] + (row + number * rows) * bins
                return left * take(flat, place) + right * take(flat, place + 1)

            return reader(at_row)

        # The distance, over 2π·SID·SDD, and the bin_size that the rays' weights divide by.
        lever = view.bin_spacing * view.convergence / (2 * np.pi * view.row_spacing)
        share, slope = self.sharing.shares(sights, z)
        values = share * term(0) - slope * (lever / columns.rows_per_mm)[:, None] * term(1)
        return self._thick_slices(values.sum(axis=0))

    def _batch(self, slices: int, cpu: int) -> int:
        voxels = len(self._thin_slices(jnp.zeros(slices))) * len(self.x)
        cpu = 0 if voxels >= ONE_VIEW_VOXELS else cpu
        return batch_size(len(self.window.views), voxels, cpu=cpu, other=2**26)

    def _reaches(self, window: Patch, z: Array) -> Array:
        """Whether any of these views sees any voxel of the slices at `z`."""
        helix, (x, y, _) = self.sharing.helix, self.grid.axes()
        far = 1 + jnp.hypot(abs(x).max(), abs(y).max()) / helix.radius
        reach = far * (helix.half_width + abs(helix.middle))
        z, heights = self._thin_slices(z), window.views.source[:, 2]
        return jnp.any((heights > z.min() - reach) & (heights < z.max() + reach))

    def __call__(self, ramp: PatchData, hilbert: PatchData) -> Image:
        parts, z = (self.window, self._padded(ramp, hilbert)), self.grid.axes()[2]

        def of_slab(z: Array) -> Float[Array, "z column"]:
            size = self._batch(len(z), 2**16)

            def of_views(part: tuple[Patch, Array]) -> Array:
                is_wide = size == 1 and len(self.x) >= SLICE_BY_SLICE
                gather = self._by_slice if is_wide else self._gathered
                return sum_batches(lambda some: gather(some[0], some[1], z), part, size)

            def of_run(part: tuple[Patch, Array]) -> Array:
                zeros = jnp.zeros((len(z), len(self.x)), z.dtype)
                return jax.lax.cond(self._reaches(part[0], z), of_views, lambda _: zeros, part)

            if len(z) * len(self.x) < ONE_VIEW_VOXELS:
                return of_views(parts)
            run = batch_size(len(self.window.views), 1, cpu=RUN_OF_VIEWS, other=4 * size)
            return sum_batches(of_run, parts, run)

        slabs = -(-len(z) // SLAB_SLICES)
        size = -(-len(z) // slabs)
        image = map_batches(of_slab, jnp.pad(z, (0, slabs * size - len(z)), mode="edge"), size)
        return image[: len(z)].reshape(self.grid.shape)

    def transpose(self, image: Image) -> tuple[PatchData, PatchData]:
        z, by_column = self.grid.axes()[2], image.reshape(len(image), -1)

        def of_views(window: Patch) -> tuple[PatchData, PatchData]:
            def forward(ramp: PatchData, hilbert: PatchData) -> Array:
                return self._gathered(window, self._padded(ramp, hilbert), z)

            like = jax.ShapeDtypeStruct(window.data_shape, image.dtype)
            return jax.linear_transpose(forward, like, like)(by_column)

        return map_batches(of_views, self.window, self._batch(len(z), 2**15))

"""The grid that stands for a field of clutter: its static sizes, and where it lies."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, namespace
from ..geometry import AbstractGeometry, Grid, Views
from ..phantoms import AbstractPhantom

if TYPE_CHECKING:
    from ..study import Task
    from .clutter import PowerLaw

# Cells across the smallest lumps. A signal that is finer than they are, or has an edge, is read at
# frequencies where interpolation adds false power, and gets more.
FEWEST_PER_LUMP, PER_LUMP_AT_AN_EDGE, MOST_PER_LUMP = 2.0, 4.0, 6.0
CELLS_PER_SIGNAL = 3.0
# Cells need not be finer than this many a bin, unless what they leave out would alias into the
# data with over this share of the power that lies above half their Nyquist frequency.
CELLS_PER_BIN, ALIASED = 2.0, 0.02
ALIAS_CYCLES = np.geomspace(0.25, 256, 256)
# The fewest cells across the region, which resolve its edge.
CELLS_PER_REGION = 32
# Pitches come from a ladder with so many rungs an octave, so that few new values recompile.
RUNGS = 8
# Cells beyond the region on both sides together, which hold its soft edge.
BORDER = 2
# Sizes are rounded up from a little more than they are, so that round numbers are not at a step.
NUDGE = 0.0137
# Under a trace, the pitch may become this many times too coarse.
MOST_STRETCH = 1.5

Corner = Float[Array, " axis"]


class Lattice(NamedTuple):
    """`shape` cells of `pitch` mm, cut from a periodic field of `period` cells."""

    pitch: float
    shape: tuple[int, ...]
    period: tuple[int, ...]

    @staticmethod
    def gap(longest: Real, shortest: Real) -> Real:
        """A distance in mm over which little correlation is left: e^(−2π) for exponent 3."""
        return longest + 2 * shortest

    @staticmethod
    def period_for(shape: Sequence[int], gaps: Sequence[float] | np.ndarray) -> tuple[int, ...]:
        """Opposite faces lie `gaps` cells apart, or as far as any two cells if that is less."""
        pairs = zip(shape, np.minimum(gaps, max(shape)), strict=True)
        return tuple(_fast_length(n + math.ceil(gap + NUDGE)) for n, gap in pairs)

    @staticmethod
    def needs(task: "Task", geometry: AbstractGeometry) -> Float[np.ndarray, " need"]:
        """Cells per mm, the gap, and the sides along ([z,] y, x), from NumPy leaves."""
        assert task.clutter is not None
        low, high, pitch = _wanted(task, geometry)
        gap = Lattice.gap(task.clutter.longest, task.clutter.shortest)
        return np.r_[1 / pitch, gap, (high - low)[::-1]]

    @staticmethod
    def of(needs: Float[np.ndarray, " need"], pitch: float | None = None) -> "Lattice":
        density, gap, *sides = map(float, needs)
        pitch = pitch or 2 ** (-round(RUNGS * math.log2(density)) / RUNGS)
        shape = tuple(4 * math.ceil((side / pitch + BORDER + NUDGE) / 4) for side in sides)
        return Lattice(pitch, shape, Lattice.period_for(shape, [gap / pitch] * len(shape)))

    def union(self, other: "Lattice | None") -> "Lattice":
        if other is None or other == self:
            return self
        pitch = min(self.pitch, other.pitch)

        def cells(own: tuple[int, ...], others: tuple[int, ...]) -> list[int]:
            pairs = zip(own, others, strict=False)
            return [math.ceil(max(a * self.pitch, b * other.pitch) / pitch) for a, b in pairs]

        period = map(_fast_length, cells(self.period, other.period))
        return Lattice(pitch, tuple(cells(self.shape, other.shape)), tuple(period))

    def placed(self, task: "Task", geometry: AbstractGeometry) -> tuple[Grid, Bool[Array, ""]]:
        """Its cells round the region, stretched if need be, and whether they are fine enough."""
        low, high, wanted = _wanted(task, geometry)
        needed = jnp.max((high - low) / (np.array(self.shape[::-1], low.dtype) - BORDER))
        pitch = jnp.maximum(needed, self.pitch)
        grid = Grid.unchecked(
            shape=self.shape, pixel_size=pitch, center=(low + high) / 2, slice_thickness=None
        )
        return grid, pitch <= MOST_STRETCH * wanted


def _wanted(task: "Task", geometry: AbstractGeometry) -> tuple[Corner, Corner, Real]:
    """The corners of the field, and a pitch that is fine enough for it."""
    clutter, views = task.clutter, geometry.views()
    assert clutter is not None
    low, high = _box(clutter.region(task.background), views, geometry.ndim)
    if clutter.pixel_size is not None:
        return low, high, clutter.pixel_size
    xp, shapes = namespace(clutter.shortest, low, task.inserts()), task.inserts()
    detail = xp.min(xp.stack([shape.finest_detail() for shape in shapes]))
    fewest = FEWEST_PER_LUMP if all(shape.is_smooth for shape in shapes) else PER_LUMP_AT_AN_EDGE
    per_lump = xp.clip(CELLS_PER_SIGNAL * clutter.shortest / detail, fewest, MOST_PER_LUMP)
    pitch = xp.minimum(clutter.shortest / per_lump, (high - low)[:2].min() / CELLS_PER_REGION)
    return low, high, xp.maximum(pitch, _finest_seen(clutter, geometry, views))


def _finest_seen(clutter: "PowerLaw", geometry: AbstractGeometry, views: Views) -> Real:
    """The pitch below which a finer grid adds nothing to the data."""
    xp = namespace(clutter.exponent, clutter.longest, clutter.shortest, views)
    steps = (views.bin_step, views.row_step)[: geometry.ndim - 1]
    narrowest = xp.min(xp.stack([xp.sqrt((step**2).sum(1)) for step in steps]), axis=0)
    spacing = xp.min(narrowest * reduction(views, xp.zeros(3, narrowest.dtype)))
    cycles = ALIAS_CYCLES.astype(narrowest.dtype)
    logs = clutter.log_shape((cycles / spacing) ** 2)
    power = xp.exp(logs - logs[0]) * (bin_transfer(cycles, geometry) ** 2 * cycles)
    beyond = xp.cumsum(power[::-1])
    highest = xp.interp(ALIASED * beyond[-1], beyond, cycles[::-1])
    return spacing / xp.maximum(CELLS_PER_BIN, 2 * highest)


def bin_transfer(cycles: Array | np.ndarray, geometry: AbstractGeometry) -> Real:
    """Of the mean over a bin's width, or over its rays if the user has set their number."""
    xp, rays = namespace(cycles), geometry.subsamples
    if rays is None or geometry.automatic_subsamples:
        return xp.sinc(cycles)
    # The closed form of the rays' mean, taken from the nearest of its peaks.
    peak = xp.round(cycles / rays)
    near = cycles - rays * peak
    return (1 - 2 * (peak * (rays - 1) % 2)) * xp.sinc(near) / xp.sinc(near / rays)


def reduction(views: Views, point: Float[Array, " 3"]) -> Float[Array, " view"]:
    """One over the magnification with which each view shows `point`."""
    xp, weight = namespace(views, point), views.source_weight[:, None]
    normal = xp.cross(views.bin_step, views.row_step)
    near, far = (
        (normal * (weight * place - views.source)).sum(1)
        for place in (point, views.detector_center)
    )
    return near / far


def _box(region: AbstractPhantom, views: Views, ndim: int) -> tuple[Corner, Corner]:
    """The corners, as (x, y[, z]), of the part of `region` that lies at the heights of the rays."""
    xp, dtype = namespace(region, views), views.source.dtype
    lows, highs = zip(*(shape.bounds() for shape in region.shapes()), strict=True)
    low = xp.min(xp.asarray([corner[:2] for corner in lows], dtype), axis=0)
    high = xp.max(xp.asarray([corner[:2] for corner in highs], dtype), axis=0)
    if ndim == 2:
        return low, high
    bottom, top = _heights(views, (low + high) / 2, xp.sqrt(((high - low) ** 2).sum()) / 2)
    # Clipping each shape first keeps an endless one's infinities out of any sum.
    under = xp.asarray([xp.clip(corner[2], bottom, top) for corner in lows], dtype).min()
    over = xp.asarray([xp.clip(corner[2], bottom, top) for corner in highs], dtype).max()
    return xp.append(low, under), xp.append(high, over)


def _heights(views: Views, center: Float[Array, " 2"], radius: Real) -> tuple[Real, Real]:
    """The lowest and highest z of any ray inside an upright cylinder."""
    xp, dtype = namespace(views, center), views.source.dtype
    aside = np.array([-0.5, 0, 0.5], dtype)[:, None, None] * (views.num_bins - 1)
    up = np.array([-0.5, 0.5], dtype)[:, None, None, None] * (views.num_rows - 1)
    ends = views.detector_center + aside * views.bin_step + up * views.row_step
    direction = views.source - views.source_weight[:, None] * ends
    flat = xp.sqrt((direction[..., :2] ** 2).sum(-1))
    nearest = ((center - ends[..., :2]) * direction[..., :2]).sum(-1) / flat
    slope = direction[..., 2] / flat
    middle, spread = ends[..., 2] + slope * nearest, abs(slope) * radius
    return (middle - spread).min(), (middle + spread).max()


def _fast_length(least: int) -> int:
    """The next multiple of 4 with no prime factor above 5."""
    top = max(least, 4).bit_length()
    odd = [3**i * 5**j for i in range(top) for j in range(top) if 3**i * 5**j <= least]
    return min(4 * n << (-(-least // (4 * n)) - 1).bit_length() for n in odd)

"""Anatomy as a Gaussian random field, and drawing it on a grid."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.arrays import Real, Scalar, namespace, on_host, per_axis
from .._core.fields import MAX_TOLERANCE, Component, _field, component, quantity, setting
from .._core.memory import require_memory
from .._core.parts import Part, Requirement
from .._core.programs import compiled
from ..geometry import Grid
from ..phantoms import AbstractPhantom, Material, Sum, Voxels
from ..phantoms.voxels import Image
from .lattice import Lattice

# Nodes of the trapezoid rule in log f. With lengths 1e6 apart, they are still 0.1 apart.
RADIAL_NODES = 256
# About how many arrays of the period's size a gradient holds at once.
ARRAYS_HELD = 10


class _MaterialsOrNames(Component):
    def convert(self, value: object, label: str) -> object:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ValueError(
                f"{label} must be two materials, such as ('adipose', 'glandular'); got {value!r}."
            )
        return super().convert([Material(x) if isinstance(x, str) else x for x in value], label)


@final
class PowerLaw(Part):
    """Clutter: a zero-mean Gaussian field that is added to the background, with the spectrum

        S(f) ∝ (1 + (f·longest)²)^(−exponent/2) · exp(−(π·f·shortest)²/(2 ln 2)).

    It has the standard deviation `std` in the study's two or three dimensions. With `materials`
    the field is the share of the volume in which the second takes the place of the first.
    """

    std: Scalar = quantity(
        "standard deviation; with materials, of the second's share", "1/mm", "non-negative"
    )
    exponent: Scalar = quantity(
        "how fast the power falls with frequency; 0 is lumpy", "", "non-negative", default=3.0
    )
    longest: Scalar = quantity(
        "wavelength past which the power is level", "mm", "positive", default=20.0
    )
    shortest: Scalar = quantity("FWHM of the smallest lumps", "mm", "positive", default=1.0)
    materials: tuple[Material, ...] | None = _field(
        _MaterialsOrNames((Material,), True), "two tissues that mix", None, True
    )
    within: AbstractPhantom | None = component(
        "shapes whose outline holds it; left out, the background",
        AbstractPhantom,
        default=None,
        kw_only=True,
    )
    pixel_size: float | None = setting(
        "pitch in mm of the grid that stands for it; left out, fine enough",
        default=None,
        kw_only=True,
    )
    tolerance: float | None = setting(
        "relative error allowed in the data's SNR²",
        maximum=MAX_TOLERANCE,
        default=None,
        kw_only=True,
    )

    def rebuilt(self, changes: dict[str, object]) -> "PowerLaw":
        new = super().rebuilt(changes)
        return new.astype(self.std.dtype) if changes.keys() & {"materials", "within"} else new

    def requirements(self) -> Iterator[Requirement]:
        yield (
            self.shortest <= self.longest,
            "PowerLaw.shortest is above PowerLaw.longest. Both are lengths in mm.",
        )
        if self.materials is not None:
            yield (
                self.std <= 0.5,
                "With materials, PowerLaw.std is that of a share between 0 and 1, so it cannot be "
                "above 0.5. Give a fraction, not a percentage.",
            )

    def region(self, background: AbstractPhantom) -> AbstractPhantom:
        return background if self.within is None else self.within

    def log_shape(self, squared_frequency: Real) -> Array:
        """log S up to a constant, for f² in 1/mm². It also runs on NumPy leaves."""
        xp = namespace(self.longest, squared_frequency)
        falling = self.exponent / 2 * xp.log1p(squared_frequency * self.longest**2)
        return -falling - squared_frequency * (np.pi * self.shortest) ** 2 / math.log(4)

    def _log_integral(self, ndim: int, highest: Scalar) -> Scalar:
        """Of the unscaled spectrum, over all frequencies up to `highest`."""
        low, high = jnp.log(1e-4 * jnp.minimum(1 / self.longest, highest)), jnp.log(highest)
        places = np.linspace(0, 1, RADIAL_NODES, dtype=self.std.dtype)
        weights = np.where(places % 1 == 0, 0.5, 1).astype(places.dtype) / (RADIAL_NODES - 1)
        nodes = low + (high - low) * places
        terms = self.log_shape(jnp.exp(2 * nodes)) + ndim * nodes
        return jax.nn.logsumexp(terms, b=weights) + jnp.log(2 * np.pi * (ndim - 1) * (high - low))

    def log_density(self, squared_frequency: Real, ndim: int) -> Array:
        """log(S/std²), for f² in 1/mm². S integrates to std² over `ndim` dimensions."""
        return self.log_shape(squared_frequency) - self._log_integral(ndim, 3 / self.shortest)

    def amplitudes(self, period: tuple[int, ...], pitches: Sequence[Real]) -> Image:
        """The standard deviation of each of the Hartley waves that make up a periodic field."""
        ndim, dtype = len(period), self.std.dtype
        pairs = zip(cycles_per_cell(period, dtype), pitches, strict=True)
        squared = sum((cycles / pitch) ** 2 for cycles, pitch in pairs)
        cell = 1 / jnp.asarray(math.prod(pitches) * float(math.prod(period)), dtype)
        # The spectrum may fall by decades within the lowest cell, so that one gets its integral.
        radius = (cell / (np.pi if ndim == 2 else 4 * np.pi / 3)) ** (1 / ndim)
        lowest = self._log_integral(ndim, radius) - self._log_integral(ndim, 3 / self.shortest)
        shares = jnp.where(squared == 0, lowest, self.log_density(squared, ndim) + jnp.log(cell))
        return self.std * jnp.exp(shares / 2)

    def sample(self, key: PRNGKeyArray, grid: Grid) -> Voxels | Sum:
        """One realisation on `grid`, without the detail that is too fine for its pixels.

        It fills the grid, or `within`. With `materials` it is a sum of two `Voxels`: what the
        second gains, and then what the first loses.
        """
        require_key(key)
        if not isinstance(grid, Grid):
            raise ValueError(f"grid must be a Grid, such as study.grid; got {type(grid).__name__}.")
        if (known := on_host((self.longest, self.shortest, grid.pixel_size))) is None:
            raise ValueError("PowerLaw.sample needs longest, shortest and pixel_size not traced.")
        gaps = Lattice.gap(*known[:2]) / np.array(per_axis(known[2], grid.ndim))
        period = Lattice.period_for(grid.shape, np.asarray(gaps)[::-1])
        require_room(period, self.std.dtype, "Use a smaller grid.")
        return self.as_voxels(field_on(grid, period, self, self.within, key), grid)

    def as_voxels(self, values: Image, grid: Grid) -> Voxels | Sum:
        """The phantom that these values of the field add to the background."""

        def voxels(values: Image, **filling: Any) -> Voxels:
            return Voxels(values=values, pixel_size=grid.pixel_size, center=grid.center, **filling)

        if self.materials is None:
            return voxels(values)
        lost, gained = self.materials
        added = voxels(values, material=gained, displaces=False)
        return added + voxels(-values, material=lost, displaces=False)


def require_key(key: object) -> None:
    if not isinstance(key, jax.Array):
        raise ValueError(f"key must be a JAX key, such as jax.random.key(0); got {key!r}.")


def require_room(period: tuple[int, ...], dtype: np.dtype, cure: str) -> None:
    needed = ARRAYS_HELD * math.prod(period) * dtype.itemsize
    require_memory(needed, f"Clutter on a grid of shape {period}", cure)


def cycles_per_cell(period: tuple[int, ...], dtype: np.dtype) -> list[Float[Array, "*#image"]]:
    """The FFT's frequencies along x, y[, z], shaped to broadcast."""
    axes = [np.fft.fftfreq(n).astype(dtype) for n in period[::-1]]
    # Without the barrier XLA would spend minutes folding what a volume makes of them.
    shaped = [jnp.asarray(f.reshape(-1, *[1] * axis)) for axis, f in enumerate(axes)]
    return jax.lax.optimization_barrier(shaped)


def hartley(values: Image) -> Image:
    """Σ values·(cos + sin) over the FFT's waves. It is its own transpose."""
    half = jnp.fft.rfftn(values)
    others = tuple(range(values.ndim - 1))
    mirrored = (half.real + half.imag)[..., 1 : (values.shape[-1] + 1) // 2]
    return jnp.concatenate([half.real - half.imag, jnp.roll(jnp.flip(mirrored), 1, others)], -1)


def coverage(region: AbstractPhantom, grid: Grid) -> Image:
    """The share of each pixel that lies inside some shape of `region`."""
    points: tuple[Real, ...] = per_axis(grid.coordinates(), 3, 0.0)
    pitch = jnp.mean(grid.pixel_size)
    shares = (shape.coverage(points, pitch, grid.ndim == 2) for shape in region.shapes())
    covered = jnp.zeros(grid.shape, grid.center.dtype)
    for share in shares:
        covered = jnp.where(share > covered, share, covered)
    return covered


@compiled
def field_on(
    grid: Grid,
    period: tuple[int, ...],
    clutter: PowerLaw,
    region: AbstractPhantom | None,
    key: PRNGKeyArray,
) -> Image:
    """One realisation, cut from a periodic field of `period` pixels."""
    dtype = clutter.std.dtype
    grid = grid.astype(dtype)
    amplitudes = clutter.amplitudes(period, per_axis(grid.pixel_size, grid.ndim))
    field = hartley(amplitudes * jax.random.normal(key, period, dtype))
    field = field[tuple(map(slice, grid.shape))]
    return field if region is None else field * coverage(region, grid)

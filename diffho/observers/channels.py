"""Channels: the few fixed images through which a channelized observer sees an ROI.

Channels are centred on the signal and sized in mm and 1/mm. The analytic ones include the area
(or volume) of a pixel and have a frequency response of order one, so a channel's response is in
the units of the image and does not depend on the pixel size, as long as the pixels resolve it.
"""

import abc
import functools
import math
from collections.abc import Iterator
from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core import fields
from .._core.arrays import Scalar
from .._core.fields import SCALAR, VECTOR, quantity
from .._core.parts import Part, Requirement
from .statistics import Offsets

_Recurrence = tuple[Array, Array, Array]
ChannelImages = Float[Array, "channel *image"]

MAX_CHANNELS = 1000
# Pixels lie at equal distances from the signal if its place and their aspect are simple fractions:
# halves, thirds, fifths, sixteenths. Values within rounding of so many parts are taken as exact.
FRACTIONS = 240


class AbstractChannels(Part):
    """A set of `count` channels."""

    count: ClassVar[int]
    # Whether `images` is a formula, which can be evaluated in any precision.
    is_analytic: ClassVar[bool] = False

    @abc.abstractmethod
    def images(self, offsets: Offsets) -> ChannelImages:
        """The channels as an array [channel, (z,) y, x].

        `offsets` holds the evenly spaced pixel centres along x, y (and z), in mm from the signal.
        """

    def precise_images(self, offsets: Offsets) -> ChannelImages:
        """`images`, in the highest precision to which they are known."""
        if not self.is_analytic:
            return self.images(offsets)
        return self.astype(jnp.result_type(float)).images(_unrounded(offsets))

    def spanning_images(self, offsets: Offsets) -> ChannelImages:
        """As many images with the same span, chosen so that rounding loses least of it."""
        return self.precise_images(offsets)


@final
class LaguerreGauss(AbstractChannels):
    """Round channels exp(−πr²/a²)·L_j(2πr²/a²)/a², for j < `count`, with `fwhm` = 0.9394·a.

    In 3-D they are spherical and divided by a³, and L_j is the generalised Laguerre polynomial of
    order ½, scaled so that the channels stay orthogonal and of equal norm.
    """

    is_analytic: ClassVar[bool] = True

    count: int = fields.count("number of channels", MAX_CHANNELS)  # type: ignore[misc]
    fwhm: Scalar = quantity("full width at half maximum of the envelope", "mm", "positive")

    def images(self, offsets: Offsets) -> ChannelImages:
        ndim = len(offsets)
        a = self.fwhm * math.sqrt(math.pi / (4 * math.log(2)))
        x = 2 * math.pi * _radius_squared(offsets) / a**2
        return _laguerre_functions(x, self.count, ndim / 2 - 1) * (_pixel_area(offsets) / a**ndim)

    def spanning_images(self, offsets: Offsets) -> ChannelImages:
        squares = _radius_squared(_unrounded(offsets))
        log_envelope = -4 * math.log(2) * squares / self.fwhm.astype(squares.dtype) ** 2
        rows = _newton_functions(squares.ravel(), log_envelope.ravel(), self.count)
        return rows.reshape(self.count, *squares.shape)


@final
class DifferenceOfGaussians(AbstractChannels):
    """Round bands with the frequency response exp(−½(f/(Q·σ))²) − exp(−½(f/σ)²).

    σ runs through `widths` and Q is `ratio`. In 3-D the bands are spherical shells.
    """

    is_analytic: ClassVar[bool] = True

    widths: Float[Array, " channel"] = quantity(
        "standard deviation of each band's inner Gaussian", "1/mm", "positive", shapes=VECTOR
    )
    ratio: Scalar = quantity("width of the outer Gaussian over the inner", "", "positive")

    @classmethod
    def dense(cls, pixel_size: ArrayLike) -> Self:
        """Ten bands with σ_j = 0.005·1.4^j cycles per pixel from j = 1, and Q = 1.67."""
        return cls(_per_mm(0.005 * 1.4 ** np.arange(1, 11), pixel_size), 1.67)  # type: ignore[arg-type]

    @classmethod
    def sparse(cls, pixel_size: ArrayLike) -> Self:
        """Three bands with σ_j = 0.015·2^j cycles per pixel from j = 1, and Q = 2."""
        return cls(_per_mm(0.015 * 2.0 ** np.arange(1, 4), pixel_size), 2.0)  # type: ignore[arg-type]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.widths)

    def requirements(self) -> Iterator[Requirement]:
        yield self.ratio > 1, "DifferenceOfGaussians.ratio must exceed 1, or the bands are empty."

    def images(self, offsets: Offsets) -> ChannelImages:
        return _low_pass(self.ratio * self.widths, offsets) - _low_pass(self.widths, offsets)


@final
class Gabor(AbstractChannels):
    """Plane waves cos(2πf(x cos θ + y sin θ) + φ) under a Gaussian envelope of integral 2.

    The envelope's FWHM is 4 ln 2/(π·bandwidth), θ = πk/`num_orientations`, and φ is 0, then π/2.
    Channels are ordered by band, then orientation, then phase. In 3-D the envelope is spherical
    and the waves still run in the axial plane.
    """

    is_analytic: ClassVar[bool] = True

    frequencies: Float[Array, " band"] = quantity(
        "centre of each band", "1/mm", "positive", shapes=VECTOR
    )
    bandwidths: Float[Array, " band"] = quantity(
        "full width at half maximum of each band", "1/mm", "positive", shapes=VECTOR
    )
    num_orientations: int = fields.count("directions in half a turn", 64, default=5, kw_only=True)
    num_phases: int = fields.count("1 for even waves, 2 for odd too", 2, default=2, kw_only=True)

    @classmethod
    def standard(cls, pixel_size: ArrayLike) -> Self:
        """Forty channels: octaves from 1/64 to 1/4 cycles per pixel, 5 orientations, 2 phases."""
        lower_edges = _per_mm(2.0 ** np.arange(-6, -2), pixel_size)
        return cls(1.5 * lower_edges, lower_edges)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.frequencies) * self.num_orientations * self.num_phases

    def completed(self) -> dict[str, object]:
        if len(self.frequencies) != len(self.bandwidths):
            raise ValueError(
                f"Gabor needs one bandwidth for each frequency; got {len(self.bandwidths)} "
                f"bandwidths and {len(self.frequencies)} frequencies."
            )
        return {}

    def images(self, offsets: Offsets) -> ChannelImages:
        x, y, *_ = _coordinates(offsets)
        envelopes = 2 * _low_pass(self.bandwidths / math.sqrt(8 * math.log(2)), offsets)
        angles = np.linspace(0, np.pi, self.num_orientations, endpoint=False)
        # cos(π/2) must be zero, or a single row of pixels would get a channel of rounding.
        cos, sin = np.round([np.cos(angles), np.sin(angles)], 15).astype(x.dtype)
        along = _outer(cos, x) + _outer(sin, y)
        turn = _outer(2 * math.pi * self.frequencies, along)
        waves = jnp.stack([jnp.cos(turn), -jnp.sin(turn)][: self.num_phases], axis=2)
        return (envelopes[:, None, None] * waves).reshape(self.count, *envelopes.shape[1:])


@final
class CustomChannels(AbstractChannels):
    """Channels given pixel by pixel, and used as they are whatever the pixel size."""

    arrays: ChannelImages = quantity(
        "the channels, as [channel, (z,) y, x]", shapes=((None,) * 3, (None,) * 4)
    )

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.arrays)

    def images(self, offsets: Offsets) -> ChannelImages:
        shape = tuple(len(axis) for axis in reversed(offsets))
        if self.arrays.shape[1:] != shape:
            raise ValueError(
                f"CustomChannels holds channels of shape {self.arrays.shape[1:]}, and the images "
                f"have shape {shape}. Give one array of the images' shape for each channel."
            )
        return self.arrays


def _per_mm(cycles_per_pixel: np.ndarray, pixel_size: ArrayLike) -> Array:
    size = fields.Quantity("mm", "positive", SCALAR).convert(pixel_size, "pixel_size")
    return cycles_per_pixel.astype(size.dtype) / size


def _outer(values: Array | np.ndarray, image: Array) -> Array:
    return values.reshape(-1, *(1,) * image.ndim) * image


def _unrounded(offsets: Offsets) -> Offsets:
    """`offsets` in the highest precision, with the symmetries that rounding has broken restored.

    A span would otherwise gain images that tell equally distant pixels apart by their rounding.
    """
    # In pixels. An offset is a difference of positions, which may be thousands of pixels large.
    rounding = 5e-4 if offsets[0].dtype == jnp.float32 else 1e-10

    def exact(value: Scalar) -> Scalar:
        error = jax.lax.stop_gradient(value - jnp.round(value * FRACTIONS) / FRACTIONS)
        return value - jnp.where(abs(error) < rounding, error, 0)

    axes, unit = [axis.astype(jnp.result_type(float)) for axis in offsets], None
    for number, axis in enumerate(axes):
        if (size := len(axis)) > 1:
            step = (axis[-1] - axis[0]) / (size - 1)
            unit = step if unit is None else unit
            places = np.arange(size) - (size - 1) / 2 + exact((axis[0] + axis[-1]) / (2 * step))
            axes[number] = places * (exact(step / unit) * unit)
    return tuple(axes)


def _coordinates(offsets: Offsets) -> list[Array]:
    """x, y (and z), each shaped to broadcast against an image."""
    return jnp.meshgrid(*offsets[::-1], indexing="ij", sparse=True)[::-1]


def _radius_squared(offsets: Offsets) -> Float[Array, "*image"]:
    return functools.reduce(jnp.add, (axis**2 for axis in _coordinates(offsets)))


def _pixel_area(offsets: Offsets) -> Scalar | float:
    """The area or volume of a pixel. An axis of one pixel has no spacing, and counts as 1 mm."""
    return math.prod(abs(x[-1] - x[0]) / (len(x) - 1) for x in offsets if len(x) > 1)


def _low_pass(widths: Float[Array, " channel"], offsets: Offsets) -> ChannelImages:
    """Gaussians with the frequency response exp(−½(f/width)²)."""
    falloff = jnp.exp(_outer(-2 * (math.pi * widths) ** 2, _radius_squared(offsets)))
    peaks = (math.sqrt(2 * math.pi) * widths) ** len(offsets) * _pixel_area(offsets)
    return peaks.reshape(-1, *(1,) * len(offsets)) * falloff


def _laguerre_functions(x: Array, count: int, order: float) -> ChannelImages:
    """exp(−x/2)·L_j(x)/√L_j(0) for j < `count`, with L the Laguerre polynomials of `order`."""
    j = np.arange(count + 1)
    coupling = np.sqrt(j * (j + order))
    steps = np.stack([2 * j[:-1] + 1 + order, coupling[:-1], coupling[1:]], axis=1)

    # The polynomial overflows where its envelope underflows, while their product is of order
    # one. So the polynomial's size is moved, step by step, into the envelope's exponent.
    def step(state: _Recurrence, terms: Array) -> tuple[_Recurrence, Array]:
        previous, current, exponent = state
        following = ((terms[0] - x) * current - terms[1] * previous) / terms[2]
        size = jax.lax.stop_gradient(jnp.maximum(jnp.abs(following), 1))
        state = (current / size, following / size, exponent + jnp.log(size))
        return state, current * jnp.exp(exponent)

    start = (jnp.zeros_like(x), jnp.ones_like(x), -x / 2)
    return jax.lax.scan(step, start, jnp.asarray(steps, x.dtype))[1]


def _newton_functions(
    x: Float[Array, " pixel"], log_envelope: Float[Array, " pixel"], count: int
) -> Float[Array, "channel pixel"]:
    """envelope·(x − x₀)…(x − xⱼ₋₁) for j < `count`, each scaled to a peak of 1, which lies at xⱼ.

    They span the envelope times all polynomials in x of degree below `count`. Each is zero at the
    peaks of those before, so they stay independent however wide the envelope is. Being products,
    they lose no digits however narrow it is. Once every x has had its peak, the rest are zero.
    """
    fixed, eps = jax.lax.stop_gradient, jnp.finfo(x.dtype).eps

    # A value is mantissa·exp(exponent). A zero keeps its derivative in the mantissa.
    def step(state: _Recurrence, _: None) -> tuple[_Recurrence, Array]:
        mantissa, exponent, is_zero = state
        peak = jnp.argmax(jnp.where(is_zero, -jnp.inf, exponent))
        relative = exponent - exponent[peak]
        # A zero so steep that it is a jump to within rounding has no use for a derivative.
        kept = (relative < -np.log(eps) / 2) & ~is_zero.all()
        row = mantissa * jnp.exp(jnp.where(kept, relative, -jnp.inf))
        factor = (x - x[peak]) / fixed(jnp.maximum(x.max(), eps**2))
        is_root = abs(x - x[peak]) <= 32 * eps * x[peak]
        size = fixed(jnp.where(is_root, 1, abs(factor)))
        factor -= fixed(jnp.where(is_root, factor, 0))
        return (mantissa * factor / size, relative + jnp.log(size), is_zero | is_root), row

    exponent = fixed(log_envelope)
    start = (jnp.exp(log_envelope - exponent), exponent, jnp.zeros(x.shape, bool))
    return jax.lax.scan(step, start, length=count)[1]

"""Fitting a `PowerLaw` to images of anatomy, by the likelihood of their tapered periodogram."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import fft, optimize, signal

from .._core.fields import SCALAR, Quantity
from ..measurement import PowerLaw
from .images import PerAxis, Stack, batches, checked_stacks, pixel_sizes

# Values at the frequencies that are not negative, as [(z,) y, x].
Power = Float[np.ndarray, "*frequency"]

FEWEST_PIXELS = 16
STEEPEST = 8.0
# The fitted noise keeps rising at least to about this fraction of the Nyquist frequency, so that
# it cannot stand in for the clutter.
NARROWEST_NOISE = 0.3
# A ramp is fitted only if it lowers χ² by this much, which chance does once in a thousand.
# Otherwise it would take some of the clutter's power, and bias the exponent.
RAMP_CHI_SQUARED = 13.8
# Along each axis, about this many neighbouring frequencies share their error through the taper.
TAPER_CORRELATION = 35 / 18
# The most frequencies across a slice, and along its radius, at which a volume's law is evaluated.
SLICE_NODES = 256


def _taper(size: int) -> Float[np.ndarray, " pixel"]:
    """It keeps an image's mean within the two lowest frequencies of each axis."""
    window = signal.windows.hann(size, sym=False)
    return window / np.linalg.norm(window)


def _outer(vectors: list[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.multiply.outer, vectors)


def _periodogram(stack: Stack) -> Power:
    """Averaged over the images and the signs of the frequency. White noise has its variance."""
    shape = stack.shape[1:]
    taper, axes, power = _outer([*map(_taper, shape)]), range(1, stack.ndim), np.zeros(shape)
    for part in batches(len(stack), taper.size):
        centred = stack[part] - stack[part].mean(axis=tuple(axes), keepdims=True, dtype=float)
        power += np.sum(abs(fft.fftn(taper * centred, axes=axes)) ** 2, axis=0) / len(stack)
    for axis in range(len(shape)):
        power = (power + np.roll(np.flip(power, axis), 1, axis)) / 2
    return power[tuple(slice(n // 2 + 1) for n in shape)]


def _expectation(shape: tuple[int, ...]) -> Callable[[Power], Power]:
    """From a spectrum on frequencies twice as dense to its mean `_periodogram`, leaks and all."""
    tapers = [*map(_taper, shape)]
    overlaps = _outer([np.r_[np.correlate(x, x, "full")[len(x) - 1 :], 0] for x in tapers])
    every_other = (slice(None, None, 2),) * len(shape)
    return lambda spectrum: fft.dctn(overlaps * fft.idctn(spectrum, 1), 1)[every_other]


def _in_slice(law: PowerLaw, squared: Power, thickness: float) -> Power:
    """The unscaled spectrum of a slab's mean, integrated over the frequencies across it."""
    up = np.geomspace(1e-4 / max(float(law.longest), thickness), 3 / law.shortest, SLICE_NODES)
    weights = 2 * up * np.log(up[1] / up[0]) * np.sinc(up * thickness) ** 2
    places = np.log1p(squared * law.longest**2)
    nodes = np.linspace(0, places.max(), SLICE_NODES)
    values = np.exp(law.log_shape(np.expm1(nodes)[:, None] / law.longest**2 + up**2)) @ weights
    return np.exp(np.interp(places, nodes, np.log(values + 1e-300)))


def _checked(value: float, name: str, sign: str = "positive") -> float:
    return float(Quantity("", sign, SCALAR).convert(value, name))  # type: ignore[arg-type]


def fit_power_law(
    images: ArrayLike,
    *,
    pixel_size: PerAxis,
    slice_thickness: float | None = None,
    longest: float | None = None,
    max_frequency: float | None = None,
) -> PowerLaw:
    """The `PowerLaw` that best explains patches of tissue, as [image, (z,) y, x] in 1/mm.

    It has the images' dimensions. With `slice_thickness`, in mm, 2-D images are taken as slices
    of a volume, and the law is the volume's. Noise that is white or rises as a ramp is fitted
    too, and left out. Frequencies up to `max_frequency`, in 1/mm, count; by default half the
    Nyquist frequency. `longest` is at most the patches' side, unless it is given.

    Over a narrow band the two lengths trade against the exponent. Different values then give
    nearly the same spectrum, so give `longest` if you know it.
    """
    (stack,) = checked_stacks(images=images)
    shape, steps = stack.shape[1:], pixel_sizes(pixel_size, stack.ndim - 1)[::-1]
    if min(shape[-2:]) < FEWEST_PIXELS or shape[0] < 4:
        raise ValueError(
            f"A fit needs patches of at least {FEWEST_PIXELS} pixels along x and y, and 4 along z; "
            f"got shape {shape}. Pass thinner volumes as 2-D images with slice_thickness."
        )
    if slice_thickness is not None:
        slice_thickness = _checked(slice_thickness, "slice_thickness", "non-negative")
        if len(shape) == 3:
            raise ValueError("slice_thickness is for 2-D images; these are volumes.")
    nyquist, side = 0.5 / steps[-2:].max(), float(np.max(steps * shape))
    highest = nyquist / 2 if max_frequency is None else _checked(max_frequency, "max_frequency")
    given = None if longest is None else _checked(longest, "longest")

    axes = [np.arange(n + 1) / (2 * n * step) for n, step in zip(shape, steps, strict=True)]
    squares = np.meshgrid(*map(np.square, axes), indexing="ij", sparse=True)
    squared, across = np.asarray(sum(squares)), np.asarray(sum(squares[-2:]))
    measured, expected = _periodogram(stack), _expectation(shape)
    radii = np.sqrt(squared[(slice(None, None, 2),) * len(shape)])
    used = (radii <= highest) & (np.indices(radii.shape).max(axis=0) > 1)
    if len(np.unique(radii[used].round(9))) < 6:
        raise ValueError("Too few frequencies lie below max_frequency. Raise it.")
    if not np.all(measured[used] > 0):
        raise ValueError("The images have no texture to fit: they are uniform.")
    lowest, unit = radii[used].min(), measured[used].max()
    measured = measured[used] / unit
    # A frequency of zero has no twin of the other sign.
    counts = _outer([np.where(np.arange(n) > 0, 2.0, 1.0) for n in radii.shape])[used]

    def law_of(exponent: float, log_longest: float, log_shortest: float) -> PowerLaw:
        lengths = {"longest": given or math.exp(log_longest), "shortest": math.exp(log_shortest)}
        return PowerLaw.unchecked(exponent=exponent, **lengths)

    @functools.lru_cache(8)
    def of_clutter(*values: float) -> tuple[np.ndarray, float]:
        """Its part with a peak of 1, and the peak that it had."""
        if slice_thickness is None:
            spectrum = np.exp(law_of(*values).log_shape(squared))
        else:
            spectrum = _in_slice(law_of(*values), squared, slice_thickness)
        part = np.maximum(expected(spectrum)[used], 1e-300)
        return part / part.max(), part.max()

    @functools.lru_cache(4)
    def of_ramp(width: float) -> np.ndarray:
        ramp = np.sqrt(across) / nyquist
        part = expected(np.broadcast_to(ramp * np.exp(-((ramp / width) ** 2)), squared.shape))
        return part[used]

    def parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise = np.exp(x[4]) + (np.exp(x[5]) * of_ramp(x[6]) if len(x) > 5 else 0)
        return np.exp(x[3]) * of_clutter(*x[:3])[0], noise

    def deviances(x: np.ndarray) -> np.ndarray:
        ratio = measured / sum(parts(x))
        return np.sign(ratio - 1) * np.sqrt(counts * np.maximum(ratio - 1 - np.log(ratio), 0))

    finest, floor = steps.min() / 10, math.log(measured.min())
    low = [0, math.log(finest), math.log(finest), -40, floor - 15, floor - 15, NARROWEST_NOISE]
    high = [STEEPEST, math.log(side), math.log(given or side), 5, 5, 5, 10]
    starts = [
        np.clip([exponent, np.log(1 / lowest), np.log(lump), 0, floor - 1, floor - 1, 1], low, high)
        for exponent, lump in ((3, steps.min()), (0.5, 0.3 / lowest))
    ]

    def fit_first(count: int) -> optimize.OptimizeResult:
        bounds = (low[:count], high[:count])
        solve = functools.partial(optimize.least_squares, deviances, bounds=bounds, ftol=1e-6)
        fits = (solve(x[:count]) for x in starts)
        return min(fits, key=lambda fit: fit.cost)

    white, ramped = fit_first(5), fit_first(7)
    independent = len(measured) / TAPER_CORRELATION ** len(shape)
    best = ramped if (white.cost / ramped.cost - 1) * independent > RAMP_CHI_SQUARED else white
    clutter, noise = parts(best.x)
    if not np.any(clutter > noise) or clutter.min() > 0.5 * clutter.max():
        raise ValueError(
            "The images hold no clutter that can be told from noise: their power does not fall "
            "with frequency. Use larger patches of tissue, or images of a higher dose."
        )
    found = law_of(*best.x[:3])
    law = PowerLaw(1.0, found.exponent, max(found.longest, found.shortest), found.shortest)  # type: ignore[arg-type]
    # The periodogram is the spectrum over a pixel's size.
    at_zero = unit * math.exp(best.x[3]) / of_clutter(*best.x[:3])[1] * steps.prod()
    density = math.exp(law.log_density(0.0, len(shape) + (slice_thickness is not None)))
    return law.replace({"std": math.sqrt(at_zero / density)})

"""Noise power and resolution at the ROI, from the study's own operators."""

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import per_axis
from .._core.programs import compiled
from .._core.status import Status
from ..geometry import ROI, Grid
from ..geometry.sizes import DENSE_PROBED
from ..observers.statistics import AbstractCovariance, Image
from ..phantoms import Gaussian
from .checks import checked, require_one_image
from .images import difference_image
from .statistics import covariance_of
from .study import Study

if TYPE_CHECKING:
    import xarray as xr

# A large ROI's noise power takes as many test images as make this many pixels × views, within
# these limits, after a few that find its rough shape.
NOISE_WORK, FEWEST_IMAGES, MOST_IMAGES, PILOT_IMAGES = 2**27, 32, 1024, 4
# The least FWHM of the test point, in detector bins at the isocentre. Its spectrum falls to
# WEAKEST_SPECTRUM of its peak only far past their Nyquist frequency, where nothing is transferred.
POINT_WIDTH, WEAKEST_SPECTRUM = 0.4, 0.15
# An image with a FWHM of RESOLVED pixels cannot fall between them, and still has more than
# WEAKEST_SPECTRUM at their Nyquist frequency. A Hann filter alone gives a FWHM of BLUR bins.
RESOLVED, BLUR = 1.4, 2.2
# Its line integral, which is small enough for any detector to respond linearly.
POINT_INTEGRAL = 1e-4
# In a cone beam the radial curve is that of a wire along z, with this FWHM in detector rows.
WIRE_LENGTH = 16
# The radial curve comes from the first of these patches, in pixels of half a bin, whose radius
# holds PERIODS of the frequency at 10%.
PATCH_SIZES, PERIODS = (128, 256, 512, 1024), 6
CURVE_POINTS = 257


def _frequencies(grid: Grid) -> list[np.ndarray]:
    """Along x, y[, z], in the order of the FFT."""
    steps = per_axis(np.asarray(grid.pixel_size), grid.ndim)
    return [np.fft.fftfreq(n, step) for n, step in zip(grid.shape[::-1], steps, strict=True)]


def _on_frequencies(values: ArrayLike, grid: Grid, name: str, units: str) -> "xr.DataArray":
    import xarray as xr

    axes = [
        (f"f{axis}", np.fft.fftshift(frequencies), {"units": "1/mm"})
        for axis, frequencies in zip("xyz", _frequencies(grid), strict=False)
    ]
    return xr.DataArray(np.fft.fftshift(values), axes[::-1], name=name, attrs={"units": units})


def _pixel_volume(grid: Grid) -> float:
    return float(math.prod(per_axis(np.asarray(grid.pixel_size), grid.ndim)))


def _hartley(image: Image) -> Image:
    """The real counterpart of the Fourier transform. It is orthonormal, and its own inverse."""
    spectrum = jnp.fft.fftn(image, norm="ortho")
    return spectrum.real - spectrum.imag


def _even_part(spectrum: Image) -> Image:
    return (spectrum + jnp.roll(jnp.flip(spectrum), 1, tuple(range(spectrum.ndim)))) / 2


def _wave_variances(covariance: AbstractCovariance, like: Image, count: int) -> Image:
    """The noise variance along each Hartley wave, from `count` test images that share them out.

    Distant frequencies have nearly independent noise, so the waves in one image barely disturb
    each other. Random signs leave what they do without bias.
    """
    shape, signs = like.shape, jax.random.rademacher
    keys = jax.random.split(jax.random.key(0), PILOT_IMAGES + 1)

    def response(amplitudes: Image) -> Image:
        return _hartley(covariance(_hartley(amplitudes)))

    # Weak frequencies get larger waves, or the strong ones would drown them.
    pilots = jax.lax.map(lambda key: response(signs(key, shape, like.dtype)), keys[1:])
    amplitudes = signs(keys[0], shape, like.dtype) / jnp.sqrt(_even_part(abs(pilots).mean(axis=0)))
    # The waves of one image lie on a lattice, as far apart as they can be.
    stride = 2 ** round(math.log2(count) / len(shape))
    indices = jnp.indices(shape, sparse=True)
    owners = sum(index * (stride**axis % count) for axis, index in enumerate(indices)) % count

    def add(number: Array, variances: Image) -> Image:
        own = owners == number
        return jnp.where(own, response(own * amplitudes) / amplitudes, variances)

    return jax.lax.fori_loop(0, count, add, jnp.zeros_like(like))


@compiled
def _noise_power(study: Study) -> tuple[Image, Status]:
    grid, (covariance, status) = study.grid, covariance_of(study)
    if grid.size <= DENSE_PROBED:
        # With the matrix at hand, each wave can be tested alone.
        each = jax.vmap(lambda row: _hartley(row.reshape(grid.shape)).ravel())
        variances = jnp.diagonal(each(each(covariance.matrix()).T)).reshape(grid.shape)
    else:
        count = NOISE_WORK // (grid.size * study.layout.views_read(study.geometry))
        odd_count = min(max(count, FEWEST_IMAGES), MOST_IMAGES) | 1
        variances = _wave_variances(covariance, jnp.zeros(grid.shape, study.dtype), odd_count)
    status = status.with_another(covariance.groups.operator.status_of(variances))
    return jnp.maximum(_even_part(variances), 0), status


def noise_power_spectrum(study: Study) -> "xr.DataArray":
    """The ROI's noise power spectrum, whose integral over frequency is the mean pixel variance.

    At every size it is what `estimation.noise_power_spectrum` gives for endless images, and the
    noise need not be stationary. Past 4,096 pixels each value has a small, repeatable scatter.
    """
    require_one_image(study, "noise_power_spectrum")
    power = np.asarray(checked(_noise_power, study)) * _pixel_volume(study.grid)
    units = "" if study.geometry.ndim == 2 else "mm"
    return _on_frequencies(power, study.grid, "noise_power", units)


def _bin_sizes(study: Study) -> Float[np.ndarray, " axis"]:
    """The detector's pitch at the isocentre, along x, y[, z]."""
    geometry = jax.device_get(study.geometry)
    sizes = geometry.pitches()
    return np.array([sizes[0], *sizes], float) / geometry.magnification()


def _point_image(study: Study, fwhm: np.ndarray, roi: ROI | Grid) -> np.ndarray:
    """The image of a Gaussian of peak 1 in place of the task's signal."""
    peak = POINT_INTEGRAL / fwhm[0]
    point = Gaussian(fwhm=fwhm, attenuation=peak)  # type: ignore[arg-type]
    changes = {"task.signal": point, "task.alternative": None, "task.clutter": None}
    study = study.replace(changes | {"geometry.subsamples": None, "roi": roi})
    return np.asarray(difference_image(study.astype(jnp.result_type(float))), float) / peak


def _point_spectrum(fwhm: np.ndarray, frequencies: list[np.ndarray]) -> np.ndarray:
    """The Fourier transform of a Gaussian of peak 1, but no less than is safe to divide by."""
    widths = fwhm * math.sqrt(math.pi / math.log(16))
    factors = (
        width * np.maximum(np.exp(-math.pi * (width * f) ** 2), WEAKEST_SPECTRUM)
        for width, f in zip(widths, frequencies, strict=True)
    )
    return np.asarray(math.prod(factors))


def _radial_transfer(study: Study, size: int, frequencies: np.ndarray) -> np.ndarray:
    """The Hankel transform of a point's image on `size`² fine pixels, which is 1 at zero."""
    from scipy import special

    bins = _bin_sizes(study)
    fwhm, pitch = bins * [POINT_WIDTH, POINT_WIDTH, WIRE_LENGTH][: len(bins)], bins[0] / 2
    shape = (size, size, 1)[: len(bins)]
    roi: ROI | Grid = ROI(size=shape, pixel_size=pitch, offset=0.5)  # type: ignore[arg-type]
    x = y = np.arange(size) + 1 - size // 2
    highest = 0.5 / pitch
    method, field = study.reconstruction.with_fixed_field(study)
    if field is not None:
        # An image that is solved for has pixels of its own, and none finer.
        study, position = study.replace({"reconstruction": method}), study.task.position
        center, shape = np.r_[field.center[:2], position[2:]], (1, *field.shape[-2:])[-len(bins) :]
        roi = Grid(shape=shape, pixel_size=field.pixel_size, center=center)
        x, y = (np.asarray(field.axes()[axis] - position[axis]) / pitch for axis in range(2))
        highest = min(highest, 0.5 / max(per_axis(np.asarray(field.pixel_size), 2)))
    image = _point_image(study, fwhm, roi).ravel()
    squares, ring = np.unique((x**2 + y[:, None] ** 2).ravel(), return_inverse=True)
    radii = np.sqrt(squares[squares < (size / 2) ** 2])
    # The outer half fades out, so that the patch's edge makes no ripples.
    taper = np.sin(np.pi * np.minimum(1 - 2 * radii / size, 0.5)) ** 2
    sums = np.bincount(ring, image)[: len(radii)] * taper
    # The fine pixels reach the first zero of a bin's aperture, past which nothing is transferred.
    seen = [special.j0(2 * np.pi * f * pitch * radii) @ sums * (f < highest) for f in frequencies]
    transfer = np.abs(seen) / _point_spectrum(fwhm[:1], [frequencies])
    return transfer / transfer[0]


def _falls_to(fraction: float, frequencies: np.ndarray, transfer: np.ndarray) -> float:
    below = int(np.argmax(transfer < fraction))
    return float(np.interp(fraction, transfer[[below, below - 1]], frequencies[[below, below - 1]]))


def _radial_curve(study: Study) -> "xr.DataArray":
    import xarray as xr

    bin_size = _bin_sizes(study)[0]
    nyquist = 0.5 / max(per_axis(np.asarray(study.grid.pixel_size, float), 2))
    shown = np.linspace(0, nyquist, CURVE_POINTS)
    # The curve may fall far below the pixels' Nyquist frequency, or only beyond it.
    frequencies = np.union1d(shown, np.geomspace(1e-3, 1.01, CURVE_POINTS) / bin_size)
    for size in PATCH_SIZES:
        transfer = _radial_transfer(study, size, frequencies)
        f50, f10 = (_falls_to(fraction, frequencies, transfer) for fraction in (0.5, 0.1))
        if f10 * size * bin_size / 4 >= PERIODS:
            break
    return xr.DataArray(
        np.interp(shown, frequencies, transfer),
        [("frequency", shown, {"units": "1/mm"})],
        name="task_transfer",
        attrs={"units": "", "f50": f50, "f10": f10},
    )


def task_transfer_function(study: Study, *, radial: bool = False) -> "xr.DataArray":
    """The amplitude spectrum of a reconstructed point at `task.position`, over the true one's.

    The reconstruction is linear, so this serves for any faint signal there, and is defined where
    the task's own has no power. It is on the ROI's frequencies, with its pixels' aliasing. For
    coarse pixels the point is widened, as far as the task's finest detail, until they resolve it.

    With `radial` it is one curve, averaged over the directions in the axial plane, free of
    aliasing, and scaled to 1 at zero. It ends at the pixels' Nyquist frequency. Its attributes
    `f50` and `f10` are the frequencies, in 1/mm, at which it first falls to 50% and 10%.
    """
    require_one_image(study, "task_transfer_function")
    if radial:
        return _radial_curve(study)
    if study.reconstruction.output is not None:
        raise ValueError(
            "With an output, task_transfer_function needs radial=True, which has no unit."
        )
    grid, bins = study.grid, _bin_sizes(study)
    pixels = np.array(per_axis(np.asarray(grid.pixel_size), grid.ndim))
    widest = np.sqrt(np.maximum((RESOLVED * pixels) ** 2 - (BLUR * bins) ** 2, 0))
    detail = np.minimum(
        min(s.finest_detail() for s in jax.device_get(study.task).inserts()), widest
    )
    fwhm = np.maximum(detail, POINT_WIDTH * bins)
    seen = abs(np.fft.fftn(_point_image(study, fwhm, study.roi))) * _pixel_volume(grid)
    frequencies = np.meshgrid(*_frequencies(grid)[::-1], indexing="ij", sparse=True)[::-1]
    return _on_frequencies(
        seen / _point_spectrum(fwhm, list(frequencies)), grid, "task_transfer", ""
    )

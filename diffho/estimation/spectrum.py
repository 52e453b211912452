"""The noise power spectrum of sample images."""

import dataclasses
import math
from typing import Any, final

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import fft

from .images import PerAxis, batches, checked_stacks, pixel_sizes

Profile = Float[np.ndarray, " ring"]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class NoisePowerSpectrum:
    """How the noise of some images is spread over frequency.

    Attributes:
        values: as [(z,) y, x], in (image unit)²·mm², or mm³ in 3-D. Zero is in the middle.
        frequencies: the ascending axes along x, y[, z], in 1/mm.
        variance: the spectrum's integral, which is the mean variance of a pixel.
        num_images: how many images it comes from.
    """

    values: Float[np.ndarray, "*frequency"]
    frequencies: tuple[Float[np.ndarray, " _"], ...]
    variance: float
    num_images: int

    def radial(self) -> tuple[Profile, Profile]:
        """The mean frequency and value of rings in the plane f_z = 0, up to Nyquist's."""
        fx, fy = self.frequencies[:2]
        if min(len(fx), len(fy)) < 2:
            raise ValueError("A radial profile needs images of at least 2 pixels along x and y.")
        plane = self.values if self.values.ndim == 2 else self.values[len(self.values) // 2]
        radius = np.hypot(fx, fy[:, None])
        inside = radius <= min(-fx[0], -fy[0])
        rings = np.rint(radius[inside] / max(fx[1] - fx[0], fy[1] - fy[0])).astype(int)
        rings = np.maximum(rings, radius[inside] > 0)  # Zero frequency stands alone.
        members = np.bincount(rings)
        frequency, value = (np.bincount(rings, x[inside]) / members for x in (radius, plane))
        return frequency, value

    def to_dict(self) -> dict[str, Any]:
        """The fields, as values that JSON can hold."""
        axes = [axis.tolist() for axis in self.frequencies]
        return vars(self) | {"values": self.values.tolist(), "frequencies": axes}

    def __repr__(self) -> str:
        return (
            f"noise power spectrum: {'×'.join(map(str, self.values.shape))} frequencies from "
            f"{self.num_images:,} images, variance {self.variance:.4g}"
        )


def noise_power_spectrum(images: ArrayLike, *, pixel_size: PerAxis) -> NoisePowerSpectrum:
    """(pixel area/number of pixels)·Σ|DFT(image − mean image)|²/(n − 1) over n repeated images.

    Taking off the mean image removes the object. `pixel_size` is in mm, once or as (x, y[, z]).
    """
    (stack,) = checked_stacks(images=images)
    n, shape = len(stack), stack.shape[1:]
    steps, pixels = pixel_sizes(pixel_size, len(shape)), math.prod(shape)
    if n < 2:
        raise ValueError("A noise power spectrum needs at least 2 images of one object; got 1.")
    mean, power = stack.mean(axis=0, dtype=float), np.zeros(shape)
    for part in batches(n, pixels):
        transform = fft.fftn(stack[part] - mean, axes=range(1, stack.ndim))
        power += np.sum(np.abs(transform) ** 2, axis=0) / (pixels * (n - 1))
    axes = tuple(map(fft.fftshift, map(fft.fftfreq, shape[::-1], steps)))
    return NoisePowerSpectrum(fft.fftshift(power) * steps.prod(), axes, float(power.mean()), n)

"""The contrast sensitivity of the human eye, as a filter on a displayed image."""

import math
from collections.abc import Sequence
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import Scalar, per_axis
from .._core.fields import quantity
from .._core.parts import Part

PixelSize = ArrayLike | Sequence[float]

# The kernel has long tails. Taking it from at least this many frequencies along each axis keeps
# them from wrapping round a small ROI.
MIN_FREQUENCIES = 256
# In mm. The eye cannot focus much nearer, so a smaller value is in cm or m.
MIN_VIEWING_DISTANCE = 120.0


@final
class EyeFilter(Part):
    """The response f^`exponent`·exp(−`decay`·f²), with f in cycles/degree, scaled to a peak of 1.

    One cycle/mm in the object is (π/180)·`viewing_distance`/`display_scale` cycles/degree. With
    the defaults the peak lies at 4 cycles/degree, or 0.46 cycles/mm.
    """

    viewing_distance: Scalar = quantity(
        "from eye to display", "mm", "positive", minimum=MIN_VIEWING_DISTANCE, default=500.0
    )
    display_scale: Scalar = quantity(
        "mm on the display for each mm of the object", "", "positive", default=1.0
    )
    exponent: Scalar = quantity(
        "rise at low frequencies", "", "positive", default=1.3, kw_only=True
    )
    decay: Scalar = quantity(
        "fall at high frequencies", "degree²", "positive", default=0.04, kw_only=True
    )

    def response(self, frequency: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The gain at a frequency in the object, in 1/mm."""
        return self._gain(jnp.square(frequency))

    def __call__(
        self, image: Float[Array, "*z y x"], pixel_size: PixelSize
    ) -> Float[Array, "*z y x"]:
        """Each slice of `image` filtered once, as if surrounded by zeros: a symmetric operator.

        `pixel_size` is in mm, once or as (x, y[, z]).
        """
        image = jnp.asarray(image, jnp.result_type(image, float))
        rows, columns = image.shape[-2:]
        padded = (2 * rows, 2 * columns)
        kernel = self._kernel(padded, pixel_size).astype(image.dtype)
        spectrum = jnp.fft.rfft2(image, padded) * jnp.fft.rfft2(kernel).real
        return jnp.fft.irfft2(spectrum, padded)[..., :rows, :columns]

    def _kernel(self, shape: tuple[int, int], pixel_size: PixelSize) -> Float[Array, "y x"]:
        """The impulse response on `shape` pixels, with lag zero first."""
        fine = [max(size, MIN_FREQUENCIES) for size in shape]
        dx, dy = per_axis(pixel_size, 2)
        fx = jnp.fft.rfftfreq(fine[1], dtype=self.decay.dtype) / dx
        fy = jnp.fft.fftfreq(fine[0], dtype=self.decay.dtype) / dy
        kernel = jnp.fft.irfft2(self._gain(fy[:, None] ** 2 + fx**2), fine)
        rows, columns = (np.fft.ifftshift(np.arange(size) - size // 2) for size in shape)
        return kernel[rows % fine[0]][:, columns % fine[1]]

    def _gain(self, frequency_squared: Array) -> Array:
        mm_per_degree = math.radians(1) * self.viewing_distance / self.display_scale
        # u is (f/peak)². The power has an infinite slope at zero, so mask its input too.
        u = frequency_squared * mm_per_degree**2 * (2 * self.decay / self.exponent)
        gain = jnp.exp(self.exponent / 2 * (jnp.log(jnp.where(u == 0, 1, u)) + 1 - u))
        return jnp.where(u == 0, 0, gain)

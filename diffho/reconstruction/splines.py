"""A free-form window."""

from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar
from .._core.fields import Count, quantity
from .filters import AbstractFilter, Frequencies, Gains

_KNOTS = Count(2, 65_536, per_axis=False)


@final
class SplineFilter(AbstractFilter):
    """A Catmull-Rom spline through gain 1 at zero and `values[k]` at frequency (k + 1)/knots.

    `values` may have a row for each view. The unit gain at zero keeps attenuations right.
    `smoothing` blurs the spline, which shortens the kernel and so keeps the image local.
    """

    values: Float[Array, "*view knot"] = quantity(
        "gain at each knot, once or per view", shapes=((None,), (None, None))
    )
    smoothing: Scalar | None = quantity(
        "standard deviation of a Gaussian that blurs the window",
        "Nyquist",
        "non-negative",
        default=None,
        kw_only=True,
    )

    @staticmethod
    def from_filter(
        filter: AbstractFilter,
        num_knots: int = 32,
        *,
        num_views: int | None = None,
        smoothing: Scalar | None = None,
    ) -> "SplineFilter":
        """The spline that meets `filter` at its knots, with a copy per view if `num_views`."""
        _KNOTS.convert(num_knots, "num_knots")
        values = filter.sampled(2 * num_knots, jnp.result_type(float))[..., 1:]
        if num_views is not None:
            values = jnp.broadcast_to(values, (num_views, num_knots))
        return SplineFilter(values, smoothing=smoothing)

    def completed(self) -> dict[str, Any]:
        _KNOTS.convert(self.values.shape[-1], "The number of knots in SplineFilter.values")
        return {}

    def views(self) -> int | None:
        return len(self.values) if self.values.ndim == 2 else None

    def _mirrored(self) -> Float[Array, "*view knot+3"]:
        """The knots from −1 to one past the last: a window is even about 0 and about Nyquist."""
        values = self.values
        parts = [values[..., :1], jnp.ones_like(values[..., :1]), values, values[..., -2:-1]]
        return jnp.concatenate(parts, axis=-1)

    def window(self, frequencies: Frequencies) -> Gains:
        knots = self.values.shape[-1]
        left = jnp.clip(jnp.floor(frequencies * knots), 0, knots - 1)
        t = frequencies * knots - left
        a, b, c, d = (self._mirrored()[..., left.astype(int) + k] for k in range(4))
        gains = b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))
        if self.smoothing is None:
            return gains
        kernel = jnp.fft.irfft(gains)
        lags = np.fft.fftfreq(kernel.shape[-1], 1 / kernel.shape[-1]).astype(kernel.dtype)
        gains = jnp.fft.rfft(kernel * jnp.exp(-((np.pi * self.smoothing * lags) ** 2) / 2)).real
        return gains / gains[..., :1]

    def roughness(self) -> Scalar:
        """The mean squared second derivative of the knots' gains, for use as a penalty."""
        return jnp.mean((jnp.diff(self._mirrored(), 2) * self.values.shape[-1] ** 2) ** 2)

"""Windows that multiply the ramp. Frequencies are in units of the detector's Nyquist frequency."""

import abc
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar
from .._core.fields import quantity
from .._core.parts import Part

Frequencies = Float[Array, " frequency"]
Gains = Float[Array, "*view frequency"]


class AbstractFilter(Part):
    @abc.abstractmethod
    def window(self, frequencies: Frequencies) -> Gains:
        """The gain at evenly spaced frequencies from 0 to 1."""

    def views(self) -> int | None:
        """The number of views, if each has a window of its own."""
        return None

    def sampled(self, period: int, dtype: np.dtype) -> Gains:
        """The gain at each bin of a real FFT of length `period`."""
        return self.window(jnp.asarray(np.linspace(0, 1, period // 2 + 1, dtype=dtype)))


@final
class Ramp(AbstractFilter):
    """No window."""

    def window(self, frequencies: Frequencies) -> Gains:
        return jnp.ones_like(frequencies)


class AbstractCutoffFilter(AbstractFilter):
    """A window that is a function of x = f/cutoff."""

    cutoff: Scalar = quantity("width; it may exceed 1", "Nyquist", "positive", default=1.0)

    def _passband(self, frequencies: Frequencies) -> Gains:
        """1 up to the cutoff, falling to 0 over one bin so that a hard edge moves continuously."""
        return jnp.clip((self.cutoff - frequencies) * (len(frequencies) - 1) + 1, 0, 1)


@final
class Hann(AbstractCutoffFilter):
    """½(1 + cos πx) below the cutoff, and 0 above."""

    def window(self, frequencies: Frequencies) -> Gains:
        x = frequencies / self.cutoff
        return jnp.where(x < 1, (1 + jnp.cos(np.pi * x)) / 2, 0)


@final
class Hamming(AbstractCutoffFilter):
    """0.54 + 0.46·cos πx up to the cutoff, and 0 above."""

    def window(self, frequencies: Frequencies) -> Gains:
        x = frequencies / self.cutoff
        return (0.54 + 0.46 * jnp.cos(np.pi * x)) * self._passband(frequencies)


@final
class Cosine(AbstractCutoffFilter):
    """cos(πx/2) below the cutoff, and 0 above."""

    def window(self, frequencies: Frequencies) -> Gains:
        x = frequencies / self.cutoff
        return jnp.where(x < 1, jnp.cos(np.pi * x / 2), 0)


@final
class SheppLogan(AbstractCutoffFilter):
    """sin(πx/2)/(πx/2) up to the cutoff, and 0 above."""

    def window(self, frequencies: Frequencies) -> Gains:
        return jnp.sinc(frequencies / (2 * self.cutoff)) * self._passband(frequencies)


@final
class Butterworth(AbstractCutoffFilter):
    """1/√(1 + x^(2·order)), which is 1/√2 at the cutoff."""

    order: Scalar = quantity("steepness", sign="positive", default=4.0)

    def window(self, frequencies: Frequencies) -> Gains:
        log_x = jnp.log(jnp.where(frequencies > 0, frequencies, 1) / self.cutoff)
        return jnp.where(frequencies > 0, jnp.exp(-jnp.logaddexp(0, 2 * self.order * log_x) / 2), 1)


@final
class GaussianFilter(AbstractCutoffFilter):
    """2^(−4x²), which like Hann's window is ½ at half the cutoff."""

    def window(self, frequencies: Frequencies) -> Gains:
        return jnp.exp2(-4 * (frequencies / self.cutoff) ** 2)

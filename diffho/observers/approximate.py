"""Observers whose template is given by a rule and is not the best one."""

from typing import final

import jax.numpy as jnp

from .._core.arrays import inner, safe_sqrt
from .._core.fields import component
from .base import AbstractObserver
from .eye import EyeFilter
from .statistics import FLOOR, ImageStatistics, Observation, StepReport


@final
class NonPrewhitening(AbstractObserver):
    """The matched filter: template Δ, or E·EΔ with an eye filter E."""

    eye: EyeFilter | None = component("the eye's contrast sensitivity", EyeFilter, default=None)

    def noiseless(self, statistics: ImageStatistics, report: StepReport | None) -> Observation:
        template = statistics.difference
        if self.eye is not None:
            pixel_size = statistics.pixel_size()
            template = self.eye(self.eye(template, pixel_size), pixel_size)
        return Observation(statistics.snr_squared(template), template)


@final
class Fourier(AbstractObserver):
    """Prewhitening by the circulant matrix made from one row of the covariance.

    Noise that is not stationary gives that matrix complex and negative eigenvalues. Their real
    parts are used. The most negative one, and the root mean square of the imaginary parts, show
    how far any can be trusted, so smaller ones are raised to the larger of those two sizes.
    Circulant noise has neither fault and is treated exactly.

    The SNR is what the template truly achieves. The approximation's own estimate, which is no
    bound, is reported beside it as the nominal value.
    """

    def noiseless(self, statistics: ImageStatistics, report: StepReport | None) -> Observation:
        if statistics.num_images > 1:
            raise ValueError(
                "The Fourier observer reads one image, and this study has one for each energy "
                "channel. Give the reconstruction an output, or use another observer."
            )
        difference = statistics.difference
        row = statistics.covariance.autocovariance(difference.shape, statistics.signal_pixel())
        spectrum = jnp.fft.rfftn(row)
        eigenvalues, asymmetry = spectrum.real, safe_sqrt(jnp.mean(spectrum.imag**2))
        least = jnp.max(jnp.stack([-eigenvalues.min(), asymmetry, FLOOR * row.ravel()[0] / 2]))
        whitened = jnp.fft.rfftn(difference) / jnp.maximum(eigenvalues, least)
        template = jnp.fft.irfftn(whitened, difference.shape)
        return Observation(
            statistics.snr_squared(template),
            template,
            nominal_snr_squared=inner(template, difference),
        )

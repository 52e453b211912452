"""The Hotelling observer of a few channel responses."""

import dataclasses
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Scalar
from .._core.fields import component, quantity
from .base import AbstractObserver
from .channels import AbstractChannels
from .preconditioners import AbstractPreconditioner, Cholesky
from .solver import default_tolerance, maximise
from .statistics import (
    AbstractCovariance,
    Image,
    ImageStatistics,
    Observation,
    Offsets,
    StepReport,
    TabulatedCovariance,
)
from .subspace import Span, matmul

Weights = Float[Array, " channel"]


@final
class _ResponseCovariance(AbstractCovariance):
    """T·(U·C·Uᵀ + diag(noise))·Tᵀ + diag(filler) for channels U, `basis` T·U and `mixing` T.

    `filler` keeps it invertible where redundant channels leave a row of T zero.
    """

    pixels: AbstractCovariance
    basis: Float[Array, "channel *image"]
    mixing: Float[Array, "channel channel"]
    noise: Weights | None
    filler: Weights

    def template(self, weights: Weights) -> Image:
        return jnp.tensordot(weights, self.basis, 1, precision=HIGHEST)

    def responses(self, image: Image) -> Weights:
        return jnp.tensordot(self.basis, image, image.ndim, precision=HIGHEST)

    def _own(self) -> Float[Array, "channel channel"]:
        """The part that does not come from the pixels."""
        if self.noise is None:
            return jnp.diag(self.filler)
        return jnp.diag(self.filler) + matmul(self.mixing * self.noise, self.mixing.T)

    def __call__(self, weights: Weights) -> Weights:
        return self.responses(self.pixels(self.template(weights))) + matmul(self._own(), weights)

    def variance(self, template: Weights) -> Scalar:
        own = jnp.sum(template * matmul(self._own(), template))
        return self.pixels.variance(self.template(template)) + own

    def _matrix(self) -> Float[Array, "channel channel"]:
        return self.pixels.gram(self.basis) + self._own()

    def accuracy(self) -> float:
        return self.pixels.accuracy()

    def for_solving(self) -> AbstractCovariance:
        if not self.accuracy():
            return self
        matrix = self._matrix()
        return TabulatedCovariance((matrix + matrix.T) / 2)

    def preconditioner(self) -> AbstractPreconditioner:
        return Cholesky.of(self._matrix())


@final
class Channelized(AbstractObserver):
    """The best template in the span of `channels`, which are centred on the signal.

    Redundant channels do no harm. If rounding leaves the span unknown, as it does for some very
    wide channels, the result is not `converged`.
    """

    channels: AbstractChannels = component("the channel set", AbstractChannels)
    channel_noise: Scalar | None = quantity(
        "variance added to each channel, as a fraction of its own",
        sign="non-negative",
        default=None,
        kw_only=True,
    )

    def _span(self, offsets: Offsets) -> Span:
        if self.channel_noise is None:
            return Span.of(self.channels.spanning_images(offsets))
        # The noise is on the stated channels. When it is zero they are still the ones that give
        # its gradient, unless they have lost part of their span.
        stated = self.channels.precise_images(offsets)
        span = Span.of(stated, self.channel_noise)
        is_whole = (self.channel_noise > 0) | (span.resolved & span.independent.all())
        spanning = self.channels.spanning_images(offsets)
        return Span.of(jnp.where(is_whole, stated, spanning), self.channel_noise)

    def noiseless(self, statistics: ImageStatistics, report: StepReport | None) -> Observation:
        difference, covariance = statistics.difference, statistics.covariance
        span = self._span(statistics.offsets).repeated(statistics.num_images)
        dtype = difference.dtype
        rows, basis = (x.astype(dtype).reshape(-1, *difference.shape) for x in span[:2])
        noise = None
        if self.channel_noise is not None:
            noise = self.channel_noise * jnp.diagonal(covariance.gram(rows))
        filler = ~span.independent * jax.lax.stop_gradient(covariance.mean_variance())
        responses = _ResponseCovariance(covariance, basis, span.mixing.astype(dtype), noise, filler)
        tolerance = default_tolerance(dtype)
        seen = maximise(responses.responses(difference), responses, tolerance, 20 * len(rows) + 20)
        return dataclasses.replace(
            seen,
            template=responses.template(seen.template),
            converged=seen.converged & span.resolved,
            bounds=None,
        )

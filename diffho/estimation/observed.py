"""Any observer's template from sample statistics, through the code that the exact route uses."""

from collections.abc import Sequence
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Scalar, inner, safe_divide, safe_sqrt
from .._core.programs import compiled, trace_user_code_once
from ..observers import AbstractObserver, ImageStatistics
from ..observers.preconditioners import AbstractPreconditioner
from ..observers.statistics import FLOOR, AbstractImageCovariance, DenseCovariance, Image
from .features import Rows
from .pooled import Refits, require_distinct
from .resampling import Picks, multiplicities


@final
class SampleCovariance(AbstractImageCovariance):
    """RᵀR for scaled residual images R. Only the Hotelling observer needs it as a matrix."""

    residuals: Float[Array, "sample pixel"]

    def mean_variance(self) -> Scalar:
        return jnp.sum(self.residuals**2) / self.residuals.shape[1]

    def __call__(self, image: Image) -> Image:
        scores = jnp.matmul(self.residuals, image.ravel(), precision=HIGHEST)
        product = jnp.matmul(scores, self.residuals, precision=HIGHEST)
        return product.reshape(image.shape) + FLOOR * self.mean_variance() * image

    def preconditioner(self) -> AbstractPreconditioner:
        matrix = jnp.matmul(self.residuals.T, self.residuals, precision=HIGHEST)
        return DenseCovariance(matrix).preconditioner()


@compiled
def _train(
    observer: AbstractObserver,
    groups: Sequence[Array],
    counts: Sequence[Array | np.ndarray],
    offsets: tuple[Array | np.ndarray, ...],
) -> tuple[Array, Array]:
    """The template, then the standard deviation of the internal noise; and if it converged."""
    freedom = sum(c.sum() for c in counts) - 2
    means, residuals = [], []
    for group, c in zip(groups, counts, strict=True):
        means.append(jnp.matmul(c, group, precision=HIGHEST) / c.sum())
        residuals.append(jnp.sqrt(c / freedom)[:, None] * (group - means[-1]))
    covariance = SampleCovariance(jnp.concatenate(residuals))
    difference = (means[0] - means[1]).reshape([len(axis) for axis in offsets[::-1]])
    seen = observer.observe(
        ImageStatistics(difference, covariance, tuple(map(jnp.asarray, offsets)))
    )
    # Whatever its kind, internal noise is the variance that the images do not account for.
    total = safe_divide(inner(seen.template, difference) ** 2, seen.snr_squared)
    internal = safe_sqrt(total - covariance.variance(seen.template))
    return jnp.append(seen.template, internal * has_internal_noise(observer)), seen.converged


def has_internal_noise(observer: AbstractObserver) -> bool:
    return any(
        getattr(observer, name, None) is not None for name in ("internal_noise", "channel_noise")
    )


@final
class ObserverFit:
    """The counterpart of `PooledFit` for any observer, which is trained anew on each resample.

    A template has one more entry than there are pixels: the internal noise's standard deviation.
    `rank` is the size of the covariance that the observer inverts, if it inverts one.
    """

    def __init__(
        self,
        observer: AbstractObserver,
        groups: Sequence[Rows],
        offsets: tuple[np.ndarray, ...],
        rank: int | None,
    ) -> None:
        self.sizes, self.rank = [len(group) for group in groups], rank
        # A common background changes nothing, and would use up float32's digits.
        background = groups[1].mean(axis=0)
        self._groups = [jnp.asarray(group - background) for group in groups]
        self._observer, self._offsets = observer, offsets
        self.template = self._trained(np.ones(sum(self.sizes)))

    def _trained(self, counts: np.ndarray) -> np.ndarray:
        split = np.split(counts, self.sizes[:1])
        template, converged = _train(self._observer, self._groups, split, self._offsets)
        if not converged:
            raise ValueError(
                "The observer's template did not converge on these images. Use more images or "
                "fewer features, or allow the observer more iterations."
            )
        return np.asarray(template, float)

    @trace_user_code_once()
    def left_out(self) -> list[Refits]:
        images = np.arange(sum(self.sizes))
        templates = np.stack([self._trained(1.0 * (images != image)) for image in images])
        return [Refits(group) for group in np.split(templates, self.sizes[:1])]

    @trace_user_code_once()
    def resampled(self, picks: Picks, tolerance: float) -> Refits:
        counts = multiplicities(picks, float)
        require_distinct(counts, (self.rank or 0) + 2)
        return Refits(np.stack([self._trained(row) for row in counts]))

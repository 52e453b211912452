"""The best linear observer."""

from typing import final

from .._core.fields import MAX_TOLERANCE, count, setting
from .base import ROUNDING_ALLOWED, AbstractObserver
from .solver import default_tolerance, maximise
from .statistics import ImageStatistics, Observation, StepReport

LARGE_TOLERANCE = 1e-3


@final
class Hotelling(AbstractObserver):
    """Template C⁻¹Δ and SNR² = Δ·C⁻¹Δ, by preconditioned conjugate gradients.

    `tolerance` defaults to 1e-8 (1e-4 in float32), and to 1e-3 for a whole image or volume.
    """

    tolerance: float | None = setting(
        "relative error allowed in SNR²", maximum=MAX_TOLERANCE, default=None
    )
    max_iterations: int = count("most solver steps", 1_000_000, default=2000)

    def noiseless(self, statistics: ImageStatistics, report: StepReport | None) -> Observation:
        difference, covariance = statistics.difference, statistics.covariance
        default = LARGE_TOLERANCE if covariance.is_large() else default_tolerance(difference.dtype)
        # With inner solves, a tighter tolerance would only chase their errors.
        tolerance = self.tolerance or max(default, covariance.accuracy())
        return maximise(difference, covariance, tolerance, self.max_iterations, report)

    def rounding_allowed(self) -> float:
        return max(self.tolerance or 0, ROUNDING_ALLOWED)

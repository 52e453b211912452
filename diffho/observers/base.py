"""What every observer offers."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from .._core.arrays import Scalar, inner, safe_divide
from .._core.fields import quantity
from .._core.parts import Part
from .statistics import ImageStatistics, Observation, StepReport, unit_peak

# Behind narrow filters, float32 was seen to move SNR² by as much as white noise of 1e-9 of the
# mean pixel variance would. Twice that leaves a margin for the studies that were not tried.
FLOAT32_NOISE = 2e-9
# The relative error in SNR² that rounding may cause in a result that is called converged.
ROUNDING_ALLOWED = 2e-3


def _rounding_error(statistics: ImageStatistics, seen: Observation) -> Scalar:
    """The relative error of SNR² in float32.

    A template that reaches far into the filter's stop band finds signal in the rounding there.
    """
    statistics, seen = jax.lax.stop_gradient((statistics, seen))
    template = unit_peak(seen.template)
    white = FLOAT32_NOISE * statistics.covariance.mean_variance() * inner(template, template)
    response = inner(template, statistics.difference)
    return white * safe_divide(jnp.sqrt(abs(seen.snr_squared)), response) ** 2


def _divided(seen: Observation, divisor: Scalar, *names: str) -> Observation:
    figures = {name: getattr(seen, name) for name in ("snr_squared", "bounds", *names)}
    return dataclasses.replace(seen, **jax.tree.map(lambda value: value / divisor, figures))


class AbstractObserver(Part):
    """A rule that turns image statistics into a linear template."""

    internal_noise: Scalar | None = quantity(
        "variance added to the decision variable, as a fraction of its own",
        sign="non-negative",
        default=None,
        kw_only=True,
    )

    @abc.abstractmethod
    def noiseless(self, statistics: ImageStatistics, report: StepReport | None) -> Observation:
        """The observation before `internal_noise`. An iterative solve calls `report`."""

    def rounding_allowed(self) -> float:
        """The relative error in SNR² past which rounding makes a result a lower bound."""
        return ROUNDING_ALLOWED

    def observe(self, statistics: ImageStatistics, report: StepReport | None = None) -> Observation:
        seen = self.noiseless(statistics, report)
        if statistics.difference.dtype == jnp.float32:
            error = _rounding_error(statistics, seen)
            is_accurate = error <= self.rounding_allowed()
            seen = _divided(seen, jnp.where(is_accurate, 1, 1 + error))
            seen = dataclasses.replace(seen, converged=seen.converged & is_accurate)
        if self.internal_noise is None:
            return seen
        return _divided(seen, 1 + self.internal_noise, "nominal_snr_squared")

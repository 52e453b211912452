"""Whether two reconstructions, or two observers, differ."""

import math

import numpy as np
from scipy import special

from .._core.fields import Choice, Component
from .resampling import tail
from .results import Comparison, Estimate


def compare(
    first: Estimate, second: Estimate, *, paired: bool, confidence: float = 0.95
) -> Comparison:
    """The difference in AUC, or in SNR² for the estimators that assume Gaussian noise.

    `paired` says that image k of each comes from the same scan, as when one set of data is
    reconstructed in two ways. The variance comes from each estimate's own resampling, which is
    the jackknife for an exact interval. With "delong" intervals this is DeLong's test.
    """
    for name, estimate in {"first": first, "second": second}.items():
        Component((Estimate,), many=False).convert(estimate, name)
    paired = Choice((True, False)).convert(paired, "paired")
    if first.figure != second.figure:
        raise ValueError(
            f"{first.method} is compared by {first.figure} and {second.method} by "
            f"{second.figure}. Use one estimator for both."
        )
    a, b = first.spread, second.spread
    variances = np.array([first.standard_error, second.standard_error]) ** 2
    freedoms = np.array([a.degrees_of_freedom, b.degrees_of_freedom])
    variance, freedom = variances.sum(), freedoms.min()
    if paired:
        if a.scheme != b.scheme:
            raise ValueError(
                "A paired comparison needs matched images, resampled alike; got "
                f"{a.scheme} and {b.scheme}. Give both the same scans and options."
            )
        # An AUC of 1 has more uncertainty than its resamples show; that part stays unpaired.
        unseen = (first.standard_error**2 - a.standard_error**2) + (
            second.standard_error**2 - b.standard_error**2
        )
        variance = np.sum((a.deviations - b.deviations) ** 2) + unseen
    elif variance:
        freedom = 1 / np.sum((variances / variance) ** 2 / freedoms)

    difference = getattr(first, first.figure) - getattr(second, second.figure)
    error = math.sqrt(variance)
    reach = error * float(special.stdtrit(freedom, 1 - tail(confidence)))
    p_value = 2 * special.stdtr(freedom, -abs(difference) / error) if error else difference == 0
    return Comparison(
        figure=first.figure,
        difference=difference,
        difference_interval=(difference - reach, difference + reach),
        standard_error=error,
        p_value=float(p_value),
        paired=paired,
        confidence=float(confidence),
    )

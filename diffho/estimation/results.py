"""What the estimators return."""

import dataclasses
from typing import Any, final

import numpy as np
from jaxtyping import Float

from .resampling import Spread

Interval = tuple[float, float]

_LABELS = {"auc": "AUC", "snr": "SNR", "snr_squared": "SNR²"}


def _summary(result: "Estimate | Comparison") -> dict[str, Any]:
    values = {f.name: getattr(result, f.name) for f in dataclasses.fields(result) if f.repr}
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def _with_interval(value: float, interval: Interval) -> str:
    return f"{value:.4g} [{interval[0]:.4g}, {interval[1]:.4g}]"


@final
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    """SNR, SNR² and AUC from samples, each with an interval.

    Attributes:
        method: the estimator's name.
        snr: the observer's signal-to-noise ratio.
        snr_squared: its square.
        auc: the area under the ROC curve.
        snr_interval: the low and high ends for `snr`.
        snr_squared_interval: those for `snr_squared`.
        auc_interval: those for `auc`.
        interval: the kind of interval.
        confidence: its level, such as 0.95.
        figure: what `compare` uses: the AUC for a method that scores images, and SNR² for one
            that assumes Gaussian noise.
        standard_error: that of `figure`.
        num_present: the images with the signal that were scored.
        num_absent: those without it.
        num_features: the independent features in the fit.
        template: the weight that the observer gives each pixel.
        scores: those of the signal-present images, then those of the others.
        spread: how each image moves `figure`, which a paired comparison needs.
    """

    method: str
    snr: float
    snr_squared: float
    auc: float
    snr_interval: Interval
    snr_squared_interval: Interval
    auc_interval: Interval
    interval: str
    confidence: float
    figure: str
    standard_error: float
    num_present: int
    num_absent: int
    num_features: int | None = None
    template: Float[np.ndarray, "*pixel"] | None = dataclasses.field(default=None, repr=False)
    scores: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    spread: Spread = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, as values that JSON can hold."""
        return _summary(self)

    def __repr__(self) -> str:
        features = "" if self.num_features is None else f", {self.num_features:,} features"
        lines = [
            f"{self.method}: {self.num_present:,} + {self.num_absent:,} images{features}, "
            f"{100 * self.confidence:g}% {self.interval} intervals"
        ]
        for name, label in _LABELS.items():
            shown = _with_interval(getattr(self, name), getattr(self, f"{name}_interval"))
            lines.append(f"  {label:<4} {shown}")
        if self.scores is not None and self.auc in (0, 1):
            lines[1] += " (the scores do not overlap; the interval is a distribution-free bound)"
        return "\n".join(lines)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The first estimate's `figure` minus the second's, with a two-sided test of no difference.

    Attributes:
        figure: "auc" or "snr_squared".
        difference: the first estimate's minus the second's.
        difference_interval: its low and high ends.
        standard_error: that of the difference.
        p_value: the chance of so large a difference if there were none.
        paired: whether both estimates were taken to come from the same scans.
        confidence: the interval's level, such as 0.95.
    """

    figure: str
    difference: float
    difference_interval: Interval
    standard_error: float
    p_value: float
    paired: bool
    confidence: float

    def to_dict(self) -> dict[str, Any]:
        """The fields, as values that JSON can hold."""
        return _summary(self)

    def __repr__(self) -> str:
        return (
            f"{'paired' if self.paired else 'unpaired'} difference in {_LABELS[self.figure]}: "
            f"{_with_interval(self.difference, self.difference_interval)} "
            f"at {100 * self.confidence:g}%, p = {self.p_value:.3g}"
        )

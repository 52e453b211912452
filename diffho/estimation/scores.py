"""AUC, SNR and the ROC curve of an observer's scores, which are higher for a signal."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

from .images import real_array, require_finite
from .resampling import Options, Spread, tail
from .results import Estimate, Interval

Scores = Float[np.ndarray, " image"]
# The AUC and the SNR of each resample.
Figures = Float[np.ndarray, "2 resample"]

INTERVALS = ("delong", "score_bootstrap")


def _checked(present: ArrayLike, absent: ArrayLike, fewest: int) -> tuple[Scores, Scores]:
    classes = []
    for name, values in {"present": present, "absent": absent}.items():
        scores = real_array(values, name).astype(float)
        if scores.ndim != 1 or len(scores) < fewest:
            raise ValueError(
                f"`{name}` must be a list of at least {fewest} scores; got shape {scores.shape}."
            )
        require_finite(scores, name)
        classes.append(scores)
    return classes[0], classes[1]


def _placements(scores: Scores, ordered: Scores) -> Scores:
    """The fraction of `ordered` that lies below each score, with ties as halves."""
    return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / (
        2 * len(ordered)
    )


def _snr(difference: np.ndarray, variance_sum: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return difference / np.sqrt(variance_sum / 2)


def _moments(rows: Float[np.ndarray, "resample n"]) -> tuple[np.ndarray, np.ndarray]:
    # Measured from one of its scores, a constant class has a variance of exactly zero.
    shifted, n = rows - rows[:, :1], rows.shape[1]
    mean = shifted.mean(axis=1)
    return mean + rows[:, 0], (np.vecdot(shifted, shifted) - n * mean**2) / (n - 1)


def _aucs(
    present: Float[np.ndarray, "resample m"], absent: Float[np.ndarray, "resample n"]
) -> Float[np.ndarray, " resample"]:
    """From rank sums. Each score's last bit is set to its class, so one plain sort ranks them."""
    m, n = present.shape[1], absent.shape[1]
    scores = np.concatenate([present, absent], axis=1, dtype=float)
    # This makes −0 into 0, which it must tie with.
    scores += 0.0
    bits = scores.view(np.int64)
    bits[:, :m] |= 1
    bits[:, m:] &= ~1
    scores.sort()
    aucs = (np.einsum("ij,j->i", bits & 1, np.arange(m + n)) - m * (m - 1) / 2) / (m * n)
    for tied in np.flatnonzero((bits[:, 1:] ^ bits[:, :-1] == 1).any(axis=1)):
        aucs[tied] = _placements(np.sort(present[tied]), np.sort(absent[tied])).mean()
    return aucs


def figures(
    present: Float[np.ndarray, "resample m"], absent: Float[np.ndarray, "resample n"]
) -> Figures:
    """The Mann-Whitney AUC of each row, and its SNR (mean₁ − mean₀)/√((var₁ + var₀)/2)."""
    (mean, variance), (other_mean, other_variance) = _moments(present), _moments(absent)
    return np.stack([_aucs(present, absent), _snr(mean - other_mean, variance + other_variance)])


def left_out(present: Scores, absent: Scores) -> list[Figures]:
    """`figures` without each score in turn. The jackknife of these AUCs is DeLong's variance."""
    groups = []
    for own, other, sign in ((present, absent, 1), (absent, present, -1)):
        n, centred = len(own), own - own.mean()
        wins = _placements(sign * own, np.sort(sign * other))
        difference = present.mean() - absent.mean() - sign * centred / (n - 1)
        scatter = centred @ centred - n / (n - 1) * centred**2
        variance = np.where(scatter > 1e-12 * (centred @ centred), scatter, 0) / max(n - 2, 1)
        snr = _snr(difference, variance + (other - other[0]).var(ddof=1))
        groups.append(np.stack([(wins.sum() - wins) / (n - 1), snr]))
    return groups


def mann_whitney(present: ArrayLike, absent: ArrayLike) -> float:
    """The AUC: the fraction of pairs whose signal-present score is higher, ties as halves."""
    present, absent = _checked(present, absent, 1)
    return float(_placements(present, np.sort(absent)).mean())


def roc_curve(present: ArrayLike, absent: ArrayLike) -> tuple[Scores, Scores]:
    """The false- and true-positive fractions at every threshold, from (0, 0) to (1, 1).

    The area under straight lines through them is `mann_whitney`.
    """
    present, absent = _checked(present, absent, 1)
    thresholds = np.append(np.unique(np.concatenate([present, absent])), np.inf)[::-1]
    false, true = (1 - np.sort(s).searchsorted(thresholds) / len(s) for s in (absent, present))
    return false, true


def from_scores(
    present: ArrayLike,
    absent: ArrayLike,
    *,
    interval: str = "delong",
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """AUC and SNR from any observer's scores. `interval` is "delong" or "score_bootstrap"."""
    options = Options.checked(INTERVALS, interval, confidence, resamples, seed)
    scores = _checked(present, absent, 2)
    return summarise("scores", scores, resampled_scores(scores, options), options)


def resampled_scores(scores: tuple[Scores, Scores], options: Options) -> list[Figures]:
    if not options.is_bootstrap:
        return left_out(*scores)
    draws = options.draws([len(s) for s in scores])
    return [np.concatenate([figures(scores[0][a], scores[1][b]) for a, b in draws], axis=1)]


def summarise(
    method: str,
    scores: tuple[Scores, Scores],
    replicates: Sequence[Figures],
    options: Options,
    sizes: Sequence[int] | None = None,
) -> Estimate:
    """The estimate from `scores`, with `replicates` drawn from groups of `sizes` or from them."""
    m, n = map(len, scores)
    auc, snr = map(float, figures(scores[0][None], scores[1][None])[:, 0])
    if not math.isfinite(snr):
        raise ValueError(
            "The scores are constant in each class, so they have no SNR. Give images with "
            "independent noise, or use `mann_whitney` for the AUC alone."
        )
    of_auc, of_snr = (
        Spread.of([r[k] for r in replicates], sizes or (m, n), options) for k in (0, 1)
    )
    quantile = of_auc.quantile(options.confidence)
    auc_interval, error = _auc_interval(auc, of_auc.standard_error, quantile, min(m, n), options)
    low, high = (snr + side * quantile * of_snr.standard_error for side in (-1, 1))
    return Estimate(
        method=method,
        snr=snr,
        snr_squared=snr**2,
        auc=auc,
        snr_interval=(low, high),
        snr_squared_interval=(max(low, -high, 0.0) ** 2, max(-low, high) ** 2),
        auc_interval=auc_interval,
        interval=options.interval,
        confidence=options.confidence,
        figure="auc",
        standard_error=error,
        num_present=m,
        num_absent=n,
        scores=scores,
        spread=of_auc,
    )


def _auc_interval(
    auc: float, error: float, quantile: float, pairs: int, options: Options
) -> tuple[Interval, float]:
    """An interval that is symmetric in logit(AUC), and the standard error to go with it."""
    if auc in (0, 1):
        # Resampling sees no spread here. But each of these disjoint pairs is in order with a
        # probability of at most the true AUC, so all of them are with at most AUC^pairs.
        bound = tail(options.confidence) ** (1 / pairs)
        return (bound, 1.0) if auc else (0.0, 1 - bound), max(error, (1 - bound) / quantile)
    reach = quantile * error / (auc * (1 - auc))
    low, high = special.expit(special.logit(auc) + np.array([-reach, reach])).tolist()
    return (low, high), error

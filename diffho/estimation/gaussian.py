"""The Hotelling observer's own SNR, for Gaussian classes that share a covariance.

There are m signal-present and n signal-absent images, N = m + n, and p independent features.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from ..observers import AbstractChannels
from .features import Features
from .images import PerAxis, checked_stacks, real_array, require_finite
from .localization import resolve_center
from .pooled import PooledFit
from .resampling import Options, Spread, tail
from .results import Estimate, Interval

INTERVALS = ("exact", "jackknife", "bootstrap")
# Far below the 2% that the standard error from 1,000 resamples owes to chance.
BOOTSTRAP_TOLERANCE = 1e-5


def known_difference(
    present: ArrayLike | None,
    absent: ArrayLike,
    difference: ArrayLike,
    *,
    channels: AbstractChannels | None = None,
    pixel_size: PerAxis | None = None,
    center: PerAxis | None = None,
    interval: str = "exact",
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Unbiased SNR and SNR² when the `difference` d of the mean images is known.

    d is taken off the `present` images, which may be None, and all N are pooled. With S their
    covariance and Q = d·S⁻¹d, (N − 1)·SNR²/Q is χ² with ν = N − p degrees of freedom (Wunderlich
    and Noo, 2013). So

        snr_squared = Q·(ν − 2)/(N − 1),    snr = √(2Q/(N − 1))·Γ(ν/2)/Γ((ν − 1)/2).

    `interval` is "exact", or "jackknife" or "bootstrap", which refit to the resampled images.
    `center` is the signal's pixel index as (x, y[, z]). Stacks from `sample_images` and `crop`
    remember it; for others it is by default the middle of the images. With channels, a default
    that the images contradict is refused.
    """
    options = Options.checked(INTERVALS, interval, confidence, resamples, seed)
    named = {"absent": absent} if present is None else {"present": present, "absent": absent}
    stacks = checked_stacks(**named)
    shape = stacks[0].shape[1:]
    difference = real_array(difference, "difference")
    if difference.shape != shape:
        raise ValueError(
            f"`difference` must have the images' shape {shape}; got {difference.shape}."
        )
    require_finite(difference, "difference")
    center = resolve_center(center, (present, absent), stacks, channels, difference)
    features = Features.of(shape, channels, pixel_size, center)
    total = sum(map(len, stacks))
    features.require_images(total, 3, "The known-difference estimate")
    features.require_noise(stacks)

    d = features(difference[None])[0]
    pooled = np.concatenate([features(stack) for stack in stacks])
    num_present = total - len(stacks[-1])
    pooled[:num_present] -= d
    fit = PooledFit([pooled], d)
    nu, scale = total - fit.rank, fit.distance_squared / (total - 1)
    snr_squared = scale * (nu - 2)
    spread, bounds = _resampled(fit, snr_squared, 0.0, options)
    if options.interval == "exact":
        low, high = scale * special.chdtri(nu, [1 - tail(confidence), tail(confidence)])
        bounds = (low, high)
    snr = math.sqrt(2 * scale) * special.poch((nu - 1) / 2, 0.5)
    sizes = (num_present, total - num_present)
    return _estimate(
        "known difference", snr, snr_squared, bounds, spread, sizes, fit, features, options
    )


def unknown_means(
    present: ArrayLike,
    absent: ArrayLike,
    *,
    channels: AbstractChannels | None = None,
    pixel_size: PerAxis | None = None,
    center: PerAxis | None = None,
    interval: str = "exact",
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Unbiased SNR² from the images alone: D²·(N − p − 3)/(N − 2) − p·N/(m·n).

    D is the sample Mahalanobis distance. Being unbiased, `snr_squared` can be negative for a weak
    signal; `snr` is its root, or zero. The exact interval inverts the law of
    D²·(m·n/N)·(N − p − 1)/(p·(N − 2)): F(p, N − p − 1) with noncentrality SNR²·m·n/N.

    The options are those of `known_difference`.
    """
    options = Options.checked(INTERVALS, interval, confidence, resamples, seed)
    stacks = checked_stacks(present=present, absent=absent)
    shape = stacks[0].shape[1:]
    center = resolve_center(center, (present, absent), stacks, channels)
    features = Features.of(shape, channels, pixel_size, center)
    m, n = map(len, stacks)
    if min(m, n) < 2:
        raise ValueError(f"Each class needs at least 2 images; got {m} and {n}.")
    total, harmonic = m + n, m * n / (m + n)
    features.require_images(total, 4, "The unknown-means estimate")
    features.require_noise(stacks)

    fit = PooledFit([features(stack) for stack in stacks])
    p, scale = fit.rank, fit.distance_squared / (total - 2)
    snr_squared = scale * (total - p - 3) - p / harmonic
    spread, bounds = _resampled(fit, snr_squared, p / harmonic, options)
    if options.interval == "exact":
        f = scale * harmonic * (total - p - 1) / p
        probabilities = (1 - tail(confidence), tail(confidence))
        low, high = (_noncentrality(f, p, total - p - 1, q) / harmonic for q in probabilities)
        bounds = (low, high)
    snr = math.sqrt(max(snr_squared, 0))
    return _estimate(
        "unknown means", snr, snr_squared, bounds, spread, (m, n), fit, features, options
    )


def _noncentrality(f: float, p: int, freedom: int, probability: float) -> float:
    """The noncentrality that makes `f` the `probability` quantile of F(p, freedom), or zero."""
    if special.fdtr(p, freedom, f) <= probability:
        return 0.0
    if p * f > 1e8:
        # The series gets slow here, where the numerator's scatter no longer counts.
        return p * f * special.chdtri(freedom, probability) / freedom

    def excess(noncentrality: float) -> float:
        # Far out in the lower tail the distribution function gives NaN for zero.
        return np.nan_to_num(special.ncfdtr(p, freedom, noncentrality, f)) - probability

    high = p * f + 1
    while excess(high) > 0:
        high *= 2
    return optimize.brentq(excess, 0, high, rtol=1e-10)


def _resampled(
    fit: PooledFit, snr_squared: float, offset: float, options: Options
) -> tuple[Spread, Interval]:
    """The spread and interval of an SNR² that is a multiple of the fit's distance², less `offset`.

    Repeated images inflate every bootstrap distance, so percentiles would miss the true value.
    Only the distances' relative spread is used, and it is laid round the unbiased estimate.
    """
    if options.is_bootstrap:
        refits = (fit.resampled(picks, BOOTSTRAP_TOLERANCE) for picks in options.draws(fit.sizes))
        distances = [np.sqrt(np.concatenate([refit.distances_squared for refit in refits]))]
    else:
        distances = [np.sqrt(refit.distances_squared) for refit in fit.left_out()]
    relative = Spread.of(distances, fit.sizes, options).scaled(1 / np.concatenate(distances).mean())
    reach = relative.quantile(options.confidence) * relative.standard_error
    whole = snr_squared + offset
    low, high = (max(whole * max(1 + side * reach, 0) ** 2 - offset, 0.0) for side in (-1, 1))
    return relative.scaled(2 * whole), (low, high)


def _estimate(
    method: str,
    snr: float,
    snr_squared: float,
    bounds: Interval,
    spread: Spread,
    sizes: tuple[int, int],
    fit: PooledFit,
    features: Features,
    options: Options,
) -> Estimate:
    def auc(snr: float) -> float:
        return float(special.ndtr(snr / math.sqrt(2)))

    low, high = map(math.sqrt, bounds)
    return Estimate(
        method=method,
        snr=float(snr),
        snr_squared=snr_squared,
        auc=auc(snr),
        snr_interval=(low, high),
        snr_squared_interval=(float(bounds[0]), float(bounds[1])),
        auc_interval=(auc(low), auc(high)),
        interval=options.interval,
        confidence=options.confidence,
        figure="snr_squared",
        standard_error=spread.standard_error,
        num_present=sizes[0],
        num_absent=sizes[1],
        num_features=fit.rank,
        template=features.image(fit.template),
        spread=spread,
    )

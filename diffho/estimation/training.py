"""Training a linear observer on sample images, and scoring images with it."""

import dataclasses
import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._core.fields import Component
from ..observers import AbstractChannels, AbstractObserver, Channelized, Hotelling
from ..observers.located import Center
from . import scores as scoring
from .features import Features, Rows, placed, unchanging_pixels
from .images import PerAxis, Stack, batches, checked_stacks
from .localization import resolve_center
from .observed import ObserverFit, has_internal_noise
from .pooled import PooledFit
from .resampling import Options, picked
from .results import Estimate
from .scores import Figures, figures

Fit = PooledFit | ObserverFit

INTERVALS = (*scoring.INTERVALS, "jackknife", "bootstrap")
# A template's error is the root of its distance's.
BOOTSTRAP_TOLERANCE = 1e-10


def holdout(
    present: ArrayLike,
    absent: ArrayLike,
    *,
    train: float = 0.5,
    observer: AbstractObserver | None = None,
    channels: AbstractChannels | None = None,
    pixel_size: PerAxis | None = None,
    center: PerAxis | None = None,
    interval: str = "delong",
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Train on the first images of each class and score the rest. It is biased low.

    `train` is a fraction of each class, or a whole number of images from each. The observer is
    Hotelling's, on the pixels or on `channels`, unless `observer` is given. `center` is the
    signal's pixel index as (x, y[, z]). Stacks from `sample_images` and `crop` remember it; for
    others it is by default the middle of the images. With channels, a default that the images
    contradict is refused.

    The intervals "delong" and "score_bootstrap" resample the test scores, and so describe this
    one template. "jackknife" and "bootstrap" also resample the training images and refit.
    `seed` draws the bootstrap resamples and any internal noise.
    """
    options = Options.checked(INTERVALS, interval, confidence, resamples, seed)
    stacks = checked_stacks(present=present, absent=absent)
    center = resolve_center(center, (present, absent), stacks, observer or channels)
    splits = [_training_size(train, len(stack)) for stack in stacks]
    training = [stack[:k] for stack, k in zip(stacks, splits, strict=True)]
    testing = [stack[k:] for stack, k in zip(stacks, splits, strict=True)]
    return _assess(training, testing, observer, channels, pixel_size, center, options)


def resubstitution(
    present: ArrayLike,
    absent: ArrayLike,
    *,
    observer: AbstractObserver | None = None,
    channels: AbstractChannels | None = None,
    pixel_size: PerAxis | None = None,
    center: PerAxis | None = None,
    interval: str = "delong",
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """Train on all the images and score the same ones. It is biased high, and so is its interval.

    The options are those of `holdout`.
    """
    options = Options.checked(INTERVALS, interval, confidence, resamples, seed)
    stacks = checked_stacks(present=present, absent=absent)
    center = resolve_center(center, (present, absent), stacks, observer or channels)
    if (fewest := min(map(len, stacks))) < (needed := 3 if interval == "jackknife" else 2):
        raise ValueError(f"Each class needs at least {needed} images; one has {fewest}.")
    return _assess(stacks, None, observer, channels, pixel_size, center, options)


def _training_size(train: float, available: int) -> int:
    if not (isinstance(train, numbers.Real) and (0 < float(train) < 1 or train % 1 == 0)):
        raise ValueError(
            f"train must be a fraction between 0 and 1, or a whole number of images; got {train!r}."
        )
    size = round(float(train) * (available if train < 1 else 1))
    if not 2 <= size <= available - 2:
        raise ValueError(
            f"Each class needs at least 2 images to train on and 2 to test; train={train} gives "
            f"{size} of {available} to training. Change `train`, or use more images."
        )
    return size


def _fit(
    training: list[Stack],
    observer: AbstractObserver | None,
    channels: AbstractChannels | None,
    pixel_size: PerAxis | None,
    center: Center,
) -> tuple[Fit, Features]:
    if observer is None:
        observer = Hotelling()
    elif channels is not None:
        raise ValueError(
            "Give `observer` or `channels`, not both; observer=Channelized(channels) has its own."
        )
    Component((AbstractObserver,), many=False).convert(observer, "observer")
    shape, rank = training[0].shape[1:], None
    if isinstance(observer, Hotelling) or (
        isinstance(observer, Channelized) and observer.channel_noise is None
    ):
        features = Features.of(shape, getattr(observer, "channels", channels), pixel_size, center)
        features.require_images(sum(map(len, training)), 2, "Training")
        features.require_noise(training)
        fit = PooledFit([features(stack) for stack in training])
        if not has_internal_noise(observer):
            return fit, features
        rank = fit.rank
    unchanging_pixels(training)
    pixels, offsets = Features(shape), placed(observer, shape, pixel_size, center)
    return ObserverFit(observer, [pixels(stack) for stack in training], offsets, rank), pixels


def _assess(
    training: list[Stack],
    testing: list[Stack] | None,
    observer: AbstractObserver | None,
    channels: AbstractChannels | None,
    pixel_size: PerAxis | None,
    center: Center,
    options: Options,
) -> Estimate:
    fit, features = _fit(training, observer, channels, pixel_size, center)
    tested = [features(stack) for stack in testing or training]
    if isinstance(fit, ObserverFit):
        # Each image gets one draw of internal noise, as a last feature for the template to scale.
        generator = np.random.default_rng([options.seed, 1])
        tested = [np.column_stack([rows, generator.normal(size=len(rows))]) for rows in tested]
    scores = (tested[0] @ fit.template, tested[1] @ fit.template)
    sizes = [len(rows) for rows in tested]
    if options.interval in scoring.INTERVALS:
        replicates = scoring.resampled_scores(scores, options)
    else:
        sizes = fit.sizes + sizes if testing else sizes
        if options.is_bootstrap:
            replicates = [_bootstrap(fit, tested, sizes, options)]
        else:
            replicates = _jackknife(fit, tested, resubstituted=not testing)
            replicates += scoring.left_out(*scores) if testing else []
    method = "hold-out" if testing else "resubstitution"
    return dataclasses.replace(
        scoring.summarise(method, scores, replicates, options, sizes),
        num_features=fit.rank,
        template=features.image(fit.template[: features.count]),
    )


def _bootstrap(fit: Fit, tested: Sequence[Rows], sizes: Sequence[int], options: Options) -> Figures:
    """The first two groups of `sizes` train and the last two are scored; they may be the same."""
    parts = []
    for picks in options.draws(sizes):
        templates = fit.resampled(picks[:2], BOOTSTRAP_TOLERANCE).templates
        pairs = zip(tested, picks[-2:], strict=True)
        parts.append(figures(*(picked(templates @ t.T, pick) for t, pick in pairs)))
    return np.concatenate(parts, axis=1)


def _jackknife(fit: Fit, tested: Sequence[Rows], *, resubstituted: bool) -> list[Figures]:
    """The figures without each training image, which is then not scored either."""
    groups = []
    for group, refits in enumerate(fit.left_out()):
        images, parts = np.arange(len(refits.templates)), []
        for part in batches(len(images), sum(map(len, tested))):
            scores = [refits.templates[part] @ rows.T for rows in tested]
            if resubstituted:
                others = images[part, None] != images
                scores[group] = scores[group][others].reshape(len(others), -1)
            parts.append(figures(*scores))
        groups.append(np.concatenate(parts, axis=1))
    return groups

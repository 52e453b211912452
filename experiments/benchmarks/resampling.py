"""The refitting jackknife and bootstrap against refitting in a loop.

    python -m experiments.benchmarks.resampling

diffho's time is the whole public call, from images to intervals. The loop is given the features
ready-made, and fits each resample with one symmetric BLAS product and one Cholesky solve. It is
timed on a part of the resamples, which all cost the same, and scaled up.
"""

import os

# Both sides get one BLAS thread: on a shared machine, threads slow the loop's small products most.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import linalg, ndimage

from diffho import estimation
from diffho.estimation.features import Features
from diffho.observers import LaguerreGauss

from .timing import print_table, warm

SHAPE, PIXEL_SIZE, RESAMPLES, TIMED = (14, 14), 0.324, 1000, 100

Groups = list[np.ndarray]


def fit(groups: Groups, difference: np.ndarray | None = None) -> tuple[np.ndarray, float]:
    means = [group.mean(axis=0) for group in groups]
    difference = means[0] - means[1] if difference is None else difference
    residuals = (group - mean for group, mean in zip(groups, means, strict=True))
    scatter = sum(r.T @ r for r in residuals)
    template = linalg.cho_solve((np.linalg.cholesky(scatter), True), difference, check_finite=False)
    return template, template @ difference


def fit_and_score(groups: Groups) -> tuple[float, float]:
    template = fit(groups[:2])[0]
    present, absent = (np.sort(group @ template) for group in groups[-2:])
    wins = absent.searchsorted(present).sum() + absent.searchsorted(present, "right").sum()
    spread = np.sqrt((present.var(ddof=1) + absent.var(ddof=1)) / 2)
    return wins / (2 * len(present) * len(absent)), (present.mean() - absent.mean()) / spread


def loop_seconds(statistic: Callable[[Groups], Any], groups: Groups, interval: str) -> float:
    generator = np.random.default_rng(0)

    def refit_some() -> None:
        for image in range(TIMED):
            if interval == "jackknife":
                statistic([np.delete(groups[0], image, axis=0), *groups[1:]])
            else:
                statistic([g.take(generator.integers(len(g), size=len(g)), 0) for g in groups])

    # Leaving out a test image needs no refit, so only the training images are counted.
    refits = sum(map(len, groups[:2])) if interval == "jackknife" else RESAMPLES
    return warm(refit_some, 0.2) * refits / TIMED


def rows() -> Iterator[tuple[Any, ...]]:
    for total, channels in itertools.product((700, 3000), (None, LaguerreGauss(50, 0.56))):
        noise = np.random.default_rng(0).normal(size=(total, *SHAPE))
        noise = ndimage.gaussian_filter(noise, 0.7, axes=(1, 2))
        difference = ndimage.gaussian_filter(np.pad(np.ones((2, 2)), 6), 0.7)
        present, absent = noise[: total // 2] + difference, noise[total // 2 :]
        features = Features.of(SHAPE, channels, PIXEL_SIZE, None)
        classes = [features(present), features(absent)]
        halves = [np.array_split(group, 2)[half] for half in (0, 1) for group in classes]
        known = functools.partial(fit, difference=features(difference[None])[0])
        cases = [
            (estimation.known_difference, (difference,), known, [features(noise)]),
            (estimation.unknown_means, (), fit, classes),
            (estimation.holdout, (), fit_and_score, halves),
            (estimation.resubstitution, (), fit_and_score, classes),
        ]
        for interval, case in itertools.product(("jackknife", "bootstrap"), cases):
            estimator, more, statistic, groups = case
            options = {"channels": channels, "pixel_size": PIXEL_SIZE, "interval": interval}
            fast = warm(functools.partial(estimator, present, absent, *more, **options), 0.2)
            slow = loop_seconds(statistic, groups, interval)
            kind = f"{features.count} {'pixels' if channels is None else 'channels'}"
            yield total, kind, interval, estimator.__name__, slow, fast, slow / fast


if __name__ == "__main__":
    header = ("images", "features", "interval", "estimator", "loop (s)", "diffho (s)", "speed-up")
    print_table(header, rows())

"""The tables behind Figures 7 to 10, from noisy images of the microcalcification.

The images are reconstructions of noisy scans, as in the paper, so one key means the same scans at
every width. A width gets no row where its ROI has too many pixels for the number of images.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

import diffho as dh
from diffho import estimation

from .plan import Plan, cropped

# A resample holds 63% of the images, and its fit is unstable unless they well outnumber the pixels.
IMAGES_PER_PIXEL_TO_BOOTSTRAP = 3


def _studies(plan: Plan) -> Iterator[tuple[float, dh.Study, int]]:
    """Each width's study on one ROI that holds all of the rule's, and the rule's size."""
    studies = [plan.study("microcalcification", cutoff) for cutoff in plan.cutoffs]
    sizes = [plan.roi_size(study) for study in studies]
    for cutoff, study, size in zip(plan.cutoffs, studies, sizes, strict=True):
        yield cutoff, study.replace({"roi.size": max(sizes)}), size


def _images(study: dh.Study, seed: int, total: int, size: int) -> np.ndarray:
    """[class, image, y, x]"""
    stacks = dh.sample_images(study, jax.random.key(seed), total // 2, through_data=True)
    return cropped(np.array(stacks), size)


def known_difference(plan: Plan) -> pd.DataFrame:
    """Efficiency from the known-difference estimator, with its jackknife standard error."""
    rows = []
    for number, (cutoff, study, size) in enumerate(_studies(plan), 1):
        counts = [count for count in plan.known_images if count >= size**2 + 4]
        if not counts:
            continue
        difference = cropped(np.asarray(dh.difference_image(plan.wide(study))), size)
        in_data = float(dh.data_snr(plan.study("microcalcification", cutoff))) ** 2
        for noise, seed in (("independent", number), ("same", 0)):
            images = _images(study, seed, max(counts), size)
            for count in counts:
                found = estimation.known_difference(
                    *images[:, : count // 2], difference, interval="jackknife"
                )
                figures = (found.snr_squared / in_data, found.standard_error / in_data)
                rows.append((noise, count, cutoff, *figures))
    return pd.DataFrame(rows, columns=["noise", "images", "cutoff", "efficiency", "error"])


def train_and_test(plan: Plan) -> pd.DataFrame:
    """SNR² by hold-out and resubstitution, with bootstrap intervals for the most images."""
    bootstrap = {"interval": "bootstrap", "resamples": plan.resamples}
    methods = (
        (functools.partial(estimation.holdout, train=0.5), 0.5),
        (estimation.resubstitution, 1),
    )
    rows, most = [], max(plan.trained_images)
    for cutoff, study, size in _studies(plan):
        images = _images(study, 0, most, size)
        for estimator, share in methods:
            for count in plan.trained_images:
                if share * count < size**2 + 2:
                    continue
                refit = count == most and share * count >= IMAGES_PER_PIXEL_TO_BOOTSTRAP * size**2
                options: dict[str, Any] = bootstrap if refit else {}
                found = estimator(*images[:, : count // 2], **options)
                interval = found.snr_squared_interval if refit else (np.nan, np.nan)
                rows.append((found.method, count, cutoff, found.auc, found.snr_squared, *interval))
    columns = ["method", "images", "cutoff", "auc", "snr_squared", "low", "high"]
    return pd.DataFrame(rows, columns=columns)

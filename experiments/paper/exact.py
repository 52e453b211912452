"""The tables behind Figures 3 to 6, from exact image statistics.

`dh.sweep(..., adjust=dh.with_roi_rule)` gives the same numbers, but compiles the whole study for
every ROI size and observer. Here one covariance matrix is cropped and shown to each observer.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import diffho as dh
from diffho.observers import AbstractObserver, ImageStatistics, Observation

from .plan import CHANNEL_SCALE, DIAMETER, NUM_CHANNELS, TASKS, Plan, cropped, middle


@functools.cache
def statistics_at(plan: Plan, task: str, cutoff: float, position: int) -> ImageStatistics:
    """The statistics on the rule's ROI, scaled so that an SNR² is an efficiency."""
    study = plan.study(task, cutoff, position)
    size = plan.roi_size(study)
    frame = min(frame for frame in plan.frames if frame >= size)
    matrix = np.asarray(dh.ROICovariance(study.replace({"roi.size": frame})).matrix())
    covariance = matrix.reshape((frame,) * 4)[(middle(size, frame),) * 4].reshape(size**2, -1)
    difference = cropped(np.asarray(dh.difference_image(plan.wide(study))), size)
    offsets = (np.arange(size) - (size - 1) / 2) * float(study.roi.pixel_size)
    scaled = difference / float(dh.data_snr(study))
    return ImageStatistics.from_matrix(scaled, covariance, (offsets, offsets))


@jax.jit
def _observe(observer: AbstractObserver, statistics: ImageStatistics) -> Observation:
    return observer.observe(statistics)


@functools.partial(jax.jit, static_argnums=1)
def _through_channels(
    statistics: ImageStatistics, most: int, count: int, scale: float
) -> Observation:
    """Channels past `count` are zeroed, so that every count shares one compilation."""
    images = dh.LaguerreGauss(most, scale * DIAMETER).spanning_images(statistics.offsets)
    channels = dh.CustomChannels(images * (jnp.arange(most) < count)[:, None, None])
    return dh.Channelized(channels).observe(statistics)


def _efficiency(seen: Observation) -> float:
    return float(seen.snr_squared) if seen.converged else np.nan


def _channelized(plan: Plan, statistics: ImageStatistics, count: int, scale: int) -> float:
    return _efficiency(_through_channels(statistics, max(plan.channel_counts), count, scale))


def observers(plan: Plan) -> pd.DataFrame:
    """Each observer's efficiency, for every task, position and filter width."""
    rows = []
    for task, position, cutoff in itertools.product(TASKS, plan.positions, plan.cutoffs):
        statistics = statistics_at(plan, task, cutoff, position)
        fourier = _observe(dh.Fourier(), statistics)
        row = {
            "task": task,
            "position": position,
            "cutoff": cutoff,
            "roi_size": len(statistics.difference),
            # Behind narrow filters, a dense matrix rounds SNR² by up to 5e-8.
            "hotelling": _efficiency(_observe(dh.Hotelling(tolerance=1e-6), statistics)),
            "fourier_nominal": float(fourier.nominal_snr_squared),
            "fourier_achieved": _efficiency(fourier),
        }
        if task == "microcalcification":
            row["channelized"] = _channelized(plan, statistics, NUM_CHANNELS, CHANNEL_SCALE)
        rows.append(row)
    return pd.DataFrame(rows)


def channels(plan: Plan) -> pd.DataFrame:
    """The channelized efficiency as the number of channels, and then their width, varies."""
    choices = {(count, CHANNEL_SCALE) for count in plan.channel_counts}
    choices |= {(NUM_CHANNELS, scale) for scale in plan.channel_scales}
    rows = []
    for cutoff, (count, scale) in itertools.product(plan.channel_cutoffs, sorted(choices)):
        statistics = statistics_at(plan, "microcalcification", cutoff, plan.position)
        rows.append((cutoff, count, scale, _channelized(plan, statistics, count, scale)))
    return pd.DataFrame(rows, columns=["cutoff", "channels", "scale", "efficiency"])


def fixed_roi(plan: Plan) -> pd.DataFrame:
    """The Hotelling efficiency without the rule, for some numbers of views and ROI sizes."""
    rows = []
    for task, (views, size), cutoff in itertools.product(TASKS, plan.fixed, plan.cutoffs):
        study = plan.study(task, cutoff).replace({"geometry.num_views": views, "roi.size": size})
        rows.append((task, views, size, cutoff, float(dh.efficiency(study))))
    return pd.DataFrame(rows, columns=["task", "views", "roi_size", "cutoff", "hotelling"])

"""The photons with which a search estimates dose and scatter."""

from collections.abc import Iterable

import numpy as np

from .._core import paths
from ..measurement.emission import SearchSampling
from ..measurement.exposure import AbstractExposure
from ..study import Study

# No `Scatter.seed` reaches this, so a search's photons differ from those of every seed.
SEARCH_SEED_OFFSET = 2**31 + 1


def attach_sampling(
    study: Study, free: Iterable[str], design: Study, *, is_independent: bool, resolves_views: bool
) -> Study:
    """`study`, for a trace in which the paths in `free` vary.

    In place of a free tube current, runs are judged at that of `design`, so that photons are
    transported only once. With `resolves_views`, each view then meets the tolerance on its own.
    """
    changes = {}
    for prefix, source in design.measurement.sources().items():
        if isinstance(source, AbstractExposure):
            is_free = any(path.startswith(f"measurement.{prefix}tube_current") for path in free)
            changes[f"measurement.{prefix}search_sampling"] = SearchSampling(
                np.asarray(SEARCH_SEED_OFFSET * is_independent, np.uint32),
                np.asarray(resolves_views and is_free),
                source.tube_current if is_free else None,
            )
    return paths.replace(study, changes, validate=False)

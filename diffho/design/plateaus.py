"""Searching beyond a plateau, where the gradient cannot distinguish a start from an optimum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .search import Mask, NotFinite, Point, Search, Vector

# A path is scaled by powers of two, down to 2**-MAX_HALVING_COUNT and up to 2**MAX_DOUBLING_COUNT.
MAX_HALVING_COUNT, MAX_DOUBLING_COUNT = 256, 64
# The first offset of a signed path, as a fraction of its span.
FIRST_OFFSET = 0.1


class _Ray(NamedTuple):
    """Positions whose distance from a point changes exponentially with an index from 1."""

    get_position: Callable[[int], Vector]
    max_index: int


def _build_rays(search: Search, position: Vector, part: Mask) -> Iterator[_Ray]:
    box = search.box
    values = np.where(part, position - box.zero, 0)

    def scale_values(factor: float) -> Vector:
        return np.where(part, box.zero + factor * values, position)

    yield _Ray(lambda index: scale_values(0.5**index), MAX_HALVING_COUNT)
    if values.any() and (box.low >= box.zero)[part].all():
        yield _Ray(lambda index: scale_values(2.0**index), MAX_DOUBLING_COUNT)
        return
    offset = np.where(part, FIRST_OFFSET * box.spans(position), 0)
    # Larger offsets of an angle or a position would turn rounding errors into apparent gains.
    max_index = np.finfo(search.function.problem.study.dtype).nmant // 2
    yield _Ray(lambda index: position + (2.0**index - 1) * offset, max_index)
    yield _Ray(lambda index: position - (2.0**index - 1) * offset, max_index)


def _search_ray(search: Search, start: Point, ray: _Ray) -> Point | None:
    """Double the index while the loss is unchanged, then bisect to find the plateau's edge."""
    threshold = search.tolerance / 10 * search.get_magnitude(start)
    flat_index, flat_position, worse_index = 0, start.position, None
    while flat_index + 1 < (worse_index or ray.max_index + 1):
        doubled = min(max(2 * flat_index, 1), ray.max_index)
        index = doubled if worse_index is None else (flat_index + worse_index) // 2
        position = np.clip(ray.get_position(index), search.box.low, search.box.high)
        if np.array_equal(position, flat_position):
            return None
        try:
            trial = search.evaluate_point(position)
        except NotFinite:
            worse_index = index
            continue
        if trial.loss < start.loss - threshold:
            return trial
        if trial.loss > start.loss + threshold:
            worse_index = index
        else:
            flat_index, flat_position = index, position
    return None


def find_plateau_exit(search: Search, point: Point) -> Point | None:
    """A better point than `point`, along a path that has no significant slope near it."""
    for part in search.box.parts:
        if not search.has_nearby_slope(point, part):
            for ray in _build_rays(search, point.position, part):
                if (better := _search_ray(search, point, ray)) is not None:
                    return better
    return None

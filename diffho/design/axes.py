"""Lists of values for paths, crossed into a grid of studies."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from .._core import paths
from .._core.arrays import is_traced
from .._core.fields import Quantity
from ..study import Study

# A value, or an array of them, for each path.
Point = dict[str, jax.Array]
Values = TypeVar("Values", np.ndarray, jax.Array)

MAX_POINTS = 10_000_000
MOST_CORNERS = 64


def as_numbers(values: object) -> jax.Array | np.ndarray | None:
    """`values` as one real array, or None if they do not make one."""
    if is_traced(values):
        return jax.numpy.asarray(values)
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array.astype(float) if array.dtype.kind in "fiu" else None


class Axes:
    """The paths whose values can be `batched` as arrays, and those that must be `looped` over."""

    def __init__(self, study: Study, given: Mapping[str, Any]) -> None:
        self.sizes = lengths(given)
        self.batched: dict[str, Any] = {}
        self.looped: dict[str, list[object]] = {}
        # The values as given, before any rounding to the study's dtype.
        self.labels: dict[str, list[object] | jax.Array | np.ndarray] = {}
        numbers = {path: as_numbers(values) for path, values in given.items()}
        # A path may lead into a part that another axis puts in place.
        parts = {path: next(iter(given[path])) for path in given if numbers[path] is None}
        root = paths.replace(study, parts, validate=False)
        for path, array in numbers.items():
            if array is None or not paths.is_continuous(root, path):
                self.labels[path] = self.looped[path] = [plain(value) for value in given[path]]
                continue
            self.labels[path], self.batched[path] = array, array.astype(study.dtype)
            if isinstance(rule := paths.rule_at(root, path), Quantity) and not is_traced(array):
                rule.check(array, path)

    @property
    def batched_shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[path] for path in self.batched)

    def settings(self) -> Iterator[dict[str, object]]:
        """Each combination of the looped values."""
        for values in itertools.product(*self.looped.values()):
            yield dict(zip(self.looped, values, strict=True))

    def points(self, flat: np.ndarray | int) -> Point:
        """The batched values at flat indices into their grid."""
        indices = np.unravel_index(flat, self.batched_shape) if self.batched else ()
        return {path: self.batched[path][i] for path, i in zip(self.batched, indices, strict=True)}

    def corners(self) -> Iterator[Point]:
        """Combinations of the batched values' extremes, where limits are most likely broken."""
        ends = []
        for values in self.batched.values():
            sizes = values if values.ndim == 1 else (values**2).reshape(len(values), -1).sum(1)
            ends.append([values[i] for i in {sizes.argmin(), sizes.argmax()}])
        for corner in itertools.islice(itertools.product(*ends), MOST_CORNERS):
            yield dict(zip(self.batched, corner, strict=True))

    def arranged(self, values: Values) -> Values:
        """Values for each setting, and within it each point, as a grid in the order given."""
        names = [*self.looped, *self.batched]
        grid = values.reshape([self.sizes[path] for path in names])
        return grid.transpose([names.index(path) for path in self.sizes])


def lengths(given: Mapping[str, Any]) -> dict[str, int]:
    """The number of values on each axis, once the axes are known to be well formed."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError(
            "Give a dict from paths to lists of values, such as {'roi.size': [8, 14]}."
        )
    for path, values in given.items():
        sized = hasattr(values, "__len__") and getattr(values, "shape", None) != ()
        if not sized or isinstance(values, str | Mapping | set) or not len(values):
            raise ValueError(f"{path} needs a list of one or more values; got {values!r}.")
    sizes = {path: len(values) for path, values in given.items()}
    if (points := math.prod(sizes.values())) > MAX_POINTS:
        raise ValueError(f"These axes cross to {points:,} points; the limit is {MAX_POINTS:,}.")
    return sizes


def plain(value: object) -> object:
    """Arrays as Python numbers or lists, which compiled code treats as constants."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray | jax.Array) else value

"""The objective as an optimiser sees it: a loss on one scaled vector, with its calls recorded."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._core.arrays import namespace
from .._core.progress import Update
from .functions import StudyFunction
from .optimum import Ending, Optimum

Vector = Float[np.ndarray, " parameter"]
Mask = Bool[np.ndarray, " parameter"]
# Concrete, or traced inside an optax line search.
Flat = TypeVar("Flat", np.ndarray, Array)
Values = Mapping[str, ArrayLike]

# Bounds this many times as wide as a parameter is large say nothing about a good step in it.
WIDE = 100
# Bounds this many times as wide would, as a unit and an origin, round the parameter's digits away.
ENDLESS = 1e6


class Box:
    """Parameters as one vector, in which each runs from 0 to 1 between its bounds.

    One with an open end, or as good as one, is measured in units of its starting size.
    `parts` marks each path's place in the vector.
    """

    def __init__(self, start: Values, bounds: Mapping[str, np.ndarray]) -> None:
        self._like = {path: np.asarray(value) for path, value in start.items()}
        self._stops = list(itertools.accumulate(like.size for like in self._like.values()))
        owners = np.repeat(np.arange(len(start)), [like.size for like in self._like.values()])
        self.parts = [owners == index for index in range(len(start))]
        self._ends = [self.flatten({path: bounds[path][end] for path in start}) for end in (0, 1)]
        sizes = self._sizes(self.flatten(start))
        with np.errstate(over="ignore"):
            width = self._ends[1] - self._ends[0]
            closed = (width > 0) & (width <= ENDLESS * np.maximum(sizes, 1))
            self.unit = np.where(closed, width, sizes)
            self._origin = np.where(closed, self._ends[0], 0)
            self.low, self.high = ((end - self._origin) / self.unit for end in self._ends)
            self.width = self.high - self.low
        # The position at which every parameter is zero.
        self.zero = -self._origin / self.unit

    def _sizes(self, values: Vector) -> Vector:
        """The largest magnitude in each value's path, or 1 if all of it is zero."""
        return np.select(self.parts, [abs(values[part]).max() or 1.0 for part in self.parts])

    def get_magnitudes(self, position: Vector) -> Vector:
        """The largest magnitude in each parameter's path, in the units of `position`."""
        return self._sizes(self._origin + self.unit * position) / self.unit

    def spans(self, position: Vector) -> Vector:
        """A first guess at the distance over which each parameter changes the objective much."""
        sizes = self.get_magnitudes(position)
        return np.where((self.width > 0) & (self.width <= WIDE * sizes), self.width, sizes)

    def spread(self, fractions: Vector, start: Vector) -> Vector:
        """The position at `fractions` of the bounds; of their logarithms, if they are wide."""
        spans, zero = self.spans(start), self.zero
        wide = (spans < self.width) & (self.low >= zero)
        low = np.where(wide, np.maximum(self.low - zero, spans / WIDE), 1)
        geometric = zero + low * np.where(wide, (self.high - zero) / low, 1) ** fractions
        return np.where(wide, geometric, self.low + fractions * self.width)

    def flatten(self, parameters: Values) -> Vector:
        return np.concatenate(
            [np.asarray(parameters[path]).ravel() for path in self._like], dtype=float
        )

    def unflatten(self, vector: Flat) -> dict[str, Flat]:
        return {
            path: vector[stop - like.size : stop].reshape(like.shape).astype(like.dtype)
            for (path, like), stop in zip(self._like.items(), self._stops, strict=True)
        }

    def position(self, parameters: Values) -> Vector:
        return np.clip((self.flatten(parameters) - self._origin) / self.unit, self.low, self.high)

    def parameters(self, position: Flat) -> dict[str, Flat]:
        """The parameters at the nearest position inside the box."""
        xp = namespace(position)
        values, (low, high) = self._origin + self.unit * position, self._ends
        # Unlike `clip`, this keeps the whole gradient on a bound.
        return self.unflatten(xp.where(values < low, low, xp.where(values > high, high, values)))


class Point(NamedTuple):
    position: Vector
    loss: float
    # Zero along parameters that it presses against a bound, which `held` marks.
    gradient: Vector
    held: Mask
    # The magnitude of the gradient, along `held` parameters too.
    slopes: Vector


class NotFinite(Exception):
    """The objective or its gradient is NaN or infinite at `args[0]`, with the status `args[1]`."""


class Search:
    """One run's evaluations. The loss is minus the objective.

    `spans` are the units in which steps are taken. They start as `first_spans`, from the first
    valid point, and follow what the run learns.
    """

    def __init__(self, function: StudyFunction, box: Box, tolerance: float, update: Update) -> None:
        self.function, self.box, self.tolerance, self._update = function, box, tolerance, update
        self.evaluations, self._steepest = 0, 0.0
        self._least_scale = min(1, 100 * np.finfo(function.problem.study.dtype).eps / tolerance)
        self.best: Point | None = None
        self._points: list[Point] = []

    def visit(self, position: Vector) -> Point:
        return self._record_point(self.evaluate_point(position))

    def evaluate_point(self, position: Vector) -> Point:
        """The point at `position`, which is counted but is not a candidate for the result."""
        box = self.box
        position = np.clip(position, box.low, box.high)
        parameters = box.parameters(position)
        value, status, gradients = self.function.evaluated(parameters)
        loss, gradient = -float(value), -box.unit * box.flatten(gradients)
        self.evaluations += 1
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            raise NotFinite(parameters, status)
        held = ((position <= box.low) & (gradient >= 0)) | (
            (position >= box.high) & (gradient <= 0)
        )
        return Point(position, loss, np.where(held, 0, gradient), held, abs(gradient))

    def _record_point(self, point: Point) -> Point:
        if self.best is None:
            self.spans = self.first_spans = self.box.spans(point.position)
        self._steepest = max(self._steepest, (point.slopes * self.first_spans).max())
        self._points.append(point)
        if self.best is None or point.loss <= self.best.loss:
            self.best = point
        self._update(self.evaluations, f"best {-self.best.loss:.6g}")
        return point

    def restart_at(self, point: Point) -> Point:
        """Record a distant `point`, and measure the spans again from there."""
        self.spans = self.first_spans = self.box.spans(point.position)
        return self._record_point(point)

    def get_magnitude(self, point: Point) -> float:
        """The larger magnitude of the objective, at `point` or at the start."""
        return max(abs(point.loss), abs(self._points[0].loss))

    def has_nearby_slope(self, point: Point, part: Mask) -> bool:
        """Whether a slope recorded near `point` changes the objective by `tolerance` in `part`."""
        radius = np.minimum(self.box.get_magnitudes(point.position), self.box.width)[part] / 2
        threshold = self.tolerance * self.get_magnitude(point)
        return any(
            np.all(abs(other.position - point.position)[part] <= radius)
            and np.any(other.slopes[part] * radius > threshold)
            for other in reversed(self._points)
        )

    def scale(self, point: Point) -> float:
        """The size of the objective, against which changes in it are judged."""
        size = self.get_magnitude(point)
        # One that hardly varies, as an AUC near 1, is judged by its variation, down to rounding.
        return float(np.clip(100 * self._steepest, size * self._least_scale, size))

    def is_flat(self, point: Point, distances: Vector) -> bool:
        """Whether moving any one parameter by its distance gains little, to first order."""
        sloping = point.gradient != 0
        gains = abs(point.gradient[sloping]) * distances[sloping]
        return bool(gains.max(initial=0) <= self.tolerance * self.scale(point))

    def is_gain(self, gain: float, point: Point) -> bool:
        """Whether a fall in the loss is worth going on for."""
        return gain > self.tolerance / 10 * self.scale(point)

    def is_tiny(self, step: Vector, position: Vector) -> bool:
        return bool(np.all(abs(step) <= self.tolerance * self.box.spans(position)))

    def unbeaten(self, point: Point) -> Point:
        """`point`, unless the run has seen a clearly better one."""
        assert self.best is not None
        return self.best if self.is_gain(point.loss - self.best.loss, point) else point

    def result(self, status: Ending) -> Optimum | None:
        if self.best is None:
            return None
        parameters = self.box.parameters(self.best.position)
        limited = self.box.unflatten(self.best.held & (self.box.low < self.box.high))
        at_bounds = tuple(path for path, held in limited.items() if held.any())
        problem = self.function.problem
        design = problem.design(parameters)
        is_limited = any(constraint.holds_back(design) for constraint in problem.constraints)
        # Thresholds have been put in order, and a constraint may have scaled a free exposure.
        parameters = {path: np.asarray(design.get(path)) for path in parameters}
        trials = [self.box.parameters(point.position) for point in self._points]
        is_held = at_bounds or is_limited
        return Optimum(
            study=design,
            parameters={path: x if x.ndim else float(x) for path, x in parameters.items()},
            value=-self.best.loss,
            status="stopped on a bound" if status == "converged" and is_held else status,
            at_bounds=at_bounds,
            evaluations=self.evaluations,
            values=np.array([-point.loss for point in self._points]),
            trials={path: np.stack([trial[path] for trial in trials]) for path in parameters},
            tube_limited=is_limited,
            phantom=next((getattr(one, "phantom", "body") for one in problem.constraints), "body"),
        )

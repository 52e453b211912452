"""The loop that takes an optimiser's steps, and decides when a run has converged."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.arrays import Scalar
from .functions import StudyFunction
from .optimum import Ending
from .plateaus import find_plateau_exit
from .search import Box, NotFinite, Point, Search, Vector

if TYPE_CHECKING:
    import optax

# The points that an optimiser moves to from a start, until it can go no further.
Stepper = Callable[[Search, Point], Iterator[Point]]

# The first trial step, and the longest, as fractions of `Search.spans`.
FIRST_STEP, LONGEST_STEP = 0.1, 0.3
SUFFICIENT_DECREASE, CURVATURE = 1e-4, 0.9
# Enough to shorten a step by fifty orders of magnitude, or to lengthen it by twenty-five.
LINE_SEARCH_TRIALS = 60
# L-BFGS remembers this many steps, and gives up when the last PATIENCE together gain nothing.
MEMORY, PATIENCE = 20, 10


class _LineEnd(NamedTuple):
    """The point that gains most, if any does; and the invalid one just past it, if one is."""

    point: Point | None
    obstacle: NotFinite | None


def _line_search(search: Search, start: Point, direction: Vector, steepening: float) -> _LineEnd:
    """A point along the projected line that meets the weak Wolfe conditions, or at least gains.

    Once a step has gone too far, it goes on only if the slope grows by the factor `steepening`.
    """
    slope, moving = float(start.gradient @ direction), direction != 0
    room = np.where(direction > 0, search.box.high, search.box.low) - start.position
    farthest = float((room[moving] / direction[moving]).max())
    # The best step so far, and the shortest that went too far.
    short, long, length = 0.0, np.inf, 1.0
    best, obstacle = start, None
    for number in range(LINE_SEARCH_TRIALS):
        position = start.position + length * direction
        length = min(length, farthest)
        # A step that halving has not mended is probably wrong by orders of magnitude.
        shortening = 0.5 if number < 3 else 0.1
        try:
            trial = search.visit(position)
        except NotFinite as error:
            long, obstacle = length, error
        else:
            expected = min(float(start.gradient @ (trial.position - start.position)), 0)
            if trial.loss < min(start.loss + SUFFICIENT_DECREASE * expected, best.loss):
                short, best = length, trial
            elif best is start and -slope * length < search.tolerance**2 * search.scale(start):
                return _LineEnd(None, None)
            else:
                long, obstacle = length, None
                # The minimum of the parabola through what is known.
                excess = max(trial.loss - start.loss, 0) - slope * length
                shortening = float(np.clip(-slope * length / (2 * excess), 0.1, shortening))
        enough = slope * (CURVATURE if long == np.inf or obstacle else steepening)
        if best is not start and best.gradient @ direction >= enough:
            return _LineEnd(best, None)
        if long == np.inf:
            length *= 3
        elif (obstacle or short) and search.is_tiny((long - short) * direction, best.position):
            break
        else:
            length = shortening * long if best is start else (short + long) / 2
    return _LineEnd(None if best is start else best, obstacle)


def _inverse_hessian_times(gradient: Vector, pairs: Sequence[tuple[Vector, Vector]]) -> Vector:
    """The two-loop recursion of L-BFGS, over (step, change of gradient) with the oldest first."""
    weights = []
    for step, change in reversed(pairs):
        weights.append(step @ gradient / (step @ change))
        gradient = gradient - weights[-1] * change
    step, change = pairs[-1]
    product = gradient * (step @ change / (change @ change))
    for (step, change), weight in zip(pairs, reversed(weights), strict=True):
        product += (weight - change @ product / (step @ change)) * step
    return product


def lbfgs(search: Search, point: Point) -> Iterator[Point]:
    """L-BFGS, projected on the bounds. It runs on the host, and so compiles nothing."""
    pairs: deque[tuple[Vector, Vector]] = deque(maxlen=MEMORY)
    losses = deque([point.loss], maxlen=PATIENCE + 1)
    while len(losses) <= PATIENCE or search.is_gain(losses[0] - point.loss, point):
        gradient = search.spans * point.gradient
        ascent = _inverse_hessian_times(gradient, pairs) if pairs else gradient
        direction = np.where(point.held, 0, -ascent)
        longest = abs(direction).max()
        if longest > (LONGEST_STEP if pairs else 0):
            direction *= (LONGEST_STEP if pairs else FIRST_STEP) / longest
        found = None
        if gradient @ direction < 0:
            found = _line_search(search, point, search.spans * direction, steepening=4).point
        if found is None:
            if not pairs:
                return
            pairs.clear()
            continue
        moved = found.position - point.position
        step = np.divide(moved, search.spans, out=np.zeros_like(moved), where=moved != 0)
        pairs.append((step, search.spans * found.gradient - gradient))
        if step @ pairs[-1][1] <= 0:
            pairs.clear()
            search.spans = np.maximum(search.spans, abs(moved))
        point = found
        losses.append(point.loss)
        yield point


def following(
    optimizer: "optax.GradientTransformation", function: StudyFunction, box: Box
) -> Stepper:
    """The steps of any optax optimiser, each projected on the bounds."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)
    run = function.staged.program()

    @jax.jit
    def step(
        prepared: list[Array], state: optax.OptState, position: Array, loss: Scalar, gradient: Array
    ) -> tuple[Array, optax.OptState, Array | int]:
        def loss_at(position: Array) -> Scalar:
            return -run(prepared, box.parameters(position))[0].astype(position.dtype)

        extra = {"value": loss, "grad": gradient, "value_fn": loss_at}
        move, state = optimizer.update(gradient, state, position, **extra)
        trials = optax.tree.get_all_with_path(state, "num_linesearch_steps")
        return move, state, sum(count for _, count in trials)

    def steps(search: Search, point: Point) -> Iterator[Point]:
        state, prepared = optimizer.init(jnp.asarray(point.position)), function.prepared
        while True:
            loss = np.float64(point.loss)
            move, state, trials = step(prepared, state, point.position, loss, point.gradient)
            search.evaluations += int(trials)
            try:
                point = search.visit(point.position + np.asarray(move))
            except NotFinite:
                return
            yield point

    return steps


def _try_each_path(search: Search, point: Point) -> _LineEnd:
    """A line search in each path that may still gain, which also measures that path's span.

    The first step is the one that should gain the tolerance, so no unit or bound can hide a gain.
    """
    obstacle = None
    for part in search.box.parts:
        if search.is_flat(point, np.where(part, search.box.width, 0)):
            continue
        direction = -np.where(part, point.gradient * search.first_spans**2, 0)
        direction *= search.tolerance * search.scale(point) / -(point.gradient @ direction)
        found, blocked = _line_search(search, point, direction, steepening=1)
        if found is not None:
            moved = found.position - point.position
            bend = moved @ (found.gradient - point.gradient)
            # Over this span the loss's curvature changes it by about its own size.
            span = abs(moved) * (np.sqrt(search.scale(point) / bend) if bend > 0 else 1)
            spans = search.first_spans * (span / search.first_spans).max()
            search.spans = np.where(part, np.minimum(spans, search.box.width), search.spans)
            point = found
        if blocked:
            # The other paths can then go on without stepping into the obstacle each time.
            search.spans, obstacle = np.where(part, 0, search.spans), blocked
    return _LineEnd(point, obstacle)


def descend(search: Search, point: Point, stepper: Stepper, max_steps: int) -> Ending:
    """Follow `stepper`. Where it comes to rest, check that no path gains on its own.

    Raises `NotFinite` if the only gains left lie among invalid designs.
    """
    steps = stepper(search, point)
    for _ in range(max_steps):
        if not search.is_flat(point, search.spans) and (found := next(steps, None)):
            point = found
            continue
        rest = search.unbeaten(point)
        found, obstacle = _try_each_path(search, rest)
        point = search.unbeaten(found or rest)
        if not search.is_gain(rest.loss - point.loss, rest):
            if obstacle:
                raise obstacle
            if (better := find_plateau_exit(search, point)) is None:
                return "converged"
            point = search.restart_at(better)
        steps = stepper(search, point)
    point = search.unbeaten(point)
    is_optimal = search.is_flat(point, search.box.width) and not find_plateau_exit(search, point)
    return "converged" if is_optimal else "ran out of steps"

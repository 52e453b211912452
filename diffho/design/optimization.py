"""Maximising an objective over bounded parameters."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core import paths
from .._core.fields import MAX_TOLERANCE, POINT, Count, Setting
from .._core.parts import describe
from .._core.progress import progress_bar
from .._core.status import Fault, Status
from .._core.threads import serial_lapack
from ..study import Study, evaluate
from ..study.checks import explained, require_study
from .confirmation import confirm_run
from .constraints import AbstractConstraint, exposure_paths
from .descent import descend, following, lbfgs
from .ensembles import Objective, is_built_in, positions_seen
from .functions import Parameters, Problem, StudyFunction, bounds_of, in_order, leaves_at
from .optimum import Ending, OptimizationError, Optimum
from .search import Box, NotFinite, Point, Search, Vector

if TYPE_CHECKING:
    import optax

# A positive quantity with a lower bound of zero stays above this fraction of its start, or of 1.
SMALLEST_FRACTION = 1e-6
# A spread start that is no valid design is moved halfway to the first, at most this many times.
RETREATS = 50


def optimize(
    study: Study,
    free: Mapping[str, Any],
    *,
    objective: Objective | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    constraints: Sequence[AbstractConstraint] = (),
    starts: int | Sequence[Mapping[str, Any]] = 1,
    max_steps: int = 500,
    tolerance: float | None = None,
    progress: bool | None = None,
) -> Optimum:
    """Maximise `objective` over the paths in `free`, starting from `study`.

    Args:
        free: paths to (low, high), each a number, shaped like the leaf, or None for no bound.
        objective: any function from a study to a number. The default is the image's SNR² over
            the starting study's data SNR². That is the efficiency while only the reconstruction
            is free, and it cannot be raised by spoiling the data when the acquisition is.
        optimizer: any optax optimiser, in place of L-BFGS. It sees minus the objective, and
            each parameter scaled to run from 0 to 1 between its bounds.
        constraints: such as `FixedDose()`. They and the bounds hold at every evaluation.
        starts: how many runs to make, the first from `study` and the rest spread over the
            bounds; or a list of dicts of starting values. The best run is returned.
        max_steps: for each run.
        tolerance: a run has converged when moving any parameter across its range would, to first
            order, change the objective by less than this fraction: 1e-4, or 3e-3 in float32.
            It has also converged when a line search in each path gains less than a tenth of that.

    Dose and scatter are estimated again for the result, with photons that the search has not seen.
    If the gain over the start does not hold with them, the start is returned.

    An interrupted run returns its best design. A run steps back from a design whose objective is
    NaN. If it starts at one, or can only gain by going among them, it raises `OptimizationError`,
    which names the cause and holds the best valid design as `best`.
    """
    require_study(study)
    if not isinstance(free, Mapping):
        raise ValueError(
            "free must map each path to its bounds, such as {'roi.pixel_size': (0.1, 1)}."
        )
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(f"optimizer must be like optax.adam(0.01); got {optimizer!r}.")
    Count(0, 10**9, per_axis=False).convert(max_steps, "max_steps")
    default = 3e-3 if study.dtype == np.float32 else 1e-4
    tolerance = Setting(MAX_TOLERANCE).convert(
        default if tolerance is None else tolerance, "tolerance"
    )
    start = leaves_at(study, list(free))
    bounds = {path: _signed(study, path, ends) for path, ends in bounds_of(start, free).items()}
    box = Box(start, bounds)
    positions = _starting_positions(start, bounds, box, starts)
    _check_ends(study, start, bounds)
    problem = Problem(study, objective, tuple(constraints))
    function = StudyFunction.of(problem, start, bounds, is_independent=True)
    stepper = lbfgs if optimizer is None else following(optimizer, function, box)
    runs: list[Optimum] = []
    obstacles: list[NotFinite | None] = []
    for number, position in enumerate(positions, 1):
        title = "Optimising" if len(positions) == 1 else f"Start {number} of {len(positions)}"
        status: Ending
        invalid = None
        with progress_bar(title, None, progress) as update, serial_lapack(function.is_small):
            search = Search(function, box, tolerance, update)
            try:
                is_spread = number > 1 and not isinstance(starts, Sequence)
                point = _first_point(search, position, positions[0], RETREATS * is_spread)
                status = descend(search, point, stepper, max_steps)
            except KeyboardInterrupt:
                if search.best is None and not runs:
                    raise
                status = "interrupted"
            except NotFinite as error:
                status, invalid = "failed", error
        if (run := search.result(status)) is not None:
            runs.append(run)
            obstacles.append(invalid)
        if status == "interrupted":
            return _best(function, runs, status)
        if run is None:
            break
    else:
        # A run that invalid designs have stopped is an error only if no other did better.
        invalid = obstacles[int(np.argmax([run.value for run in runs]))]
    if invalid is not None:
        cause = _cause(function.problem, *invalid.args)
        raise OptimizationError(cause, _best(function, runs, "failed") if runs else None)
    best = _best(function, runs, None)
    for constraint in function.problem.constraints:
        if reason := constraint.out_of_reach(best.study, study):
            raise OptimizationError(reason, best)
    return best


def _first_point(search: Search, position: Vector, valid: Vector, retreats: int) -> Point:
    for _ in range(retreats):
        try:
            return search.visit(position)
        except NotFinite:
            position = (position + valid) / 2
    return search.visit(position)


def _best(function: StudyFunction, runs: list[Optimum], status: Ending | None) -> Optimum:
    problem, start = function.problem, function.start
    if problem.may_transport_photons():
        runs = [confirm_run(function, run) for run in runs]
    best = max(runs, key=lambda run: run.value)
    if problem.constraints:
        first = problem.design(start)
        start = start | {path: first.get(path) for path in exposure_paths(first)}
    return dataclasses.replace(
        best,
        status=status or best.status,
        evaluations=sum(run.evaluations for run in runs),
        runs=tuple(runs) if len(runs) > 1 else (),
        start={path: np.asarray(value) for path, value in start.items()},
        positions=positions_seen(problem.objective, best.study),
    )


def _signed(study: Study, path: str, bounds: np.ndarray) -> np.ndarray:
    """`bounds`, narrowed to the values that the field may hold."""
    sign = getattr(paths.rule_at(study, path), "sign", "any")
    if sign == "any":
        return bounds
    least = (
        SMALLEST_FRACTION * np.minimum(np.asarray(study.get(path)), 1) if sign == "positive" else 0
    )
    return np.stack([np.where(bounds[0] > 0, bounds[0], least), bounds[1]])


def _check_ends(study: Study, start: Parameters, bounds: Mapping[str, np.ndarray]) -> None:
    """Refuse a bound at which, with all else at its start, there is no valid study."""
    for path, (low, high) in bounds.items():
        first = np.asarray(start[path])
        # A point's coordinates are tried in turn, since it need not reach the corners of its box.
        moved = np.eye(first.size, dtype=bool) if first.shape in POINT else np.array([True])
        for end, chosen in itertools.product((low, high), moved):
            # The very end may be excluded, as a contrast of zero is.
            inside = (
                end + 1e-6 * np.clip(first - end, -abs(first), abs(first))
                if np.isfinite(end).all()
                else first
            )
            value = np.where(chosen, inside, first)
            try:
                study.replace(in_order(study, {path: np.clip(value, -1e30, 1e30)}))
            except ValueError as error:
                raise ValueError(
                    f"The bounds of {path} reach {describe(value)}, where there is no valid study. "
                    f"{error}"
                ) from None


def _starting_positions(
    start: Parameters, bounds: Mapping[str, np.ndarray], box: Box, starts: Any
) -> list[Vector]:
    listed = isinstance(starts, Sequence) and all(isinstance(one, Mapping) for one in starts)
    count = Count(1, 10_000, per_axis=False).convert(len(starts) if listed else starts, "starts")
    positions = []
    for given in starts if listed else [{}]:
        if unknown := given.keys() - start.keys():
            raise ValueError(f"starts names {', '.join(unknown)}, which is not free.")
        values = {
            p: np.broadcast_to(given.get(p, x), x.shape).astype(x.dtype) for p, x in start.items()
        }
        for path, value in values.items():
            with np.errstate(over="ignore"):
                low, high = bounds[path].astype(value.dtype)
            if not np.all((low <= value) & (value <= high)):
                raise ValueError(
                    f"{path} starts at {describe(value)}, outside its bounds "
                    f"({describe(np.asarray(low))}, {describe(np.asarray(high))}). "
                    "Widen them, or move the start with `replace` or --set."
                )
        positions.append(box.position(values))
    if listed or count == 1:
        return positions
    if not np.isfinite(box.width).all():
        raise ValueError("Several starts need finite bounds to be spread over.")
    from scipy.stats import qmc

    spread = qmc.LatinHypercube(len(box.low), rng=0).random(count - 1)
    return positions + [box.spread(fractions, positions[0]) for fractions in spread]


def _cause(problem: Problem, parameters: Parameters, status: Status) -> str:
    """Why the objective was not finite."""
    try:
        design = problem.design(parameters)
        if status.code != Fault.NONE:
            reason = explained(status)
        elif is_built_in(problem.objective):
            reason = "The study is sound, and its gradient is not finite there."
        elif not evaluate(design, progress=False).converged:
            # A user's own objective gives no status.
            reason = explained(Status.of({Fault.NOT_CONVERGED: False}))
        else:
            reason = (
                "The study itself is sound, so the cause is in the objective function: look for a "
                "root or a division in it, or for values that outgrow study.headroom."
            )
    except ValueError as error:
        reason = f"{error} Narrow the bounds."
    where = ", ".join(f"{path} = {describe(value)}" for path, value in parameters.items())
    return f"The objective or its gradient is NaN or infinite at {where}. {reason}"

"""An objective as a function of a few of a study's leaves: the tuned path."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import paths
from .._core.arrays import Real, Scalar, is_traced, on_host
from .._core.parts import Jittable
from .._core.programs import signature
from .._core.staging import Staged, stage, with_gradient
from .._core.status import Fault, Status
from .._core.threads import serial_lapack
from ..measurement.layout import Layout
from ..study import Study, efficiency
from ..study.checks import explained, require_study
from ..study.costs import duration
from ..study.evaluation import figure_of
from .constraints import AbstractConstraint, exposure_paths, exposures
from .ensembles import Ensemble, Objective, fitted_layout, is_built_in, value_of
from .search_sampling import attach_sampling

Parameters = dict[str, Array]

# Up to this many pixels in a plane, LAPACK's threads cost more than they save.
SERIAL_PIXELS = 1024
LEAST_RISE = 0.01


@final
class Problem(eqx.Module):
    """A starting study, the objective (None for the default), and the limits to be held."""

    study: Study
    objective: Objective | None
    constraints: tuple[AbstractConstraint, ...]
    # If positive, the exposure that is known to meet the constraint, in place of its own estimate.
    known_exposure: Real | None = None

    def design(self, parameters: Mapping[str, Any]) -> Study:
        """The study with these parameters, made to meet the constraints."""
        design = self.study.replace(in_order(self.study, parameters))
        for constraint in self.constraints:
            exposure = constraint.exposure(design)
            if self.known_exposure is not None:
                exposure = jnp.where(self.known_exposure > 0, self.known_exposure, exposure)
            design = design.replace(exposures(design, exposure))
        return design

    def may_transport_photons(self) -> bool:
        """An ensemble may add scatter, and a user's own objective may ask for a dose."""
        has_dose = any(constraint.transports_photons for constraint in self.constraints)
        is_plain = is_built_in(self.objective) and not isinstance(self.objective, Ensemble)
        is_possible = has_dose or not is_plain or self.study.measurement.transports_photons()
        return is_possible and self.study.measurement.counts_photons

    def value(self, parameters: Mapping[str, Any]) -> tuple[Scalar, Status]:
        design = self.design(parameters)
        if self.objective is None and not self.constraints and keeps_scan(parameters):
            return figure_of(design, "efficiency")
        if self.objective is None:
            (value, status), start = (
                figure_of(design, "snr_squared"),
                figure_of(self.study, "data_snr"),
            )
            return value / start[0] ** 2, status.with_another(start[1])
        free = {re.sub(r"(\[-?\d+\])+$", "", path) for path in parameters}
        free |= set(exposure_paths(design)) if self.constraints else set()
        value, status = value_of(self.objective, design, tuple(sorted(free)))
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(f"The objective must return one real number; got {jax.typeof(value)}.")
        return value, status


def in_order(study: Study, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """With each list that must rise sorted, and its values `LEAST_RISE` apart."""
    ordered = dict(parameters)
    for path, values in parameters.items():
        owner, _, name = path.rpartition(".")
        if (
            np.ndim(values) == 1
            and owner
            and name in getattr(study.get(owner), "rising_fields", ())
        ):
            # Pushed downwards, so that the highest stays within its bound.
            steps = LEAST_RISE * np.arange(len(values), dtype=values.dtype)
            lowered = jnp.sort(values) - steps
            is_later = np.tri(len(values), dtype=bool).T
            ordered[path] = jnp.maximum(jnp.where(is_later, lowered, np.inf).min(1), 0) + steps
    return ordered


def keeps_scan(free: Iterable[str]) -> bool:
    """Whether these paths leave the data, and so the data's SNR, as they are."""
    return all(path.startswith(("reconstruction.", "roi.", "observer.")) for path in free)


def leaves_at(study: Study, names: Iterable[str]) -> Parameters:
    """The continuous values at these paths."""
    values = {}
    for path in names:
        value = study.get(path)
        if value is None and paths.is_continuous(study, path):
            raise ValueError(f"{path} is not set. Give it a start with `replace` or --set.")
        if not eqx.is_inexact_array(value):
            kind = "a whole number" if type(value) is int else "not a number or an array"
            raise ValueError(
                f"{path} is {kind}, so it has no gradient. Compare its values with `sweep`."
            )
        if any(path.startswith(f"{other}[") for other in names):
            raise ValueError(f"{path} is part of another free path; name only one of them.")
        values[path] = value
    if not values:
        raise ValueError("Name at least one path, such as 'reconstruction.filter.cutoff'.")
    return values


def bounds_of(start: Parameters, free: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each path's (low, high), stacked and shaped like its leaf. None is no bound."""
    bounds = {}
    for path, value in start.items():
        try:
            low, high = free[path]
            ends = (-np.inf if low is None else low, np.inf if high is None else high)
            bounds[path] = np.stack([np.broadcast_to(end, value.shape) for end in ends]).astype(
                float
            )
        except (TypeError, ValueError):
            raise ValueError(
                f"{path} needs bounds (low, high), each a number or of shape {value.shape}; "
                f"got {free[path]!r}."
            ) from None
        if not np.all(bounds[path][0] <= bounds[path][1]):
            raise ValueError(f"The bounds of {path} must have low ≤ high; got {free[path]!r}.")
    return bounds


@final
class StudyFunction(Jittable):
    """Maps {path: value} to the objective. Work that those paths do not affect is already done."""

    problem: Problem
    prepared: list[Array]
    start: Parameters
    staged: Staged = eqx.field(static=True)
    is_small: bool = eqx.field(static=True)
    # The sizes that `staged` was traced for.
    layout: Layout = eqx.field(static=True)

    @staticmethod
    def of(
        problem: Problem,
        start: Parameters,
        bounds: Mapping[str, np.ndarray],
        *,
        is_independent: bool = False,
    ) -> "StudyFunction":
        """With `is_independent`, its photons are not those that a study's own figures use."""
        if len(problem.constraints) > 1:
            raise ValueError(
                "Give one constraint. Each sets the exposure, so two cannot both hold. For a dose "
                "and a tube's limit, use FixedDose(…, max_mas=…)."
            )
        for constraint in problem.constraints:
            constraint.check(problem.study, list(start))
        constraints = tuple(constraint.held_at(problem.study) for constraint in problem.constraints)
        ranges = {path: bounds.get(path, np.array([-np.inf, np.inf])) for path in start}
        study, objective = problem.study, problem.objective
        layout = fitted_layout(objective, study, ranges)
        sized = Problem(study.with_layout(layout), objective, constraints)
        if problem.may_transport_photons():
            sampled = attach_sampling(
                sized.study, start, study, is_independent=is_independent, resolves_views=True
            )
            sized = Problem(sampled, objective, constraints, np.zeros((), study.dtype))
        # The designs that a search hands back keep its sampling, and so its values.
        kept = study.with_layout(study.layout._replace(subsamples=layout.subsamples))
        is_single = is_built_in(objective) and not isinstance(objective, Ensemble)
        staged, prepared = stage(
            Problem.value,
            sized,
            start,
            duration=duration(sized.study, runs_once=is_single and not problem.constraints),
            next_program=lambda staged: (staged.program(with_gradient), start),
        )
        is_small = math.prod(study.grid_shape[-2:]) <= SERIAL_PIXELS
        problem = Problem(kept, objective, constraints)
        return StudyFunction(problem, prepared, start, staged, is_small, layout)

    def confirm_value(self, parameters: Mapping[str, Any], design: Study) -> float:
        """The objective of `design`, which concrete `parameters` give, with its own photons."""
        problem = self.problem
        if design.layout.scatter != self.layout.scatter:
            return float(problem.value(parameters)[0])
        # The compiled search serves again, with other arrays.
        sized = problem.study.with_layout(self.layout)
        study = attach_sampling(
            sized, self.start, design, is_independent=False, resolves_views=False
        )
        exposure = np.asarray(design.measurement.exposure())
        fixed = Problem(study, problem.objective, problem.constraints, exposure)
        prepared = self.staged.prepare(signature(fixed)[0])
        return float(self.staged.program(with_gradient)(prepared, parameters)[0][0])

    def _converted(self, parameters: Mapping[str, Any]) -> Parameters:
        if not isinstance(parameters, Mapping) or parameters.keys() != self.start.keys():
            raise ValueError(
                f"Expected a dict with the keys {list(self.start)}; got {parameters!r}."
            )
        # A compiled call takes NumPy values faster than they could be put on the device first.
        convert: Callable[..., Array] = jnp.asarray if is_traced(parameters) else np.asarray  # type: ignore[assignment]
        converted = {path: convert(parameters[path], x.dtype) for path, x in self.start.items()}
        for path, value in converted.items():
            if value.shape != self.start[path].shape:
                raise ValueError(
                    f"{path} must have shape {self.start[path].shape}; got {value.shape}."
                )
        return converted

    def __call__(self, parameters: Mapping[str, Any]) -> Scalar:
        parameters = self._converted(parameters)
        with serial_lapack(self.is_small):
            value, status = self.staged.differentiable(self.prepared, parameters)
            known = on_host((value, status))
        if known is None or not np.isnan(known[0]) or known[1].code == Fault.NOT_CONVERGED:
            return value
        # Building the design raises if its values are invalid, and gives it a layout of its own.
        design = self.problem.design(parameters)
        if known[1].code not in (Fault.NONE, Fault.OUTGREW_LAYOUT):
            raise ValueError(explained(known[1]))
        if self.problem.objective is None:
            return self.problem.value(parameters)[0]
        return self.problem.objective(design)

    def evaluated(self, parameters: Mapping[str, Any]) -> tuple[Scalar, Status, Parameters]:
        """The value, its status and its gradient, for parameters of the right shapes and dtype."""
        (value, status), gradient = self.staged.program(with_gradient)(self.prepared, parameters)
        return value if is_traced(value) else value.block_until_ready(), status, gradient

    def value_and_grad(self, parameters: Mapping[str, Any]) -> tuple[Scalar, Parameters]:
        """Both in one compiled call, without the overhead of an unjitted `jax.value_and_grad`."""
        with serial_lapack(self.is_small):
            value, _, gradient = self.evaluated(self._converted(parameters))
        return value, gradient


def function_of(
    study: Study,
    free: Sequence[str] | Mapping[str, Any],
    *,
    objective: Objective | None = efficiency,
    constraints: Sequence[AbstractConstraint] = (),
) -> StudyFunction:
    """`objective` as a function of a dict of the leaves at the paths in `free`.

    It can be jitted, vmapped and differentiated to any order. If `free` maps paths to
    (low, high), it holds within those bounds; otherwise within the study's headroom.
    `objective=None` gives the default objective of `optimize`.
    """
    require_study(study)
    start = leaves_at(study, [free] if isinstance(free, str) else list(free))
    bounds = bounds_of(start, free) if isinstance(free, Mapping) else {}
    return StudyFunction.of(Problem(study, objective, tuple(constraints)), start, bounds)

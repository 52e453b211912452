"""Checking a search's result with photons that it has not seen."""

import dataclasses

import numpy as np

from .functions import StudyFunction
from .optimum import Optimum

# A gain that changes by more than this factor with other photons is not resolved from their noise.
MAX_GAIN_RATIO = 4.0
# A gain above this fraction of the value is not noise, which spares evaluating the start again.
MAX_NOISE_GAIN = 0.25


def confirm_run(function: StudyFunction, run: Optimum) -> Optimum:
    """`run` with the value that its own study gives, or its start if its gain does not hold."""
    # Unlike `run.parameters`, the trials have not been rescaled by a constraint.
    first, best = (
        {path: trials[index] for path, trials in run.trials.items()}
        for index in (0, np.flatnonzero(run.values == run.value)[-1])
    )
    problem, value = function.problem, function.confirm_value(best, run.study)
    claimed_gain = run.value - run.values[0]
    if 0 < claimed_gain < MAX_NOISE_GAIN * abs(run.value) and run.converged:
        start = problem.design(first)
        start_value = function.confirm_value(first, start)
        if not 1 / MAX_GAIN_RATIO < (value - start_value) / claimed_gain < MAX_GAIN_RATIO:
            parameters = {path: np.asarray(start.get(path)) for path in run.parameters}
            is_limited = any(constraint.holds_back(start) for constraint in problem.constraints)
            return dataclasses.replace(
                run,
                study=start,
                parameters={path: x if x.ndim else float(x) for path, x in parameters.items()},
                value=start_value,
                status="stopped on a bound" if is_limited else "converged",
                at_bounds=(),
                tube_limited=is_limited,
            )
    return dataclasses.replace(run, value=value)

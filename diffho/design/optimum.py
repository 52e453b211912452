"""What an optimisation returns."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Literal

import numpy as np
from jaxtyping import Float

from .._core import paths
from .._core.parts import describe
from ..study import Study
from ..study.readings import Readings

if TYPE_CHECKING:
    import xarray as xr

Ending = Literal["converged", "stopped on a bound", "ran out of steps", "interrupted", "failed"]


@dataclasses.dataclass(frozen=True, repr=False)
class Optimum:
    """The best design that a run found.

    Attributes:
        study: the best design, ready to evaluate or save.
        parameters: the value at each free path, in that field's unit.
        value: the objective there.
        status: how the run ended.
        at_bounds: the paths that a bound holds back.
        evaluations: every value and gradient that was computed, line searches included.
        values: the objective at each point that the run recorded.
        trials: each free path's value at those points.
        runs: with several starts, the result of each.
        start: the given study's value at each free path, and the exposure with which it meets any
            constraint. `study.replace(start)` is the design to compare with. Format 1 has none.
        positions: where the search put the signal, in mm. Format 1 has none.
        tube_limited: whether `max_mas` held it back, so that a stronger tube would do better.
        phantom: the one whose CTDIvol is in `readings`.
    """

    study: Study
    parameters: dict[str, float | np.ndarray]
    value: float
    status: Ending
    at_bounds: tuple[str, ...]
    evaluations: int
    values: np.ndarray
    trials: dict[str, np.ndarray]
    runs: tuple["Optimum", ...] = ()
    start: dict[str, np.ndarray] | None = None
    positions: Float[np.ndarray, "position axis"] | None = None
    tube_limited: bool = False
    phantom: str = "body"

    @property
    def converged(self) -> bool:
        """Whether no move within the bounds improves the design, to the tolerance."""
        return self.status in ("converged", "stopped on a bound")

    @functools.cached_property
    def readings(self) -> Readings:
        return Readings(self.study, self.phantom)

    @property
    def history(self) -> "xr.Dataset":
        """`value` and each parameter at every point that the run recorded, along `step`."""
        import xarray as xr

        variables = {"value": xr.Variable("step", self.values)}
        for path, trials in self.trials.items():
            dims = ("step", *(f"{path}_{axis}" for axis in range(trials.ndim - 1)))
            variables[path] = xr.Variable(dims, trials, {"units": paths.unit_at(self.study, path)})
        return xr.Dataset(variables, {"step": np.arange(len(self.values))})

    def __repr__(self) -> str:
        lines = [
            f"Optimum: value {self.value:.6g}, {self.status} after {self.evaluations} evaluations"
        ]
        for path, value in self.parameters.items():
            note = " (on a bound)" if path in self.at_bounds else ""
            shown = f"{describe(np.asarray(value))} {paths.unit_at(self.study, path)}".rstrip()
            lines.append(f"    {path} = {shown}{note}")
        if self.readings.values:
            lines.append(f"    {self.readings}")
        if self.tube_limited:
            lines.append("    The tube's limit on mAs held it back.")
        return "\n".join(lines)


class OptimizationError(ValueError):
    """A run met a value that it could not use. `best` is the best design before that."""

    def __init__(self, message: str, best: Optimum | None = None) -> None:
        super().__init__(message)
        self.best = best

"""How much a result depends on each parameter."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np

from .._core import paths
from ..study import Study, efficiency
from ..study.checks import require_study
from .ensembles import Objective
from .functions import function_of

if TYPE_CHECKING:
    import pandas as pd

# Longer arrays get one row between them.
LONGEST_LISTED = 3


def sensitivity(
    study: Study, free: Sequence[str] | None = None, *, objective: Objective = efficiency
) -> "pd.DataFrame":
    """A table of the objective's derivatives in the paths of `free`, or in every leaf.

    `elasticity` is the relative change in the objective per relative change in the value, and
    orders the rows. An array of more than three values has one row: their mean, the norm of
    their gradient, and the elasticity of scaling them all.
    """
    import pandas as pd

    require_study(study)
    if free is None:
        free = [path for path, leaf in paths.walk(study) if eqx.is_inexact_array(leaf)]
    names = [free] if isinstance(free, str) else free
    function = function_of(study, names, objective=objective)
    result, gradients = jax.device_get(function.value_and_grad(function.start))
    if not np.isfinite(result):
        function(function.start)
        raise ValueError("The objective is not finite for this study; `evaluate` says more.")
    rows = {}
    for path, leaf in function.start.items():
        value, gradient, unit = np.asarray(leaf), gradients[path], paths.unit_at(study, path)
        if value.ndim == 1 and value.size <= LONGEST_LISTED:
            for i, (x, slope) in enumerate(zip(value, gradient, strict=True)):
                rows[f"{path}[{i}]"] = (x, unit, slope, x * slope / result)
        else:
            slope = np.linalg.norm(gradient) if value.ndim else gradient[()]
            rows[path] = (value.mean(), unit, slope, np.vdot(value, gradient) / result)
    columns = ["value", "unit", "derivative", "elasticity"]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("path")
    return table.sort_values("elasticity", key=abs, ascending=False)

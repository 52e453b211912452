"""The least dose that does a task well enough."""

import math
import statistics

import numpy as np

from .._core.fields import Setting
from .._core.status import Fault
from ..study import Study, snr
from ..study.checks import require_study
from ..study.data import FEWEST_PHOTONS
from ..study.evaluation import figure_of
from .constraints import exposure_paths, exposures, require_mas, require_photons
from .ensembles import Objective
from .functions import function_of

NEWTON_STEPS = 80
# No step changes the photons by more than e to this power.
LONGEST_STEP = 10.0


def least_dose(
    study: Study, auc: float, *, objective: Objective = snr, max_mas: float | None = None
) -> Study:
    """`study` with the fewest photons or mAs that reach `auc`.

    Its `ctdi`, `glandular_dose` or `dose` is the answer. `objective` gives the SNR that must be
    reached, such as `worst_over(snr, ...)`. To need more than `max_mas` is an error.
    """
    require_study(study)
    require_photons(study, "least_dose")
    if not 0.5 < auc < 1:
        raise ValueError(f"The target auc cannot be met: it must lie between 0.5 and 1; got {auc}.")
    if max_mas is not None:
        require_mas(study, "max_mas")
        max_mas = Setting().convert(max_mas, "max_mas")
    target = math.sqrt(2) * statistics.NormalDist().inv_cdf(auc)
    function = function_of(study, exposure_paths(study), objective=objective)
    photons = float(study.measurement.exposure())
    tolerance = 1e-4 if study.dtype.itemsize == 4 else 1e-8
    # The most photons that were starved, and the fewest that were not, with their SNR.
    starved, fed, fed_snr = 0.0, math.inf, math.inf
    # log SNR is a line in log photons without electronic noise, and close to one with it.
    for _ in range(NEWTON_STEPS):
        point = {path: np.asarray(x, study.dtype) for path, x in exposures(study, photons).items()}
        value, status, gradient = function.evaluated(point)
        if status.code == Fault.STARVED or (np.isnan(value) and _is_starved(study, photons)):
            starved = photons
            photons = math.sqrt(starved * fed) if fed < math.inf else 100 * photons
        else:
            slope = sum(float(x * gradient[path]) for path, x in point.items()) / float(value)
            if not slope > 0:
                function(point)
                break
            shortfall = math.log(target / float(value))
            if abs(shortfall) < tolerance:
                if max_mas is not None and photons > max_mas:
                    raise ValueError(
                        f"The tube cannot reach an auc of {auc}: it takes {photons:.3g} mAs, and "
                        f"max_mas is {max_mas:.3g}."
                    )
                return study.replace(point)
            if shortfall < 0:
                fed, fed_snr = photons, float(value)
            photons *= math.exp(max(-LONGEST_STEP, min(shortfall / slope, LONGEST_STEP)))
            photons = photons if photons > starved else math.sqrt(starved * fed)
        if fed < 1.001 * starved:
            raise ValueError(
                f"An auc of {auc} needs a starved scan, with fewer than {FEWEST_PHOTONS} photons a "
                "bin, where the noise of log data is not Gaussian. The least that can be judged is "
                f"measurement.{study.measurement.exposure_field} = {1.01 * fed:.3g}, "
                "which already gives an SNR of "
                f"{fed_snr:.3g} for the {target:.3g} that is needed."
            )
    raise ValueError(
        f"An auc of {auc} cannot be met: the SNR does not rise to it with more photons."
    )


def _is_starved(study: Study, photons: float) -> bool:
    """For a user's own objective, which gives no status."""
    return bool(figure_of(study.replace(exposures(study, photons)), "snr")[1].code == Fault.STARVED)

"""What a scanner's console would show for a study: its mAs, its dose and its noise."""

import contextlib
import functools

from ..measurement.dose import glandular_shapes
from .dose import air_kerma, ctdi, dose, glandular_dose
from .hounsfield import pixel_noise
from .study import Study

_FORMS = {
    "mas": "{:.4g} mAs",
    "ctdi_mgy": "CTDIvol {:.3g} mGy ({phantom})",
    "glandular_dose_mgy": "glandular dose {:.3g} mGy",
    "pixel_noise_hu": "noise {:.3g} HU",
}


def dose_figures(study: Study, phantom: str = "body") -> dict[str, tuple[float, float | None]]:
    """The exposure and each measure of dose that the study has, with any standard error."""
    field = study.measurement.exposure_field
    estimates = {"energy_mj": dose(study, with_error=True)}
    if glandular_shapes(study.task.background):
        estimates["glandular_dose_mgy"] = glandular_dose(study, with_error=True)
    if field == "mas":
        estimates["ctdi_mgy"] = ctdi(study, phantom, with_error=True)
    exact = {field: study.measurement.exposure(), "air_kerma_mgy": air_kerma(study)}
    return {name: (float(x), None) for name, x in exact.items()} | {
        name: (float(x.value), float(x.error)) for name, x in estimates.items()
    }


class Readings:
    """They take a second or more, so they are only worked out when they are read."""

    def __init__(self, study: Study, phantom: str = "body") -> None:
        self._study, self._phantom = study, phantom

    @functools.cached_property
    def values(self) -> dict[str, float]:
        """There are none without `mas`, and none that the study does not have."""
        study, found = self._study, {}
        if study.measurement.exposure_field != "mas":
            return {}
        is_breast = glandular_shapes(study.task.background)
        in_phantom = functools.partial(ctdi, phantom=self._phantom)
        usual = {"glandular_dose_mgy": glandular_dose} if is_breast else {"ctdi_mgy": in_phantom}
        for name, function in (usual | {"pixel_noise_hu": pixel_noise}).items():
            with contextlib.suppress(ValueError):
                found[name] = float(function(study))
        return {"mas": float(study.measurement.exposure())} | found

    def __str__(self) -> str:
        items = self.values.items()
        return ", ".join(_FORMS[name].format(x, phantom=self._phantom) for name, x in items)

"""The variance of a study's data, whose inverse weights a penalised least-squares fit."""

from jaxtyping import Array, Float

from .._core.arrays import one_or_nan
from .._core.programs import compiled
from .._core.status import Fault, Status
from ..geometry import Patch
from ..measurement.layout import ALL_VIEWS
from .checks import checked
from .data import as_reconstructed, scan_of
from .study import Study


@compiled
def _data_variance(study: Study) -> tuple[Array, Status]:
    # A helical study reads only some of its views, and this is for all of them.
    study = study.astype(study.dtype).with_layout(study.layout._replace(views=ALL_VIEWS))
    scan, status = scan_of(study)
    scan, _ = as_reconstructed(study, scan)
    variance = scan.background_variance(Patch.whole(scan.views))
    variance = variance.reshape(*scan.measurement.channel_shape, *study.geometry.data_shape)
    status = status.with_another(Status.of({Fault.BAD_VARIANCE: variance.min() > 0}))
    return variance * one_or_nan(status.is_usable, variance), status


def data_variance(study: Study) -> Float[Array, "view *row bin"]:
    """Each ray's own variance for the background alone. A study's `PWLS` weights by its inverse."""
    return checked(_data_variance, study)

"""A study's image in Hounsfield units."""

import jax.numpy as jnp

from .._core import paths
from .._core.arrays import Scalar, one_or_nan
from .._core.programs import compiled
from .._core.status import Status
from ..geometry import AbstractGeometry, Envelope, Footprint, Orbit
from ..measurement import AbstractMeasurement
from ..measurement.composition import filled_with_water
from ..measurement.monoenergetic import AbstractMonoenergetic
from ..phantoms import AbstractPhantom
from .checks import checked, require_one_image
from .images import _image, _scan_and_operator
from .spectra import _noise_power
from .study import Study

# The bins that the water phantom's shadow leaves free at each end of the detector.
MARGIN_BIN_COUNT = 1.0
# A bounding circle is cut to this fraction of its distance from the source, to cast a shadow.
MAX_RADIUS_FRACTION = 0.9


def _widen_detector(geometry: AbstractGeometry, phantom: AbstractPhantom) -> AbstractGeometry:
    """`geometry`, with its bins widened until the detector does not truncate `phantom`."""
    views, envelopes = geometry.views(), []
    for shape in phantom.shapes():
        (x, y), radius = shape.compute_bounding_circle()
        if not geometry.is_parallel:
            distance = jnp.hypot(views.source[:, 0] - x, views.source[:, 1] - y).min()
            radius = jnp.minimum(radius, MAX_RADIUS_FRACTION * distance)
        envelopes.append(Envelope(jnp.stack([x, y]), radius, 0.0))
    shadow, offset = Footprint.of(views, envelopes), jnp.asarray(geometry.half_fan_offset())
    ends = jnp.stack([shadow.low[1], shadow.high[1]]) - (geometry.num_bins - 1) / 2 + offset
    # Opposite views supply a half fan's short side.
    half_width = geometry.num_bins / 2 + abs(offset.max() + offset.min()) / 2
    factor = abs(ends).max() / jnp.maximum(half_width - MARGIN_BIN_COUNT, 0.5)
    factor = jnp.where(factor > 1, factor, 1)
    if isinstance(geometry, Orbit):
        # As on a gantry, the offset stays the same in bins.
        shifts = (factor - 1) * offset[..., None] * geometry.bin_steps
        changes = {
            "bin_steps": factor * geometry.bin_steps,
            "detector_centers": geometry.detector_centers + shifts,
        }
    else:
        changes = {"bin_size": factor * geometry.pitches()[0]}
    return paths.replace(geometry, changes, validate=False)


def _get_calibration_measurement(study: Study) -> AbstractMeasurement:
    """A model with no energy reads an imported image at the image's own reference energy."""
    measurement = study.measurement
    if isinstance(measurement, AbstractMonoenergetic) and measurement.energy is None:
        energies = (shape.get_reference_energy() for shape in study.task.background.shapes())
        energy = next((energy for energy in energies if energy is not None), None)
        measurement = paths.replace(measurement, {"energy": energy}, validate=False)
    return measurement.for_water()


@compiled
def water_reading(study: Study) -> Scalar:
    """The ROI's mean, in 1/mm, if the whole body were water and lay within the field of view.

    Truncation adds an offset to an image, and does not change the gain that HU are scaled by.
    """
    study = study.astype(study.dtype)
    water = filled_with_water(study.task.background)
    changes = {
        "geometry": _widen_detector(study.geometry, water),
        "measurement": _get_calibration_measurement(study),
        "task.background": water,
        "task.alternative": None,
    }
    scan, operator, _ = _scan_and_operator(paths.replace(study, changes, validate=False))
    return _image(operator, scan.mean(operator.patch.whole_rows())).mean()


def shown_units(study: Study) -> tuple[float, float, str]:
    """A factor and an offset for the image's values, and the unit that they give.

    That is HU where a scanner would show them: for one image of attenuation, made with `mas`.
    """
    if (output := study.reconstruction.output) is not None:
        return 1.0, 0.0, output.unit
    if study.measurement.exposure_field != "mas" or study.measurement.channel_shape:
        return 1.0, 0.0, "1/mm"
    plain = paths.replace(study, {"task.clutter": None}, validate=False)
    return 1000 / float(water_reading(plain)), -1000.0, "HU"


@compiled
def _pixel_noise(study: Study) -> tuple[Scalar, Status]:
    study = paths.replace(study, {"task.clutter": None}, validate=False)
    power, status = _noise_power(study)
    noise = 1000 * jnp.sqrt(power.mean()) / water_reading(study)
    return noise * one_or_nan(status.is_usable, noise), status


def pixel_noise(study: Study) -> Scalar:
    """The rms standard deviation of the ROI's pixels, in HU.

    Any clutter is left out. As on a scanner, 1,000 HU is what the ROI would read if the whole
    body were water, and the detector wide enough for it.
    """
    require_one_image(study, "pixel_noise")
    if (output := study.reconstruction.output) is not None and output.unit != "HU":
        raise ValueError(
            f"pixel_noise is in HU, and this image is in {output.unit}. Its variances are on the "
            "diagonal of ROICovariance(study).matrix()."
        )
    return checked(_pixel_noise, study)

"""What a study gives its observer: the mean image difference and its covariance."""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import Scalar, one_or_nan
from .._core.devices import AXIS, SPLIT, WHOLE, on_each
from .._core.memory import require_memory
from .._core.parts import Jittable
from .._core.programs import compiled
from .._core.status import Fault, Status
from ..measurement import Scan
from ..observers.statistics import Image, ImageStatistics
from ..reconstruction.base import require_solved
from ..reconstruction.channels import operator_for
from ..reconstruction.covariance import ImageCovariance, ViewGroup
from .checks import checked
from .costs import working_memory
from .data import (
    MOST_FROM_STARVED,
    as_reconstructed,
    data_snr_squared,
    fewest_photons,
    scan_of,
    starved,
)
from .study import Study


class Reconstructed(NamedTuple):
    """The mean image difference, its covariance, the data's SNR², and what is wrong with them."""

    difference: Image
    covariance: ImageCovariance
    offsets: tuple[Float[Array, " _"], ...]
    data_snr_squared: Scalar
    status: Status

    def statistics(self) -> ImageStatistics:
        return ImageStatistics(self.difference, self.covariance, self.offsets)

    def status_for(self, template: Image, snr_squared: Scalar | float = 0.0) -> Status:
        """`status`, and whether starved rays make the noise that `template` meets."""
        status = self.status
        if self.covariance.accuracy():
            is_solved = ~jnp.isnan(template.sum() + snr_squared)
            status = status.with_another(Status.of({Fault.UNSOLVED: is_solved}))
        if (is_starved := self.covariance.groups.starved) is None:
            return status
        covariance, template = jax.lax.stop_gradient((self.covariance, template))

        def is_mostly_fed() -> Array:
            part, whole = covariance.starved_variance(template)
            return ~(part > MOST_FROM_STARVED * whole)

        # Most scans have no starved ray, and are spared a pass over their data.
        is_fed = jax.lax.cond(jnp.any(is_starved), is_mostly_fed, lambda: jnp.array(True))
        return status.with_another(Status.of({Fault.STARVED: is_fed}))


def _group_of(
    study: Study, scan: Scan, counted: Float[Array, "view 1 1"] | float = 1.0
) -> tuple[ViewGroup, tuple[Image, Scalar], Status]:
    """The views of `scan`, and their parts of the image difference and of the mean variance.

    Views with `counted` zero are only there to fill a device.
    """
    operator = operator_for(study.reconstruction, scan, study.grid)
    noise = scan.noise(operator.patch)
    weighted = noise.weighted(operator.weights() * counted)
    difference = operator.image_of(scan.contrast.difference * counted, scan.contrast.patch)
    variance = operator.mean_variance(weighted.rays)
    # An iterative operator's NaN means that it did not converge, which its own status says.
    is_finite = jnp.isfinite(variance) | (operator.accuracy() > 0)
    fewest = fewest_photons(noise.rays) if scan.measurement.counts_photons else np.inf
    found = Status.of({Fault.BAD_VARIANCE: is_finite}, fewest)
    group = ViewGroup(operator, weighted, starved(scan, noise.rays))
    return (
        group,
        (difference, variance),
        operator.status_of(difference, variance).with_another(found),
    )


def reconstructed(study: Study, mesh: Mesh | None = None, in_data: bool = True) -> Reconstructed:
    """Without `in_data`, the data's SNR² leaves out the clutter, which spares a solve."""
    study = study.astype(study.dtype)
    grid, views = study.grid, study.layout.views_read(study.geometry)
    field = study.reconstruction.field_shape(study.layout)
    require_memory(
        working_memory(study) / (1 if mesh is None else mesh.size),
        f"A {'field' if field else 'roi'} of shape {field or grid.shape} with data of shape "
        f"{study.geometry.data_shape}",
        "Give reconstruction.field larger pixels, or use float32."
        if field
        else "Lower roi.size or roi.shape, use float32, or pass more devices.",
    )
    measured, status = scan_of(study)
    scan, decomposition = as_reconstructed(study, measured)

    def on_device(study: Study, scan: Scan) -> tuple[ViewGroup, tuple[Image, Scalar], Status]:
        assert mesh is not None
        each = -(-views // mesh.size)
        index = jax.lax.axis_index(AXIS) * each + jnp.arange(each)
        counted = (index < views).astype(study.dtype)[:, None, None]
        group, sums, status = _group_of(study, scan[jnp.minimum(index, views - 1)], counted)
        stacked = jax.tree.map(lambda x: jnp.asarray(x)[None], group)
        return stacked, jax.lax.psum(sums, AXIS), jax.lax.all_gather(status, AXIS).worst()

    if mesh is None:
        groups, (difference, variance), found = _group_of(study, scan)
    else:
        built = on_each(on_device, mesh, WHOLE, (SPLIT, WHOLE, WHOLE))(study, scan)
        groups, (difference, variance), found = built
    offsets = tuple(axis - study.task.position[i] for i, axis in enumerate(grid.axes()))
    covariance = ImageCovariance(groups, variance, study.image_shape, views, mesh)
    squared, data_status = data_snr_squared(measured, with_clutter=in_data)
    status = status.with_another(found).with_another(data_status).with_another(decomposition)
    return Reconstructed(difference, covariance, offsets, squared, status)


@compiled
def covariance_of(study: Study) -> tuple[ImageCovariance, Status]:
    """With no observer to ask, the signal's own image says which rays matter."""
    found = reconstructed(study, in_data=False)
    return found.covariance, found.status_for(found.difference)


@final
class ROICovariance(Jittable):
    """The covariance of a study's pixels, in 1/mm², with its white floor.

    Call it on an image to apply it without forming it.
    """

    _operator: ImageCovariance
    _status: Status

    def __init__(self, study: Study) -> None:
        self._operator, self._status = checked(lambda s: ((x := covariance_of(s)), x[1]), study)

    def __call__(self, image: ArrayLike) -> Image:
        if jnp.shape(image) != self._operator.shape:
            raise ValueError(
                f"The image must have the ROI's shape {self._operator.shape}; "
                f"got {jnp.shape(image)}."
            )
        return self._times(jnp.asarray(image))

    def matrix(self) -> Float[Array, "pixel pixel"]:
        """The matrix itself, over the pixels in array order."""
        return self._times(None)

    def _times(self, image: Image | None) -> Array:
        result = _applied(self._operator, self._status, image)
        return require_solved(result) if self._operator.accuracy() else result


@compiled
def _applied(covariance: ImageCovariance, status: Status, image: Image | None) -> Array:
    """To `image`, or to every pixel if it is None."""
    dtype = covariance.pixel_variance.dtype
    result = covariance.matrix() if image is None else covariance(image.astype(dtype))
    return result * one_or_nan(status.is_usable, result)

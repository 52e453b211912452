"""A study's mean images, and noisy data and images drawn from it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.arrays import HIGHEST, is_traced, on_host, one_or_nan, per_axis
from .._core.batching import batch_size, map_batches
from .._core.fields import Count
from .._core.memory import require_memory
from .._core.parts import is_valid
from .._core.programs import compiled
from .._core.status import Fault, Status
from ..geometry import Grid, Patch
from ..geometry.patches import PatchData
from ..geometry.sizes import DENSE_PROBED
from ..measurement import Scan
from ..measurement.clutter import field_on, require_key
from ..measurement.layout import ALL_VIEWS
from ..measurement.projected_clutter import placed_lattice
from ..observers.located import LocatedImages, located, middle
from ..observers.statistics import Image
from ..phantoms import Sum, Voxels
from ..reconstruction import AbstractOperator
from ..reconstruction.channels import operator_for
from .checks import checked, require_study
from .data import as_reconstructed, scan_of
from .statistics import covariance_of
from .study import Study

Stack = Float[Array, "count *shape"]


def _scan_and_operator(study: Study) -> tuple[Scan, AbstractOperator, Status]:
    study = study.astype(study.dtype)
    scan, status = scan_of(study)
    scan, _ = as_reconstructed(study, scan)
    operator = operator_for(study.reconstruction, scan, study.grid)
    return scan, operator, status.with_another(operator.status)


def _means(scan: Scan, rows: Patch) -> Float[Array, "2 view row bin"]:
    """With the signal, and with the alternative or nothing."""
    absent = scan.mean(rows)
    return jnp.stack([absent + scan.difference(rows), absent])


def _image(operator: AbstractOperator, rows: PatchData) -> Image:
    return operator(operator.weights() * operator.patch.from_whole_rows(rows))


def _offset(study: Study) -> float:
    return 0.0 if study.reconstruction.output is None else study.reconstruction.output.offset


@compiled
def _mean_image(study: Study, which: Int[np.ndarray, ""] | None) -> tuple[Image, Status]:
    scan, operator, status = _scan_and_operator(study)
    if which is None:
        image = operator.image_of(scan.contrast.difference, scan.contrast.patch)
    else:
        image = _image(operator, _means(scan, operator.patch.whole_rows())[which]) + _offset(study)
    status = status.with_another(operator.status_of(image))
    return image * one_or_nan(status.is_usable, image), status


def mean_image(study: Study, *, present: bool = True) -> Image:
    """The noise-free pixels with the signal, or else with the alternative or nothing.

    They are in 1/mm, or in the unit of the reconstruction's output.
    """
    return checked(lambda study: _mean_image(study, np.asarray(not present, np.int32)), study)


def difference_image(study: Study) -> Image:
    """The difference of the two classes' mean images, in 1/mm."""
    return checked(lambda study: _mean_image(study, None), study)


def _draw(
    sample: Callable[[PRNGKeyArray], Array], key: PRNGKeyArray, count: int, elements: int
) -> Array:
    """Two stacks of samples. A key per sample keeps each the same whatever the count."""

    def pair(index: Array) -> Array:
        return jax.vmap(sample)(jax.random.split(jax.random.fold_in(key, index)))

    size = batch_size(count, 2 * elements)
    return map_batches(jax.vmap(pair), jnp.arange(count), size).swapaxes(0, 1)


@compiled
def _samples(
    study: Study, key: PRNGKeyArray, count: int, route: str
) -> tuple[tuple[Stack, Stack], Status]:
    (scan, operator, _), (covariance, status) = _scan_and_operator(study), covariance_of(study)
    scan = scan_of(study.astype(study.dtype))[0] if route == "data" else scan
    rows = Patch.whole(scan.views) if route == "data" else operator.patch.whole_rows()
    means, noise = _means(scan, rows), scan.noise(rows)
    rays = noise.size()
    if route == "data":
        drawn, shape = _draw(noise.sample, key, count, rays), _data_shape(study)
    else:
        means = jax.vmap(lambda mean: _image(operator, mean))(means) + _offset(study)
        shape = study.image_shape
    if route == "through data":
        drawn = _draw(lambda key: _image(operator, noise.sample(key)), key, count, rays)
    elif route == "direct":
        factor = jnp.linalg.cholesky(covariance.matrix())
        white = _draw(lambda key: jax.random.normal(key, (len(factor),)), key, count, len(factor))
        drawn = jnp.matmul(white, factor.T, precision=HIGHEST)
    stacks = means.reshape(2, 1, *shape) + drawn.reshape(2, count, *shape)
    status = status.with_another(operator.status_of(stacks))
    present, absent = stacks * one_or_nan(status.is_usable, stacks)
    return (present, absent), status


def _data_shape(study: Study) -> tuple[int, ...]:
    return (*study.measurement.channel_shape, *study.geometry.data_shape)


def _checked_samples(
    study: Study, key: PRNGKeyArray, count: int, route: str
) -> tuple[Stack, Stack]:
    Count(1, 10**9, per_axis=False).convert(count, "count")
    require_key(key)

    def compute(study: Study) -> tuple[tuple[Stack, Stack], Status]:
        shape = _data_shape(study) if route == "data" else study.image_shape
        needed = 6 * count * math.prod(shape) * study.dtype.itemsize
        require_memory(needed, f"{count:,} pairs of shape {shape}", "Draw fewer at a time.")
        if route == "data":
            study = study.with_layout(study.layout._replace(views=ALL_VIEWS))
        return _samples(study, key, int(count), route)

    return checked(compute, study)


def sample_data(study: Study, key: PRNGKeyArray, count: int) -> tuple[Stack, Stack]:
    """`count` noisy scans with the signal, and as many with the alternative or nothing.

    The noise is Gaussian, with the covariance that the exact figures use for both classes.
    """
    return _checked_samples(study, key, count, "data")


def sample_images(
    study: Study, key: PRNGKeyArray, count: int, *, through_data: bool = False
) -> tuple[Stack | LocatedImages, Stack | LocatedImages]:
    """`count` noisy ROI images with the signal, and as many with the alternative or nothing.

    The same key gives the same underlying noise for any parameter values. For a small ROI that
    is white noise, coloured by the exact covariance. With `through_data` the images are instead
    the reconstructions of `sample_data(study, key, count)`, which is slower but pairs two
    reconstructions as one set of real scans would. Large ROIs, clutter and float32 always go that
    way.
    """
    require_study(study)
    is_small = math.prod(study.image_shape) <= DENSE_PROBED and study.dtype == jnp.float64
    # In clutter, the covariance of each pixel would cost as much as two samples.
    through_data = through_data or study.task.clutter is not None
    route = "direct" if is_small and not through_data else "through data"
    present, absent = _checked_samples(study, key, count, route)
    placement = on_host((study.roi, study.task.position))
    if placement is None or is_traced(present) or study.image_shape != study.grid_shape:
        return present, absent
    # The estimators learn from the stacks where the study has put the signal.
    grid, position = placement[0].grid(placement[1]), placement[1]
    shift = (position - grid.center) / np.array(per_axis(grid.pixel_size, grid.ndim))
    center = (middle(grid.shape) + shift).astype(shift.dtype)
    return located(present, center), located(absent, center)


@compiled
def _clutter(study: Study, key: PRNGKeyArray) -> tuple[tuple[Image, Grid], Status]:
    study = study.astype(study.dtype)
    clutter, background = study.task.clutter, study.task.background
    assert clutter is not None
    grid, period, fits = placed_lattice(study.task, study.geometry, study.layout)
    values = field_on(grid, period, clutter, clutter.region(background), key)
    status = Status.of({Fault.INVALID: is_valid(clutter), Fault.OUTGREW_LAYOUT: fits})
    return (values * one_or_nan(status.is_usable, values), grid), status


def sample_clutter(study: Study, key: PRNGKeyArray) -> Voxels | Sum:
    """One realisation of the task's clutter, as `Voxels` that can be added to the background.

    With `materials` it is a sum of two: what the second gains, and then what the first loses.
    """
    require_study(study)
    require_key(key)
    if (clutter := study.task.clutter) is None:
        raise ValueError("The study has no task.clutter. Give it one, such as PowerLaw(0.002).")
    return clutter.as_voxels(*checked(lambda study: _clutter(study, key), study))

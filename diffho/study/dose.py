"""A study's dose, in mJ and in mGy, and the scatter at its detector."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.arrays import Scalar, is_traced, on_host, one_or_nan, per_axis
from .._core.fields import MAX_TOLERANCE, Choice, Component, Quantity, Setting
from .._core.memory import require_memory
from .._core.parts import is_valid, revalidated
from .._core.programs import compiled
from ..geometry import AbstractGeometry, Grid, Patch
from ..measurement import dose as doses
from ..measurement.collimation import Collimation
from ..measurement.dose import CTDI_RADII, TOLERANCE, Estimate, build_seed, estimate_dose
from ..measurement.dose_map import dose_map as mapped_dose
from ..measurement.dose_regions import check_mask
from ..measurement.transport.response import Sampling
from ..phantoms import AbstractPhantom
from ..phantoms.materials import GLANDULAR_PARTS
from .checks import require_study
from .effective_attenuation import resolve_attenuations
from .study import Study

if TYPE_CHECKING:
    import xarray as xr

# A small region is met by few photons, so it is held to less than the whole body is.
REGION_TOLERANCE, MAP_TOLERANCE = 0.01, 0.03
# The pixels across the body in the default map of a plane and of a volume.
MAP_PIXELS = {2: 64, 3: 32}
# A volume's default map reaches this far, in mm, past the beam into a body without ends.
MAP_MARGIN = 50.0


def _resolve_background(study: Study) -> AbstractPhantom:
    return resolve_attenuations(study.task, study.measurement).background


def _if_valid(study: Study, value: Array) -> Array:
    if (known := on_host(study)) is None:
        return value * one_or_nan(is_valid(study), value)
    if not is_valid(known):
        # `eqx.tree_at` and `optax.apply_updates` skip the checks, which now raise.
        revalidated(study)
    return value


def _estimate(
    function: Callable[..., doses.Found],
    study: Study,
    arguments: tuple[object, ...],
    key: PRNGKeyArray | None,
    tolerance: float,
    with_error: bool,
) -> Any:
    scan = (study.geometry, *arguments)
    value, error = estimate_dose(function, study.measurement, scan, key, tolerance)
    value = _if_valid(study, value)
    return Estimate(value, error) if with_error else value


def dose(
    study: Study,
    *,
    within: AbstractPhantom | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float | None = None,
    with_error: bool = False,
) -> Any:
    """The energy, in mJ, that the background absorbs in one scan, by Monte Carlo transport.

    Args:
        within: a shape, or a sum of them, outside which nothing counts. Its filling is ignored.
        key: picks the random numbers. The same key, or none, always gives the same result.
        tolerance: the relative standard error to aim at: 0.5%, or 1% with `within`.
        with_error: return the pair (value, error), with the standard error in the same unit.
    """
    require_study(study)
    if within is not None:
        within = Component((AbstractPhantom,), many=False).convert(within, "within")  # type: ignore[assignment]
        check_mask(within)  # type: ignore[arg-type]
    if tolerance is None:
        tolerance = TOLERANCE if within is None else REGION_TOLERANCE
    arguments = (_resolve_background(study), within)
    return _estimate(doses.absorbed_energy, study, arguments, key, tolerance, with_error)


def ctdi(
    study: Study,
    phantom: str = "body",
    *,
    key: PRNGKeyArray | None = None,
    tolerance: float = TOLERANCE,
    with_error: bool = False,
) -> Any:
    """CTDIvol in mGy, for the 320 mm "body" phantom or the 160 mm "head" one.

    It describes the scanner's output, whatever the study's own background. The other arguments are
    those of `dose`.
    """
    require_study(study)
    phantom = Choice(tuple(CTDI_RADII)).convert(phantom, "phantom")
    if (known := on_host(study.geometry)) is not None:
        views = known.views()
        is_inside = np.hypot(*views.source.T[:2]) < CTDI_RADII[phantom] * views.source_weight
        if is_inside.any():
            raise ValueError(f"The source is inside the {phantom} phantom, so there is no CTDI.")
    return _estimate(doses.ctdi, study, (phantom,), key, tolerance, with_error)


def glandular_dose(
    study: Study,
    *,
    key: PRNGKeyArray | None = None,
    tolerance: float = TOLERANCE,
    with_error: bool = False,
) -> Any:
    """The mean glandular dose in mGy: the energy in glandular tissue over its mass.

    A breast without ends is taken to be scanned slice after slice. The other arguments are those of
    `dose`.
    """
    require_study(study)
    if not doses.glandular_shapes(study.task.background):
        raise ValueError(
            "task.background has no glandular tissue, so it has no glandular dose. Fill a shape "
            f"with one of these materials: {', '.join(GLANDULAR_PARTS)}."
        )
    arguments = (_resolve_background(study),)
    return _estimate(doses.glandular_dose, study, arguments, key, tolerance, with_error)


def air_kerma(study: Study) -> Scalar:
    """In mGy, free in air at the isocentre, behind any bowtie, for the whole scan.

    On a helix it is that of the same scan with the table at rest.
    """
    require_study(study)
    return _if_valid(study, doses.air_kerma(study.measurement, study.geometry))


@compiled
def _is_table_fed(geometry: AbstractGeometry) -> Bool[Array, ""]:
    return Collimation.of(geometry).compute_table_travel()[1]


def calibrated(study: Study, air_kerma: float) -> Study:
    """`study` with its tube's output scaled to the `air_kerma` measured for it, in mGy."""
    require_study(study)
    measured = Quantity("mGy", "positive", ((),)).convert(air_kerma, "air_kerma")
    if study.measurement.exposure_field != "mas":
        raise ValueError("A calibration scales the output per mAs, so measurement.mas must be set.")
    if on_host(_is_table_fed(study.geometry)):
        raise ValueError(
            "On a helix, most views miss a chamber at the isocentre. Measure an axial scan, "
            "calibrate that study with table_feed=0, and then set the table_feed."
        )
    factor = (measured / doses.air_kerma(study.measurement, study.geometry)).astype(study.dtype)
    paths = [f"measurement.{start}spectrum.calibration" for start in study.measurement.sources()]
    return study.replace({p: factor * (1 if study.get(p) is None else study.get(p)) for p in paths})


def _body_grid(study: Study) -> Grid:
    ndim, shapes = study.geometry.ndim, jax.device_get(study.task.background).shapes()
    centers = np.array([per_axis(shape.center, 3, 0.0) for shape in shapes])
    halves = np.array([np.take(shape.reach(), [0, 0, 1]) for shape in shapes])
    low, high = (centers - halves).min(0), (centers + halves).max(0)
    beam = Collimation.of(study.geometry)
    levels, margin = np.asarray(beam.levels()), float(beam.thickness().mean()) / 2 + MAP_MARGIN
    low[2], high[2] = np.clip([levels.min() - margin, levels.max() + margin], low[2], high[2])
    pitch = (high - low)[:2].max() / MAP_PIXELS[ndim]
    shape = np.maximum(np.ceil((high - low)[:ndim] / pitch - 1e-6), 1).astype(int)
    return Grid(shape=tuple(shape[::-1]), pixel_size=pitch, center=(high + low)[:ndim] / 2)


def dose_map(
    study: Study,
    grid: Grid | None = None,
    *,
    key: PRNGKeyArray | None = None,
    tolerance: float = MAP_TOLERANCE,
) -> "xr.DataArray":
    """The dose to the background in each pixel of `grid`, in mGy, and NaN where there is no matter.

    A 2-D grid gives the dose of a body scanned slice after slice. By default the grid covers the
    body. The attribute `error` is the pixels' rms error over their rms value, and is what
    `tolerance` limits.
    """
    import xarray as xr

    require_study(study)
    if is_traced(study):
        raise ValueError("dose_map cannot be traced. Use dose(study, within=…) under jit or grad.")
    grid = _body_grid(study) if grid is None else grid
    Component((Grid,), many=False).convert(grid, "grid")
    require_memory(48 * grid.size, f"A dose map of shape {grid.shape}", "Use larger pixels.")
    goal = np.asarray(Setting(MAX_TOLERANCE).convert(tolerance, "tolerance"), np.float32)
    scan = (study.geometry, _resolve_background(study), grid, Sampling(build_seed(key), goal))
    maps = [mapped_dose(source, *scan) for source in study.measurement.sources().values()]
    values, error = sum(values for values, _ in maps), max(float(error) for _, error in maps)
    if not error <= 1.001 * goal:
        raise ValueError(
            f"Too few photons reach each pixel for an error of {goal:.1%}. Use larger pixels, a "
            "grid that lies in the body, or a larger tolerance."
        )
    axes = [
        (name, np.asarray(x), {"units": "mm"}) for name, x in zip("xyz", grid.axes(), strict=False)
    ]
    attributes = {"units": "mGy", "error": float(error)}
    return xr.DataArray(np.asarray(values), axes[::-1], name="dose", attrs=attributes)


@compiled
def _scatter_to_primary(study: Study) -> Float[Array, " view"]:
    geometry, model = study.geometry, study.measurement
    places = zip(geometry.locate(study.task.position), geometry.detector_shape, strict=True)
    row, bin = (jnp.clip(jnp.round(x), 0, size - 1).astype(np.int32) for x, size in places)
    patch = Patch(geometry.views(), row, bin, (1, 1))
    ratio = model.scatter_to_primary(_resolve_background(study), geometry, patch, study.layout)
    return ratio[..., 0, 0]


def scatter_to_primary(study: Study) -> Float[Array, " view"]:
    """The ratio of their readings behind any grid, in each view's bin under `task.position`."""
    require_study(study)
    return _if_valid(study, _scatter_to_primary(study))

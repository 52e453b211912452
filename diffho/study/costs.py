"""The memory and time that a study's evaluation takes, roughly."""

import math

import jax

from .._core.programs import Duration
from ..geometry.sizes import dense_entries
from ..reconstruction.base import FIELD_COPIES
from .study import Study

# Past this much work in one step of the solver, a solve can take long enough to need Ctrl-C.
LONG_WORK = {"cpu": 3e5, "accelerator": 1e8}
# Up to this much work, code that is not optimised still takes only milliseconds.
BRIEF_WORK = 1.2e6


def _samples_read(study: Study) -> int:
    return study.reconstruction.samples_read(study.geometry, study.layout)


def working_memory(study: Study) -> int:
    """About the most bytes that one evaluation holds."""
    shape, geometry = study.grid_shape, study.geometry
    under_signal, _ = study.layout.signal_window(*geometry.detector_shape)
    samples = _samples_read(study) + study.layout.views_read(geometry) * math.prod(under_signal)
    if study.measurement.extra_noise:
        samples += 2 * math.prod(geometry.data_shape)
    if (lattice := study.layout.clutter) is not None:
        samples += 3 * math.prod(geometry.data_shape) + math.prod(lattice.period)
    dense = dense_entries(shape, 1 if study.reconstruction.is_local else geometry.num_views)
    field = study.reconstruction.field_shape(study.layout)
    images = 16 * math.prod(shape) + (FIELD_COPIES * math.prod(field) if field else 0)
    factored = min(study.layout.factored_samples, math.prod(shape)) ** 2
    each = study.dtype.itemsize * (6 * samples + images + 3 * dense + factored)
    return each * study.measurement.num_channels


def duration(study: Study, *, runs_once: bool = False) -> Duration:
    """How a program that evaluates `study` is best compiled and run."""
    geometry, shapes = study.geometry, study.task.background.shapes() + study.task.inserts()
    work = _samples_read(study) + study.layout.views_read(geometry) * math.prod(study.grid_shape)
    if field := study.reconstruction.field_shape(study.layout):
        work += geometry.num_views * math.prod(field)
    if (lattice := study.layout.clutter) is not None:
        work += math.prod(geometry.data_shape) * max(lattice.shape[-2:])
    if work > LONG_WORK["cpu" if jax.default_backend() == "cpu" else "accelerator"]:
        return "long"
    if field or study.task.clutter is not None:
        return "usual"
    rays = study.layout.background_subsamples ** (1 + geometry.has_height)
    is_brief = work * rays * len(shapes) * study.measurement.work_per_ray() <= BRIEF_WORK
    is_brief &= not study.measurement.transports_photons()
    return (
        "brief" if runs_once and is_brief and all(s.voxels() is None for s in shapes) else "usual"
    )

"""A study's scan, and what the best observer achieves on its data."""

import dataclasses
import functools
import math
import operator
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.arrays import Scalar, inner
from .._core.parts import is_valid
from .._core.status import Fault, Status
from ..geometry import Patch
from ..geometry.patches import PatchData
from ..measurement import DataCovariance, RayNoise, Scan
from ..measurement.layout import RAY_ERROR, ray_error
from ..measurement.projected_clutter import ClutterField
from ..observers.preconditioners import AbstractPreconditioner, Diagonal, EachChannel
from ..observers.solver import default_tolerance, maximise
from ..observers.statistics import AbstractCovariance, Observation
from .effective_attenuation import resolve_attenuations
from .study import Study
from .whitening import Whitening

# With this many photons, the variance of log data is already a sixth above its first-order value.
FEWEST_PHOTONS = 10
# A figure depends on the rays with fewer if they give more than this fraction of it.
MOST_FROM_STARVED = 0.01
MOST_DATA_STEPS = 20_000
# In clutter each step projects the whole field twice. Up to this many rays × cells along each, the
# data's SNR² gets the first tolerance; a larger plane or volume gets its own.
SMALL_FIELD_WORK, SMALL_FIELD_TOLERANCE, LARGE_FIELD_TOLERANCE = 5e6, 1e-6, {2: 1e-4, 3: 1e-3}


def scan_of(study: Study) -> tuple[Scan, Status]:
    """The scan, and whether the study's values make a valid one that fits its layout."""
    geometry, measurement = study.geometry, study.measurement
    task = resolve_attenuations(study.task, measurement)
    envelopes = task.envelopes(measurement.penumbra())
    roi = study.grid.envelope()
    scan, fits = Scan.of(geometry, study.layout, measurement, task.classes(), envelopes, roi)
    if geometry.automatic_subsamples and geometry.subsamples:
        fits &= ray_error(geometry, task) <= 2 * RAY_ERROR
    if task.clutter is not None:
        blur = scan.contrast.noise.blur
        field, is_fine = ClutterField.of(task, geometry, study.layout, measurement, blur)
        scan, fits = dataclasses.replace(scan, clutter=field), fits & is_fine
    parts = (study.reconstruction, study.observer) if study.layout.is_checked else (study,)
    valid = functools.reduce(operator.and_, map(is_valid, parts))
    return scan, Status.of({Fault.INVALID: valid, Fault.OUTGREW_LAYOUT: fits})


def as_reconstructed(study: Study, scan: Scan) -> tuple[Scan, Status]:
    """The scan that the reconstruction reads: with an output, that of the decomposed data."""
    if study.reconstruction.output is None:
        return scan, Status.of({})
    decomposed, variances = scan.as_output(study.reconstruction.output)
    # A decomposition may lean on a channel that adds nothing to the data's own SNR.
    weights = jnp.square(decomposed.contrast.difference / variances.sum(0))
    parts = jax.lax.stop_gradient(variances * weights)
    is_starved = starved(scan, scan.contrast.noise)
    is_fed = ~(jnp.sum(parts, where=is_starved) > MOST_FROM_STARVED * parts.sum())
    return decomposed, Status.of({Fault.STARVED: is_fed}, fewest_photons(scan.contrast.noise))


def starved(scan: Scan, noise: RayNoise) -> Bool[Array, "view row bin"] | None:
    """The variance of log data is one over the photons, less any lost to readout noise."""
    return noise.diagonal() > 1 / FEWEST_PHOTONS if scan.measurement.counts_photons else None


def fewest_photons(noise: RayNoise) -> Scalar:
    return 1 / jax.lax.stop_gradient(noise.diagonal()).max()


@final
class _Correlated(AbstractCovariance):
    noise: DataCovariance

    def __call__(self, image: PatchData) -> PatchData:
        return self.noise(image)

    def preconditioner(self) -> AbstractPreconditioner:
        variance, model = self.noise.rays.diagonal(), self.noise.stationary()
        if model is None:
            return Diagonal(variance)
        if variance.ndim == 3:
            return Whitening.of(variance, model)
        each = jax.vmap(lambda own, strength: Whitening.of(own, model._replace(strength=strength)))
        return EachChannel(each(variance, model.strength), are_independent=False)

    def variance(self, template: PatchData) -> Scalar:
        if self.noise.terms:
            return self.noise.variance_of(template)
        return super().variance(template)


def _tolerance(scan: Scan) -> float:
    usual = default_tolerance(scan.contrast.difference.dtype)
    if scan.clutter is None:
        return usual
    grid = scan.clutter.grid
    is_small = math.prod(scan.geometry.data_shape) * max(grid.shape[-2:]) <= SMALL_FIELD_WORK
    default = SMALL_FIELD_TOLERANCE if is_small else LARGE_FIELD_TOLERANCE[grid.ndim]
    return scan.clutter.clutter.tolerance or max(usual, default)


def _couples_views(scan: Scan) -> bool:
    return bool(scan.measurement.extra_noise) or scan.clutter is not None


def observed_in_data(scan: Scan) -> Observation:
    """The Hotelling observer on data whose noise is correlated."""
    difference = scan.contrast.difference
    if _couples_views(scan):
        # Rays far from the signal tell the observer about noise that they share with it.
        noise = scan.noise(Patch.whole(scan.views))
        difference = scan.difference(noise.patch)
    else:
        under = scan.contrast
        noise = DataCovariance(
            under.patch, under.noise, correlations=scan.correlations(under.patch)
        )
    return maximise(difference, _Correlated(noise), _tolerance(scan), MOST_DATA_STEPS)


def data_snr_squared(scan: Scan, with_clutter: bool = True) -> tuple[Scalar, Status]:
    """Δg·K⁻¹Δg."""
    scan = scan if with_clutter else dataclasses.replace(scan, clutter=None)
    difference, rays = scan.contrast.difference, scan.contrast.noise
    variance = rays.diagonal()
    value = inner(difference, difference / variance)
    sound = {
        Fault.NO_SIGNAL: scan.has_signal(),
        Fault.BAD_VARIANCE: (variance.min() > 0) & (value >= 0),
    }
    if (is_starved := starved(scan, rays)) is not None:
        part = inner(jnp.where(is_starved, difference, 0), difference / variance)
        sound[Fault.STARVED] = (part <= MOST_FROM_STARVED * value) & ~jnp.all(is_starved)
    if _couples_views(scan) or rays.blur is not None or scan.measurement.shares_charge:
        seen = observed_in_data(scan)
        value, sound[Fault.DATA_NOT_CONVERGED] = seen.snr_squared, seen.converged
    return value, Status.of(sound, fewest_photons(rays))

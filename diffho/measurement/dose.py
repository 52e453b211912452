"""Absorbed energy, CTDI, glandular dose and air kerma."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from .._core.arrays import Real, Scalar, is_traced, on_host, one_or_nan, to_device
from .._core.fields import MAX_TOLERANCE, Setting
from .._core.programs import compiled
from ..geometry import AbstractGeometry
from ..phantoms import AbstractPhantom, AbstractShape, Cylinder, Material
from ..phantoms.lines import total
from ..phantoms.materials import GLANDULAR_PARTS, unit_attenuation
from .clutter import require_key
from .collimation import Collimation
from .composition import Composition
from .dose_regions import compute_masked_densities, is_voxel_mask
from .emission import Emission
from .transport.cross_sections import cross_sections
from .transport.medium import Medium, PerPhoton, look_up
from .transport.response import AbstractScore, Sampling, Scorer, Seed
from .transport.scan_totals import compute_scan_total
from .transport.source import Source
from .transport.walk import MAX_PHOTON_COUNT, Step

if TYPE_CHECKING:
    from .base import AbstractMeasurement

MILLIJOULES_PER_KEV = 1.602176634e-13
# Of a cubic millimetre at 1 g/cm³.
KILOGRAMS = 1e-6
# The relative standard error that a run aims at.
TOLERANCE = 0.005
# A run is repeated with more photons if its error exceeds that by more than this factor.
MAX_EXCESS_ERROR = 1.25

# The standard phantoms' radii, length and density, and the pencil chamber's length, in mm.
CTDI_RADII, CTDI_LENGTH, CTDI_DENSITY, CHAMBER = {"body": 160.0, "head": 80.0}, 150.0, 1.19, 100.0
# The outer chambers lie this deep. A ring of this width stands for them, and a disc of this radius
# for the middle one.
CHAMBER_DEPTH = 10.0
# The standard measures a wider beam at a narrow collimation, and scales by the width.
WIDEST_CTDI_BEAM = 40.0


class Estimate(NamedTuple):
    """A Monte Carlo figure and its standard error, in the same unit."""

    value: Scalar
    error: Scalar


Found = tuple[Estimate, Bool[Array, ""]]


def build_seed(key: PRNGKeyArray | None) -> Seed:
    if key is None:
        return to_device(np.zeros(2), np.uint32)
    require_key(key)
    return jax.random.bits(key, (2,), np.uint32)


def estimate_dose(
    function: Callable[..., Found],
    model: "AbstractMeasurement",
    arguments: tuple[Any, ...],
    key: PRNGKeyArray | None = None,
    tolerance: float = TOLERANCE,
) -> Estimate:
    """function(model, *arguments, sampling), which raises if it is known to be imprecise."""
    goal = aim = np.asarray(Setting(MAX_TOLERANCE).convert(tolerance, "tolerance"), np.float32)
    for _ in range(2):
        estimate, is_precise = function(model, *arguments, Sampling(build_seed(key), aim))
        if (known := on_host((estimate, is_precise))) is None:
            break
        (value, error), is_precise = known
        if not is_precise:
            raise ValueError(
                f"{MAX_PHOTON_COUNT:,} photons would not bring the dose's error down to "
                f"{goal:.2%}. Raise tolerance, or ask for a larger region or one nearer to the "
                "beam."
            )
        # A run is judged on typical spectra, and this one may be narrow or hardly get through.
        if not error > MAX_EXCESS_ERROR * goal * abs(value) or is_traced(estimate):
            break
        aim = np.asarray(goal * goal * abs(value) / error, np.float32)
    return estimate


def transferred(step: Step, name: str) -> PerPhoton:
    """The keV that a step gives to a substance at 1 g/cm³."""
    coefficient = look_up(cross_sections(name).transfer, step.energy_index)
    return step.length * step.photons.emitted.energy * coefficient


def deposited(step: Step, medium: Medium) -> PerPhoton:
    """The keV that a step gives to its `densities`."""
    pairs = zip(step.densities, medium.substances, strict=True)
    return total(density * transferred(step, name or "water") for density, name in pairs)


class _AbstractDeposit(AbstractScore):
    fan_count: ClassVar[int] = 64

    @abc.abstractmethod
    def deposit(self, step: Step, medium: Medium) -> PerPhoton:
        """In keV."""

    def scorer(self, source: Source, medium: Medium) -> Scorer:
        return Scorer(lambda step: self.deposit(step, medium)[None], 1)

    def over_scan(
        self,
        model: "AbstractMeasurement",
        geometry: AbstractGeometry,
        phantom: AbstractPhantom,
        sampling: Sampling,
        factor: Real = 1.0,
    ) -> Found:
        """In mJ, times `factor`."""
        values, errors, is_precise = [], [], jnp.array(True)
        for source in model.sources().values():
            emission = source.build_transported_emission(geometry)
            energy, error, converged = compute_scan_total(
                emission, geometry, phantom, self, sampling
            )
            values.append(energy * MILLIJOULES_PER_KEV)
            # The runs share their random numbers, so their errors add.
            errors.append(values[-1] * error)
            is_precise &= converged
        value = total(values) * factor * one_or_nan(is_precise, values[0])
        return Estimate(value, jax.lax.stop_gradient(abs(total(errors) * factor))), is_precise


@final
class _Energy(_AbstractDeposit):
    within: AbstractPhantom | None

    def markers(self) -> tuple[AbstractShape, ...]:
        return () if self.within is None or is_voxel_mask(self.within) else self.within.shapes()

    def deposit(self, step: Step, medium: Medium) -> PerPhoton:
        if self.within is not None and is_voxel_mask(self.within):
            densities = compute_masked_densities(self.within, step, medium)
            return deposited(step._replace(densities=densities), medium)
        share = jnp.clip(total(step.markers), 0, 1) if step.markers else 1
        return share * deposited(step, medium)


@compiled
def absorbed_energy(
    model: "AbstractMeasurement",
    geometry: AbstractGeometry,
    background: AbstractPhantom,
    within: AbstractPhantom | None,
    sampling: Sampling,
) -> Found:
    return _Energy(within).over_scan(model, geometry, background, sampling)


@final
class _Glandular(_AbstractDeposit):
    def deposit(self, step: Step, medium: Medium) -> PerPhoton:
        pairs = zip(step.densities, medium.substances, strict=True)
        parts = [(x, *GLANDULAR_PARTS[name]) for x, name in pairs if name in GLANDULAR_PARTS]
        return total(density * share * transferred(step, name) for density, name, share in parts)


def glandular_shapes(background: AbstractPhantom) -> list[AbstractShape]:
    return [s for s in background.shapes() if s.material and s.material.name in GLANDULAR_PARTS]


@compiled
def glandular_dose(
    model: "AbstractMeasurement",
    geometry: AbstractGeometry,
    background: AbstractPhantom,
    sampling: Sampling,
) -> Found:
    shapes, substances, amounts = Composition.of(background)
    shares = np.array([GLANDULAR_PARTS.get(x or "", ("", 0))[1] for x in substances], amounts.dtype)
    if any(shape.is_endless for shape in glandular_shapes(background)):
        volumes = [shape.volume(Collimation.of(geometry).scanned_length()) for shape in shapes]
    else:
        volumes = [0.0 if shape.is_endless else shape.volume() for shape in shapes]
    mass = KILOGRAMS * total(map(jnp.multiply, volumes, (amounts * shares).sum(1)))
    return _Glandular().over_scan(model, geometry, background, sampling, 1 / mass)


def _cylinder(radius: float, height: float, **filling: object) -> Cylinder:
    return Cylinder(radii=(radius, radius), height=height, **filling)  # type: ignore[arg-type]


def _narrowing(beam: Collimation) -> Array:
    return jnp.minimum(WIDEST_CTDI_BEAM / beam.thickness().mean(), 1)


@final
class _Chambers(_AbstractDeposit):
    """The dose to air along the chambers, weighted as in CTDIw, times `KILOGRAMS`."""

    is_round: ClassVar[bool] = True

    radius: float = eqx.field(static=True)

    def beam(self, geometry: AbstractGeometry) -> Collimation:
        beam = Collimation.of(geometry).centred()
        return beam.scaled(_narrowing(beam))

    def _radii(self) -> tuple[float, float, float]:
        return CHAMBER_DEPTH, self.radius - 1.5 * CHAMBER_DEPTH, self.radius - 0.5 * CHAMBER_DEPTH

    def markers(self) -> tuple[AbstractShape, ...]:
        return tuple(_cylinder(radius, CHAMBER, attenuation=1.0) for radius in self._radii())

    def deposit(self, step: Step, medium: Medium) -> PerPhoton:
        (middle, inner, outer), areas = step.markers, (np.pi * np.square(self._radii())).tolist()
        weight = middle / (3 * areas[0]) + (outer - inner) * (2 / (3 * (areas[2] - areas[1])))
        return weight * transferred(step, "air")


@compiled
def ctdi(
    model: "AbstractMeasurement",
    geometry: AbstractGeometry,
    phantom: str,
    sampling: Sampling,
) -> Found:
    radius, beam = CTDI_RADII[phantom], Collimation.of(geometry)
    acrylic = _cylinder(radius, CTDI_LENGTH, material=Material("pmma", CTDI_DENSITY))  # type: ignore[arg-type]
    factor = 1 / (KILOGRAMS * beam.scanned_length())
    if model.exposure_field == "mas":
        factor /= _narrowing(beam)
    return _Chambers(radius).over_scan(model, geometry, acrylic, sampling, factor)


@compiled
def air_kerma(model: "AbstractMeasurement", geometry: AbstractGeometry) -> Scalar:
    return total(_kerma(source.emission(geometry), geometry) for source in model.sources().values())


def _kerma(emission: Emission, geometry: AbstractGeometry) -> Scalar:
    energies, area = emission.energies, Collimation.of(geometry).area_at_isocentre
    shares = emission.shares * emission.transmission(jnp.zeros((), energies.dtype), energies)
    given = (shares * energies * unit_attenuation("air", energies, transfer=True)).sum()
    fluence = (emission.per_view / area(emission.per_steradian)).sum()
    return fluence * given * (MILLIJOULES_PER_KEV / KILOGRAMS)

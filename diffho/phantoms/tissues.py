"""Images of attenuation at a reference energy, and the materials that extend them to others."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, cast, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.arrays import Real, Scalar, namespace, on_host
from .._core.fields import quantity
from .._core.parts import Requirement
from .base import AbstractShape, MaterialTerm
from .lines import total
from .materials import (
    ENERGY_RANGE,
    NAMED,
    Material,
    log_attenuation,
    material_field,
    tabulated,
    unit_attenuation,
)
from .voxels import AIR_THRESHOLD, AbstractVoxels, Image, Voxels, fill_interior

# The effective energy of a 120 kVp scan of a body, in keV.
DEFAULT_REFERENCE_ENERGY = 70.0
# Lung ends at this fraction of adipose tissue's attenuation: about −260 HU at 70 keV.
LUNG_LIMIT = 0.8
# Soft tissue ends at this multiple of water's attenuation: 100 HU.
SOFT_TISSUE_LIMIT = 1.1
# Metal starts at 3,000 HU, below the 3,071 HU at which 12-bit images clip. At low energies, where
# cortical bone exceeds that, it starts at `BONE_LIMIT` times the attenuation of cortical bone.
METAL_THRESHOLD, BONE_LIMIT = 4.0, 1.1
# A blurred surface lies where the attenuation is half of the tissue's.
SURFACE_THRESHOLD = 0.5


@final
class TissueFraction(AbstractVoxels):
    """The volume fraction of one constituent of `TissueVoxels`."""

    is_derived: ClassVar[bool] = True
    is_noisy: ClassVar[bool] = True


class AbstractReferenceVoxels(AbstractVoxels):
    """An image in 1/mm at `energy`, which a model with no energy reads unchanged."""

    energy: Scalar = quantity(
        "at which the values hold",
        "keV",
        "positive",
        default=DEFAULT_REFERENCE_ENERGY,
        kw_only=True,
    )

    def completed(self) -> dict[str, Any]:
        if self.material is not None or self.hounsfield is not None:
            raise ValueError(
                f"{type(self).__name__} takes no material or hounsfield, since its values set its "
                "materials. For an image of one material, use Voxels."
            )
        return super().completed()

    def requirements(self) -> Iterator[Requirement]:
        yield tabulated(self.energy), f"{type(self).__name__}.energy {ENERGY_RANGE}."

    @property
    def is_energy_independent(self) -> bool:
        return False

    def get_reference_energy(self) -> Scalar:
        return self.energy


@final
class WaterEquivalentVoxels(AbstractReferenceVoxels):
    """An image in 1/mm at `energy` whose attenuation follows that of water at other energies."""

    def decompose(self) -> list[MaterialTerm]:
        return [MaterialTerm(self, {"water": self.peak() / unit_attenuation("water", self.energy)})]

    def replace_peaks(self, peaks: Sequence[Scalar]) -> AbstractShape:
        return self._build_image(Voxels, self.values).replace_peaks(peaks)


@final
class TissueVoxels(AbstractReferenceVoxels):
    """A patient's image in 1/mm at `energy`. Each voxel is the tissue that has its attenuation.

    Lung and soft tissue are water of the matching density, fat is `adipose`, and above 100 HU
    soft tissue is mixed with cortical `bone`. From 3,000 HU a voxel is `metal`. `attenuation`
    scales every density.
    """

    metal: Material | None = material_field(
        "of the voxels from 3,000 HU; left out, they are refused", default=None, kw_only=True
    )

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield self.values.min() >= 0, "TissueVoxels.values are in 1/mm and must be non-negative."
        if self.metal is None:
            relative_maximum = self.values.max() / unit_attenuation("water", self.energy)
            concrete = on_host(relative_maximum)
            maximum = "" if concrete is None else f", up to {1000 * (concrete - 1):,.0f} HU"
            yield (
                relative_maximum < self._compute_metal_threshold(),
                f"The image has voxels that attenuate more than any bone{maximum}. Name their "
                'material, such as metal="titanium", or metal="hydroxyapatite" for tooth enamel.',
            )

    def _compute_relative_attenuation(self, name: str) -> Real:
        """The attenuation of a named material over that of water, at `energy`."""
        ratio = unit_attenuation(name, self.energy) / unit_attenuation("water", self.energy)
        return _get_density(name) * ratio

    def _compute_metal_threshold(self) -> Real:
        bone_limit = BONE_LIMIT * self._compute_relative_attenuation("bone")
        return namespace(bone_limit).maximum(METAL_THRESHOLD, bone_limit)

    def decompose(self) -> list[MaterialTerm]:
        water_attenuation = unit_attenuation("water", self.energy)
        relative = self.values / water_attenuation
        if self.metal is not None:
            metal = jnp.where(relative >= self._compute_metal_threshold(), relative, 0)
            relative -= metal
        fat, bone = map(self._compute_relative_attenuation, ("adipose", "bone"))
        rising = (relative - LUNG_LIMIT * fat) / (fat - LUNG_LIMIT * fat)
        fat_fraction = jnp.clip(jnp.minimum(rising, (1 - relative) / (1 - fat)), 0, 1)
        mixed = (relative - SOFT_TISSUE_LIMIT) / (bone - SOFT_TISSUE_LIMIT)
        bone_fraction = jnp.clip(mixed, 0, relative / bone)
        # Fat and bone replace water. Photon transport bounds the attenuation by the sum of the
        # terms' maxima, which is then close to the image's maximum.
        water_fraction = relative - fat_fraction * (fat - 1) - bone_fraction * (bone - 1)
        terms: list[tuple[Image, dict[str, Real]]] = [
            (water_fraction, {"water": 1.0}),
            (fat_fraction, {"adipose": _get_density("adipose"), "water": -1.0}),
            (bone_fraction, {"bone": _get_density("bone"), "water": -1.0}),
        ]
        if self.metal is not None:
            density = water_attenuation / unit_attenuation(self.metal.name, self.energy)
            terms.append((metal, {self.metal.name: density}))
        return [
            MaterialTerm(
                self._build_image(TissueFraction, fraction),
                {name: self.peak() * density for name, density in densities.items()},
            )
            for fraction, densities in terms
        ]

    def replace_peaks(self, peaks: Sequence[Scalar]) -> AbstractShape:
        pairs = zip(peaks, self.decompose(), strict=True)
        values = total(peak * cast(TissueFraction, term.shape).values for peak, term in pairs)
        return self._build_image(Voxels, values).replace_peaks([jnp.ones_like(self.peak())])

    def compute_tissue_level(self) -> Real:
        return unit_attenuation("water", self.energy)

    def compute_body_mask(self) -> Bool[Array, "*z y x"]:
        """The tissue inside the skin, lungs included. Clothing and foam around it are excluded."""
        level = self.compute_tissue_level()
        # An image that is cropped to a lung has no skin.
        surface = SURFACE_THRESHOLD * jnp.minimum(level, super().compute_tissue_level())
        return fill_interior(self.values > surface) & (self.values > AIR_THRESHOLD * level)


def _get_density(name: str) -> float:
    density = NAMED[name][0]
    assert density is not None
    return density


def find_reference_energy(water: float) -> float:
    """The energy, in keV, at which water attenuates `water` per mm."""
    log_energies, log_attenuations = log_attenuation("water", "total")
    if water < (minimum := np.exp(log_attenuations[-1])):
        raise ValueError(
            f"water must be in 1/mm, about 0.02 at 60 keV, and at least {minimum:.4f}; got {water}."
        )
    return float(np.exp(np.interp(-np.log(water), -log_attenuations, log_energies)))

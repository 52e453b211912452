"""The one image that is made from several energy channels."""

import abc
from collections.abc import Iterator
from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import Scalar
from .._core.fields import _field, quantity
from .._core.parts import Part, Requirement
from ..phantoms.materials import ENERGY_RANGE, MaterialNames, tabulated, unit_attenuation

BASIS = ("water", "iodine")
# The energy, in keV, at which a concentration is compared with an attenuation.
NOMINAL_ENERGY = 70.0


class AbstractOutput(Part):
    """A weighted sum of the amounts of the `basis` materials along each ray, plus an offset."""

    unit: ClassVar[str]
    # Added to the image.
    offset: ClassVar[float] = 0.0

    basis: tuple[str, ...] = _field(
        MaterialNames(many=True), "the materials that each ray is decomposed into", BASIS, True
    )

    @abc.abstractmethod
    def weights(self) -> Float[Array, " basis"] | list[float]:
        """The image's value for 1 g/cm³ of each material."""

    @abc.abstractmethod
    def attenuation_per_unit(self) -> Scalar:
        """What one unit of the image stands for, in 1/mm."""


@final
class MaterialImage(AbstractOutput):
    """The concentration of one of the basis materials, in mg/mL."""

    unit: ClassVar[str] = "mg/mL"

    material: str = _field(MaterialNames(many=False), "the one that is shown", "iodine", False)

    def completed(self) -> dict[str, object]:
        if self.material not in self.basis:
            raise ValueError(
                f"MaterialImage.material {self.material!r} is not in its basis {self.basis}."
            )
        return {}

    def weights(self) -> list[float]:
        return [1000.0 * (name == self.material) for name in self.basis]

    def attenuation_per_unit(self) -> Scalar:
        return unit_attenuation(self.material, jnp.asarray(NOMINAL_ENERGY)) / 1000


@final
class Monoenergetic(AbstractOutput):
    """The image that a beam of one `energy` would give, in HU."""

    unit: ClassVar[str] = "HU"
    offset: ClassVar[float] = -1000.0

    energy: Scalar = quantity("of the virtual beam", "keV", "positive", default=70.0)

    def requirements(self) -> Iterator[Requirement]:
        yield tabulated(self.energy), f"Monoenergetic.energy {ENERGY_RANGE}."

    def weights(self) -> Float[Array, " basis"]:
        attenuations = jnp.stack([unit_attenuation(name, self.energy) for name in self.basis])
        return 1000 * attenuations / unit_attenuation("water", self.energy)

    def attenuation_per_unit(self) -> Scalar:
        return unit_attenuation("water", self.energy) / 1000

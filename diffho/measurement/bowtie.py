"""A filter that is shaped across the fan."""

from collections.abc import Iterator
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar
from .._core.fields import VECTOR, quantity
from .._core.parts import Part, Requirement
from ..phantoms.materials import Material, material_field, unit_attenuation
from .spectra import PerEnergy


@final
class Bowtie(Part):
    """`thickness` at evenly spaced fan angles from −half_angle to half_angle.

    It is linear between them, constant beyond them, and the same in every row.
    """

    thickness: Float[Array, " knot"] = quantity(
        "along the rays, in the order of the bins", "mm", "non-negative", shapes=VECTOR
    )
    half_angle: Scalar = quantity("fan angle of the last thickness", "rad", "positive")
    material: Material = material_field("what it is made of", default="aluminium", kw_only=True)

    def completed(self) -> dict[str, Any]:
        if len(self.thickness) < 2:
            raise ValueError("Bowtie.thickness needs two values or more; a flat filter is a Layer.")
        return {}

    def requirements(self) -> Iterator[Requirement]:
        yield self.half_angle < np.pi / 2, "Bowtie.half_angle is in radians and must be below π/2."

    def transmission(self, fan_angle: Array, energies: PerEnergy) -> Float[Array, "*ray energy"]:
        last = len(self.thickness) - 1
        place = jnp.clip((fan_angle / self.half_angle + 1) * (last / 2), 0, last)
        left = jnp.clip(place.astype(np.int32), 0, last - 1)
        thickness = (
            self.thickness[left]
            + (place - left.astype(place.dtype)) * jnp.diff(self.thickness)[left]
        )
        attenuation = self.material.density * unit_attenuation(self.material.name, energies)
        return jnp.exp(-thickness[..., None] * attenuation)

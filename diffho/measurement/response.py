"""How each ray's datum responds to a little more of some substance along it."""

from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar
from ..geometry import AbstractGeometry, Patch, Rays
from ..geometry.patches import PatchData
from ..geometry.upright import UprightViews, Vector
from ..phantoms import AbstractPhantom, AbstractShape, Material, Sum
from ..phantoms.edges import Crossing
from .base import AbstractMeasurement


@final
class Foil(AbstractShape):
    """One mm of something in the way of every ray. It lies nowhere, so it displaces nothing."""

    is_derived: ClassVar[bool] = True

    @staticmethod
    def of(amount: Scalar, material: Material | None = None) -> "Foil":
        """`amount` is an attenuation in 1/mm, or the share of the foil that `material` fills."""
        if material is not None:
            material = Material.unchecked(name=material.name, density=amount * material.density)
        return Foil.unchecked(
            attenuation=amount if material is None else None,
            material=material,
            hounsfield=None,
            displaces=None if material is None else False,
            center=jnp.zeros(2, amount.dtype),
            angle=jnp.zeros((), amount.dtype),
        )

    def path_lengths(self, rays: Rays) -> PatchData:
        return jnp.ones_like(rays.length())

    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        return jax.lax.rsqrt(sum(part**2 for part in direction))

    def local_profile(self, point: Vector) -> Array:
        return jnp.zeros_like(point[0])

    def outline(self) -> tuple[Real, Real, Real]:
        return 0.0, 0.0, 0.0

    def finest_detail(self) -> Real:
        return np.inf

    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        return jnp.zeros((0, len(views.sin)), self.center.dtype)

    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        return []


def response(
    measurement: AbstractMeasurement,
    background: AbstractPhantom,
    materials: tuple[Material, ...] | None,
    geometry: AbstractGeometry,
    rows: Patch,
) -> PatchData:
    """The derivative of the mean data in a line integral of attenuation.

    With two `materials`, it is in the length over which the second takes the place of the first.
    Since the measurement's own mean is differentiated, this holds whatever that includes.
    """

    def mean(amount: Scalar) -> PatchData:
        foils = [Foil.of(amount)]
        if materials is not None:
            foils = [Foil.of(-amount, materials[0]), Foil.of(amount, materials[1])]
        phantom = Sum.unchecked(parts=(*background.shapes(), *foils))
        return rows.filled(measurement.moments(phantom, geometry, rows, 1)[0])

    zero = jnp.zeros((), rows.views.source.dtype)
    return jax.jvp(mean, (zero,), (zero + 1,))[1]

"""Models whose mean is the line integral, averaged over each bin."""

import abc
from collections.abc import Iterator
from typing import Self, final

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arrays import Real, Scalar
from .._core.fields import quantity
from .._core.parts import Requirement
from ..geometry import AbstractGeometry, Patch, Rays
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom
from ..phantoms.materials import ENERGY_RANGE, tabulated
from .base import AbstractMeasurement, Classes
from .bins import bin_means
from .composition import at_energy, requires_energy
from .emission import Emission
from .exposure import AbstractExposure
from .layout import Layout
from .noise import RayNoise

# The energy, in keV, that dose and HU take for a model that is given none.
NOMINAL_ENERGY = 60.0


class AbstractMonoenergetic(AbstractMeasurement):
    energy: Scalar | None = quantity(
        "needed for shapes with a material or a hounsfield value",
        "keV",
        "positive",
        default=None,
        kw_only=True,
    )

    def requirements(self) -> Iterator[Requirement]:
        if self.energy is not None:
            yield tabulated(self.energy), f"{type(self).__name__}.energy {ENERGY_RANGE}."

    def check(self, classes: Classes, geometry: AbstractGeometry) -> None:
        self._check_energy(*classes)
        super().check(classes, geometry)

    def _check_energy(self, *phantoms: AbstractPhantom | None) -> None:
        if self.energy is None and requires_energy(*phantoms):
            raise ValueError(
                "A shape with a material or a hounsfield value needs an energy. Give "
                f"{type(self).__name__} one in keV, as energy=…, or use Polyenergetic."
            )

    def check_phantom(self, phantom: AbstractPhantom) -> None:
        self._check_energy(phantom)

    def for_water(self) -> Self:
        energy = jnp.asarray(NOMINAL_ENERGY, jax.tree.leaves(self)[0].dtype)
        return self.unchecked(**vars(self) | {"energy": energy}) if self.energy is None else self

    def _plain(
        self, phantom: AbstractPhantom, inside: AbstractPhantom | None = None
    ) -> AbstractPhantom:
        self._check_energy(phantom)
        return phantom if self.energy is None else at_energy(phantom, self.energy, inside=inside)

    @abc.abstractmethod
    def variance(
        self, background: PatchData, insert: Real, geometry: AbstractGeometry, patch: Patch
    ) -> PatchData:
        """Each ray's variance, from the line integrals of the background and of what is in it."""

    def moments(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, subsamples: int
    ) -> tuple[PatchData, RayNoise]:
        mean = bin_means(self._plain(background).line_integrals, patch, geometry, subsamples)
        return mean, RayNoise(self.variance(mean, 0.0, geometry, patch))

    def contrast(
        self, classes: Classes, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> tuple[PatchData, RayNoise]:
        under, _ = self.moments(classes.background, geometry, patch, layout.background_subsamples)
        inserts = [self._plain(x, classes.background) for x in classes[1:] if x is not None]

        def line_integrals(rays: Rays) -> list[PatchData]:
            return [insert.line_integrals(rays) for insert in inserts]

        sampling = layout.subsamples or classes.inserts()
        first, second, *_ = *bin_means(line_integrals, patch, geometry, sampling), 0.0
        variances = [self.variance(under, over, geometry, patch) for over in (first, second)]
        return first - second, RayNoise((variances[0] + variances[1]) / 2)


@final
class QuantumNoise(AbstractMonoenergetic, AbstractExposure):
    """Variance (eᵍ + 1)/(photons per ray) for a line integral g; the 1 is the blank scan's."""

    def variance(
        self, background: PatchData, insert: Real, geometry: AbstractGeometry, patch: Patch
    ) -> PatchData:
        per_photon = self._with_blank_scan(jnp.exp(background + insert), 1)
        return per_photon / self._photons_on(geometry, patch)

    def emission(self, geometry: AbstractGeometry) -> Emission:
        one = np.ones(1, self.photons.dtype)
        energies = jnp.asarray(one * (NOMINAL_ENERGY if self.energy is None else self.energy))
        return Emission(
            energies, jnp.asarray(one), self._shared_among_views(self.photons, geometry)
        )


@final
class AffineNoise(AbstractMonoenergetic):
    """Variance alpha·g + beta, for the background's line integral g alone."""

    alpha: Scalar = quantity("variance per unit line integral", sign="non-negative")
    beta: Scalar = quantity("variance in air", sign="positive")

    def variance(
        self, background: PatchData, insert: Real, geometry: AbstractGeometry, patch: Patch
    ) -> PatchData:
        return self.alpha * background + self.beta

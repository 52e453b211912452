"""What a measurement model offers."""

import abc
from typing import ClassVar, NamedTuple, Self

from jaxtyping import Array, Bool, Float

from .._core.arrays import Real, Scalar
from .._core.fields import component
from .._core.parts import Part
from ..geometry import AbstractGeometry, Patch, Views
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom, AbstractShape
from ..phantoms.lines import total
from .composition import check_nesting
from .covariance import AbstractCovarianceTerm
from .dose import absorbed_energy, estimate_dose
from .emission import Emission
from .layout import Layout
from .neighbours import Correlations
from .noise import RayNoise
from .scatter_sizes import ScatterNeeds
from .spectra import PerEnergy


class Classes(NamedTuple):
    """Background + signal against background + alternative, all placed in the scanner."""

    background: AbstractPhantom
    signal: AbstractPhantom
    alternative: AbstractPhantom | None

    def inserts(self) -> tuple[AbstractShape, ...]:
        """The shapes that differ between the classes."""
        return self.signal.shapes() + (self.alternative.shapes() if self.alternative else ())


class Spectra(NamedTuple):
    """Each channel's reading by energy, summing to one, and its photons on any common scale."""

    energies: PerEnergy
    shares: Float[Array, "channel #view 1 #bin energy"]
    photons: Float[Array, "channel #view 1 #bin"]


class AbstractMeasurement(Part):
    """The statistics of log-normalised data, on any patch of the detector."""

    # Whether a variance of the log data is one over a number of photons.
    counts_photons: ClassVar[bool] = False

    extra_noise: tuple[AbstractCovarianceTerm, ...] | None = component(
        "covariance terms of your own, added to each ray's noise",
        AbstractCovarianceTerm,
        many=True,
        default=None,
        kw_only=True,
    )

    @property
    def exposure_field(self) -> str:
        """The field to which every dose is proportional, in a model that counts photons."""
        return "photons"

    def sources(self) -> dict[str, "AbstractMeasurement"]:
        """The measurements that have a tube of their own, by the start of their paths."""
        return {"": self}

    def exposure(self) -> Scalar:
        """The photons or the mAs of all its sources."""
        return total(getattr(source, self.exposure_field) for source in self.sources().values())

    @property
    def num_channels(self) -> int:
        """With more than one, all its data have a leading axis of energy channels."""
        return 1

    @property
    def channel_shape(self) -> tuple[int, ...]:
        return (self.num_channels,) * (self.num_channels > 1)

    @property
    def shares_charge(self) -> bool:
        return False

    def correlations(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch
    ) -> Correlations:
        """Of each bin's channels with those of one neighbour, if it `shares_charge`."""
        raise NotImplementedError

    def blank_spectra(self, edges: set[float], patch: Patch) -> Spectra:
        """What each channel reads with no object, for materials with these absorption edges."""
        raise NotImplementedError

    @abc.abstractmethod
    def moments(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, subsamples: int
    ) -> tuple[PatchData, RayNoise]:
        """The mean and the noise of data from `background`, with evenly spaced rays in each bin."""

    @abc.abstractmethod
    def contrast(
        self, classes: Classes, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> tuple[PatchData, RayNoise]:
        """The difference of the two classes' means, and the noise that the observer meets."""

    def check(self, classes: Classes, geometry: AbstractGeometry) -> None:
        """Raise if this model cannot measure these phantoms with this scanner."""

    def in_scan(
        self, background: AbstractPhantom, geometry: AbstractGeometry, views: Views, layout: Layout
    ) -> Self:
        """A copy that has done the work which all patches of these `views` share."""
        return self

    def fits_layout(self) -> Bool[Array, ""] | bool:
        """After `in_scan`: whether the layout's sizes were enough for that work."""
        return True

    def for_water(self) -> Self:
        """A copy that gives the mean data of a water phantom, with no more work than that needs."""
        return self

    def emission(self, geometry: AbstractGeometry) -> Emission:
        """What its source sends."""
        raise ValueError(
            f"{type(self).__name__} has no photon count, so it has no dose. Use QuantumNoise or "
            "Polyenergetic."
        )

    def build_transported_emission(self, geometry: AbstractGeometry) -> Emission:
        """`emission`, with what decides how photon transport samples it."""
        return self.emission(geometry)

    def check_phantom(self, phantom: AbstractPhantom) -> None:
        """Raise if this model cannot tell how `phantom` attenuates."""

    def absorbed_energy(self, background: AbstractPhantom, geometry: AbstractGeometry) -> Scalar:
        """The energy, in mJ, that `background` absorbs over the scan: `diffho.dose` of a study."""
        self.check_phantom(background)
        check_nesting(background)
        return estimate_dose(absorbed_energy, self, (geometry, background, None)).value

    def scatter_to_primary(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> PatchData:
        """The ratio of their readings behind any grid, on a patch of one bin in every view."""
        name = type(self).__name__
        raise ValueError(f"{name} has no scatter. Use Polyenergetic, with scatter=Scatter().")

    def transports_photons(self) -> bool:
        """Whether its statistics need a Monte Carlo run."""
        return False

    def plan_scatter(self, background: AbstractPhantom, geometry: AbstractGeometry) -> ScatterNeeds:
        """For NumPy leaves: how finely its scatter must be tallied."""
        return ScatterNeeds()

    def work_per_ray(self) -> int:
        """The values that it computes for each ray."""
        return 1

    def margin(self) -> int:
        """Bins and rows at a patch's edge that blur makes inexact; patches get that many more."""
        return 0

    def focal_size(self) -> tuple[Real, ...]:
        """The sides of the focal spot in mm, along a row and along z."""
        return 0.0, 0.0

    def penumbra(self) -> Real:
        """How far, in mm at the source, rays start from the nominal focal point."""
        return 0.0

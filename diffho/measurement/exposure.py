"""What the models that count photons share: how many each ray gets, and their noise."""

import dataclasses
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar
from .._core.fields import VECTOR, choice, quantity
from ..geometry import AbstractGeometry, Patch
from ..geometry.patches import PatchData
from ..geometry.upright import PerView
from .base import AbstractMeasurement, Classes
from .collimation import Collimation
from .emission import Emission, SearchSampling


class AbstractExposure(AbstractMeasurement):
    """A scan with `photons` aimed at the detector, counted before any bowtie and the object."""

    counts_photons: ClassVar[bool] = True

    photons: Scalar = quantity("the scan's total, shared by all rays", "photons", "positive")
    tube_current: Float[Array, " view"] | None = quantity(
        "each view's share of the photons, on any scale; equal if left out",
        sign="positive",
        shapes=VECTOR,
        default=None,
        kw_only=True,
    )
    blank_scan_noise: bool = choice("whether the blank scan is noisy", True, False, kw_only=True)
    # Set only on the study that a search traces.
    search_sampling: SearchSampling | None = eqx.field(default=None, kw_only=True, repr=False)

    def check(self, classes: Classes, geometry: AbstractGeometry) -> None:
        self._check_views(geometry)
        super().check(classes, geometry)

    def _check_views(self, geometry: AbstractGeometry) -> None:
        if self.tube_current is not None and len(self.tube_current) != geometry.num_views:
            raise ValueError(
                f"{type(self).__name__}.tube_current has {len(self.tube_current)} values for "
                f"{geometry.num_views} views. Give one for each view."
            )

    def _shared_among_views(self, total: Scalar, geometry: AbstractGeometry) -> PerView:
        self._check_views(geometry)
        mean = total / float(geometry.num_views)
        if self.tube_current is None:
            return jnp.broadcast_to(mean, (geometry.num_views,))
        return mean * (self.tube_current / self.tube_current.mean())

    def build_transported_emission(self, geometry: AbstractGeometry) -> Emission:
        """`emission`, with what decides how photon transport samples it."""
        emission, search = self.emission(geometry), self.search_sampling
        return dataclasses.replace(emission, tube_current=self.tube_current, search=search)

    def photons_per_ray(self, geometry: AbstractGeometry) -> PerView:
        """The photons aimed at one bin, in each view. With `mas`, at the detector's middle."""
        emission = self.emission(geometry)
        sent = emission.per_view / float(math.prod(geometry.detector_shape))
        if not emission.per_steradian:
            return sent
        beam = Collimation.of(geometry)
        return sent * beam.solid_angle(beam.ahead)

    def _photons_on(
        self, geometry: AbstractGeometry, patch: Patch
    ) -> Float[Array, "view #row #bin"]:
        emission = self.emission(geometry)
        sent = emission.per_view / float(math.prod(geometry.detector_shape))
        sent = sent[patch.views.index][:, None, None]
        return (
            sent * Collimation.of(geometry).solid_angles(patch) if emission.per_steradian else sent
        )

    def _with_blank_scan(self, scan: PatchData, blank: Real) -> PatchData:
        """A term of the log data's variance, from those of the two readings."""
        return scan + blank if self.blank_scan_noise else scan

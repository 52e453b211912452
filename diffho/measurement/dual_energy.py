"""Two scans of the same rays, each with its own tube."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.arrays import Real, T
from .._core.fields import component
from .._core.parts import Requirement
from ..geometry import AbstractGeometry, Patch, Views
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom
from .base import AbstractMeasurement, Classes, Spectra
from .layout import Layout
from .noise import RayNoise
from .polyenergetic import Polyenergetic
from .scatter_sizes import ScatterNeeds

# What describes the one detector, the one focal spot and the one unit of exposure.
COMMON = ("blur", "blur_support", "focal_spot", "exposure_field")


def _stacked(low: T, high: T) -> T:
    return jax.tree.map(lambda a, b: jnp.stack(jnp.broadcast_arrays(a, b)), low, high)


@final
class DualEnergy(AbstractMeasurement):
    """Two measurements of the same rays, with independent noise, as two energy channels."""

    counts_photons: ClassVar[bool] = True

    low: Polyenergetic = component("the softer beam", Polyenergetic)
    high: Polyenergetic = component("the harder beam", Polyenergetic)

    def completed(self) -> dict[str, object]:
        for path, source in self.sources().items():
            if source.channel_shape or source.shares_charge or source.extra_noise:
                raise ValueError(
                    f"DualEnergy.{path[:-1]} cannot have several thresholds, charge_sharing or "
                    "extra_noise. Give extra_noise to the DualEnergy itself."
                )
        for name in COMMON:
            low, high = getattr(self.low, name), getattr(self.high, name)
            is_static = isinstance(low, int | str)
            if (
                low != high
                if is_static
                else np.shape(low) != np.shape(high) or (low is None) != (high is None)
            ):
                what = "mas, or both photons" if name == "exposure_field" else f"the same {name}"
                raise ValueError(f"DualEnergy.low and high must both have {what}.")
        return {}

    def requirements(self) -> Iterator[Requirement]:
        for name in ("blur", "focal_spot"):
            if (low := getattr(self.low, name)) is not None:
                yield (
                    (low == getattr(self.high, name)).all(),
                    f"DualEnergy.low and high must both have the same {name}.",
                )

    @property
    def exposure_field(self) -> str:
        return self.low.exposure_field

    @property
    def num_channels(self) -> int:
        return 2

    def sources(self) -> dict[str, AbstractMeasurement]:
        return {"low.": self.low, "high.": self.high}

    def _each(self, change: Callable[[Polyenergetic], Polyenergetic]) -> Self:
        return self.unchecked(**vars(self) | {"low": change(self.low), "high": change(self.high)})

    def _both(
        self, of: Callable[[Polyenergetic], tuple[PatchData, RayNoise]]
    ) -> tuple[PatchData, RayNoise]:
        (low, low_noise), (high, high_noise) = of(self.low), of(self.high)
        return _stacked(low, high), low_noise.map(_stacked, high_noise)

    def moments(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, subsamples: int
    ) -> tuple[PatchData, RayNoise]:
        return self._both(lambda one: one.moments(background, geometry, patch, subsamples))

    def contrast(
        self, classes: Classes, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> tuple[PatchData, RayNoise]:
        return self._both(lambda one: one.contrast(classes, geometry, patch, layout))

    def scatter_to_primary(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> PatchData:
        scan = (background, geometry, patch, layout)
        return _stacked(self.low.scatter_to_primary(*scan), self.high.scatter_to_primary(*scan))

    def plan_scatter(self, background: AbstractPhantom, geometry: AbstractGeometry) -> ScatterNeeds:
        low, high = (one.plan_scatter(background, geometry) for one in (self.low, self.high))
        return ScatterNeeds(*map(max, low, high))

    def blank_spectra(self, edges: set[float], patch: Patch) -> Spectra:
        low, high = (one.blank_spectra(edges, patch) for one in (self.low, self.high))
        ends = [(0, len(high.energies)), (len(low.energies), 0)]
        shares = (
            jnp.pad(x.shares[0], [(0, 0)] * 3 + [end])
            for x, end in zip((low, high), ends, strict=True)
        )
        energies = jnp.concatenate([low.energies, high.energies])
        return Spectra(energies, _stacked(*shares), _stacked(low.photons[0], high.photons[0]))

    def check(self, classes: Classes, geometry: AbstractGeometry) -> None:
        for source in self.sources().values():
            source.check(classes, geometry)

    def in_scan(
        self, background: AbstractPhantom, geometry: AbstractGeometry, views: Views, layout: Layout
    ) -> Self:
        return self._each(lambda one: one.in_scan(background, geometry, views, layout))

    def fits_layout(self) -> Bool[Array, ""] | bool:
        return self.low.fits_layout() & self.high.fits_layout()

    def for_water(self) -> Self:
        return self._each(Polyenergetic.for_water)

    def transports_photons(self) -> bool:
        return self.low.transports_photons() or self.high.transports_photons()

    def work_per_ray(self) -> int:
        return self.low.work_per_ray() + self.high.work_per_ray()

    def margin(self) -> int:
        return self.low.margin()

    def focal_size(self) -> tuple[Real, ...]:
        return self.low.focal_size()

    def penumbra(self) -> Real:
        return self.low.penumbra()

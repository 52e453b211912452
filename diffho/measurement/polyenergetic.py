"""Data from a spectrum of photons: beam hardening, detector response, blur and their noise."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import HIGHEST, Real, Scalar, on_host, per_axis
from .._core.batching import batch_size, map_views
from .._core.fields import choice, component, count, quantity
from .._core.parts import Requirement
from ..geometry import AbstractGeometry, Patch, Rays, Views
from ..geometry.patches import PatchData
from ..phantoms import AbstractPhantom, AbstractShape
from ..phantoms.materials import absorption_edges
from .base import Classes, Spectra
from .bins import bin_means
from .bowtie import Bowtie
from .composition import Composition
from .detectors import (
    AbstractDetector,
    EnergyIntegrating,
    PerChannel,
    blur_taps,
    support_needed,
)
from .emission import Emission
from .exposure import AbstractExposure
from .layout import FOCAL_SAMPLES, Layout
from .neighbours import Correlations, around
from .noise import Blur, RayNoise
from .quadrature import condensed, shared_lines
from .scatter import Scatter, ScatterField
from .scatter_sizes import ScatterNeeds
from .spectra import AbstractSpectrum, PerEnergy
from .water import water_corrected

ONCE_OR_EACH_WAY = ((), (2,))
# Stands in for the share of the photons in a channel that has none.
TRACE = 1e-18

Readings = Float[Array, "reading *channel view row bin"]


@final
class Polyenergetic(AbstractExposure):
    """Data −log(reading / blank scan's reading), to first order in the noise."""

    photons: Scalar = quantity(
        "the scan's total behind the filters, shared by all rays",
        "photons",
        "positive",
        default=None,
    )
    spectrum: AbstractSpectrum = component(
        "the beam, before any bowtie", AbstractSpectrum, default=None
    )
    mas: Scalar | None = quantity(
        "in place of photons: the whole scan's charge, at the tube",
        "mAs",
        "positive",
        default=None,
        kw_only=True,
    )
    detector: AbstractDetector = component(
        "what a photon adds to a reading", AbstractDetector, default=EnergyIntegrating, kw_only=True
    )
    bowtie: Bowtie | None = component("a shaped filter", Bowtie, default=None, kw_only=True)
    scatter: Scatter | None = component(
        "scatter at the detector; left out, none", Scatter, default=None, kw_only=True
    )
    water_correction: bool = choice(
        "whether the data are made linear in the thickness of water", False, True, kw_only=True
    )
    blur: Float[Array, "*#axis"] | None = quantity(
        "FWHM of the detector's blur, once or as (along a row, along z)",
        "mm",
        "non-negative",
        shapes=ONCE_OR_EACH_WAY,
        default=None,
        kw_only=True,
    )
    focal_spot: Float[Array, "*#axis"] | None = quantity(
        "side of a uniform focal spot, once or as (along a row, along z)",
        "mm",
        "non-negative",
        shapes=ONCE_OR_EACH_WAY,
        default=None,
        kw_only=True,
    )
    blur_support: int = count("bins each side that blur reaches", 64, default=4, kw_only=True)
    focal_samples: int | None = count(
        "points on the focal spot, each way; left out, enough", 64, default=None, kw_only=True
    )
    num_energies: int = count(
        "energies that stand for the spectrum", 4096, minimum=2, default=24, kw_only=True
    )

    def completed(self) -> dict[str, object]:
        if self.spectrum is None:
            raise ValueError("Polyenergetic needs a spectrum, such as TubeSpectrum(120).")
        if (self.photons is None) == (self.mas is None):
            got = "neither" if self.mas is None else "both"
            raise ValueError(f"Polyenergetic needs either mas or photons; got {got}.")
        if self.shares_charge and self.blur is not None:
            raise ValueError(
                "Polyenergetic.blur is a scintillator's, and cannot be combined with a counter's "
                "charge_sharing, which already spreads its counts."
            )
        has_output = self.spectrum.output_unit is not None or self.spectrum.calibration is not None
        if self.mas is not None and not has_output:
            raise ValueError(
                "mas needs the tube's output, and a Spectrum's fluence is on any scale. Give it "
                "calibration=1 if its fluence is in photons per mm² and mAs at 1 m, or if you will "
                "then use diffho.calibrated. A TubeSpectrum knows its output."
            )
        return {}

    def rebuilt(self, changes: dict[str, object]) -> Self:
        if changes.get("mas" if self.mas is None else "photons") is None:
            return super().rebuilt(changes)
        dtype = getattr(self, self.exposure_field).dtype
        return super().rebuilt({self.exposure_field: None} | changes).astype(dtype)

    @property
    def exposure_field(self) -> str:
        return "photons" if self.mas is None else "mas"

    @property
    def num_channels(self) -> int:
        return self.detector.num_channels

    @property
    def shares_charge(self) -> bool:
        return self.detector.shares_charge

    def requirements(self) -> Iterator[Requirement]:
        yield from self.detector.requirements_for(*self.spectrum.unfiltered())

    def check(self, classes: Classes, geometry: AbstractGeometry) -> None:
        super().check(classes, geometry)
        of_source = (self.mas, self.bowtie, self.focal_spot)
        if geometry.is_parallel and any(x is not None for x in of_source):
            raise ValueError(
                "A parallel beam has no fan and no source: no bowtie or focal_spot, and photons "
                "in place of mas."
            )
        if geometry.is_parallel and self.transports_photons():
            raise ValueError(
                "A parallel beam has no air gap, so its scatter cannot be computed. State it, as "
                "Scatter(ratio=…), or use a FanBeam or a ConeBeam."
            )
        if (known := on_host((self.blur, self.focal_spot, geometry))) is None:
            return
        blur, spot, geometry = known
        if blur is not None:
            needed = support_needed(max(_in_bins(blur, geometry)))
            if needed > self.blur_support:
                raise ValueError(
                    f"Polyenergetic.blur is too wide for blur_support={self.blur_support} with "
                    f"these bins. Raise blur_support to {math.ceil(needed)}."
                )
        if spot is not None and self.focal_samples is not None:
            lever = abs(float(geometry.magnification()) - 1)
            needed = 2 * lever * max(_in_bins(spot, geometry))
            if needed > self.focal_samples:
                raise ValueError(
                    f"Polyenergetic.focal_spot is too wide for focal_samples={self.focal_samples} "
                    f"with these bins. Raise focal_samples to {math.ceil(needed)}."
                )

    def work_per_ray(self) -> int:
        return (
            self.num_energies
            * self.num_channels
            * (1 if self.focal_spot is None else FOCAL_SAMPLES[0])
        )

    def margin(self) -> int:
        return int(self.shares_charge) if self.blur is None else self.blur_support

    def focal_size(self) -> tuple[Real, ...]:
        return per_axis(0.0 if self.focal_spot is None else self.focal_spot, 2)

    def penumbra(self) -> Real:
        return 0.0 if self.focal_spot is None else self.focal_spot.max() / 2

    def emission(self, geometry: AbstractGeometry) -> Emission:
        # A square millimetre at 1 m is a millionth of a steradian.
        total = self.photons if self.mas is None else self.mas * (1e6 * self.spectrum.output())
        per_view = self._shared_among_views(total, geometry)
        beam, per_steradian = self.spectrum, self.mas is not None
        return Emission(*beam.bins(), per_view, self.bowtie, per_steradian, beam.voltages())

    def transports_photons(self) -> bool:
        return self.scatter is not None and self.scatter.ratio is None

    def plan_scatter(self, background: AbstractPhantom, geometry: AbstractGeometry) -> ScatterNeeds:
        if self.scatter is None or not self.transports_photons():
            return ScatterNeeds()
        return ScatterNeeds.from_scan(background, geometry, self.scatter.tolerance)

    def in_scan(
        self, background: AbstractPhantom, geometry: AbstractGeometry, views: Views, layout: Layout
    ) -> Self:
        if self.scatter is None:
            return self
        scan = (self.build_transported_emission(geometry), geometry, background, self.detector)
        field = self.scatter.compute_field(*scan, views, layout.scatter)
        return self.unchecked(**vars(self) | {"scatter": field})

    def fits_layout(self) -> Bool[Array, ""] | bool:
        nodes = self.scatter.nodes if isinstance(self.scatter, ScatterField) else None
        return nodes is None or nodes.is_dense_enough

    def for_water(self) -> Self:
        return self.unchecked(**vars(self) | {"scatter": None})

    def scatter_to_primary(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> PatchData:
        if self.scatter is None:
            raise ValueError("Polyenergetic.scatter is not set. Give it diffho.Scatter().")
        scan = (self.build_transported_emission(geometry), geometry, background, self.detector)
        field = self.scatter.compute_at_bins(*scan, patch, layout.scatter)
        (_, primary), _ = self.for_water()._readings(background, [None], geometry, patch, 1)
        scattered = field.moment(1, patch, primary, self._photons_on(geometry, patch))
        return scattered / (field.primary_share * primary)

    def moments(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch, subsamples: int
    ) -> tuple[PatchData, RayNoise]:
        means, variances = self._readings(background, [None], geometry, patch, subsamples)
        blurred = _Blurred(self._blur(geometry), patch)
        read = blurred(means)
        noise = self._noise(means, variances, read, blurred, self._photons_on(geometry, patch))
        mean = jnp.log(read[0] / read[1])
        if not self.water_correction:
            return mean, noise
        mean, slope = self._as_water(mean, patch)
        return mean, noise.weighted(slope)

    def contrast(
        self, classes: Classes, geometry: AbstractGeometry, patch: Patch, layout: Layout
    ) -> tuple[PatchData, RayNoise]:
        sampling = layout.subsamples or classes.inserts()
        means, variances = self._readings(
            classes.background, classes[1:], geometry, patch, sampling, layout.focal_samples
        )
        blurred = _Blurred(self._blur(geometry), patch)
        read, photons = blurred(means), self._photons_on(geometry, patch)
        blank, first, second, loss = read
        share = loss / second
        weak = abs(share) < 0.5
        mean = jnp.where(weak, -jnp.log1p(-jnp.where(weak, share, 0)), jnp.log(second / first))
        noise = self._noise(means[:3], variances, read[:3], blurred, photons)
        if not self.water_correction:
            return mean, noise
        # The slope midway between the classes keeps a weak signal clear of rounding.
        _, slope = self._as_water(jnp.log(blank / second) + mean / 2, patch)
        return slope * mean, noise.weighted(slope)

    def _as_water(self, data: PatchData, patch: Patch) -> tuple[PatchData, PatchData]:
        """The corrected data, and their slope against the given ones."""
        energies, shares, _ = self._detected(set())
        nominal = self.spectrum.mean_energy()

        def corrected(data: PatchData, shares: PerEnergy) -> tuple[PatchData, PatchData]:
            weights = shares * self.detector.gain(energies)
            return water_corrected(data, patch, energies, weights, self.bowtie, nominal)

        return (jax.vmap(corrected) if self.channel_shape else corrected)(data, shares)

    def _bowtie_passes(
        self, patch: Patch, energies: PerEnergy
    ) -> Float[Array, "#view 1 #bin energy"]:
        if self.bowtie is None:
            return jnp.ones((1, 1, 1, len(energies)), energies.dtype)
        return self.bowtie.transmission(patch.rays().fan_angle, energies)

    def blank_spectra(self, edges: set[float], patch: Patch) -> Spectra:
        energies, shares, _ = self._detected(edges)
        gain = self.detector.gain(energies)
        parts = (shares * gain).reshape(-1, 1, 1, 1, len(energies))
        parts *= self._bowtie_passes(patch, energies)
        readings = jnp.maximum(parts.sum(-1), TRACE)
        sent = self.photons if self.mas is None else self.mas * self.spectrum.output()
        photons = sent * readings * (readings / jnp.maximum((parts * gain).sum(-1), TRACE))
        return Spectra(energies, parts / readings[..., None], photons)

    def correlations(
        self, background: AbstractPhantom, geometry: AbstractGeometry, patch: Patch
    ) -> Correlations:
        under, (fine, beam) = Composition.of(background), self.spectrum.bins()
        energies, counts, onto = self._detected(under.edges())
        pairs, passed = (
            onto(beam * self.detector.pairs(fine)),
            under.projector(energies)(patch.rays()),
        )
        # Only ratios matter, so the deepest rays are kept from rounding to zero.
        passed = jnp.exp(passed.min(-1, keepdims=True) - passed) * self._bowtie_passes(
            patch, energies
        )
        # A photon may fall in either bin, and it has four neighbours to choose from.
        shared = _weighted((pairs + pairs.swapaxes(0, 1)) / 4, passed)
        scale = jax.lax.rsqrt(jnp.maximum(_weighted(counts.reshape(len(pairs), -1), passed), TRACE))
        return patch.filled(jnp.clip(shared * scale * scale[:, None], 0, 0.25))

    def _detected(
        self, edges: set[float]
    ) -> tuple[PerEnergy, PerChannel, Callable[[Array], Array]]:
        """A few energies that stand for the beam, and the share of it that is detected at each.

        With them comes the map from the spectrum's own energies, if it `shares_charge`.
        """
        (energies, shares), highest = self.spectrum.bins(), self.spectrum.highest_energy()
        shares = shares * self.detector.detected(energies)
        if self.bowtie is not None:
            edges = edges | set(absorption_edges(self.bowtie.material.name))
        if not (self.channel_shape or self.shares_charge):
            return *condensed(energies, shares, self.num_energies, highest, edges), jnp.asarray
        energies, matrix = shared_lines(energies, self.num_energies, highest, edges)

        def onto(values: Array) -> Array:
            return jnp.matmul(values, matrix, precision=HIGHEST)

        return energies, onto(shares), onto

    def _blur(self, geometry: AbstractGeometry) -> Blur | None:
        if self.blur is None:
            return None
        along, *up = (blur_taps(x, self.blur_support) for x in _in_bins(self.blur, geometry))
        return Blur(up[0] if up else jnp.ones(1, along.dtype), along)

    def _focal_points(
        self, geometry: AbstractGeometry, chosen: int
    ) -> Float[Array, "point 2"] | None:
        if self.focal_spot is None:
            return None
        # Evenly weighted midpoints, stretched to have the uniform spot's variance.
        n = self.focal_samples or chosen
        places = (np.arange(n) - (n - 1) / 2) / math.sqrt(max(n * n - 1, 1))
        points = np.stack(np.meshgrid(places if geometry.has_height else 0, places), -1)
        sides = jnp.stack(per_axis(self.focal_spot, 2)[::-1])
        return points.reshape(-1, 2).astype(sides.dtype) * sides

    def _readings(
        self,
        background: AbstractPhantom,
        inserts: Sequence[AbstractPhantom | None],
        geometry: AbstractGeometry,
        patch: Patch,
        sampling: int | Sequence[AbstractShape],
        focal_samples: int = FOCAL_SAMPLES[0],
    ) -> tuple[Readings, Readings]:
        """Means and quantum variances before blur, per photon sent: blank scan, then each insert.

        With two inserts the means have one more item, the second's less the first's.
        """
        under = Composition.of(background)
        changes = [None if x is None else Composition.of(x, under) for x in inserts]
        edges = under.edges().union(*(change.edges() for change in changes if change))
        energies, shares, onto = self._detected(edges)
        gain, focal_points = (
            self.detector.gain(energies),
            self._focal_points(geometry, focal_samples),
        )
        # What a photon adds to a reading, and either to its variance or to the neighbours' ones.
        second = shares * gain**2
        if self.shares_charge:
            fine, beam = self.spectrum.bins()
            second = onto(beam * self.detector.spilled(fine))
        tables = jnp.stack([shares * gain, second])
        through = under.projector(energies)
        extras = [change and change.projector(energies) for change in changes]

        def transmissions(rays: Rays) -> list[Array]:
            passed = jnp.exp(-through(rays))
            added = [extra(rays) if extra else 0.0 for extra in extras]
            terms = [passed * jnp.exp(-x) for x in added]
            if len(added) == 2:
                # A weak signal would be lost in the rounding of the two transmissions.
                terms.append(passed * (jnp.expm1(-added[1]) - jnp.expm1(-added[0])))
            return terms

        def of_views(patch: Patch) -> list[Array]:
            # Out here, the bowtie's gradient need not trace the rays again.
            blank = self._bowtie_passes(patch, energies)
            averages = bin_means(
                transmissions, patch, geometry, sampling, focal_points, len(energies)
            )
            return [
                patch.filled(_weighted(tables, x)) for x in (blank, *(blank * x for x in averages))
            ]

        size = batch_size(len(patch.views), math.prod(patch.shape) * len(energies), cpu=2**19)
        sums = map_views(of_views, patch, size)
        means, variances = [x[0] for x in sums], [x[1] for x in sums[:3]]
        if self.shares_charge:
            means = [own + around(spilled, "edge") / 4 - spilled for own, spilled in sums]
            variances = means[:3]
        # A ray that nothing gets through is given a huge variance, but not an infinite one.
        least = float(jnp.finfo(gain.dtype).tiny) ** 0.25
        least_mean = least * (tables[0].sum() + TRACE)
        least_variance = least_mean if self.shares_charge else least * (tables[1].sum() + TRACE)
        field: object = self.scatter
        if isinstance(field, Scatter):
            # Outside a scan, as when data are decomposed, no layout has been fitted.
            field = self.in_scan(background, geometry, geometry.views(), Layout()).scatter
        if isinstance(field, ScatterField):
            photons = self._photons_on(geometry, patch)
            # Scatter's mean is taken as corrected, and the blank scan has none.
            added = [field.moment(2, patch, x, photons) for x in variances[1:]]
            means, variances = ([x * field.primary_share for x in y] for y in (means, variances))
            variances[1:] = map(jnp.add, variances[1:], added)
        means[:3] = [jnp.maximum(x, least_mean) for x in means[:3]]
        return jnp.stack(means), jnp.maximum(jnp.stack(variances), least_variance)

    def _noise(
        self,
        means: Readings,
        variances: Readings,
        read: Readings,
        blurred: "_Blurred",
        photons: Float[Array, "view #row #bin"],
    ) -> RayNoise:
        """The log data's covariance, averaged over the inserts. `read` is `means` after blur."""

        def combined(terms: Readings) -> PatchData:
            return self._with_blank_scan(terms[1:].mean(0), terms[0])

        quantum = combined(blurred(variances, power=2) / read / (photons * read))
        electronic = combined((photons * read) ** -2 * self.detector.readout_variance())
        if blurred.blur is None:
            return RayNoise(quantum + electronic)
        # The readings' correlated terms have to share one `spread`; `scale` restores the diagonal.
        spread = combined(variances * (means[1:].mean(0) / means) ** 2)
        scale = jnp.sqrt(quantum / blurred(spread, power=2))
        inside = blurred.patch.on_detector()
        spread, scale = jnp.where(inside, spread, 0), jnp.where(inside, scale, 0)
        return RayNoise(electronic + jnp.where(inside, 0, quantum), spread, scale, blurred.blur)


def _weighted(
    tables: Float[Array, "*table energy"], beams: Array
) -> Float[Array, "*table view row bin"]:
    return jnp.einsum("...e,vrbe->...vrb", tables, beams, precision=HIGHEST)


def _in_bins(size: Real, geometry: AbstractGeometry) -> list[Scalar]:
    """A size in mm at the detector, in bins and, for a cone beam, in rows."""
    pitches = geometry.pitches()
    return [x / pitch for x, pitch in zip(per_axis(size, 2), pitches, strict=False)]


class _Blurred(NamedTuple):
    """The detector's blur on a patch, which may hang over the detector's edge."""

    blur: Blur | None
    patch: Patch

    def __call__(self, data: Array, power: int = 1) -> Array:
        if self.blur is None:
            return data
        blur, inside = jax.tree.map(lambda taps: taps**power, self.blur), self.patch.on_detector()
        return jnp.where(inside, blur(jnp.where(inside, data, 0)), data)

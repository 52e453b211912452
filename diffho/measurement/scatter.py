"""Scatter at the detector, computed by forced detection or stated as a ratio."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Real, Scalar, one_or_nan
from .._core.fields import MAX_TOLERANCE, component, count, quantity, setting
from .._core.parts import Part, Requirement
from ..geometry import AbstractGeometry, Patch, Views
from ..geometry.patches import PatchData
from ..geometry.upright import PerView
from ..phantoms import AbstractPhantom
from ..phantoms.lines import along, dot, total
from .detectors import AbstractDetector
from .emission import Emission
from .scatter_sizes import ScatterSizes, compute_node_spacing
from .transport import cross_sections as tables
from .transport.medium import Medium, look_up
from .transport.response import AbstractScore, Sampling, Scorer, compute_response
from .transport.source import Source
from .transport.view_nodes import ViewNodes
from .transport.walk import Step

# So many neighbouring energies share one value of the detector's response.
RESPONSE_STEP = 16
# A collision nearer to the detector than this, in mm, counts as this far, which bounds its weight.
NEAREST = 5.0
# Noise depends on primary plus scatter. Scatter that is weaker than this fraction of the primary
# beam is computed to the tolerance of that fraction, since its own hardly matters.
PRIMARY_FRACTION = 0.25


@final
class AntiScatterGrid(Part):
    """A grid before the detector, which passes the same shares at every energy and angle."""

    primary: Scalar = quantity("the share of the primary beam that it passes", sign="positive")
    scatter: Scalar = quantity("the share of the scatter that it passes", sign="non-negative")

    def requirements(self) -> Iterator[Requirement]:
        for name in ("primary", "scatter"):
            yield (
                getattr(self, name) <= 1,
                f"AntiScatterGrid.{name} is above 1, but a grid cannot pass more than it gets. "
                "It is a fraction, not a percentage.",
            )


class ScatterField(eqx.Module):
    """One scan's scatter: a `ratio`, or the mean and the variance that it adds to a reading."""

    primary_share: Real
    scatter_share: Real
    ratio: Scalar | None = None
    # For each photon that a view sends, in a bin as large as the detector.
    moments: Float[Array, "node 2 *channel up across"] | None = None
    nodes: ViewNodes | None = None
    photons_per_bin: PerView | None = None

    def moment(self, power: int, patch: Patch, primary: PatchData, photons: Array) -> PatchData:
        """Σ gain^power over the scatter that is detected, for each of a bin's `photons`.

        `primary` is the same for the primary beam, before the grid.
        """
        if self.ratio is not None:
            return self.scatter_share * self.ratio * primary
        assert self.moments is not None and self.nodes and self.photons_per_bin is not None
        views = patch.views
        values = self.nodes.interpolate(self.moments[:, power - 1], views.index)
        values = jnp.moveaxis(values, 0, -3) * self.photons_per_bin[views.index, None, None]
        up, across = (
            jnp.take(_build_spline(point_count, size).astype(values.dtype), index, 0, mode="clip")
            for point_count, size, index in (
                (values.shape[-2], views.num_rows, patch.rows()[:, :, 0]),
                (values.shape[-1], views.num_bins, patch.bins()[:, 0]),
            )
        )
        by_row = (up[..., None] * values[..., None, :, :]).sum(-2)
        result = jnp.einsum("...vra,vba->...vrb", by_row, across, precision=HIGHEST)
        return self.scatter_share * jnp.maximum(result, 0) / photons


def _space_points(point_count: int) -> np.ndarray:
    return np.linspace(-0.5, 0.5, point_count) if point_count > 1 else np.zeros(1)


def _build_spline(point_count: int, size: int) -> Float[np.ndarray, "size point"]:
    """The weights of a cubic spline through `_space_points`, at the centres of `size` bins."""
    from scipy.interpolate import CubicSpline

    if point_count == 1:
        return np.ones((size, 1))
    spline = CubicSpline(_space_points(point_count), np.eye(point_count))
    return spline((np.arange(size) + 0.5) / size - 0.5)


@final
class Scatter(Part):
    """Scattered photons add to each reading's noise. Their mean is taken as corrected."""

    ratio: Scalar | None = quantity(
        "scatter over primary in every bin, before any grid; left out, it is computed",
        sign="non-negative",
        default=None,
        kw_only=True,
    )
    grid: AntiScatterGrid | None = component(
        "an anti-scatter grid", AntiScatterGrid, default=None, kw_only=True
    )
    tolerance: float = setting(
        "relative error of computed scatter",
        maximum=MAX_TOLERANCE,
        default=0.02,
        kw_only=True,
    )
    seed: int = count("picks the random numbers", 2**31, minimum=0, default=0, kw_only=True)

    def compute_field(
        self,
        emission: Emission,
        geometry: AbstractGeometry,
        background: AbstractPhantom,
        detector: AbstractDetector,
        views: Views,
        sizes: ScatterSizes,
    ) -> ScatterField:
        """On the whole detector, in `views` alone."""
        if self.ratio is not None:
            return ScatterField(*self._get_grid_shares(), self.ratio)
        is_correlated = emission.search is not None and emission.search.resolves_views
        nodes = self._select_nodes(geometry, views, sizes, is_correlated)
        has_points = sizes.has_enough_points(background, views, self.tolerance)
        nodes = dataclasses.replace(nodes, is_dense_enough=nodes.is_dense_enough & has_points)
        v, u = np.meshgrid(*map(_space_points, sizes.get_point_counts(views)), indexing="ij")
        score = _ForcedDetection(
            detector.without_readout(), u[..., None], v[..., None], PRIMARY_FRACTION
        )
        return self._transport(emission, geometry, background, score, nodes)

    def compute_at_bins(
        self,
        emission: Emission,
        geometry: AbstractGeometry,
        background: AbstractPhantom,
        detector: AbstractDetector,
        patch: Patch,
        sizes: ScatterSizes,
    ) -> ScatterField:
        """In the one bin that `patch` has in every view. Each view meets `tolerance` on its own."""
        if self.ratio is not None:
            return ScatterField(*self._get_grid_shares(), self.ratio)
        nodes = self._select_nodes(geometry, patch.views, sizes, is_correlated=True)
        v, u = (
            ((index[None, None, nodes.views] + 0.5) / size - 0.5).astype(np.float32)
            for index, size in zip(
                (patch.first_row, patch.first_bin), geometry.detector_shape, strict=True
            )
        )
        score = _ForcedDetection(detector.without_readout(), u, v)
        return self._transport(emission, geometry, background, score, nodes)

    def _get_grid_shares(self) -> tuple[Real, Real]:
        return (1.0, 1.0) if self.grid is None else (self.grid.primary, self.grid.scatter)

    def _select_nodes(
        self, geometry: AbstractGeometry, views: Views, sizes: ScatterSizes, is_correlated: Any
    ) -> ViewNodes:
        spacing = compute_node_spacing(self.tolerance)
        return ViewNodes.from_views(views, geometry.num_views, sizes.stride, spacing, is_correlated)

    def _transport(
        self,
        emission: Emission,
        geometry: AbstractGeometry,
        background: AbstractPhantom,
        score: "_ForcedDetection",
        nodes: ViewNodes,
    ) -> ScatterField:
        sampling = Sampling(jnp.array([self.seed, 0], np.uint32), self.tolerance)
        response = compute_response(emission, geometry, background, score, nodes, sampling)
        totals = response.totals[:, 1:]
        totals *= one_or_nan(response.is_precise & nodes.is_dense_enough, totals)
        channels = (score.detector.num_channels,) * (score.detector.num_channels > 1)
        moments = totals.reshape(-1, 2, *channels, *score.u.shape[:2])
        photons_per_bin = emission.per_view / float(math.prod(geometry.detector_shape))
        return ScatterField(*self._get_grid_shares(), None, moments, nodes, photons_per_bin)


@final
class _ForcedDetection(AbstractScore):
    """Each collision sends its probability of arriving there to every point (u, v) of the detector.

    The totals are the mean reading at the middle point, and then the means and the variances at all
    the points, for a bin as large as the detector.
    """

    fan_count: ClassVar[int] = 16
    is_transmitted: ClassVar[bool] = True

    detector: AbstractDetector
    u: Float[Array | np.ndarray, "up across #node"]
    v: Float[Array | np.ndarray, "up across #node"]
    # Scatter below this fraction of a view's weakest primary reading need not be as precise.
    primary_fraction: float = eqx.field(static=True, default=0.0)

    def scorer(self, source: Source, medium: Medium) -> Scorer:
        beam = source.beam
        u, v = (x.reshape(-1, x.shape[-1]) for x in (self.u, self.v))
        shape = (len(u), len(beam.diverges))
        ends = [jnp.broadcast_to(x, shape) for x in along(*beam.ray(u, v), 1.0)]
        normals = [jnp.broadcast_to(x, shape) for x in beam.area(jnp.asarray(u))]
        middles = tables.tabulated_energies()[RESPONSE_STEP // 2 :: RESPONSE_STEP]
        energies = jnp.asarray(middles, np.float32)
        detected = self.detector.detected(energies).reshape(-1, len(energies))
        gains = self.detector.gain(energies)
        first_of_point = np.arange(len(u), dtype=np.int32)[:, None] * shape[1]

        def score(step: Step) -> Float[Array, "total photon"]:
            _, heading, energy, _, view, _ = step.photons.emitted
            end, normal = ([look_up(x, first_of_point + view) for x in y] for y in (ends, normals))
            reach = along(end, step.point, -1.0)
            distance = jnp.sqrt(dot(reach, reach))
            x, y, z = (part * (1 / distance) for part in reach)
            bend = jnp.clip(1 - dot(heading, (x, y, z)), 0, 2)
            solid_angle = (
                jnp.maximum(dot(normal, (x, y, z)), 0) / jnp.maximum(distance, NEAREST) ** 2
            )
            lengths = medium.path_lengths(step.point, (x, y, z), distance, step.chance)
            momentum = tables.momentum_index(energy, bend)
            after = (
                step.energy_index,
                tables.energy_index(energy * tables.kept_share(energy, bend)),
            )
            mean = variance = jnp.zeros((1, *bend.shape), bend.dtype)
            for kind, law in enumerate(tables.angular_laws(energy, bend)):
                chance = law * total(
                    density
                    * look_up(table.scales[kind], step.energy_index)
                    * look_up(table.form_factors[kind], momentum)
                    for density, table in zip(step.densities, medium.tables, strict=True)
                )
                depth = medium.compute_depth(lengths, step.photons.as_water, after[kind])
                chance *= jnp.exp(-depth)
                gain = look_up(gains, after[kind] // RESPONSE_STEP)
                counts = jnp.stack([look_up(x, after[kind] // RESPONSE_STEP) for x in detected])
                # Coherent scattering leaves one energy for all the points.
                counts = counts.reshape(len(detected), -1, bend.shape[-1])
                reading = chance * gain * solid_angle * counts
                mean, variance = mean + reading, variance + reading * gain
            totals = mean[:, len(u) // 2].sum(0)[None], *mean, *variance
            return jnp.where(step.length > 0, jnp.concatenate(totals) * step.length, 0)

        scorer = Scorer(score, 1 + 2 * len(detected) * len(u))
        if not self.primary_fraction:
            return scorer
        primary = self._estimate_primary(source, medium, u, v).min(0)
        return scorer._replace(floor=self.primary_fraction * primary)

    def _estimate_primary(
        self, source: Source, medium: Medium, u: Any, v: Any
    ) -> Float[Array, "point node energy"]:
        """The reading of unscattered photons, in the unit of the totals."""
        origin, reach = source.beam.ray(u, v)
        distance, energies = jnp.sqrt(dot(reach, reach)), source.energies
        x, y, z = (part / distance for part in reach)
        lengths = medium.path_lengths(origin, (x, y, z), distance, jnp.float32(0.5))
        index = tables.energy_index(energies)
        as_water = 1 / look_up(tables.cross_sections("water").total, index)
        depth = medium.compute_depth([x[..., None] for x in lengths], as_water, index)
        detected = self.detector.detected(energies).reshape(-1, len(energies)).sum(0)
        sent = source.beam.solid_angle(reach)[..., None] if source.per_steradian else 1
        return sent * jnp.exp(-depth) * detected * self.detector.gain(energies)

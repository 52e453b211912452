"""What a scene makes of the photons in each cell of view, fan angle and energy.

Every score is linear in the photons sent. The spectrum, the bowtie and the tube current only weight
a run's table afterwards. Their derivatives are therefore exact, and a search in them transports
photons once.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ..._core.arrays import HIGHEST, Real, Scalar, add_at, cast
from ..._core.memory import require_memory
from ...geometry import AbstractGeometry
from ...phantoms import AbstractPhantom, AbstractShape
from ..collimation import Collimation
from ..emission import Emission
from ..spectra import PerEnergy
from .derivatives import with_differences
from .medium import Medium
from .plan import Plan
from .randomness import GROUPS
from .source import Repeats, Source
from .walk import AbstractTally, Step, transport_photons

Seed = UInt32[Array, "2"]
Groups = Float[Array, "group stratum energy"]

# Few accumulators would lose their smallest terms in float32, so a table has at least these rows.
MIN_ROW_COUNT = 32
# A reference spectrum that scores less than this fraction of the best one's need not be as precise.
FAINT_SPECTRUM_FRACTION = 0.25


class Scorer(NamedTuple):
    function: Callable[[Step], Float[Array, "total photon"]]
    totals: int
    # For each emitter and energy, a first total below which the error need not be relative.
    floor: Float[Array | np.ndarray, "#emitter #energy"] = np.zeros((1, 1), np.float32)


class Sampling(NamedTuple):
    """A run's random numbers, and the relative standard error at which it stops."""

    seed: Seed
    tolerance: Real


class AbstractScore(eqx.Module):
    """What one step of each photon adds to one or more totals."""

    # Nodes across the fan, where there is a bowtie.
    fan_count: eqx.AbstractClassVar[int]
    # Whether turning a view about z, or moving it along z, leaves its score as it is.
    is_round: ClassVar[bool] = False
    # Whether it is taken behind the body, where collisions at every depth count alike.
    is_transmitted: ClassVar[bool] = False

    def beam(self, geometry: AbstractGeometry) -> Collimation:
        return Collimation.of(geometry)

    def markers(self) -> tuple[AbstractShape, ...]:
        """Shapes whose profiles it needs at each step."""
        return ()

    @abc.abstractmethod
    def scorer(self, source: Source, medium: Medium) -> Scorer:
        """With all in float32. The run controls the error of the first of its totals."""


class AbstractViewTable(eqx.Module):
    """Which views emit photons, the table's row for each, and the error that a run controls."""

    repeats: Repeats

    @property
    @abc.abstractmethod
    def row_count(self) -> int: ...

    @property
    def min_photon_count(self) -> int:
        return 0

    @abc.abstractmethod
    def select_emitters(self, beam: Collimation) -> Collimation: ...

    @abc.abstractmethod
    def get_rows(self) -> Int[Array, " view"]:
        """The row that stands for each of the geometry's views, or `row_count` for none."""

    @abc.abstractmethod
    def locate_photons(
        self, emitter: Int[Array, " photon"], fan: Int[Array, " photon"]
    ) -> tuple[Int[Array, " photon"], Real, Int[Array, " photon"], Real]:
        """Each photon's row and its weight there, and its stratum of `Groups` and that weight."""

    @abc.abstractmethod
    def count_strata(self, fan_count: int) -> int: ...

    @abc.abstractmethod
    def compute_error(
        self, groups: Groups, references: Float[Array, "spectrum energy"], floor: Real
    ) -> Scalar:
        """The relative standard error for the least precise of the reference spectra."""

    def resolve_views(self) -> "AbstractViewTable":
        """A table for derivatives in single views, whose rows add up to this one's."""
        return self


class Scene(eqx.Module):
    """All that a photon's history and its score depend on."""

    geometry: AbstractGeometry
    background: AbstractPhantom
    score: AbstractScore
    energies: PerEnergy


class Table(NamedTuple):
    """Means over all the photons. `groups` holds the first total, for each group of them."""

    values: Float[Array, "row fan energy total"]
    groups: Groups


def compute_relative_error(groups: Float[Array, "group *other"], floor: Real = 0.0) -> Array:
    """The relative standard error of the groups' sum. It is infinite if nothing was scored."""
    mean = jnp.maximum(abs(groups.mean(0)), floor)
    return jnp.where(mean == 0, jnp.inf, (groups / mean).std(0, ddof=1) / np.sqrt(len(groups)))


class _TableTally(AbstractTally[Table]):
    scorer: Scorer
    cell_shape: tuple[int, int] = eqx.field(static=True)
    views: AbstractViewTable
    references: Float[Array, "spectrum energy"]

    @property
    def copy_count(self) -> int:
        return math.ceil(MIN_ROW_COUNT / self.views.row_count)

    def zero(self) -> Table:
        values = (self.copy_count * self.views.row_count, *self.cell_shape, self.scorer.totals)
        groups = (GROUPS, self.views.count_strata(self.cell_shape[0]), self.cell_shape[1])
        require_memory(
            24 * math.prod(values),
            f"Photon transport with a table of shape {values}",
            "Raise Scatter.tolerance, scan fewer turns, or state the scatter as Scatter(ratio=…).",
        )
        return Table(jnp.zeros(values, np.float32), jnp.zeros(groups, np.float32))

    def added(self, sums: Table, step: Step, medium: Medium) -> Table:
        scores, emitted = self.scorer.function(step), step.photons.emitted
        fan, energy = divmod(emitted.cell, self.cell_shape[1])
        row, row_weight, stratum, stratum_weight = self.views.locate_photons(emitted.view, fan)
        group = (step.photons.sample % GROUPS).astype(np.int32)
        row += group % self.copy_count * self.views.row_count
        cell = row * math.prod(self.cell_shape) + emitted.cell
        values = add_at(sums.values.reshape(-1, len(scores)), cell, (scores * row_weight).T)
        cell = (group * sums.groups.shape[1] + stratum) * self.cell_shape[1] + energy
        groups = add_at(sums.groups.ravel(), cell, scores[0] * stratum_weight)
        return Table(values.reshape(sums.values.shape), groups.reshape(sums.groups.shape))

    def error(self, sums: Table) -> Scalar:
        return self.views.compute_error(sums.groups, self.references, self.scorer.floor)


class Response(NamedTuple):
    """Each row's weighted totals for one photon from a random emitter, and their statistics."""

    totals: Float[Array, "row total"]
    groups: Groups
    weights: Float[Array, "fan energy"]
    is_precise: Bool[Array, ""]


def compute_response(
    emission: Emission,
    geometry: AbstractGeometry,
    background: AbstractPhantom,
    score: AbstractScore,
    views: AbstractViewTable,
    sampling: Sampling,
) -> Response:
    """For the photons that `emission.per_view` counts."""
    plan = Plan.from_emission(emission, score.beam(geometry), score.fan_count)
    dtype, per_steradian = emission.shares.dtype, emission.per_steradian

    def run(
        scene: Scene, views: AbstractViewTable, fixed: Any, photon_count: Array | None
    ) -> tuple[Table, Array, Array]:
        views, (cells, references, seed, tolerance) = cast((views, fixed), np.float32)
        beam = views.select_emitters(cast(scene.score.beam(scene.geometry), np.float32))
        medium = Medium.of(scene.background, scene.score.markers())
        energies = scene.energies.astype(np.float32)
        source = Source(beam, energies, cells, views.repeats, per_steradian)
        scorer = cast(scene.score, np.float32).scorer(source, medium)
        tally = _TableTally(
            scorer, cells.shape, views, references, forces_first_collision=score.is_transmitted
        )
        goal = (
            (tolerance, views.min_photon_count) if photon_count is None else (np.inf, photon_count)
        )
        table, photon_count = transport_photons(source, medium, tally, seed, *goal)
        values = table.values.reshape(tally.copy_count, -1, *table.values.shape[1:]).sum(0)
        return cast(table._replace(values=values), dtype), photon_count, tally.error(table)

    scene = Scene(geometry, background, score, plan.energies)
    seed = sampling.seed if emission.search is None else sampling.seed + emission.search.seed_offset
    fixed = (plan.cells, plan.references, seed, jnp.asarray(sampling.tolerance))
    values, groups, error = with_differences(run, scene, views, fixed)
    totals = jnp.einsum("rfet,fe->rt", values, plan.weights, precision=HIGHEST)
    is_precise = (error <= np.float32(1.001) * sampling.tolerance) | ~groups.any()
    return Response(totals, groups, plan.weights, is_precise)

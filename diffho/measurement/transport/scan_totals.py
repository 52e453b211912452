"""A score summed over a scan. Each photon counts at its own view's tube current."""

import dataclasses
import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import HIGHEST, Real, Scalar, take
from ...geometry import AbstractGeometry
from ...phantoms import AbstractPhantom
from ..collimation import Collimation
from ..emission import Emission
from .response import (
    FAINT_SPECTRUM_FRACTION,
    AbstractScore,
    AbstractViewTable,
    Groups,
    Sampling,
    compute_relative_error,
    compute_response,
)
from .source import NO_REPEATS, Repeats

# Past this many views, consecutive ones share a row. The total stays unbiased, since each photon is
# weighted by its own view's current, but the derivative in the current is that of the whole row.
MAX_ROW_COUNT = 1024
# A scan with a tube current repeats each sample in every view if it has no more than this many, and
# a search in the current does so in up to this many.
MAX_REPEAT_COUNT, MAX_SEARCH_REPEAT_COUNT = 32, 256
# With a tube current, each row has at least this many photons, for the sake of its derivative.
MIN_PHOTONS_PER_ROW = 128


@final
class _ViewBlocks(AbstractViewTable):
    """Every view emits. A row holds `block_size` consecutive ones, and the strata are fan nodes."""

    # Each view's tube current over the mean of the scan, and over the mean of its row.
    scan_weights: Float[Array, " view"]
    row_weights: Float[Array, " view"]
    block_size: int = eqx.field(static=True)

    @property
    def row_count(self) -> int:
        return math.ceil(len(self.scan_weights) / self.block_size)

    @property
    def min_photon_count(self) -> int:
        return MIN_PHOTONS_PER_ROW * self.row_count

    def select_emitters(self, beam: Collimation) -> Collimation:
        return beam

    def get_rows(self) -> Int[Array, " view"]:
        return jnp.arange(len(self.scan_weights)) // self.block_size

    def locate_photons(
        self, emitter: Int[Array, " photon"], fan: Int[Array, " photon"]
    ) -> tuple[Int[Array, " photon"], Real, Int[Array, " photon"], Real]:
        row_weight, scan_weight = (take(x, emitter) for x in (self.row_weights, self.scan_weights))
        return emitter // self.block_size, row_weight, fan, scan_weight

    def count_strata(self, fan_count: int) -> int:
        return fan_count

    def compute_error(
        self, groups: Groups, references: Float[Array, "spectrum energy"], floor: Real
    ) -> Scalar:
        totals = jnp.matmul(groups.sum(1), references.T, precision=HIGHEST)
        faint = FAINT_SPECTRUM_FRACTION * abs(totals.mean(0)).max()
        return compute_relative_error(totals, faint).max()

    def resolve_views(self) -> "_ViewBlocks":
        return dataclasses.replace(self, block_size=_fit_block_size(len(self.scan_weights)))


def _fit_block_size(view_count: int) -> int:
    return math.ceil(view_count / MAX_ROW_COUNT)


def _average_blocks(values: Float[Array, " view"], block_size: int) -> Float[Array, " row"]:
    sizes = np.bincount(np.arange(len(values)) // block_size).astype(values.dtype)
    return jnp.pad(values, (0, -len(values) % block_size)).reshape(-1, block_size).sum(1) / sizes


def _build_view_blocks(emission: Emission, *, are_views_equal: bool) -> _ViewBlocks:
    view_count, search = len(emission.per_view), emission.search
    if emission.tube_current is None or are_views_equal:
        ones = jnp.ones(view_count, emission.per_view.dtype)
        return _ViewBlocks(NO_REPEATS, ones, ones, view_count)
    block_size, current = _fit_block_size(view_count), emission.tube_current
    repeat_count = jnp.uint32(view_count if view_count <= MAX_REPEAT_COUNT else 1)
    # An objective may have changed the number of views since the search began.
    if search is not None and getattr(search.tube_current, "shape", None) == current.shape:
        current, count = jnp.asarray(search.tube_current), min(view_count, MAX_SEARCH_REPEAT_COUNT)
        repeat_count = jnp.where(search.resolves_views, np.uint32(count), repeat_count)
    row_means = jnp.repeat(_average_blocks(current, block_size), block_size)[:view_count]
    repeats = Repeats(repeat_count, np.True_)
    return _ViewBlocks(repeats, current / current.mean(), current / row_means, block_size)


def compute_scan_total(
    emission: Emission,
    geometry: AbstractGeometry,
    background: AbstractPhantom,
    score: AbstractScore,
    sampling: Sampling,
) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    """The score's first total, its relative standard error, and whether the run converged."""
    are_views_equal = score.is_round and geometry.has_like_views()
    views = _build_view_blocks(emission, are_views_equal=are_views_equal)
    response = compute_response(emission, geometry, background, score, views, sampling)
    photons = _average_blocks(emission.per_view, views.block_size)
    error = compute_relative_error((response.groups * response.weights).sum((1, 2)))
    error = jax.lax.stop_gradient(jnp.where(response.groups.any(), error, 0))
    total = (photons * response.totals[:, 0]).sum() * geometry.num_views
    return total, error, response.is_precise

"""A score in each view: tallied in some views along the orbit, and interpolated between them."""

import math
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import HIGHEST, Real, Scalar, namespace, safe_divide
from ...geometry import Views
from ..collimation import Collimation
from .response import FAINT_SPECTRUM_FRACTION, AbstractViewTable, Groups, compute_relative_error
from .source import Repeats

# Moving a beam along z by this fraction of its thickness counts as turning it by one radian.
THICKNESS_PER_RADIAN = 0.4
# A traced orbit may stretch until its nodes are this many times as far apart as planned.
MAX_STRETCH = 1.5
# A node that scores less than this fraction of the mean need not be as precise as the others.
FAINT_NODE_FRACTION = 0.05


def measure_orbit(views: Views, spacing: float) -> tuple[Int[Array, " view"], Array]:
    """The views in order along the orbit, and each one's distance along it, in node spacings.

    `spacing` is in radians. A jump counts as two spacings, which puts a node on each of its sides.
    It also runs on NumPy leaves.
    """
    xp, source, center = namespace(views), views.source, views.detector_center

    def compute_length(vectors: Array) -> Array:
        return xp.sqrt(xp.square(vectors).sum(-1))

    magnification = views.frames.magnification
    level = source[:, 2] + (center - source)[:, 2] / magnification
    thickness = compute_length(views.row_step) * views.num_rows / magnification
    level = level / (THICKNESS_PER_RADIAN * thickness.mean())
    # Views in one plane may come in any order, or in several turns.
    azimuth, index = xp.arctan2(source[:, 0], source[:, 1]), xp.arange(len(views))
    order = xp.argsort(xp.where(xp.ptp(level) < spacing / 2, azimuth, index.astype(azimuth.dtype)))
    reach = compute_length(center - source).mean()
    poses = [
        source / compute_length(source[:, :2]).mean(),
        center / reach,
        *(step / compute_length(step).mean() for step in (views.bin_step, views.row_step)),
        level[:, None],
    ]
    steps = xp.stack([compute_length(xp.diff(pose[order], axis=0)) for pose in poses]).max(0)
    steps = xp.where(steps > spacing, 2, steps / spacing)
    return order, xp.concatenate([xp.zeros(1, steps.dtype), xp.cumsum(steps)])


@final
class ViewNodes(AbstractViewTable):
    """Only the nodes emit, and each has a row and a stratum of its own."""

    # The nodes' indices among the geometry's views.
    views: Int[Array, " node"]
    # Each view's fractional index among the nodes; NaN for a view that was not asked for.
    positions: Float[Array, " view"]
    is_dense_enough: Bool[Array, ""]

    # Uncorrelated nodes meet the tolerance in their mean over this many, as a figure averages them.
    AVERAGED_NODE_COUNT = 32

    @staticmethod
    def from_views(
        views: Views, view_count: int, stride: int, spacing: float, is_correlated: Array | bool
    ) -> "ViewNodes":
        """One node for every `stride` of `views`, which are some of a geometry's `view_count`."""
        views = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, views))
        node_count, dtype = math.ceil((len(views) - 1) / stride) + 1, views.source.dtype
        if node_count == len(views):
            index, nodes, is_dense_enough = views.index, views.index, jnp.array(True)
            positions = jnp.arange(node_count, dtype=dtype)
        else:
            order, distances = measure_orbit(views, spacing)
            index, midpoints = views.index[order], (distances[1:] + distances[:-1]) / 2
            targets = jnp.linspace(0, distances[-1], node_count)
            chosen = jnp.searchsorted(midpoints, targets, method="sort")
            nodes = index[chosen]
            positions = jnp.interp(
                distances, distances[chosen], jnp.arange(node_count, dtype=dtype)
            )
            is_dense_enough = distances[-1] <= MAX_STRETCH * (node_count - 1)
        positions = jnp.full(view_count, jnp.nan, dtype).at[index].set(positions)
        repeats = Repeats(np.uint32(node_count), jnp.asarray(is_correlated))
        return ViewNodes(repeats, nodes, positions, is_dense_enough)

    @property
    def row_count(self) -> int:
        return len(self.views)

    def select_emitters(self, beam: Collimation) -> Collimation:
        return beam[self.views]

    def get_rows(self) -> Int[Array, " view"]:
        return jnp.nan_to_num(jnp.round(self.positions), nan=self.row_count).astype(np.int32)

    def locate_photons(
        self, emitter: Int[Array, " photon"], fan: Int[Array, " photon"]
    ) -> tuple[Int[Array, " photon"], Real, Int[Array, " photon"], Real]:
        return emitter, float(self.row_count), emitter, 1.0

    def count_strata(self, fan_count: int) -> int:
        return self.row_count

    def compute_error(
        self, groups: Groups, references: Float[Array, "spectrum energy"], floor: Real
    ) -> Scalar:
        totals = jnp.matmul(groups, references.T, precision=HIGHEST)
        means = totals.mean(0)
        # `floor` is for a photon of one node, and `means` for one of any node and any group.
        floor = (jnp.expand_dims(floor, -2) * references).sum(-1) / (self.row_count * len(groups))
        levels = jnp.maximum(means, floor)
        floor = jnp.maximum(floor, FAINT_NODE_FRACTION * means.mean(0))
        floor = jnp.maximum(floor, FAINT_SPECTRUM_FRACTION * levels.max(1, keepdims=True))
        # A beam that passes the body by scores nothing, and has no error.
        is_scored = means > 0
        errors = jnp.where(is_scored, compute_relative_error(totals, floor), 0)
        scored_count = is_scored.sum(0).astype(errors.dtype)
        variances = safe_divide(jnp.square(errors).sum(0), scored_count)
        averaged_count = jnp.clip(scored_count, 1, self.AVERAGED_NODE_COUNT)
        variances /= jnp.where(self.repeats.is_correlated, 1, averaged_count)
        return jnp.where(is_scored.any(), jnp.sqrt(variances.max()), jnp.inf)

    def interpolate(
        self, values: Float[Array, "node *other"], index: Int[Array, " chosen"]
    ) -> Float[Array, "chosen *other"]:
        """The values in the views at `index`."""
        position = self.positions[index]
        lower = jnp.clip(position.astype(np.int32), 0, max(self.row_count - 2, 0))
        fraction = (position - lower).reshape(-1, *[1] * (values.ndim - 1)).astype(values.dtype)
        upper = jnp.minimum(lower + 1, self.row_count - 1)
        return values[lower] * (1 - fraction) + values[upper] * fraction

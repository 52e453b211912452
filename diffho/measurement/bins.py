"""Averaging a function of rays over each detector bin."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Real
from .._core.batching import batch_size, map_batches, recomputed
from ..geometry import AbstractGeometry, Patch, Rays
from ..geometry.tilted import TiltedViews
from ..geometry.upright import UprightViews
from ..phantoms import AbstractShape

T = TypeVar("T")
Panels = tuple[Float[Array, "line node"], Callable[[Array], Array]]

# Rays between two neighbouring edges of bins or shapes, for a fan beam and for a cone beam.
RAYS_PER_PANEL = {2: 6, 3: 4}
# Up to this many rays in a bin are summed in one pass, which is faster than a loop.
UNROLLED = 2
# Cuts that are this many roundings apart, or fewer, keep the order in which they are listed.
TIE_ROUNDINGS = 64


@functools.cache
def panel_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], crowded at the ends so that a chord's √ there does no harm."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    # This cubic has no slope at either end, and the weights still sum to one.
    return (2 + 3 * nodes - nodes**3) / 4, weights * (1 - nodes**2) * 3 / 4


def even_places(count: int, geometry: AbstractGeometry) -> Float[np.ndarray, "ray 2"]:
    """`count` evenly spaced places each way in a bin, as (rows, bins) from its centre.

    The geometry's own subsamples are midpoints. Any other count is a study's choice, and is spread
    to have the bin's variance, so that two rays do as well on a smooth shadow as dozens.
    """
    width = count if count in (1, geometry.subsamples) else np.sqrt(count**2 - 1)
    line = (np.arange(count) - (count - 1) / 2) / width
    places = np.meshgrid(line if geometry.has_height else 0.0, line, indexing="ij")
    return np.stack(places, axis=-1).reshape(-1, 2).astype(geometry.angles.dtype)


def bin_means(
    function: Callable[[Rays], T],
    patch: Patch,
    geometry: AbstractGeometry,
    sampling: int | Sequence[AbstractShape],
    focal_points: Float[Array, "point 2"] | None = None,
    cost: int = 1,
) -> T:
    """The mean of `function` over each bin and over `focal_points`.

    `sampling` is a number of evenly spaced rays each way, or the shapes whose edges the rays are
    to follow. `function` returns arrays led by [view, row, bin], and holds `cost` numbers a ray.
    """
    ndim = 2 + geometry.has_height
    cost *= 1 if isinstance(sampling, int) else (2 * RAYS_PER_PANEL[ndim]) ** (ndim - 1)

    def from_point(patch: Patch, point: Array | None) -> T:
        patch, drift = (patch, 0.0) if point is None else patch.from_focal_point(*point)
        if isinstance(sampling, int):
            places = even_places(sampling, geometry)
            return _mean(lambda place: function(patch.rays(place[0], place[1] + drift)), places)
        drift = jnp.mean(drift, axis=(1, 2)) if jnp.ndim(drift) else drift
        if isinstance(patch.views.frames, TiltedViews):
            return _following_silhouettes(function, sampling, patch, patch.views.frames)
        return _following_edges(function, ndim, sampling, patch, drift)

    def of_views(patch: Patch) -> T:
        if focal_points is None:
            return from_point(patch, None)
        return _mean(functools.partial(from_point, patch), focal_points)

    size = batch_size(len(patch.views), patch.shape[0] * patch.shape[1] * cost)
    return map_batches(of_views, patch, size)


def _mean(function: Callable[[Array], T], items: Array | np.ndarray) -> T:
    if len(items) <= UNROLLED:
        return jax.tree.map(lambda *terms: sum(terms) / len(items), *map(function, items))
    term = recomputed(function)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, items[0]))
    sums, _ = jax.lax.scan(
        lambda x, item: (jax.tree.map(jnp.add, x, term(item)), None), zero, items
    )
    return jax.tree.map(lambda x: x / len(items), sums)


def _following_edges(
    function: Callable[[Rays], T],
    ndim: int,
    shapes: Sequence[AbstractShape],
    patch: Patch,
    drift: Real,
) -> T:
    """Gauss's rule on each piece into which the shapes' edges cut a bin.

    The work does not depend on the shapes' sizes, and the result is smooth in them.
    """
    views, (rows, bins) = patch.views.upright, patch.shape
    first_row = patch.first_row - views.middle_row
    edges = [shape.edge_bins(views, ndim == 2) for shape in shapes]
    across, sum_across = _panels(edges, patch.first_bin - views.middle_bin + drift, bins, ndim)
    if ndim == 2:
        values = function(views.rays(first_row[:, None, None], across[:, None]))
        return jax.tree.map(lambda x: sum_across(x[:, 0])[:, None], values)
    # Each vertical plane becomes a view of one bin, so that it can have its own rows.
    planes: UprightViews
    planes, first_row = jax.tree.map(lambda x: x.repeat(across.shape[1]), (views, first_row))
    place = across.reshape(-1, 1, 1)
    level = planes.rays(0.0, place)
    edges = [x for shape in shapes for x in shape.edge_rows(shape.crossed_by(level, planes))]
    up, sum_up = _panels(edges, first_row, rows, ndim)
    return _sums(function(planes.rays(up[..., None], place)), (up, sum_up), (across, sum_across))


def _following_silhouettes(
    function: Callable[[Rays], T], shapes: Sequence[AbstractShape], patch: Patch, views: TiltedViews
) -> T:
    """`_following_edges` for a detector that may face any way."""
    (rows, bins), first_row = patch.shape, patch.first_row - views.middle_row
    # An endless shape has no first and last bin, so it is cut where it enters and leaves the patch.
    outer_rows = first_row[:, None] + np.array([-0.5, rows - 0.5], first_row.dtype)
    contours, edges = [shape.contours() for shape in shapes], []
    for own in contours:
        extremes = [contour.extreme_bins(views) for contour in own if not contour.is_endless]
        edges += extremes or [x for c in own for x in c.bins_at(views, outer_rows).swapaxes(1, 2)]
    across, sum_across = _panels(edges, patch.first_bin - views.middle_bin, bins, 3)
    edges = [contour.rows_at(views, across).reshape(2, -1) for own in contours for contour in own]
    planes, first_row = jax.tree.map(lambda x: x.repeat(across.shape[1], 0), (views, first_row))
    up, sum_up = _panels(edges, first_row, rows, 3)
    values = function(planes.rays(up[..., None], across.reshape(-1, 1, 1)))
    return _sums(values, (up, sum_up), (across, sum_across))


def _sums(values: T, within_planes: Panels, of_planes: Panels) -> T:
    """Each bin's mean, from values at the places `within_planes`, where each plane is a view."""
    (up, sum_up), (across, sum_across) = within_planes, of_planes

    def summed(values: Array) -> Array:
        by_row = sum_up(jnp.broadcast_to(values[:, :, 0], (*up.shape, *values.shape[3:])))
        return sum_across(by_row.reshape(*across.shape, *by_row.shape[1:])).swapaxes(1, 2)

    return jax.tree.map(summed, values)


def _panels(
    edges: list[Float[Array, "edge line"]], first: Float[Array, " line"], cells: int, ndim: int
) -> Panels:
    """Places along lines of `cells` unit cells, the first centred at `first`, cut at `edges`.

    With them comes the function from values at those places to each cell's mean.
    """
    index = np.arange(cells, dtype=first.dtype)
    if not edges:
        return first[:, None] + index, lambda values: values
    cuts = jnp.clip(jnp.concatenate(edges).T - first[:, None] + 0.5, 0, cells)
    cell = jnp.minimum(jnp.floor(jax.lax.stop_gradient(cuts)), cells - 1)
    holds = cell[:, :, None] == index
    # A panel ends at each cut and at each cell's end, and starts at the cut or cell before it.
    # XLA may round a cut differently at each use, so ties are broken by far more than rounding.
    order = np.arange(cuts.shape[1], dtype=first.dtype)
    keys = cuts + order * (TIE_ROUNDINGS * np.finfo(first.dtype).eps * cells)
    other, own = cuts[:, None], cuts[:, :, None]
    is_before = (keys[:, None] < keys[:, :, None]) & (order != order[:, None])
    starts = jnp.concatenate(
        [
            jnp.where(holds, own, index).max(axis=1),
            jnp.where(is_before & (other >= cell[..., None]), other, cell[..., None]).max(axis=2),
        ],
        axis=1,
    )
    widths = jnp.concatenate([jnp.broadcast_to(index + 1, (len(cuts), cells)), cuts], 1) - starts
    nodes, weights = (x.astype(first.dtype) for x in panel_rule(RAYS_PER_PANEL[ndim]))
    places = (first - 0.5)[:, None, None] + (starts[:, None] + widths[:, None] * nodes[:, None])

    def means(values: Array) -> Array:
        by_node = values.reshape(*places.shape, *values.shape[2:]).swapaxes(0, 1)
        sums = sum(weight * part for weight, part in zip(weights, by_node, strict=True))
        sums *= widths.reshape(*widths.shape, *[1] * (values.ndim - 2))
        cut_off = jnp.einsum("lec,le...->lc...", holds, sums[:, cells:], precision=HIGHEST)
        return sums[:, :cells] + cut_off

    return places.reshape(len(places), -1), means

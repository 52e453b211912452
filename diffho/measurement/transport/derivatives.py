"""Derivatives of a run in its scene: central differences that reuse the same random numbers.

A photon's history jumps as the scene changes, so differentiating the walk itself would be wrong.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ..._core import paths
from ..._core.arrays import Real, per_axis, safe_divide
from ...phantoms import AbstractPhantom
from ..collimation import Collimation

if TYPE_CHECKING:
    from .response import AbstractViewTable, Scene, Table

# Each way, as a fraction. Smaller steps are noisier, and larger ones feel the curvature.
STEP = 0.03
# A step in a distance from the source must stay within the air gap.
DISTANCE_STEP = 0.01
# A step of the beam along z, as a fraction of its thickness.
THICKNESS_STEP = 0.1
# The least step in each unit, which serves a value near zero.
LEAST_STEPS = {"mm": 1e-3, "rad": 0.03, "HU": 30.0, "1/mm": 6e-4, "g/cm³": 1e-3, "keV": 0.3}
# The differences take this many times the photons of the value.
MORE_PHOTONS = 2
# A leaf with more values than this would take too many runs.
MOST_VALUES = 16

Run = Callable[["Scene", "AbstractViewTable", Any, Array | None], tuple["Table", Array, Array]]


def _body_step(background: AbstractPhantom) -> Real:
    """The most that a surface may move, in mm, without crossing one that lies just inside it."""
    shapes = background.shapes()
    sizes = [jnp.minimum(jnp.array(shape.outline()), 1e6) for shape in shapes]
    largest = STEP * jnp.stack(sizes)[:, :2].min(1).max()
    centers = [jnp.array(per_axis(shape.center, 3, 0.0)) for shape in shapes]
    gaps = [
        abs(abs(sizes[i] - sizes[j]) - abs(centers[i] - centers[j]))[:2].min()
        for i, j in itertools.combinations(range(len(shapes)), 2)
    ]
    return jnp.clip(jnp.array([largest, *gaps]).min(), largest / 8)


def _step(scene: "Scene", path: str, value: Array) -> Array:
    rule, name = paths.rule_at(scene, path), path.rsplit(".", 1)[-1]
    unit, is_size = getattr(rule, "unit", "keV"), getattr(rule, "sign", "positive") != "any"
    rows, bins = scene.geometry.detector_shape
    least = (LEAST_STEPS | {"bins": 0.01 * bins, "rows": STEP * rows}).get(unit, STEP)
    step = jnp.maximum(STEP * abs(value) * is_size, least)
    if unit != "mm":
        return step
    if not path.startswith("geometry."):
        limit = _body_step(scene.background)
        cells = (
            max(paths.get(scene, path.replace(name, "values")).shape) if name == "pixel_size" else 2
        )
        return jnp.minimum(step, 2 * limit / cells) if is_size else jnp.full_like(value, limit)
    if is_size:
        return step * (DISTANCE_STEP / STEP if name.startswith("source_to") else 1)
    # A position along z has an arbitrary origin, so its step follows the beam's thickness.
    z_step = THICKNESS_STEP * Collimation.of(scene.geometry).thickness().mean()
    if name == "table_position":
        return jnp.full_like(value, z_step)
    if name in ("sources", "detector_centers") and not scene.geometry.is_parallel:
        step = jnp.maximum(DISTANCE_STEP * abs(value[:, :2]).max(), 0.01)
        return jnp.stack([step, step, jnp.minimum(step, z_step)]) + 0 * value
    return jnp.maximum(DISTANCE_STEP * abs(value).max(), 0.01) + 0 * value


def _is_per_view(scene: "Scene", path: str, value: Array) -> bool:
    return path.startswith("geometry.") and value.shape[:1] == (scene.geometry.num_views,)


def _directions(
    scene: "Scene", path: str, value: Array, views: "AbstractViewTable"
) -> list[tuple[Array, Callable[[Array], Array]]]:
    """Steps in a leaf, each with the function from a tangent to its size in each cell of the table.

    A cell depends on its own views and energy alone, so all of those can take their step at once.
    """
    is_per_view = _is_per_view(scene, path, value)
    if value.size > MOST_VALUES and not is_per_view or path.endswith(".values"):
        raise ValueError(
            f"Dose and computed scatter have no derivative in {path.removeprefix('score.')}, which "
            "would take a Monte Carlo run for each of its values. Hold it fixed."
        )
    step = _step(scene, path, value).astype(value.dtype)
    if path == "energies":
        return [(step, lambda tangent: (tangent / step)[:, None])]

    def sum_rows(values: Array) -> Array:
        return jax.ops.segment_sum(values, views.get_rows(), views.row_count)

    def size(mask: np.ndarray, tangent: Array) -> Array:
        own = tangent * (mask / step)
        if not is_per_view:
            return own.sum()
        sums = sum_rows(own.reshape(len(own), -1).sum(1))
        return safe_divide(sums, sum_rows(jnp.ones(len(own), own.dtype))).reshape(-1, 1, 1, 1)

    shape = value.shape[is_per_view:]
    masks = np.eye(int(np.prod(shape)), dtype=value.dtype).reshape(-1, *shape)
    return [(mask * step, functools.partial(size, mask)) for mask in masks]


def _once_differentiable(values: list[Array], names: list[str]) -> list[Array]:
    @jax.custom_jvp
    def same(values: list[Array]) -> list[Array]:
        return values

    @same.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ValueError(
            f"Dose and computed scatter have no second derivative in {', '.join(names)}. They have "
            "one in the spectrum, the filters, the bowtie, the tube current and mas."
        )

    return same(values)


def with_differences(
    run: Run, scene: "Scene", views: "AbstractViewTable", fixed: Any
) -> tuple[Array, Array, Array]:
    """The table's values and groups, and the error reached. The values follow `scene`.

    `run(scene, views, fixed, photons)` also returns the photons that it took, which is its own
    choice if `photons` is None.
    """
    structure: Any
    keys, structure = jax.tree.flatten_with_path(scene)
    names = [jax.tree_util.keystr(key).removeprefix(".") for key, _ in keys]

    @jax.custom_jvp
    def table_of(leaves: list[Array], steady: Any) -> tuple[Array, tuple[Array, ...]]:
        table, count, reached = run(structure.unflatten(leaves), steady[0], steady[1], None)
        return table.values, (table.groups, count.astype(np.float32), reached)

    @functools.partial(table_of.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> Any:
        values, others = table_of(*primals)
        moving = [i for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)]
        change, unmoved = jax.tree.map(jnp.zeros_like, (values, others))
        if not moving:
            return (values, others), (change, unmoved)
        leaves, (views, fixed) = primals
        leaves = _once_differentiable(leaves, [names[i] for i in moving])
        scene, photons = structure.unflatten(leaves), MORE_PHOTONS * others[1]
        if any(_is_per_view(scene, names[i], leaves[i]) for i in moving):
            views = views.resolve_views()
        steps = [
            (i, *pair) for i in moving for pair in _directions(scene, names[i], leaves[i], views)
        ]
        shifts = {
            i: jnp.stack(
                [
                    side * step if i == j else 0 * leaves[i]
                    for j, step, _ in steps
                    for side in (1, -1)
                ]
            )
            for i in moving
        }

        def shifted(shift: dict[int, Array]) -> Array:
            moved = [leaf + shift[i] if i in shift else leaf for i, leaf in enumerate(leaves)]
            return run(structure.unflatten(moved), views, fixed, photons)[0].values

        ends = jax.lax.map(shifted, shifts)
        for number, (i, _, size) in enumerate(steps):
            slope = (ends[2 * number] - ends[2 * number + 1]) / 2
            rows = slope * size(tangents[0][i]).astype(slope.dtype)
            change += rows.reshape(len(change), -1, *change.shape[1:]).sum(1)
        return (values, others), (change, unmoved)

    leaves = [leaf for _, leaf in keys]
    values, (groups, _, reached) = table_of(leaves, jax.lax.stop_gradient((views, fixed)))
    return values, jax.lax.stop_gradient(groups), jax.lax.stop_gradient(reached)

"""Objectives over several tasks, positions or patients."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from .._core import paths
from .._core.arrays import Scalar, is_traced, on_host
from .._core.batching import map_items
from .._core.devices import SPLIT, WHOLE, Devices, mesh_of, on_each
from .._core.fields import Quantity
from .._core.parts import Jittable
from .._core.staging import split, stage
from .._core.status import Status
from ..measurement.layout import Layout, Ranges
from ..study import Study, auc, data_snr, efficiency, snr, snr_squared
from ..study.checks import explained
from ..study.costs import working_memory
from ..study.evaluation import figure_of
from .axes import Axes, Point, as_numbers, lengths, plain

Objective = Callable[[Study], Scalar]
Members = tuple[Float[Array, "*grid"], Status]

FIGURES = (efficiency, snr, snr_squared, auc, data_snr)

# What members can do ahead of a search is kept if it is no more than this.
PREPARED_BYTES = 2**29


@final
class Ensemble(Jittable):
    """An objective's weighted mean, or its least value, over the studies on a grid."""

    objective: Objective
    axes: dict[str, Any]
    weights: Float[Array, "*grid"] | None
    order: tuple[str, ...] = eqx.field(static=True)
    worst: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def _axes(self, study: Study) -> Axes:
        return Axes(study, {path: self.axes[path] for path in self.order})

    def members(self, study: Study, ranges: Ranges) -> Iterator[tuple[Study, Ranges]]:
        """A study for each looped setting, with all that varies in it."""
        axes = self._axes(study)
        for setting in axes.settings():
            yield study.replace(setting | axes.points(0)), {**ranges, **axes.batched}

    def layout(self, study: Study, ranges: Ranges) -> Layout:
        """One for every member while the paths in `ranges` vary too."""
        paths.refuse_hidden(ranges, self.order)
        needs = (fitted_layout(self.objective, *member) for member in self.members(study, ranges))
        layout = functools.reduce(Layout.union, needs)
        # What is known of the members says nothing of the study itself.
        is_even = layout.is_even_scan and study.geometry.is_even_scan()
        return layout._replace(is_even_scan=is_even, is_checked=False)

    def values(self, study: Study) -> Float[Array, "*grid"]:
        """The objective for each member."""
        if on_host((study, eqx.filter(self, eqx.is_array))) is None:
            return self._traced_values(study)[0]
        # Roomy windows, so that other values of the same kind do not recompile.
        needed, own = self.layout(study, {}), study.layout.windows
        windows = own if own.union(needed.windows) == own else needed.windows.with_headroom(1.25)
        sized = study.with_layout(needed._replace(windows=windows))
        staged, prepared = stage(_all_values, (self, sized), ())
        values, statuses = staged.program()(prepared, ())
        if (known := on_host(jax.block_until_ready(values))) is not None and not np.isfinite(
            known
        ).all():
            index = np.unravel_index(np.argmin(np.isfinite(known)), known.shape)
            # Building the member from concrete values raises, if they are the cause.
            study.replace({p: self.axes[p][i] for p, i in zip(self.order, index, strict=True)})
            status = jax.tree.map(lambda x: np.asarray(x)[index], statuses)
            if not status.is_usable:
                raise ValueError(explained(status))
        return values

    def _traced_values(self, study: Study, free: tuple[str, ...] = ()) -> Members:
        axes = self._axes(study)
        points = axes.points(np.arange(math.prod(axes.batched_shape)))
        found = [self._at_points(study, setting, points, free) for setting in axes.settings()]
        return jax.tree.map(lambda *parts: axes.arranged(jnp.stack(parts)), *found)

    def _at_points(
        self, study: Study, setting: dict[str, Any], points: Point, free: tuple[str, ...]
    ) -> Members:
        kept = tuple(path for path in free if not path.startswith(self.order))
        if not points:
            found = value_of(self.objective, study.replace(setting), kept)
            return jax.tree.map(lambda x: x[None], found)
        # With the free leaves apart, a search does once what they do not affect in each member.
        moving = {path: study.get(path) for path in free}
        steady = paths.replace(study, dict.fromkeys(free), validate=False)

        def member(steady: Study, varying: tuple[Point, Point]) -> tuple[Scalar, Status]:
            point, moving = varying
            study = paths.replace(steady, moving, validate=False).replace(setting | point)
            return value_of(self.objective, study, kept)

        first, each = jax.tree.map(lambda x: x[0], points), working_memory(study)
        for_all, run, _ = split(member, steady, (first, moving))

        def on_device(shared: list[Array], moving: Point, points: Point) -> Members:
            if not free or each * len(next(iter(points.values()))) > PREPARED_BYTES:
                return map_items(lambda point: run(shared, (point, moving)), points, each)
            for_one, finish, _ = split(lambda *varying: run(shared, varying), first, moving)
            prepared = map_items(lambda point: (for_one(point), point), points, each)
            return map_items(lambda own: finish(own[0], moving), prepared, each)

        if self.mesh is None:
            return on_device(for_all(steady), moving, points)
        count = len(next(iter(points.values())))
        filled = np.minimum(np.arange(count + -count % self.mesh.size), count - 1)
        on_mesh = on_each(on_device, self.mesh, (WHOLE, WHOLE, SPLIT), SPLIT)
        found = on_mesh(for_all(steady), moving, jax.tree.map(lambda x: x[filled], points))
        return jax.tree.map(lambda x: x[:count], found)

    def _combined(self, values: Float[Array, "*grid"]) -> Scalar:
        return jnp.min(values) if self.worst else jnp.average(values, weights=self.weights)

    def __call__(self, study: Study) -> Scalar:
        return self._combined(self.values(study))


def value_of(objective: Objective, study: Study, free: tuple[str, ...]) -> tuple[Scalar, Status]:
    """`objective(study)`, in a search that changes only the whole leaves at the paths `free`.

    A user's own function has no status to give.
    """
    if isinstance(objective, Ensemble) and on_host(study) is None:
        values, statuses = objective._traced_values(study, free)
        return objective._combined(values), statuses.worst()
    if any(objective is figure for figure in FIGURES):
        return figure_of(study, objective.__name__)
    return jnp.asarray(objective(study)), Status.of({})


def positions_seen(objective: Objective | None, study: Study) -> Float[np.ndarray, "position axis"]:
    """Where an objective puts the signal. A user's own function is taken to leave it in place."""
    found = np.array([study.task.position], float)
    while isinstance(objective, Ensemble):
        for path in objective.order:
            if named := re.fullmatch(r"task\.position(?:\[(-?\d+)\])?", path):
                values = objective.axes[path]
                if named[1] is None:
                    found = np.array([np.r_[x, 0.0][: found.shape[1]] for x in values])
                else:
                    found = np.repeat(found, len(values), axis=0)
                    found[:, int(named[1])] = np.resize(values, len(found))
        objective = objective.objective
    return found


def _all_values(fixed: tuple[Ensemble, Study], _: tuple[()]) -> Members:
    return fixed[0]._traced_values(fixed[1])


def is_built_in(objective: Objective | None) -> bool:
    """Whether `objective` is known to depend on its study alone, and to leave it as it is."""
    if isinstance(objective, Ensemble):
        return is_built_in(objective.objective)
    return any(objective is known for known in (None, *FIGURES))


def fitted_layout(objective: Objective | None, study: Study, ranges: Ranges) -> Layout:
    """The layout that `objective` needs while the paths in `ranges` vary."""
    if isinstance(objective, Ensemble):
        return objective.layout(study, ranges)
    layout = Layout.fit(study, ranges)
    # A user's objective may change the study further, so it keeps its headroom.
    return layout if is_built_in(objective) else layout.union(study.layout)


def _ensemble(
    objective: Objective, axes: Mapping[str, Any], weights: Any, worst: bool, devices: Devices
) -> Ensemble:
    if not callable(objective):
        raise ValueError("The objective must be a function of a study, such as diffho.efficiency.")
    shape = tuple(lengths(axes).values())
    if weights is not None:
        weights = np.asarray(weights, float)
        Quantity("", "non-negative", ()).check(weights, "weights")
        if weights.shape != shape or not weights.any():
            raise ValueError(f"weights must have the axes' shape {shape} and not all be zero.")
    return Ensemble(
        objective,
        {path: _stored(values) for path, values in axes.items()},
        weights,
        tuple(axes),
        worst,
        mesh_of(devices),
    )


def _stored(values: Any) -> Any:
    """Real values as one array, so that new ones do not recompile; whole numbers may be counts."""
    numbers = as_numbers(values)
    if numbers is not None and (is_traced(numbers) or np.any(numbers % 1)):
        return numbers
    return [plain(value) for value in values]


def mean_over(
    objective: Objective,
    axes: Mapping[str, Any],
    *,
    weights: ArrayLike | None = None,
    devices: Devices = None,
) -> Ensemble:
    """The objective's mean over the grid that `axes` cross, as in `sweep`.

    `weights` has the grid's shape. `devices`, a list or "all", splits the grid among them.
    """
    return _ensemble(objective, axes, weights, False, devices)


def worst_over(
    objective: Objective, axes: Mapping[str, Any], *, devices: Devices = None
) -> Ensemble:
    """The objective's least value over the grid that `axes` cross, as in `sweep`."""
    return _ensemble(objective, axes, None, True, devices)

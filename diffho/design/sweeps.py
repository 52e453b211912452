"""A study's figures on a grid of values."""

import contextlib
import functools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from .. import __version__
from .._core import paths
from .._core.batching import ACCELERATOR_BYTES, map_items
from .._core.devices import AXIS, SPLIT, WHOLE, Devices, mesh_of, on_each, place
from .._core.files import PathLike
from .._core.memory import TooLargeError
from .._core.parts import describe
from .._core.plain import to_plain, versioned
from .._core.programs import Program, signature, trace_user_code_once
from .._core.progress import progress_bar
from .._core.staging import Prepared, Run, Staged, stage
from .._core.status import Fault, Status
from .._core.threads import in_threads, usable_cores
from .._core.user_code import contains_user_code
from ..measurement import Layout
from ..study import Evaluation, Study, evaluate
from ..study.checks import explained, require_study
from ..study.costs import duration, working_memory
from ..study.evaluation import evaluation_of
from .axes import Axes, Point
from .checkpoints import Checkpoint
from .constraints import AbstractConstraint

if TYPE_CHECKING:
    import xarray as xr

# A sweep holds these only if it has them: a `Fourier` observer, and mAs that were adjusted.
OPTIONAL = ("nominal_efficiency", "mas")
FIGURES = ("efficiency", "snr", "data_snr", "auc", "converged", "iterations", *OPTIONAL)
_MISSING = [0.0 if name in ("converged", "iterations") else np.nan for name in FIGURES]
# A CPU's batch passes through about this much memory, and so lasts some milliseconds.
CPU_BYTES = 2**26
# The working memory of all the batches that a CPU has under way.
THREADED_BYTES = 2**30
LARGEST_BATCH = 1024

Columns = Float[np.ndarray, "figure point"]


def _column(result: Evaluation, adjusted: Study | None) -> list[Any]:
    figures = result.figures()
    if adjusted is not None and adjusted.measurement.exposure_field == "mas":
        figures["mas"] = adjusted.measurement.exposure()
    return [figures.get(name, np.nan) for name in FIGURES]


def _figures_at(
    fixed: tuple[Study, AbstractConstraint | None], point: Point
) -> tuple[Float[Array, " figure"], Status]:
    study, constraint = fixed[0].replace(point), fixed[1]
    adjusted = None if constraint is None else constraint.applied(study)
    result, status = evaluation_of(adjusted or study)
    return jnp.array(_column(result, adjusted), study.dtype), status


def _batched(run: Run, mesh: Mesh | None, size: int, bytes_each: int) -> Run:
    def on_device(prepared: Prepared, points: Point) -> tuple[Array, Status]:
        if size > (1 if mesh is None else mesh.size):
            return map_items(functools.partial(run, prepared), points, bytes_each)
        # With no loop round it, a long solve can stop for Ctrl-C.
        found = run(prepared, jax.tree.map(lambda x: x[0], points))
        return jax.tree.map(lambda x: x[None], found)

    def on_mesh(prepared: Prepared, points: Point) -> tuple[Array, Status]:
        return jax.lax.all_gather(on_device(prepared, points), AXIS, tiled=True)

    return on_device if mesh is None else on_each(on_mesh, mesh, (WHOLE, SPLIT), WHOLE)


class _Alone:
    """Evaluates points from concrete values. One that is refused does not end a long sweep."""

    def __init__(self, adjust: Callable[[Study], Study] | None) -> None:
        self.adjust = adjust
        self.constraint = adjust if isinstance(adjust, AbstractConstraint) else None
        self.refusals: list[str] = []

    def refuse(self, point: Point, reason: str) -> list[float]:
        where = ", ".join(f"{path} = {describe(np.asarray(x))}" for path, x in point.items())
        self.refusals.append(f"At {where}: {reason}" if where else reason)
        return _MISSING

    def __call__(self, study: Study, point: Point) -> list[Any]:
        try:
            study = study.replace(point)
            adjust = self.adjust if self.constraint is None else self.constraint.applied
            adjusted = None if adjust is None else adjust(study)
            return _column(evaluate(adjusted or study, progress=False), adjusted)
        except TooLargeError:
            raise
        except ValueError as error:
            return self.refuse(point, str(error))


def _in_batches(
    study: Study, axes: Axes, first: int, alone: _Alone, mesh: Mesh | None
) -> Iterator[Columns]:
    """The figures at each batched point from `first` on."""
    count, devices = math.prod(axes.batched_shape), 1 if mesh is None else mesh.size
    sized = study.with_layout(Layout.fit(study, axes.batched))
    size, workers = _schedule(sized, count, devices)

    def batch(start: int) -> Point:
        points = axes.points(np.minimum(np.arange(start, start + size), count - 1))
        return place(points, mesh, SPLIT)

    def program_of(staged: Staged) -> Program:
        return staged.program(_batched, mesh, size, working_memory(sized))

    staged, prepared = stage(
        _figures_at,
        (sized, alone.constraint),
        axes.points(0),
        duration=duration(sized, runs_once=alone.constraint is None),
        next_program=None if mesh else lambda staged: (program_of(staged), batch(0)),
    )
    prepared, program = place(prepared, mesh), program_of(staged)

    def compute(start: int) -> Columns:
        found = jax.block_until_ready(program(prepared, batch(start)))
        figures, statuses = jax.tree.map(lambda x: np.array(x.addressable_data(0)), found)
        columns = figures[: count - start].T
        for index in np.flatnonzero(~statuses.is_usable[: count - start]):
            status, point = Status(*(x[index] for x in statuses)), axes.points(start + int(index))
            if status.code in (Fault.INVALID, Fault.OUTGREW_LAYOUT):
                # Building the point says what is invalid, or gives it a layout of its own.
                columns[:, index] = alone(study, point)
            else:
                columns[:, index] = alone.refuse(point, explained(status))
        return columns

    yield from in_threads(compute, range(first, count, size), workers)


def _schedule(study: Study, count: int, devices: int) -> tuple[int, int]:
    """The points in a batch, and how many batches run at once."""
    on_cpu, each = jax.default_backend() == "cpu", working_memory(study)
    # Few sizes, so that sweeps of different lengths share their compiled code.
    enough = 32 if on_cpu or count <= 32 * devices else LARGEST_BATCH
    fitting = max(1, (CPU_BYTES if on_cpu else ACCELERATOR_BYTES) // each)
    fitting = 1 if on_cpu and duration(study) == "long" else fitting
    size = devices * min(enough, 1 << (fitting.bit_length() - 1))
    if devices > 1 or not on_cpu:
        return size, 1
    # One small point cannot keep several cores busy, but several points can.
    return size, max(1, min(usable_cores(), THREADED_BYTES // each))


def _remaining(
    study: Study, axes: Axes, done: int, alone: _Alone, mesh: Mesh | None
) -> Iterator[Columns]:
    count = math.prod(axes.batched_shape)
    # Every setting and corner is built first, so that a bad one is refused before hours are spent.
    members = [study.replace(setting | axes.points(0)) for setting in axes.settings()]
    for corner in axes.corners():
        members[0].replace(corner)
    for number, member in enumerate(members[done // count :], done // count):
        first = max(done - number * count, 0)
        if axes.batched and alone.adjust is alone.constraint:
            yield from _in_batches(member, axes, first, alone, mesh)
            continue
        for index in range(first, count):
            yield np.array(alone(member, axes.points(index)), float)[:, None]


def sweep(
    study: Study,
    axes: Mapping[str, Any],
    *,
    adjust: Callable[[Study], Study] | None = None,
    devices: Devices = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Evaluate `study` at every combination of the values that `axes` lists for each path.

    The result has a dimension for each path. Where `converged` is false, `efficiency`, `snr` and
    `auc` are lower bounds. The extreme values are checked first. Any other point that turns out
    not to be a valid study is NaN, and a warning gives the reason. After Ctrl-C, the
    `KeyboardInterrupt` holds the points that were done as `partial`.

    Args:
        adjust: applied to each point's study before it is evaluated, such as `with_roi_rule`, or
            `FixedDose()` to keep the dose of `study`. The result then also holds any `mas`.
        devices: a list or "all", among which the points are split.
        checkpoint: a file in which progress is kept, and from which the same call resumes.
    """
    require_study(study)
    grid, mesh = Axes(study, axes), mesh_of(devices)
    total = math.prod(grid.sizes.values())
    attributes = {"study": json.dumps(versioned(study)), "diffho_version": __version__}
    if isinstance(adjust, AbstractConstraint):
        adjust.check(study, list(axes))
        attributes["adjust"] = json.dumps(to_plain(adjust))
        adjust = adjust.held_at(study)
    elif adjust is not None:
        attributes["adjust"] = to_plain(adjust)
    alone = _Alone(adjust)
    identity = [attributes, grid.looped, grid.batched]
    saved = Checkpoint(
        checkpoint,
        json.dumps(to_plain(identity)) if checkpoint else "",
        np.tile(np.array(_MISSING)[:, None], total),
    )
    # A user's `adjust` runs between points, and may change what the study's user code reads.
    is_user_adjust = contains_user_code(signature(adjust)[1])
    scope = contextlib.nullcontext() if is_user_adjust else trace_user_code_once()
    with progress_bar("Sweeping", total, progress) as update, scope:
        try:
            for columns in _remaining(study, grid, saved.done, alone, mesh):
                saved.add(columns)
                update(saved.done, "")
        except KeyboardInterrupt as interrupt:
            partial = _dataset(study, grid, saved.table).assign_attrs(attributes)
            interrupt.partial = partial  # type: ignore[attr-defined]
            interrupt.add_note(f"Its `partial` holds the {saved.done:,} points that were done.")
            raise
        finally:
            saved.save()
    if alone.refusals and np.isnan(saved.table[0]).all():
        raise ValueError(alone.refusals[0])
    if alone.refusals:
        missing = f"{np.isnan(saved.table[0]).sum():,} of {total:,} points are NaN"
        warnings.warn(f"{missing}. {alone.refusals[0]}", stacklevel=2)
    return _dataset(study, grid, saved.table).assign_attrs(attributes)


def _dataset(study: Study, axes: Axes, table: Columns) -> "xr.Dataset":
    import xarray as xr

    kinds = {"converged": bool, "iterations": int}
    variables = {
        name: (list(axes.sizes), axes.arranged(row).astype(kinds.get(name, float)))
        for name, row in zip(FIGURES, table, strict=True)
        if name not in OPTIONAL or not np.isnan(row).all()
    }
    member = study.replace(next(axes.settings()) | axes.points(0))
    coordinates = {
        path: (
            path,
            _labels(values),
            {"units": unit} if (unit := paths.unit_at(member, path)) else {},
        )
        for path, values in axes.labels.items()
    }
    return xr.Dataset(variables, coordinates)


def _labels(values: Any) -> np.ndarray:
    """Numbers as they are; parts and vectors as text, numbered if that leaves two alike."""
    if all(isinstance(value, int | float | np.number) for value in values):
        return np.asarray(values)
    texts = [value if isinstance(value, str) else describe(value, 10**6) for value in values]
    return np.array(
        texts if len(set(texts)) == len(texts) else [f"{i}: {t}" for i, t in enumerate(texts)]
    )


def efficiency_map(
    study: Study,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    z: ArrayLike | None = None,
    **options: Any,
) -> "xr.Dataset":
    """A `sweep` of the signal's position over the coordinates given, in mm, named x, y and z.

    Positions outside the field of view are refused. `options` are those of `sweep`.
    """
    given = {"z": (2, z), "y": (1, y), "x": (0, x)}
    names = {
        f"task.position[{i}]": name for name, (i, values) in given.items() if values is not None
    }
    if not names:
        raise ValueError("efficiency_map needs a list of positions for x, y or z.")
    return sweep(study, {path: given[name][1] for path, name in names.items()}, **options).rename(
        names
    )

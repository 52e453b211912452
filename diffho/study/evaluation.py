"""A study's figures of merit."""

import functools
import weakref
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.arrays import Scalar, is_traced, on_host, one_or_nan, safe_sqrt
from .._core.devices import Devices, mesh_of, place
from .._core.programs import compiled, few_runs
from .._core.progress import Update, is_shown, progress_bar
from .._core.staging import with_own_gradient
from .._core.status import Fault, Status
from ..geometry.sizes import is_large
from ..observers.statistics import Image, StepReport
from .checks import checked
from .costs import duration
from .data import data_snr_squared, scan_of
from .readings import Readings
from .statistics import reconstructed
from .study import Study

# In float32, the rounding of the data moves an efficiency smaller than this by over 0.2%.
LEAST_FLOAT32_EFFICIENCY = 1e-5
# They are kept beside each result, since in its tree they would stop results from being stacked.
_readings: dict[int, Readings] = {}


@final
class Evaluation(eqx.Module):
    """What an observer achieves in a study.

    Attributes:
        efficiency: the image's SNR² over the data's.
        snr: the observer's signal-to-noise ratio in the image.
        data_snr: the ideal observer's in the data.
        auc: the area under the ROC curve.
        template: the weight that the observer gives each pixel.
        converged: if false, `efficiency`, `snr` and `auc` are only lower bounds.
        iterations: the steps that the solve took.
        lower_bounds: the bound on the efficiency after each step, and NaN past `iterations`.
        nominal_efficiency: the `Fourier` observer's own estimate.
        readings: for a study with `mas`, `readings.values` holds its dose in mGy and noise in HU.
    """

    efficiency: Scalar
    snr: Scalar
    data_snr: Scalar
    auc: Scalar
    template: Image
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]
    lower_bounds: Float[Array, " step"] | None
    nominal_efficiency: Scalar | None

    @property
    def readings(self) -> Readings | None:
        return _readings.get(id(self))

    def figures(self) -> dict[str, Array]:
        """The scalar fields."""
        names = ("efficiency", "snr", "data_snr", "auc", "converged", "iterations")
        optional = () if self.nominal_efficiency is None else ("nominal_efficiency",)
        return {name: getattr(self, name) for name in names + optional}

    def __repr__(self) -> str:
        known = on_host(self.figures())
        if known is None or known["snr"].ndim:
            return eqx.tree_pformat(self)
        converged, steps = known.pop("converged"), known.pop("iterations")
        bounded = () if converged else ("efficiency", "snr", "auc")
        items = [
            f"{k}{'≥' if k in bounded else '='}{known[k]:.6g}" for k in self.figures() if k in known
        ]
        status = "converged" if converged else f"lower bounds: not converged in {steps} iterations"
        items += [] if self.readings is None else [str(self.readings)]
        return f"Evaluation({', '.join(items)}, {status})"


def evaluation_of(
    study: Study, mesh: Mesh | None = None, report: StepReport | None = None, in_data: bool = True
) -> tuple[Evaluation, Status]:
    found = reconstructed(study, mesh, in_data)
    seen = study.observer.astype(study.dtype).observe(found.statistics(), report)
    converged = seen.converged & jnp.isfinite(seen.snr_squared)
    # Without `in_data`, the data's SNR leaves out the clutter, and so gives no efficiency.
    if study.dtype == jnp.float32 and (in_data or study.task.clutter is None):
        converged &= seen.snr_squared > LEAST_FLOAT32_EFFICIENCY * found.data_snr_squared
    status = found.status_for(seen.template, seen.snr_squared)
    status = status.with_another(Status.of({Fault.NOT_CONVERGED: converged}))
    best = found.data_snr_squared
    if study.task.clutter is not None:
        # Both are lower bounds on the data's SNR², and the image's may be the closer one.
        best = jnp.where(seen.snr_squared > best, seen.snr_squared, best)
    best *= one_or_nan(status.is_usable, seen.snr_squared)
    snr = safe_sqrt(seen.snr_squared) * one_or_nan(status.is_usable, seen.snr_squared)
    bounds, nominal = jax.tree.map(lambda x: x / best, (seen.bounds, seen.nominal_snr_squared))
    result = Evaluation(
        efficiency=(snr**2 if study.task.clutter is None else seen.snr_squared) / best,
        snr=snr,
        data_snr=jnp.sqrt(best),
        auc=jax.lax.erfc(-snr / 2) / 2,
        template=seen.template,
        converged=status.code == Fault.NONE,
        iterations=seen.iterations,
        lower_bounds=bounds,
        nominal_efficiency=nominal,
    )
    return result, status


def _converged_figures(result: Evaluation) -> dict[str, Scalar]:
    figures = {name: getattr(result, name) for name in ("efficiency", "snr", "auc")}
    factor = one_or_nan(result.converged, result.snr)
    return {name: x * factor for name, x in (figures | {"snr_squared": result.snr**2}).items()}


def _everything(
    study: Study, mesh: Mesh | None, report: StepReport | None
) -> tuple[tuple[Evaluation, dict[str, Scalar]], Status]:
    result, status = evaluation_of(study, mesh, report)
    return (result, _converged_figures(result)), status


_compiled_everything = compiled(
    _everything, lambda study, mesh, report: duration(study, runs_once=few_runs.get())
)


def _figure(study: Study, name: str, mesh: Mesh | None) -> tuple[Scalar, Status]:
    if name == "data_snr":
        scan, status = scan_of(study.astype(study.dtype))
        squared, found = data_snr_squared(scan)
        status = status.with_another(found)
        return jnp.sqrt(squared) * one_or_nan(status.is_usable, squared), status
    result, status = evaluation_of(study, mesh, in_data=name == "efficiency")
    return _converged_figures(result)[name], status


_one_figure = compiled(
    _figure, lambda study, name, mesh: "usual" if study.task.clutter is None else duration(study)
)


def _of_halves(steady: Study, moving: Study, *, name: str) -> tuple[Scalar, Status]:
    return _one_figure(eqx.combine(steady, moving), name, None)


@compiled
def _with_gradient(
    steady: Study, moving: Study, *, name: str
) -> tuple[tuple[Scalar, Status], Study]:
    return jax.value_and_grad(_of_halves, argnums=1, has_aux=True)(steady, moving, name=name)


def figure_of(study: Study, name: str, mesh: Mesh | None = None) -> tuple[Scalar, Status]:
    """A figure and its status. For concrete values, one program serves all those of the image."""
    if mesh is None and is_traced(study) and on_host(study) is not None:
        # Only a derivative outside `jit` traces values that are known.
        moving, steady = eqx.partition(study, is_traced)
        value = functools.partial(_of_halves, steady, name=name)
        both = functools.partial(_with_gradient, steady, name=name)
        return with_own_gradient(value, both, moving)
    # A derivative is taken of every result of a program, so a traced call asks for one alone.
    if name == "data_snr" or is_traced(study):
        return _one_figure(place(study, mesh), name, mesh)
    if study.task.clutter is not None and name != "efficiency":
        # In clutter the data's own SNR is most of the work.
        return _one_figure(place(study, mesh), name, mesh)
    (_, figures), status = _compiled_everything(place(study, mesh), mesh, None)
    return figures[name], status


def _converged_figure(study: Study, name: str, devices: Devices = None) -> Scalar:
    return checked(lambda study: figure_of(study, name, mesh_of(devices)), study)


def efficiency(study: Study, *, devices: Devices = None) -> Scalar:
    """The image's SNR² over the data's. It is NaN if not converged; `evaluate` says more.

    `devices`, a list or "all", splits the views among them.
    """
    return _converged_figure(study, "efficiency", devices)


def snr(study: Study, *, devices: Devices = None) -> Scalar:
    """The observer's signal-to-noise ratio in the image, or NaN if not converged."""
    return _converged_figure(study, "snr", devices)


def snr_squared(study: Study, *, devices: Devices = None) -> Scalar:
    """The square of `snr`, which without clutter is proportional to dose."""
    return _converged_figure(study, "snr_squared", devices)


def auc(study: Study, *, devices: Devices = None) -> Scalar:
    """The area under the ROC curve, Φ(snr/√2), or NaN if not converged."""
    return _converged_figure(study, "auc", devices)


def data_snr(study: Study) -> Scalar:
    """The Hotelling observer's signal-to-noise ratio in the data."""
    return _converged_figure(study, "data_snr")


# Compiled code calls one fixed function, so that a new bar does not mean a new compilation.
_open_bars: list[Update] = []


def _report_step(step: ArrayLike, bound: ArrayLike) -> None:
    for update in _open_bars[-1:]:
        update(int(np.asarray(step)), f"SNR ≥ {np.sqrt(bound):.6g}")


def evaluate(study: Study, *, devices: Devices = None, progress: bool | None = None) -> Evaluation:
    """All of a study's figures, its template, and how the solve went.

    `devices`, a list or "all", splits the views among them. A whole volume shows its progress
    in a terminal or notebook, unless `progress` says otherwise. After Ctrl-C in a long solve, the
    `KeyboardInterrupt` holds the lower bounds so far as `partial`.
    """
    mesh = mesh_of(devices)

    def compute(study: Study) -> tuple[Evaluation, Status]:
        shown = (progress or is_large(study.grid_shape)) and is_shown(progress)
        shown = shown and not is_traced(study)
        with progress_bar("Solving", None, shown) as update:
            _open_bars.extend([update] * shown)
            try:
                report = _report_step if shown else None
                (result, _), status = _compiled_everything(place(study, mesh), mesh, report)
                return result, jax.block_until_ready(status)
            except KeyboardInterrupt as interrupt:
                if hasattr(interrupt, "finish"):
                    interrupt.partial = interrupt.finish()[0][0]  # type: ignore[attr-defined]
                raise
            finally:
                if shown:
                    jax.effects_barrier()
                    _open_bars.pop()

    result = checked(compute, study)
    if study.measurement.exposure_field == "mas" and not is_traced(study):
        _readings[id(result)] = Readings(study)
        weakref.finalize(result, _readings.pop, id(result))
    return result

"""Sweeps, optimisation histories, filter shapes and ROC curves."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import special

from .._core.fields import suggestion
from .._core.parts import describe
from ..design import Optimum
from ..reconstruction import AbstractFilter
from ..study import Evaluation, Study
from .style import add_colorbar, axes_or_new, literal, with_unit

if TYPE_CHECKING:
    from ..estimation import Estimate

# A second axis with more values than this makes a heat map, and not a curve for each.
MOST_CURVES = 6
_NAMES = {"snr": "SNR", "data_snr": "data SNR", "auc": "AUC"}


def _label(values: xr.DataArray) -> str:
    return with_unit(_NAMES.get(str(values.name), values.name), values.attrs.get("units"))


def _legend_entry(value: object) -> str:
    return literal(f"{value:.6g}" if isinstance(value, float) else value)


def _figure(result: xr.Dataset, name: str) -> tuple[xr.DataArray, xr.DataArray]:
    """One figure, without its axes of one value, and where it is only a lower bound."""
    if name not in result:
        raise ValueError(f"The sweep has no {name!r}. {suggestion(name, map(str, result))}")
    single = [dim for dim in result[name].dims if result.sizes[dim] == 1]
    result = result.squeeze(single[1:] if len(single) == result[name].ndim else single)
    if result[name].ndim not in (1, 2):
        dims = ", ".join(map(str, result[name].dims))
        raise ValueError(
            f"A plot shows one or two axes, not ({dims}). Choose among them with .sel."
        )
    return result[name], ~result["converged"]


def _heat_map(values: xr.DataArray, bounded: xr.DataArray, ax: Axes) -> Axes:
    for dim in values.dims:
        values, bounded = values.sortby(dim), bounded.sortby(dim)
    y, x = (values[dim] for dim in values.dims)
    mesh = ax.pcolormesh(x.to_numpy(), y.to_numpy(), values.to_numpy(), shading="nearest")
    add_colorbar(mesh, ax, _label(values))
    if bounded.any():
        rows, columns = np.nonzero(bounded.to_numpy())
        ax.plot(x[columns], y[rows], "w^", label="lower bound")
        ax.legend()
    ax.set(xlabel=_label(x), ylabel=_label(y))
    return ax


def sweep(
    result: xr.Dataset, figure: str = "efficiency", *, ax: Axes | None = None, **style: Any
) -> Axes:
    """Curves of `figure` against the longer axis of a sweep, or a heat map if both are long."""
    values, bounded = _figure(result, figure)
    ax = axes_or_new(ax)
    numeric = {dim: values[dim].dtype.kind in "fiu" for dim in values.dims}
    if values.ndim == 2 and min(values.shape) > MOST_CURVES and all(numeric.values()):
        return _heat_map(values, bounded, ax)
    along = max(values.dims, key=lambda dim: (numeric[dim], values.sizes[dim]))
    if numeric[along]:
        values, bounded = values.sortby(along), bounded.sortby(along)
    x = values[along].to_numpy() if numeric[along] else list(map(literal, values[along].to_numpy()))
    style = {
        "marker": "o" if len(x) < 20 else "",
        "linestyle": "-" if numeric[along] else "",
    } | style
    others = [dim for dim in values.dims if dim != along]
    for curve in values.transpose(*others, along) if others else [values]:
        label = _legend_entry(curve[others[0]].item()) if others else None
        named: dict[str, Any] = {"label": label}
        ax.plot(x, curve, **(named | style))
    if bounded.any():
        only_bounds = values.where(bounded).transpose(along, ...).to_numpy()
        ax.plot(x, only_bounds, "k^")[0].set_label("lower bound")
    if not numeric[along]:
        # The names of parts are too long to stand side by side.
        ax.set_xticks(range(len(x)), x, rotation=30, ha="right", rotation_mode="anchor")
    if others or bounded.any():
        ax.legend(title=_label(values[others[0]]) if others else None)
    ax.set(xlabel=_label(values[along]), ylabel=_label(values))
    return ax


def efficiency_map(
    result: xr.Dataset, figure: str = "efficiency", *, ax: Axes | None = None
) -> Axes:
    """`figure` over a plane of signal positions, or along a line of them."""
    values, bounded = _figure(result, figure)
    if values.ndim == 1:
        return sweep(result, figure, ax=ax)
    ax = _heat_map(values, bounded, axes_or_new(ax))
    ax.set_aspect("equal")
    return ax


def history(
    optimum: Optimum, path: str | None = None, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """The objective at each evaluation, or against the scalar parameter at `path`."""
    ax = axes_or_new(ax)
    record = optimum.history
    if path is None:
        style.setdefault("drawstyle", "steps-post")
        for run in optimum.runs or (optimum,):
            counts, best = np.arange(1, len(run.values) + 1), np.maximum.accumulate(run.values)
            (line,) = ax.plot(counts, best, **style)
            ax.plot(counts, run.values, ".", color=line.get_color())
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="evaluation", ylabel="objective")
        return ax
    scalars = [name for name, trials in optimum.trials.items() if trials.ndim == 1]
    if path not in scalars:
        raise ValueError(f"{path!r} is not a scalar that was free. {suggestion(path, scalars)}")
    style = {"marker": "o", "linestyle": "", "fillstyle": "none"} | style
    (line,) = ax.plot(record[path], record["value"], **style)
    ax.plot(optimum.parameters[path], optimum.value, "*", color=line.get_color(), markersize=13)
    ax.set(xlabel=_label(record[path]), ylabel=ax.get_ylabel() or "objective")
    return ax


def filters(
    shown: AbstractFilter | Sequence[AbstractFilter] | Mapping[str, AbstractFilter],
    *,
    with_ramp: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each filter's window, or with `with_ramp` its whole response. A dict names the curves."""
    ax = axes_or_new(ax)
    if not isinstance(shown, Mapping):
        listed = [shown] if isinstance(shown, AbstractFilter) else shown
        shown = {describe(one, 10**6): one for one in listed}
    frequencies = np.linspace(0, 1, 513)
    for name, one in shown.items():
        gains = np.atleast_2d(one.sampled(1024, np.dtype("float32"))) * (
            frequencies if with_ramp else 1
        )
        (line,) = ax.plot(frequencies, gains[0], label=literal(name))
        ax.plot(frequencies, gains[1:].T, color=line.get_color(), alpha=0.3)
    ax.set(xlabel="frequency (Nyquist)", ylabel="ramp × window" if with_ramp else "window")
    ax.legend(fontsize="small")
    return ax


def roc(
    result: "Study | Evaluation | Estimate", *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The ROC curve of a study, an `Evaluation`, or an estimate from sample images.

    An estimate that scored images gets their empirical curve; the others are binormal.
    """
    from ..estimation import roc_curve
    from ..study import evaluate

    ax = axes_or_new(ax)
    result = evaluate(result) if isinstance(result, Study) else result
    if (scores := getattr(result, "scores", None)) is not None:
        false, true = roc_curve(*scores)
    else:
        thresholds = np.linspace(12, -6, 400)
        false, true = special.ndtr(-thresholds), special.ndtr(float(result.snr) - thresholds)
    relation = "≥" if isinstance(result, Evaluation) and not result.converged else "="
    name = "" if label is None else f"{literal(label)}, "
    ax.plot(false, true, label=f"{name}AUC {relation} {float(result.auc):.3f}")
    ax.plot([0, 1], [0, 1], ":", color="0.6")
    ax.set(xlabel="false-positive fraction", ylabel="true-positive fraction", aspect="equal")
    ax.legend(loc="lower right")
    return ax

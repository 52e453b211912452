"""The ten figures. In each, the ramp filter stands to the right of the widest Hann window."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

import diffho as dh

from .plan import CHANNEL_SCALE, NUM_CHANNELS, RAMP, TASKS
from .tables import Tables

RAMP_PLACE = 2.35
ROI_RULE_CUTOFF = 0.5
NOISES = {"independent": "new scans at each width", "same": "the same scans at each width"}
METHODS = ("hold-out", "resubstitution")


def _panels(rows: int, columns: int = 2, *, shared: bool = True) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(9.5, 0.6 + 3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, sharey=shared, squeeze=False)


def _places(cutoffs: pd.Series | pd.Index) -> np.ndarray:
    return np.minimum(np.asarray(cutoffs), RAMP_PLACE)


def _curve(
    ax: Axes, values: pd.Series, label: str, style: str = ".-", color: str | None = None
) -> None:
    """Values by cutoff. No line leads to the ramp."""
    windowed = values[values.index < RAMP]
    (line,) = ax.plot(windowed.index, windowed, style, label=label, color=color)
    ramp = values[values.index == RAMP]
    ax.plot(_places(ramp.index), ramp, ".", color=line.get_color())


def _finish(
    ax: Axes, title: str, quantity: str = "efficiency", legend: str | None = "best"
) -> None:
    ax.set_xticks([0, 0.5, 1, 1.5, 2, RAMP_PLACE], ["0", "0.5", "1", "1.5", "2", "ramp"])
    ax.set(xlabel="Hann cutoff (Nyquist)", ylabel=quantity, title=title)
    ax.grid(alpha=0.25)
    if legend:
        ax.legend(fontsize="small", loc=legend)
    ax.label_outer()


def rayleigh_signals(tables: Tables) -> Figure:
    task, grid = dh.presets.rayleigh().task, dh.Grid((121, 161), pixel_size=0.02)
    images = [np.asarray(phantom.sample(grid)) for phantom in (task.signal, task.alternative)]
    figure, (axes,) = _panels(1)
    for ax, image, title in zip(axes, images, ("two points", "one bar"), strict=True):
        extent = (-1.61, 1.61, -1.21, 1.21)
        picture = ax.imshow(image, "gray", vmin=0, vmax=np.max(images), extent=extent)
        ax.set(title=title, xlabel="x (mm)", ylabel="y (mm)")
        ax.label_outer()
    figure.colorbar(picture, ax=axes, label="attenuation (1/mm)")
    return figure


def roi_rule(tables: Tables) -> Figure:
    plan = tables.plan
    study = plan.study("microcalcification", ROI_RULE_CUTOFF)
    squares = np.asarray(dh.difference_image(plan.wide(study))) ** 2
    energy, size = dh.radial_signal_energy(study, max_size=plan.frames[-1]), plan.roi_size(study)
    reach, half = (float(study.roi.pixel_size) * n / 2 for n in (len(squares), size))
    figure, ((left, right),) = _panels(1, shared=False)
    scale = LogNorm(1e-6 * squares.max(), squares.max(), clip=True)
    picture = left.imshow(squares, "gray", norm=scale, origin="lower", extent=(-reach, reach) * 2)
    figure.colorbar(picture, ax=left, label="squared mean difference (1/mm²)")
    left.add_patch(Rectangle((-half, -half), 2 * half, 2 * half, fill=False, color="C1"))
    left.set(xlabel="x from the signal (mm)", ylabel="y (mm)", title=f"cutoff {ROI_RULE_CUTOFF}")
    right.semilogy(energy["radius"], energy, ".-")
    right.axvline(half, color="C1", label=f"ROI of {size} × {size} pixels")
    right.set(xlabel="radius (mm)", ylabel="signal energy in the ring")
    right.legend()
    return figure


def hotelling(tables: Tables) -> Figure:
    figure, axes = _panels(2)
    at = tables.plan.position
    for task, (upper, lower) in zip(TASKS, axes.T, strict=True):
        ruled, fixed = (
            table[table["task"] == task].set_index("cutoff")
            for table in (tables.observers, tables.fixed_roi)
        )
        for position, rows in ruled.groupby("position"):
            _curve(upper, rows["hotelling"], f"at ({position}, {position}) mm")
        for (views, size), rows in fixed.groupby(["views", "roi_size"]):
            _curve(lower, rows["hotelling"], f"{views} views, {size} × {size}")
        for ax, title in ((upper, "ROI rule"), (lower, f"fixed ROI at ({at}, {at}) mm")):
            ax.axvspan(0.75, 0.825, color="0.88", label="the paper's optimum")
            _finish(ax, f"{task}, {title}", legend="lower center")
    return figure


def _channels(rows: pd.DataFrame, along: str, label: str, chosen: int) -> Figure:
    figure, (axes,) = _panels(1)
    for cutoff, curve in rows.groupby("cutoff"):
        name = "ramp" if cutoff == RAMP else f"cutoff {cutoff:g}"
        axes[int(cutoff > 0.5)].plot(curve[along], curve["efficiency"], ".-", label=name)
    for ax, title in zip(axes, ("narrow filters", "wide filters"), strict=True):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.axvline(chosen, color="0.6", linestyle=":")
        ax.set(xlabel=label, ylabel="channelized efficiency", title=title, ylim=(0, 1))
        ax.legend(fontsize="small", ncols=2)
        ax.label_outer()
    return figure


def channel_count(tables: Tables) -> Figure:
    rows = tables.channels[tables.channels["scale"] == CHANNEL_SCALE]
    return _channels(rows, "channels", "Laguerre-Gauss channels", NUM_CHANNELS)


def channel_width(tables: Tables) -> Figure:
    rows = tables.channels[tables.channels["channels"] == NUM_CHANNELS]
    return _channels(rows, "scale", "envelope FWHM / 80 µm", CHANNEL_SCALE)


def observers(tables: Tables) -> Figure:
    positions = tables.plan.positions
    figure, axes = _panels(len(positions))
    for (task, position), rows in tables.observers.set_index("cutoff").groupby(
        ["task", "position"]
    ):
        ax = axes[positions.index(position), list(TASKS).index(task)]
        _curve(ax, rows["hotelling"], "ROI Hotelling", color="black")
        if rows["channelized"].notna().any():
            _curve(ax, rows["channelized"], f"{NUM_CHANNELS} channels", color="C0")
        _curve(ax, rows["fourier_nominal"], "Fourier, own estimate", color="C1")
        _curve(ax, rows["fourier_achieved"], "Fourier, achieved", ".:", "C3")
        legend = "lower right" if position == positions[0] else None
        _finish(ax, f"{task} at ({position}, {position}) mm", legend=legend)
    return figure


def _known_difference(tables: Tables, with_errors: bool) -> Figure:
    figure, (axes,) = _panels(1)
    table = tables.known_difference.set_index("cutoff")
    for ax, (noise, title) in zip(axes, NOISES.items(), strict=True):
        _curve(ax, tables.exact_efficiency(), "exact", color="black")
        for count, rows in table[table["noise"] == noise].groupby("images"):
            if not with_errors:
                _curve(ax, rows["efficiency"], f"{count} images")
            elif count == max(tables.plan.known_images):
                label = f"{count} images, ± 2 jackknife errors"
                errors = 2 * rows["error"]
                ax.errorbar(
                    _places(rows.index), rows["efficiency"], errors, fmt=".", capsize=2, label=label
                )
        _finish(ax, title)
    return figure


def _train_and_test(tables: Tables, with_errors: bool) -> Figure:
    figure, (axes,) = _panels(1)
    table = tables.train_and_test.set_index("cutoff")
    for ax, method in zip(axes, METHODS, strict=True):
        _curve(ax, tables.exact_snr_squared(), "exact", color="black")
        for count, rows in table[table["method"] == method].groupby("images"):
            values = rows["snr_squared"]
            if not with_errors:
                _curve(ax, values, f"{count} images in all")
            elif count == max(tables.plan.trained_images):
                label = f"{count} images, 95% bootstrap interval"
                errors = [values - rows["low"], rows["high"] - values]
                ax.errorbar(_places(rows.index), values, errors, fmt=".", capsize=2, label=label)
        _finish(ax, method, "SNR²")
    return figure


FIGURES = (
    rayleigh_signals,
    roi_rule,
    hotelling,
    channel_count,
    channel_width,
    observers,
    lambda tables: _known_difference(tables, with_errors=False),
    lambda tables: _known_difference(tables, with_errors=True),
    lambda tables: _train_and_test(tables, with_errors=False),
    lambda tables: _train_and_test(tables, with_errors=True),
)

"""The section about a sweep's points."""

import functools
import json
from typing import TYPE_CHECKING

import numpy as np

import diffho as dh

from .page import Block, Section, Table, picture
from .study import LOWER_BOUNDS

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

# A larger sweep lists only this many of its best points.
MOST_ROWS = 500


def _table(result: "xr.Dataset", chosen: np.ndarray, summary: str) -> Table:
    """The points at flat indices into the sweep."""
    dims = result["snr"].dims
    indices = np.unravel_index(chosen, result["snr"].shape) if dims else ()
    names = [name for name in result if name not in ("converged", "iterations")]
    units = {dim: f" ({unit})" for dim in dims if (unit := result[dim].attrs.get("units"))}
    columns = {
        f"{dim}{units.get(dim, '')}": result[dim].to_numpy()[index]
        for dim, index in zip(dims, indices, strict=True)
    }
    columns |= {
        str(name): result[name].transpose(*dims).to_numpy().ravel()[chosen] for name in names
    }
    rows = []
    for row, is_converged in enumerate(result["converged"].to_numpy().ravel()[chosen]):
        is_missing = np.isnan(columns["snr"][row])
        status = "converged" if is_converged else "no figures" if is_missing else "lower bounds"
        cells = [
            "≥ " * (name in LOWER_BOUNDS and status == "lower bounds")
            + (f"{x[row]:.5g}" if x.dtype.kind == "f" else str(x[row]))
            for name, x in columns.items()
        ]
        rows.append([*cells, status])
    return Table([*columns, "status"], rows, summary)


def get_ctdi_phantom(result: "xr.Dataset") -> str:
    """The phantom of the `FixedDose` that adjusted the sweep. A function is stored by name only."""
    adjust = result.attrs.get("adjust", "")
    return json.loads(adjust).get("phantom", "body") if adjust.startswith("{") else "body"


def points(result: "xr.Dataset") -> Section:
    if not {"efficiency", "snr", "converged"} <= set(result):
        raise ValueError("This dataset does not come from a diffho sweep.")

    def draw(figure: str, ax: "Axes") -> None:
        dh.plot.sweep(result, figure, ax=ax)

    snr = result["snr"].to_numpy().ravel()
    done, missing = int(result["converged"].sum()), int(np.isnan(snr).sum())
    best = np.argsort(-snr, kind="stable")[:MOST_ROWS]
    blocks: list[Block] = [
        f"Of {snr.size:,} points, {done:,} converged, {snr.size - done - missing:,} gave lower "
        f"bounds and {missing:,} have no figures. This one has the highest SNR:",
        _table(result, best[:1], ""),
        picture("Efficiency over the sweep.", functools.partial(draw, "efficiency")),
        picture("SNR over the sweep.", functools.partial(draw, "snr")),
        _table(
            result,
            np.sort(best),
            "Every point"
            if len(best) == snr.size
            else f"The {len(best)} points with the highest SNR",
        ),
        "The sections below are about the study that the sweep started from.",
    ]
    return Section("The sweep", blocks)

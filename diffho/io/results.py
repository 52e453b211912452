"""Sweeps and optima as files, each with the study and the version that made it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import __version__
from .._core.plain import FORMAT, to_plain
from ..design import Optimum
from ..study import Evaluation
from .migrations import migrate_parameters
from .parts import study_from_plain, study_to_plain

if TYPE_CHECKING:
    import xarray as xr

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_OPTIMUM_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["study", "parameters", "trials"], dict),
    **dict.fromkeys(["at_bounds", "values", "runs"], list),
    "status": str,
    "evaluations": int,
    "value": int | float | None,
    "start": dict | None,
    "positions": list | None,
}


def to_json(record: dict[str, object]) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    stamped = {"format": FORMAT, "diffho_version": __version__} | record
    loose = json.dumps(stamped, default=lambda array: np.asarray(array).tolist())
    return json.dumps(json.loads(loose, parse_constant=lambda name: None))


def evaluation_record(result: Evaluation) -> dict[str, Any]:
    """An unconverged solve's figures appear only under names that end in `_lower_bound`."""
    record: dict[str, object] = dict(result.figures())
    if not result.converged:
        for name in ("efficiency", "snr", "auc"):
            record[f"{name}_lower_bound"], record[name] = record[name], None
    return record | ({} if result.readings is None else result.readings.values)


def optimum_record(optimum: Optimum) -> dict[str, object]:
    try:
        study = study_to_plain(optimum.study)
    except ValueError:
        # A study that holds code cannot be loaded again, but it can still be described.
        study = to_plain(optimum.study)
    return {
        "value": optimum.value,
        "parameters": optimum.parameters,
        "status": optimum.status,
        "converged": optimum.converged,
        "at_bounds": optimum.at_bounds,
        "tube_limited": optimum.tube_limited,
        "phantom": optimum.phantom,
        "evaluations": optimum.evaluations,
        "values": optimum.values,
        "trials": optimum.trials,
        "runs": [optimum_record(run) for run in optimum.runs],
        "start": optimum.start,
        "positions": optimum.positions,
        "study": study,
    }


def validate_optimum_record(record: object) -> None:
    """Check the structure that `optimum_from` reads, so that its own errors are never masked."""
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object; got {type(record).__name__}")
    for key, expected_type in _OPTIMUM_FIELD_TYPES.items():
        if not isinstance(record.get(key), expected_type) or (key == "value" and key not in record):
            raise ValueError(f"the key {key!r} is missing or has the wrong type")
    for run in record["runs"]:
        validate_optimum_record(run)


def optimum_from(record: dict[str, Any]) -> Optimum:
    start, positions = record.get("start"), record.get("positions")
    study = study_from_plain(record["study"])
    version = record["study"]["format"]
    parameters = migrate_parameters(record["parameters"], study, version)
    start = start and migrate_parameters(start, study, version)
    return Optimum(
        study=study,
        parameters={path: np.array(x) if np.ndim(x) else x for path, x in parameters.items()},
        value=record["value"],
        status=record["status"],
        at_bounds=tuple(record["at_bounds"]),
        evaluations=record["evaluations"],
        values=np.array(record["values"]),
        trials={path: np.array(trials) for path, trials in record["trials"].items()},
        runs=tuple(map(optimum_from, record["runs"])),
        start=start and {path: np.array(value) for path, value in start.items()},
        positions=positions and np.array(positions),
        tube_limited=record.get("tube_limited", False),
        phantom=record.get("phantom", "body"),
    )


def sweep_record(dataset: "xr.Dataset") -> dict[str, object]:
    """`axes` lists the dimensions in order, and each figure is a nested list over them."""
    axes = {name: dataset[name].to_numpy() for name in dataset["efficiency"].dims}
    figures = {str(name): values.to_numpy() for name, values in dataset.items()}
    return {"axes": axes} | figures | {"study": json.loads(dataset.attrs["study"])}


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def write_csv(dataset: "xr.Dataset", path: Path) -> None:
    """A row for each point. The first row also holds the study and the version."""
    order = next(iter(dataset.values())).dims
    table = (dataset if order else dataset.expand_dims("point")).to_dataframe(order or None)
    table = table.reset_index()
    for name, value in dataset.attrs.items():
        table[name] = [str(value)] + [""] * (len(table) - 1)
    text = table.select_dtypes(exclude=["number", "bool"]).columns
    table[text] = table[text].map(_as_text)
    table.rename(columns=_as_text).to_csv(path, index=False)

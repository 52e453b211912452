"""`save` and `load`, which go by the file's extension."""

import io
import json
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.files import PathLike, replacing, writable
from .._core.plain import FORMAT
from ..design import Optimum
from ..study import Study
from . import results
from .migrations import warn_about_sweep_labels
from .parts import study_from_plain
from .toml import read_study, read_text, write_study

if TYPE_CHECKING:
    import xarray as xr

EXTENSIONS = {"Study": (".toml",), "Optimum": (".json", ".toml"), "Dataset": (".nc", ".csv")}


def extension_for(kind: str, path: PathLike) -> str:
    """The extension of `path`, once it is known that an object of `kind` can be saved there."""
    if kind not in EXTENSIONS:
        raise ValueError(f"save takes a Study, an Optimum or a sweep, and then a path; got {kind}.")
    if (extension := Path(path).suffix.lower()) not in EXTENSIONS[kind]:
        raise ValueError(
            f"Cannot write {path}: its name must end in {' or '.join(EXTENSIONS[kind])}."
        )
    writable(path)
    return extension


def save(item: "Study | Optimum | xr.Dataset", path: PathLike) -> None:
    """Write a study (.toml), an optimum (.json, or .toml for its study) or a sweep (.nc, .csv).

    A file that is already there stays whole until the new one is complete.
    """
    extension = extension_for(type(item).__name__, path)
    if isinstance(item, Study) or extension == ".toml":
        write_study(item if isinstance(item, Study) else item.study, path)
        return
    with replacing(path) as scratch:
        if isinstance(item, Optimum):
            scratch.write_text(results.to_json(results.optimum_record(item)), encoding="utf-8")
        elif extension == ".csv":
            results.write_csv(item, scratch)
        else:
            # HDF5 ends the process if a write of its own fails.
            contents = io.BytesIO()
            item.assign_attrs(format=FORMAT).to_netcdf(contents, engine="h5netcdf")
            scratch.write_bytes(contents.getvalue())


def load(path: PathLike) -> "Study | Optimum | xr.Dataset":
    """Read a sweep (.nc), an optimum (.json) or, from any other name, a study."""
    extension = Path(path).suffix.lower()
    if extension == ".csv":
        raise ValueError(f"{path} is for spreadsheets. Save a sweep as .nc to load it again.")
    if extension == ".nc":
        import xarray as xr

        try:
            dataset = xr.load_dataset(
                Path(path).expanduser().resolve(strict=True), engine="h5netcdf"
            )
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ValueError(f"{path} is damaged, or is not a netCDF-4 file: {error}") from None
        warn_about_sweep_labels(dataset, dataset.attrs.pop("format", 1))
        return dataset
    if extension != ".json":
        return read_study(path)
    text = read_text(path)
    try:
        record = json.loads(text)
        results.validate_optimum_record(record)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved optimum: {error}.") from None
    return results.optimum_from(record)


def study_of(item: "Study | Optimum | xr.Dataset") -> Study:
    """The study that made a sweep, the best one of an optimum, or a study itself."""
    if isinstance(item, Study | Optimum):
        return item if isinstance(item, Study) else item.study
    if "study" not in item.attrs:
        raise ValueError("This dataset does not come from a diffho sweep, so it holds no study.")
    # Only the studies in sweeps of format 1 do not state their own.
    return study_from_plain({"format": 1} | json.loads(item.attrs["study"]))

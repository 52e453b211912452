"""Finding DICOM files, and choosing among their series."""

import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .dicom_header import AUXILIARY_IMAGE_TYPES, FrameHeader, read_frame_headers
from .exposure import (
    Exposure,
    compute_mean_exposure,
    find_dose_mismatch,
    format_exposure,
    read_exposure,
)
from .stacks import ImageFileError, optional, reading

if TYPE_CHECKING:
    from pydicom import Dataset

Series = dict[Path, "Dataset"]
PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

# Files without a preamble start with one of the first tags of group 8.
_BARE_STARTS = tuple(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x16))
_LABELS = ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")
# Objects that have pixel data and are derived from a scan.
_DERIVED_MODALITIES = ("RTDOSE", "RTIMAGE", "SEG")


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    suffix = path.suffix.lower()
    is_bare = start.startswith(_BARE_STARTS) and suffix not in (".raw", ".zraw", ".img", ".bin")
    return start[128:] == b"DICM" or is_bare or suffix in (".dcm", ".dicom", ".ima")


def has_pixel_data(path: Path) -> bool:
    return _read_image_header(path) is not None


def pick_series(name: Path, paths: Sequence[Path], wanted: Sequence[str]) -> list[Series]:
    """The series with the `wanted` labels. A label, or none, may take several repeats."""
    found = _read_series(paths)
    if not found:
        raise ImageFileError(f"{name} holds DICOM files but no images. Give a series' own folder.")
    scans = [each for each in found if not _is_auxiliary_series(each)] or found
    picked: dict[str, Series] = {}
    for label in list[str | None](wanted) or [None]:
        named = [each for each in found if any(label == _text(each, tag) for tag in _LABELS)]
        matches = scans if label is None else named
        if len(matches) != 1 and not _are_repeats(matches):
            listing = "".join(f"\n  {_summary(each)}" for each in (matches or found)[:40])
            held = f"{len(matches)} DICOM series" if matches else f"no series {label!r}"
            raise ImageFileError(
                f"{name} holds {held}. Pick one or more with series, by number, description or "
                f"UID:{listing}"
            )
        picked |= {_text(each, "SeriesInstanceUID"): each for each in matches}
    return list(picked.values())


def _read_series(paths: Sequence[Path]) -> list[Series]:
    """Headers by series, without directories, reports, and files copied under a second name."""
    groups: dict[str, Series] = {}
    originals: dict[str, Path] = {}
    for path in paths:
        if (data := _read_image_header(path)) is None:
            continue
        with reading(path, "pydicom"):
            original = originals.setdefault(str(data.get("SOPInstanceUID")), path)
            if original == path or not filecmp.cmp(original, path, shallow=False):
                groups.setdefault(str(data.get("SeriesInstanceUID")), {})[path] = data
    found = map(_drop_auxiliary_images, groups.values())
    return sorted(found, key=lambda each: _text(each, "SeriesNumber").zfill(12))


def _read_image_header(path: Path) -> "Dataset | None":
    """None for a DICOM object that is not an image, such as a directory or a report."""
    with reading(path, "pydicom"):
        pydicom = optional("pydicom")
        data = pydicom.dcmread(path, defer_size=2**12, force=True)
        if any(key in data for key in PIXEL_TAGS):
            return data
        sop_class = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
        if (
            not sop_class
            or not len(data)
            or "Image Storage" in pydicom.uid.UID(str(sop_class)).name
        ):
            raise OSError("it has no pixel data")
    return None


def _is_auxiliary_image(path: Path, data: "Dataset") -> bool:
    with reading(path, "pydicom"):
        return not AUXILIARY_IMAGE_TYPES.isdisjoint(FrameHeader(data).get_values("ImageType"))


def _drop_auxiliary_images(series: Series) -> Series:
    """Scanners store a reference scout view among the slices of some series."""
    slices = {path: data for path, data in series.items() if not _is_auxiliary_image(path, data)}
    return slices or series


def _is_auxiliary_series(series: Series) -> bool:
    """Whether it holds localizers, screen captures or derived objects, and not a scan."""
    path, data = next(iter(series.items()))
    if _is_auxiliary_image(path, data) or _text(series, "Modality") in _DERIVED_MODALITIES:
        return True
    with reading(path, "pydicom"):
        if (
            "Secondary Capture"
            not in optional("pydicom").uid.UID(_text(series, "SOPClassUID")).name
        ):
            return False
        # Converters store whole volumes as secondary captures, but with a position for each slice.
        return len({each.get_values("ImagePositionPatient") for each in _read_headers(series)}) < 2


def _read_headers(series: Series) -> list[FrameHeader]:
    headers = []
    for path, data in series.items():
        with reading(path, "pydicom"):
            headers += read_frame_headers(data)
    return headers


def _text(series: Series, tag: str) -> str:
    path, data = next(iter(series.items()))
    with reading(path, "pydicom"):
        return "" if data.get(tag) is None else str(data.get(tag))


def _read_mean_exposure(series: Series) -> Exposure:
    with reading(next(iter(series)).parent, "pydicom"):
        return compute_mean_exposure(map(read_exposure, _read_headers(series)))


def _are_repeats(candidates: Sequence[Series]) -> bool:
    """Whether they share a description and an object, and were scanned at one dose level."""
    kinds = {(_text(each, "SeriesDescription"), _text(each, "PatientID")) for each in candidates}
    if len(kinds) != 1 or not kinds.pop()[0]:
        return False
    exposures = {_text(each, "SeriesInstanceUID"): _read_mean_exposure(each) for each in candidates}
    has_same_attributes = len(set(map(frozenset, exposures.values()))) == 1
    return has_same_attributes and find_dose_mismatch(exposures) is None


def _summary(series: Series) -> str:
    number, description, uid = (_text(series, tag) for tag in _LABELS)
    facts = [f"{len(series)} files", *format_exposure(_read_mean_exposure(series))]
    facts += [f"ID {patient}"] if (patient := _text(series, "PatientID")) else []
    return f"{number} {description!r} {uid} ({', '.join(facts)})"

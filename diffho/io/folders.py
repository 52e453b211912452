"""From the paths that a user gives to stacks of images."""

import errno
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from .dicom import open_dicom
from .metaimage import open_metaimage
from .nifti import open_nifti
from .npy import open_numpy
from .series import has_pixel_data, is_dicom, pick_series
from .stacks import ImageFileError, Stack
from .tiff import open_tiff

MAX_NESTED_FILES = 200_000
# The index of an export: the standard's, and the one that Philips writes into each directory.
_INDEX_NAMES = ("DICOMDIR", "DIRFILE")
_ENDINGS = {
    "MetaImage": (".mhd", ".mha"),
    "NIfTI": (".nii", ".nii.gz", ".hdr", ".hdr.gz"),
    "TIFF": (".tif", ".tiff"),
    "NumPy": (".npy", ".npz"),
}
# A hyphen straight after a word or a number only separates.
_SIGNED_DECIMAL = r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?"
_OPENERS = {"MetaImage": open_metaimage, "NIfTI": open_nifti, "TIFF": open_tiff}
_FORMATS = "DICOM, " + ", ".join(ending for endings in _ENDINGS.values() for ending in endings)


def open_stacks(paths: Sequence[Path], series: Sequence[str], key: str | None) -> list[Stack]:
    """The stacks in the order given, with one for each DICOM series."""
    stacks, used = list[Stack](), set()
    for name, kind, files in _groups(paths):
        used.add(kind)
        if kind == "DICOM":
            stacks += map(open_dicom, pick_series(name, files, series))
        elif kind == "NumPy":
            stacks += [open_numpy(file, key) for file in files]
        else:
            stacks += map(_OPENERS[kind], files)
    for option, value, kind in (("series", series or None, "DICOM"), ("key", key, "NumPy")):
        if value is not None and kind not in used:
            raise ValueError(f"{option} picks among {kind} data, and there are none. Leave it out.")
    return stacks


def _groups(paths: Sequence[Path]) -> Iterator[tuple[Path, str, list[Path]]]:
    loose_dicom, seen, listed = [], set[Path](), set(paths)
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if (header := _header_beside(path)) in listed:
            continue
        path = header or path
        kind, files = _folder(path) if path.is_dir() else (_format(path), [path])
        if _is_index(path):
            # A wildcard lists the index together with the files that it indexes.
            if any(path.parent in each.parents and _format(each) == "DICOM" for each in listed):
                continue
            kind, files = "DICOM", _nested_dicom(path.parent)
        # A folder may hold another that is listed, so its files are compared.
        real = {file.resolve() for file in files} if len(paths) > 1 else set()
        if twice := real & seen:
            raise ValueError(f"{min(twice)} is listed twice. List each file or folder once.")
        seen |= real
        if kind is None:
            raise ImageFileError(f"{path} is in none of the formats that are read: {_FORMATS}.")
        if kind == "DICOM" and files == [path]:
            loose_dicom.append(path)
        else:
            yield path, kind, files
    if loose_dicom:
        yield loose_dicom[0].parent if loose_dicom[1:] else loose_dicom[0], "DICOM", loose_dicom


def _header_beside(path: Path) -> Path | None:
    """The .hdr file of a pair, given its .img file."""
    name = re.sub(r"\.IMG(\.GZ)?$", r".HDR\1", re.sub(r"\.img(\.gz)?$", r".hdr\1", path.name))
    return path.parent / name if name != path.name and (path.parent / name).is_file() else None


def _is_index(path: Path) -> bool:
    return path.name.upper() in _INDEX_NAMES and path.is_file()


def _format(path: Path) -> str | None:
    if not path.is_file() or _is_index(path):
        return None
    if is_dicom(path):
        return "DICOM"
    name = path.name.lower()
    return next((kind for kind, endings in _ENDINGS.items() if name.endswith(endings)), None)


def _folder(folder: Path) -> tuple[str, list[Path]]:
    # Hidden files include the "._name" twins that macOS leaves on shared drives.
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    found: dict[str, list[Path]] = {}
    for path in sorted(entries, key=_natural_order):
        if kind := _format(path):
            found.setdefault(kind, []).append(path)
    is_disc = any(map(_is_index, entries))
    has_images = bool(found.keys() - {"DICOM"}) or any(map(has_pixel_data, found.get("DICOM", ())))
    if (is_disc or not has_images) and (nested := _nested_dicom(folder)):
        return "DICOM", nested
    # Viewers leave a few snapshots among DICOM files.
    if "DICOM" in found and len(found["DICOM"]) == max(map(len, found.values())):
        return "DICOM", found["DICOM"]
    if len(found) == 1:
        kind, files = found.popitem()
        _require_one_order(files)
        return kind, files
    if found:
        examples = ", ".join(f"{kind} ({files[0].name})" for kind, files in found.items())
        raise ImageFileError(f"{folder} mixes formats: {examples}. List the files to read.")
    inner = sorted(path.name for path in entries if path.is_dir())[:5]
    cure = f"Give one of its folders, such as {', '.join(inner)}" if inner else f"Use {_FORMATS}"
    raise ImageFileError(f"{folder} holds no images. {cure}.")


def _nested_dicom(top: Path) -> list[Path]:
    def walk() -> Iterator[Path]:
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if not name.startswith(".")]
            yield from (Path(folder, name) for name in (*inner, *names) if name[0] != ".")

    paths = list(itertools.islice(walk(), MAX_NESTED_FILES + 1))
    if len(paths) > MAX_NESTED_FILES:
        raise ImageFileError(f"{top} holds over {MAX_NESTED_FILES:,} files. Give a folder in it.")
    return [path for path in sorted(paths, key=_natural_order) if _format(path) == "DICOM"]


def _natural_order(path: Path, number: str = r"\d+") -> tuple[list[Decimal | str], str]:
    """Puts slice2 before slice10."""
    parts = re.split(f"({number})", path.name.casefold())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _require_one_order(files: list[Path]) -> None:
    """Names such as z_1.25 and z_1.5 may hold two counters each, or one position."""
    by_value = sorted(files, key=lambda path: _natural_order(path, _SIGNED_DECIMAL))
    for counted, valued in zip(files, by_value, strict=True):
        if counted != valued:
            raise ImageFileError(
                f"In {counted.parent}, the order of {counted.name} and {valued.name} depends on "
                "whether their numbers have signs and decimals. List the files in order."
            )

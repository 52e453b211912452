"""TIFF images and stacks, as tifffile reads them, with ImageJ's and OME's calibration."""

import logging
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .pooling import require_alike
from .stacks import (
    Image,
    ImageFileError,
    Stack,
    grey,
    optional,
    reading,
    require_real,
    require_room,
    stack_shape,
)

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_MM = {"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6, "inch": 25.4} | dict.fromkeys(
    ["um", "µm", "μm", "\\u00B5m", "micron", "microns"], 1e-3
)
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
# What programs write, in dots per inch, for a screen or printer. It says nothing of the object.
_PRINT_RESOLUTIONS = (1, 72, 96, 100, 150, 300, 600)
_PALETTE = 3
_IMAGEJ_NUMBERS = ("images", "spacing", "c0", "c1")


def open_tiff(path: Path) -> Stack:
    tifffile = optional("tifffile")
    with reading(path, "tifffile") as logged, tifffile.TiffFile(path) as file:
        imagej = file.imagej_metadata or {}
        pages = [page.aspage() for page in file.pages]
        if not pages:
            raise OSError("it has no pages")
        for key in _IMAGEJ_NUMBERS:
            _require_numbers(f"ImageJ's {key}", [imagej.get(key, 0)])
        pages = [page for page in pages if not page.is_reduced] or pages
        described = [_describe(path, page, imagej) for page in pages]
        for record in logged:
            if record.levelno >= logging.ERROR:
                raise OSError(record.getMessage())
        require_alike(described)
        has_planes = _has_slices_for_colours(path, file, pages)
        # Stacks past 4 GB describe only their first page, and a damaged one may lack some.
        is_run = len(pages) == 1 and file.series[0].is_truncated
        count = pages[0].samplesperpixel if has_planes else len(pages)
        shape = stack_shape(file.series[0].shape) if is_run else (count, *described[0].shape[1:])
        if imagej.get("images", 1) > shape[0]:
            raise OSError(f"it holds fewer than its {imagej['images']} images")
        spacing = _ome_spacing(file) or described[0].spacing
        if spacing and "spacing" in imagej and imagej.get("frames", 1) == 1:
            unit = _MM.get(imagej.get("zunit", imagej.get("unit", "")))
            spacing = (*spacing[:2], abs(imagej["spacing"]) * unit) if unit else spacing
    if imagej.get("cf", 0) != 0:
        raise ImageFileError(
            f"{path} has an ImageJ calibration that is not a straight line. Convert it to 32-bit "
            "in ImageJ and save it again."
        )

    def load(indices: Sequence[int]) -> Iterator[Image]:
        with reading(path, "tifffile"), tifffile.TiffFile(path) as file:
            whole = tifffile.memmap(path, mode="r").reshape(shape) if is_run else None
            whole = file.pages[pages[0].index].asarray() if has_planes else whole
            for k in indices:
                image = _grey(path, file.pages[pages[k].index]) if whole is None else whole[k]
                # ImageJ saves signed values as unsigned ones, with a straight line to restore them.
                yield image * np.float64(imagej.get("c1", 1)) + imagej.get("c0", 0)

    return Stack(str(path), shape, load, spacing, direction=described[0].direction)


def _require_numbers(name: str, values: Sequence[object]) -> None:
    if not all(isinstance(value, numbers.Real) for value in values):
        raise OSError(f"{name} is {str(values)[:80]}; expected numbers")


def _describe(path: Path, page: "TiffPage", imagej: Mapping[str, Any]) -> Stack:
    _require_numbers("the shape", page.shape)
    _require_numbers("the strip table", [*page.dataoffsets, *page.databytecounts])
    if not 0 < len(page.dataoffsets) == len(page.databytecounts):
        raise OSError("its strip offsets and byte counts do not match")
    require_real(np.dtype(page.dtype), path)
    require_room(path, page.shape, np.dtype(page.dtype).itemsize)
    if max(map(operator.add, page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise OSError("its pixels stop short")
    if page.compression not in (1, 8, 32946) or page.predictor > 2 or page.bitspersample % 8:
        optional("imagecodecs")
    # Orientations 1 to 4 say which of x and y run backwards, and 5 to 8 also swap them.
    is_swapped, corner = divmod(max(page.tags.valueof("Orientation", 1), 1) - 1, 4)
    direction = np.diag([(1.0, -1.0, -1.0, 1.0)[corner], (1.0, 1.0, -1.0, -1.0)[corner], 1.0])
    return Stack(
        f"{path}, page {page.index + 1}",
        (1, page.imagelength, page.imagewidth),
        spacing=_pitch(page, imagej),
        direction=direction[:, [1, 0, 2]] if is_swapped else direction,
    )


def _has_slices_for_colours(path: Path, file: "TiffFile", pages: Sequence["TiffPage"]) -> bool:
    """Whether one page's colour planes are slices. Pages that are true channels are refused.

    Writers that are not told what a stack's one long axis is call it channels, and tifffile
    saves three or four slices as the colours of one page.
    """
    first, series = pages[0], file.series[0]
    sizes = dict(zip(series.axes, series.shape, strict=True))
    by_tifffile = first.software.startswith("tifffile")
    if (channels := sizes.get("C", 1)) > 1 and len(pages) > 1 and (file.is_imagej or file.is_ome):
        is_composite = (file.imagej_metadata or {}).get("mode") in ("composite", "color")
        if channels < len(pages) or channels < (3 if by_tifffile and not is_composite else 5):
            raise ImageFileError(
                f"{path} declares {channels} colour channels. Save one channel per file. If they "
                'are slices, name their axis: with tifffile, give metadata={"axes": "ZYX"}.'
            )
    if not (by_tifffile and len(pages) == 1 and first.axes == "SYX"):
        return False
    # Planes of bytes are as likely to be a picture's colours, unless their axis is named.
    return first.bitspersample > 8 or sizes.get("S", 1) == 1


def _grey(path: Path, page: "TiffPage") -> Image:
    page = page.aspage()
    pixels = page.asarray()
    # ImageJ's palette only tints the display. It measures the stored values.
    if page.photometric == _PALETTE and not page.parent.is_imagej:
        palette = np.asarray(page.colormap).T
        is_widened = page.bitspersample <= 8 and palette.max() > 255
        pixels = np.take(palette >> 8 if is_widened else palette, pixels, axis=0)
    return grey(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels, path)


def _pitch(page: "TiffPage", imagej: Mapping[str, Any]) -> tuple[float, ...] | None:
    unit = imagej.get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    if "XResolution" not in page.tags or 0 in page.resolution or unit not in _MM:
        return None
    if np.isclose(page.resolution[0] * 25.4 / _MM[unit], _PRINT_RESOLUTIONS).any():
        return None
    units = unit, imagej.get("yunit", unit)
    # Resolutions are stored as fractions, good to about seven digits.
    return tuple(float(f"{_MM[u] / r:.7g}") for u, r in zip(units, page.resolution, strict=True))


def _ome_spacing(file: "TiffFile") -> tuple[float, ...] | None:
    if not file.is_ome:
        return None
    image = optional("tifffile").xml2dict(file.ome_metadata)["OME"].get("Image")
    pixels = image.get("Pixels", {}) if isinstance(image, dict) else {}
    spacing = []
    for key in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ"):
        if key not in pixels or (unit := pixels.get(key + "Unit", "µm")) not in _MM:
            break
        spacing.append(pixels[key] * _MM[unit])
    return tuple(spacing) if len(spacing) > 1 else None

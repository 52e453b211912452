"""MetaImage files: a text header, with the pixels after it (.mha) or in other files (.mhd).

ITK works out where the pixels lie, once the header is checked for the misspelt keys and bad
numbers that it passes over. It does not fetch them: it returns wrong pixels without an error
for compressed data that are cut short or damaged, and for a list that lacks its last line end.
"""

import difflib
import itertools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._core.fields import suggestion
from .itk import itk_reader
from .stacks import Image, ImageFileError, Stack, grey, reading, require_room, stack_shape

_MAX_LINES, _MAX_LINE_LENGTH = 10_000, 2**16
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
_SLOPE, _INTERCEPT = "ElementToIntensityFunctionSlope", "ElementToIntensityFunctionOffset"
_SYNONYMS = {"Position": "Offset", "Origin": "Offset"} | dict.fromkeys(
    ["Rotation", "Orientation"], "TransformMatrix"
)
# The keys that change the result. These map to p, where the key takes NDims**p numbers.
_NUMBERS = dict.fromkeys(["NDims", "HeaderSize", "ElementNumberOfChannels", _SLOPE, _INTERCEPT], 0)
_NUMBERS |= {"DimSize": 1, "ElementSpacing": 1, "ElementSize": 1, "Offset": 1, "TransformMatrix": 2}
_FLAGS = ("BinaryData", "BinaryDataByteOrderMSB", "ElementByteOrderMSB", "CompressedData")
_KEYS = (*_NUMBERS, *_FLAGS, "ElementType", "ElementDataFile")
_TRUE, _FALSE = ("true", "t", "1"), ("false", "f", "0")
_TYPES = {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"} | {
    f"MET_{prefix}{name}": f"{kind}{size}"
    for prefix, kind in (("", "i"), ("U", "u"))
    for name, size in {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}.items()
}


def open_metaimage(path: Path) -> Stack:
    with reading(path), path.open("rb") as file:
        header = _read_header(path, file)
        # ITK is shown the checked keys alone, since a long Name, for one, crashes it.
        text = "".join(f"{key} = {header[key]}\n" for key in header if key != "ElementDataFile")
        with itk_reader(f"{text}ElementDataFile = LOCAL\n".encode(), "MetaImageIO") as reader:
            size, channels = reader.GetSize(), reader.GetNumberOfComponents()
        require_room(path, size, np.dtype(_TYPES[header["ElementType"]]).itemsize * channels)
        shape = Stack(str(path), stack_shape(size[::-1])).shape
        sources = _data_files(path, header["ElementDataFile"], file, shape[0])
        start = int(header.get("HeaderSize", 0)) or (file.tell() if sources == [path] else 0)
    order = header.get("BinaryDataByteOrderMSB", header.get("ElementByteOrderMSB", ""))
    dtype = np.dtype((">" if order.lower() in _TRUE else "<") + _TYPES[header["ElementType"]])
    is_packed = header.get("CompressedData", "").lower() in _TRUE
    slope, intercept = np.float64(header.get(_SLOPE, 1)), float(header.get(_INTERCEPT, 0))
    each = shape[0] // len(sources)

    def load(indices: Sequence[int]) -> Iterator[Image]:
        count = each * math.prod(shape[1:]) * channels
        for source, group in itertools.groupby(indices, lambda index: sources[index // each]):
            with reading(source):
                content = _read_data(source, start, count * dtype.itemsize, is_packed)
            images = np.frombuffer(content, dtype, count).reshape(each, *shape[1:], channels)
            yield from (grey(images[k % each], path) * slope + intercept for k in group)

    direction, ndim = np.eye(4), len(size)
    direction[:ndim, :ndim] = np.reshape(reader.GetDirection(), (ndim, ndim))
    # Images along a fourth axis are repeats in time, with no distance between them.
    spacing = reader.GetSpacing()[: 3 if ndim > 2 and size[2] > 1 else 2]
    spacing = spacing if header.keys() & {"ElementSpacing", "ElementSize"} else None
    origin = reader.GetOrigin()[:3] if "Offset" in header else None
    return Stack(str(path), shape, load, spacing, origin, direction[:3, :3])


def _read_header(path: Path, file: BinaryIO) -> dict[str, str]:
    header: dict[str, str] = {}
    others: dict[str, int] = {}
    for number in range(1, _MAX_LINES):
        line = file.readline(_MAX_LINE_LENGTH)
        text = line.decode("utf-8-sig", errors="replace")
        key, value = (part.strip() for part in (*re.split("[=:]", text, maxsplit=1), "")[:2])
        if (key := _SYNONYMS.get(key, key)) not in _KEYS:
            others[key] = number
        elif fault := _fault(key, value, header):
            raise ImageFileError(f"{path}, line {number}: {fault}")
        else:
            header[key] = value
        if key == "ElementDataFile" or not line:
            break
    # Programs add keys of their own, so one is a slip only if the key that it resembles is absent.
    absent = {k.lower(): k for k in (*_KEYS, *_SYNONYMS) if _SYNONYMS.get(k, k) not in header}
    for key, number in others.items():
        for meant in difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.9):
            raise ImageFileError(
                f"{path}, line {number}: {key!r} is no MetaImage key. Write {absent[meant]}."
            )
    for key in ("NDims", "DimSize", "ElementType", "ElementDataFile"):
        if key not in header:
            raise ImageFileError(
                f"{path} has no {key} line. A MetaImage header needs one, ends with "
                "ElementDataFile, and is UTF-8 text with LF or CRLF line ends."
            )
    return header


def _fault(key: str, value: str, header: dict[str, str]) -> str | None:
    if header.get(key, value) != value:
        return f"{key} is given twice. Keep one."
    if key in _FLAGS and value.lower() not in _TRUE + _FALSE:
        return f"{key} is {value!r}. Write True or False."
    if key == "ElementType" and value not in _TYPES:
        return f"{key} {value!r} is not a type of grey value. {suggestion(value, _TYPES)}"
    if key == "NDims" and value not in ("2", "3", "4"):
        return f"{key} is {value!r}. Write 2, 3 or 4."
    if key == "BinaryData" and value.lower() in _FALSE:
        return "pixels stored as text are not read. Save the image with BinaryData = True."
    if key in _NUMBERS:
        if _NUMBERS[key] and "NDims" not in header:
            return f"{key} needs an NDims line above it."
        count = int(header.get("NDims", 1)) ** _NUMBERS[key]
        if not re.match(rf"([+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?(\s+|$)){{{count}}}", value):
            wanted = f"{count} numbers" if count > 1 else "a number"
            return f"{key} is {value!r}. Write {wanted}, with decimal points and no quotes."
    return None


def _data_files(path: Path, entry: str, rest: BinaryIO, num_images: int) -> list[Path]:
    if entry.upper() == "LOCAL":
        return [path]
    if re.fullmatch(r"LIST(\s+\dD?)?", entry):
        lines = filter(None, map(bytes.strip, rest))
        names = [line.decode() for line in itertools.islice(lines, num_images)]
    elif "%" in entry:
        match = re.fullmatch(r"([^%]*%\d?\d?[di][^%]*?)((?:\s+\d+){0,3})", entry)
        if match is None:
            raise ImageFileError(
                f"{path}: ElementDataFile is {entry!r}. A name with % in it must be a pattern "
                "with its first number, last number and step, such as: slice_%03d.raw 1 10 1"
            )
        given = [int(word) for word in match[2].split()]
        first = given[0] if given else 1
        last = given[1] if len(given) > 1 else first + num_images - 1
        step = given[2] if len(given) > 2 else (last - first) // num_images
        numbers = range(first, last + 1, max(step, 1))
        names = [match[1] % number for number in numbers[:num_images]]
    else:
        return [path.parent / entry]
    if len(names) < num_images:
        raise ImageFileError(
            f"{path}: ElementDataFile names {len(names)} files for the {num_images} images of "
            "DimSize. Give one file an image."
        )
    return [path.parent / name for name in names]


def _read_data(source: Path, start: int, needed: int, is_packed: bool) -> bytes:
    """At least `needed` bytes of pixels. A `start` of −1 means that they end the file."""
    if not source.is_file():
        raise ImageFileError(
            f"{source}, which the header's ElementDataFile names, is missing. Put it there, or "
            "correct the name."
        )
    # A few more bytes may be padding. Many more mean that the header is wrong.
    size, too_many = source.stat().st_size, needed + needed // 100 + 3
    with source.open("rb") as file:
        file.seek(max(size - needed, 0) if start == -1 else start)
        content = file.read(min(size, 2 * too_many + 2**10))
    if is_packed:
        inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
        content = inflater.decompress(content, too_many)
        if len(content) < too_many and not inflater.eof:
            raise EOFError("its compressed data stop short")
    if not needed <= len(content) < too_many:
        fault = "is truncated: it holds less" if len(content) < needed else "holds more"
        raise ImageFileError(
            f"{source} {fault} than the {needed:,} bytes that its header describes. Check "
            "DimSize, ElementType and HeaderSize."
        )
    return content

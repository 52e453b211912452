"""RTK's geometry files. RTK rotates about its y axis: its (x, y, z) is diffho's (x, z, y)."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np
from jaxtyping import Float

from .._core.fields import SCALAR, Quantity, suggestion
from .._core.files import replacing
from ..geometry import AbstractGeometry
from .vectors import TOLERANCE, Vectors, convert_to_arc, scanner_of, vectors_of

MAX_BYTES = 100_000_000
_ROOT = "RTKThreeDCircularGeometry"
# In this order they are the rows of a `Parameters`.
_PLACING = (
    *("GantryAngle", "OutOfPlaneAngle", "InPlaneAngle"),
    *("SourceToIsocenterDistance", "SourceToDetectorDistance"),
    *("SourceOffsetX", "SourceOffsetY", "ProjectionOffsetX", "ProjectionOffsetY"),
)
_RADIUS = "RadiusCylindricalDetector"
_COLLIMATION = [f"Collimation{edge}" for edge in ("UInf", "USup", "VInf", "VSup")]
_DEFAULTS = dict.fromkeys([*_PLACING, _RADIUS], 0.0) | dict.fromkeys(_COLLIMATION, math.inf)
# RTK follows parallel rays for this far each way from the origin, in mm.
_PARALLEL_REACH = 1000.0
_SWAP = [0, 2, 1]
# RTK ignores case, and still knows GantryAngle's old name.
_TAGS = {tag.lower(): tag for tag in (*_DEFAULTS, "Matrix", "Projection")} | {
    "angle": "GantryAngle"
}

Parameters = Float[np.ndarray, "9 view"]


def read_rtk_geometry(
    path: str | os.PathLike[str],
    *,
    num_bins: int,
    bin_size: float,
    num_rows: int | None = None,
    row_size: float | None = None,
    detector_origin: Sequence[float] | None = None,
    subsamples: int | None = None,
) -> AbstractGeometry:
    """The scanner in an RTK XML file: in 3-D if `num_rows` is given, or else in the plane.

    It is a `FanBeam`, `ConeBeam` or `ParallelBeam` if one has the file's rays, and else an `Orbit`.

    RTK keeps the detector's pixels with the projection images, so they are given here, in mm.
    `row_size` defaults to `bin_size`. `detector_origin` is those images' origin, the (u, v) of
    their first pixel; by default they are centred on (0, 0).
    """
    if num_rows is None and row_size is not None:
        raise ValueError("row_size needs num_rows. Give both for a cone beam, or neither.")
    row_size = bin_size if row_size is None else row_size
    for name, size in (("bin_size", bin_size), ("row_size", row_size)):
        Quantity("mm", "positive", SCALAR).convert(size, name)
    if detector_origin is not None and np.shape(detector_origin) not in ((2,), (3,)):
        raise ValueError(f"detector_origin must be (u, v) in mm; got {detector_origin!r}.")
    counts, pitches = np.array([num_bins, num_rows or 1]), np.array([bin_size, row_size])
    middle = np.zeros(2)
    if detector_origin is not None:
        middle = np.asarray(detector_origin)[:2] + (counts - 1) / 2 * pitches
    try:
        views = _read_views(_parse(Path(path).expanduser()))
        columns = {tag: np.array([view[tag] for view in views]) for tag in _DEFAULTS}
        parameters = np.array([columns[tag] for tag in _PLACING])
        _require_representable(columns)
        _require_matching_matrices(views, parameters)
        vectors = _vectors(parameters, pitches, middle)
        if num_rows is None and abs(vectors[:3, :, 2]).max() > 1e-6:
            raise ValueError(
                "ProjectionOffsetY, SourceOffsetY, an angle or detector_origin moves the scan out "
                "of the plane of a fan beam. Give num_rows and row_size to read it as a cone beam."
            )
        scanner = scanner_of(
            vectors,
            num_bins=num_bins,
            num_rows=num_rows,
            parallel=not columns["SourceToDetectorDistance"].any(),
            subsamples=subsamples,
            angles=np.unwrap(np.deg2rad(columns["GantryAngle"])),
        )
        return convert_to_arc(scanner, _RADIUS) if columns[_RADIUS].any() else scanner
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def write_rtk_geometry(geometry: AbstractGeometry, path: str | os.PathLike[str]) -> None:
    """Write a scanner as an RTK XML file, for projection images that are centred on (0, 0).

    Give those images the spacing of the detector's bins and rows.
    """
    is_arc = getattr(geometry, "detector", None) == "arc"
    vectors = vectors_of(geometry.replace({"detector": "flat"}) if is_arc else geometry)
    parameters = _parameters(vectors, geometry.is_parallel, geometry.ndim)
    lines = ['<?xml version="1.0"?>', "<!DOCTYPE RTKGEOMETRY>", f'<{_ROOT} version="3">']

    def element(tag: str, values: np.ndarray) -> str:
        return f"<{tag}>{' '.join(map(repr, (np.ravel(values) + 0.0).tolist()))}</{tag}>"

    lines += ["  " + element(_RADIUS, parameters[4, 0])] if is_arc else []
    for values, matrix in zip(parameters.T, _matrices(parameters), strict=True):
        entries = [*map(element, _PLACING, values), element("Matrix", matrix)]
        lines += ["  <Projection>", *(f"    {entry}" for entry in entries), "  </Projection>"]
    with replacing(path) as scratch:
        scratch.write_text("\n".join([*lines, f"</{_ROOT}>", ""]), encoding="utf-8")


def _axes(degrees: Float[np.ndarray, "3 view"]) -> Float[np.ndarray, "3 view 3"]:
    """Along a row, along a column and towards the source, in RTK's coordinates."""
    (sin, dip, roll), (cos, level, straight) = (f(np.deg2rad(degrees)) for f in (np.sin, np.cos))
    toward = np.stack([sin * level, -dip, cos * level], axis=1)
    across = np.stack([cos, 0 * cos, -sin], axis=1)
    up, roll, straight = np.cross(toward, across), roll[:, None], straight[:, None]
    return np.array([straight * across + roll * up, straight * up - roll * across, toward])


def _vectors(parameters: Parameters, pitches: np.ndarray, middle: np.ndarray) -> Vectors:
    """`middle` is the (u, v) of the projection images' middle."""
    u, v, toward = _axes(parameters[:3])
    radius, distance, source_u, source_v, shift_u, shift_v = parameters[3:, :, None]
    center = (shift_u + middle[0]) * u + (shift_v + middle[1]) * v
    source = toward
    if distance.any():
        source = source_u * u + source_v * v + radius * toward
        center += (radius - distance) * toward
    return np.array([source, center, pitches[0] * u, pitches[1] * v])[..., _SWAP]


def _parameters(vectors: Vectors, parallel: bool, ndim: int) -> Parameters:
    """The inverse of `_vectors`. A mirrored detector has negative distances, as in RTK."""
    source, center = vectors[:2, :, _SWAP]
    lengths = np.linalg.norm(vectors, axis=-1)
    u, v = vectors[2:, :, _SWAP] / lengths[2:, :, None]
    toward = np.cross(u, v)
    pitches = lengths[2 : ndim + 1]
    faults = {
        "rows and columns that are not at right angles": abs(np.vecdot(u, v)),
        "a pitch that varies by view": abs(pitches / pitches[:, :1] - 1).max(axis=0),
        "parallel rays that meet the detector at a slant": parallel
        * np.linalg.norm(np.cross(source, toward), axis=1)
        / lengths[0],
    }
    for fault, sizes in faults.items():
        if sizes.max() > TOLERANCE:
            raise ValueError(f"RTK cannot represent {fault}, as in view {sizes.argmax()}.")
    gantry = np.arctan2(toward[:, 0], toward[:, 2])
    dip = np.arctan2(-toward[:, 1], np.hypot(toward[:, 0], toward[:, 2]))
    across, up, _ = _axes(np.rad2deg([gantry, dip, 0 * dip]))
    roll = np.arctan2(np.vecdot(u, up), np.vecdot(u, across))
    placing = [*np.vecdot([source, source - center], toward), *np.vecdot(source, [u, v])]
    if parallel:
        placing = [0 * dip + _PARALLEL_REACH, 0 * dip, 0 * dip, 0 * dip]
    angles = np.rad2deg([gantry % (2 * np.pi), dip, roll])
    return np.array([*angles, *placing, *np.vecdot(center, [u, v])])


def _matrices(parameters: Parameters) -> Float[np.ndarray, "view 3 4"]:
    """From a point (x, y, z, 1) to its (u, v, 1) on the detector, up to a factor."""
    u, v, toward = np.pad(_axes(parameters[:3]), ((0, 0), (0, 0), (0, 1)))
    radius, distance, *offsets = parameters[3:, :, None]
    one = np.array([0, 0, 0, 1])
    divisor = np.where(distance == 0, one, toward - radius * one)
    rows = [
        np.where(distance == 0, 1, -distance) * (axis - source * one) + (source - shift) * divisor
        for axis, source, shift in zip((u, v), offsets[:2], offsets[2:], strict=True)
    ]
    return np.stack([*rows, divisor], axis=1)


def _parse(path: Path) -> ElementTree.Element:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES / 1e6:.0f} MB, too large for a geometry file.")

    def refuse_entities(*_: object) -> None:
        raise ValueError("it uses XML entities, which RTK never writes. Put their values in place.")

    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entities
    try:
        parser.Parse(content.lstrip(), True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"it is truncated or is not XML ({error}). Export it again.") from error
    root = builder.close()
    if root.tag != _ROOT or root.get("version", "").strip() not in ("2", "3"):
        raise ValueError(
            f"it starts with <{root.tag}>, version {root.get('version')}. Only <{_ROOT}> of "
            "version 2 or 3 is read; write it again with RTK."
        )
    return root


def _read_views(root: ElementTree.Element) -> list[dict[str, Any]]:
    """Each projection's values. As in RTK, a value holds until the file gives another."""
    current: dict[str, Any] = dict(_DEFAULTS)
    views: list[dict[str, Any]] = []
    for child in root:
        if child.tag.lower() == "projection":
            views.append(current | {"Matrix": None} | dict(map(_entry, child)))
            current = dict(views[-1])
            continue
        tag, value = _entry(child)
        current[tag] = value
    if not views:
        raise ValueError("it has no <Projection>. Write it again with RTK.")
    # Unlike the others, the radius belongs to the whole scan, wherever it is written.
    for view in views:
        view[_RADIUS] = view[_RADIUS] or current[_RADIUS]
    return views


def _entry(element: ElementTree.Element) -> tuple[str, float | list[float]]:
    if (tag := _TAGS.get(element.tag.lower())) is None:
        hint = suggestion(element.tag, [*_DEFAULTS, "Matrix", "Projection"])
        raise ValueError(f"<{element.tag}> is unknown, and might change the geometry. {hint}")
    if len(element) or element.attrib:
        extra = f"<{element[0].tag}>" if len(element) else f"attributes {element.attrib}"
        raise ValueError(f"<{tag}> cannot have {extra} here. Remove that.")
    text, count = (element.text or "").strip(), 12 if tag == "Matrix" else 1
    try:
        numbers = [float(word) for word in text.split()]
    except ValueError:
        numbers = []
    if len(numbers) != count or not (tag in _COLLIMATION or all(map(math.isfinite, numbers))):
        wanted = "12 numbers" if count > 1 else "a number"
        raise ValueError(f"<{tag}> holds {text[:60]!r}. Write {wanted}, with a decimal point.")
    return tag, numbers if count > 1 else numbers[0]


def _require_representable(columns: dict[str, np.ndarray]) -> None:
    # RTK marks an open jaw with the largest double.
    faults = [f"collimation ({tag})" for tag in _COLLIMATION if not (columns[tag] > 1e300).all()]
    distance, radius = columns["SourceToDetectorDistance"], columns[_RADIUS]
    if distance.any() and not distance.all():
        faults.append("a beam that is parallel in only some views (SourceToDetectorDistance is 0)")
    elif radius.any() and not np.allclose(radius, distance, rtol=1e-6, atol=0):
        faults.append(f"an arc not centred on the source ({_RADIUS} {radius.max():g})")
    if faults:
        raise ValueError(
            f"diffho cannot represent {'; '.join(faults)}. Write a geometry without that."
        )


def _require_matching_matrices(views: list[dict[str, Any]], parameters: Parameters) -> None:
    """Catch a file whose parameters were edited and whose matrices were not, as RTK does."""
    expected = _matrices(parameters).reshape(len(views), -1)
    given = [view["Matrix"] or own for view, own in zip(views, expected, strict=True)]
    if not (agree := np.isclose(given, expected, rtol=1e-5, atol=1e-3).all(axis=1)).all():
        raise ValueError(
            f"the <Matrix> of projection {agree.argmin() + 1} disagrees with its parameters. Write "
            "the file again with RTK, or remove the matrices."
        )

"""ASTRA's geometry dicts. Its source is at (sin t, −cos t), so its (x, y, z) is (x, −y, z) here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from .._core.arrays import on_host, per_axis
from .._core.fields import SCALAR, VECTOR, Quantity, Shapes, suggestion
from ..geometry import AbstractGeometry, ConeBeam, FanBeam, Grid, ParallelBeam
from .vectors import Vectors, convert_to_arc, flatten_arc, scanner_of, vectors_of

_ORBIT = ("ProjectionAngles", "DistanceOriginSource", "DistanceOriginDetector")
_PANEL = ("DetectorRowCount", "DetectorColCount")
_SPACINGS = ("DetectorSpacingX", "DetectorSpacingY")
# Its vectors are those of "cone_vec" at the middle bin, followed by the radius of curvature.
_ARC_TYPE = "cyl_cone_vec"
_KEYS = {
    "fanflat": ("DetectorCount", "DetectorWidth", *_ORBIT),
    "fanflat_vec": ("DetectorCount", "Vectors"),
    "cone": (*_PANEL, *_SPACINGS, *_ORBIT),
    "cone_vec": (*_PANEL, "Vectors"),
    _ARC_TYPE: (*_PANEL, "Vectors"),
    "parallel": ("DetectorCount", "DetectorWidth", "ProjectionAngles"),
    "parallel_vec": ("DetectorCount", "Vectors"),
    "parallel3d": (*_PANEL, *_SPACINGS, "ProjectionAngles"),
    "parallel3d_vec": (*_PANEL, "Vectors"),
}
# By the number of dimensions, and whether the rays are parallel.
_VECTOR_TYPES = {2: ("fanflat_vec", "parallel_vec"), 3: ("cone_vec", "parallel3d_vec")}
_COUNTS = ("GridColCount", "GridRowCount", "GridSliceCount")
_MIRROR = np.array([1, -1, 1])


def from_astra(
    geometry: Mapping[str, Any], *, unit: float = 1.0, subsamples: int | None = None
) -> AbstractGeometry | Grid:
    """A scanner from a projection geometry, or a `Grid` from a volume geometry.

    Vectors give a `FanBeam`, `ConeBeam` or `ParallelBeam` if one has them, and else an `Orbit`.
    `unit` is the length of ASTRA's unit in mm. Views, rows and bins keep their order, and 2-D
    arrays are the same in both programs. In 3-D, diffho's volume is ASTRA's `[:, ::-1]` and its
    data are ASTRA's `.transpose(1, 0, 2)`.
    """
    if not isinstance(geometry, Mapping):
        raise ValueError(f"geometry must be a dict as ASTRA makes them; got {type(geometry)}.")
    unit = _checked_unit(unit)
    if "type" not in geometry and any(key in geometry for key in _COUNTS):
        return _grid(geometry, unit)
    if (kind := str(geometry.get("type"))) not in _KEYS:
        raise ValueError(f"diffho cannot represent ASTRA's type {kind!r}. Use {', '.join(_KEYS)}.")
    _require_keys(geometry, ("type", *_KEYS[kind]), ())
    rows, bins = map(geometry.get, _PANEL if _PANEL[0] in geometry else ("", "DetectorCount"))
    sizes: dict[str, Any] = {"num_bins": bins, "subsamples": subsamples}
    ndim, parallel = 2 if rows is None else 3, kind.startswith("parallel")
    if kind == _ARC_TYPE:
        table = unit * _read_vector_table(geometry, 13)
        vectors = flatten_arc(_convert_vectors(table[:, :12], ndim), radii=table[:, 12])
        return convert_to_arc(scanner_of(vectors, **sizes, num_rows=rows, parallel=False), kind)
    if "Vectors" in geometry:
        vectors = _convert_vectors(unit * _read_vector_table(geometry, ndim * (ndim + 1)), ndim)
        return scanner_of(vectors, **sizes, num_rows=rows, parallel=parallel)

    def length(key: str) -> np.ndarray:
        return unit * _numbers(geometry, key)

    sizes["angles"] = _numbers(geometry, "ProjectionAngles", VECTOR)
    sizes["bin_size"] = length("DetectorWidth" if ndim == 2 else _SPACINGS[0])
    sizes |= {} if ndim == 2 else {"num_rows": rows, "row_size": length(_SPACINGS[1])}
    if parallel:
        return ParallelBeam(**sizes)
    sizes["source_to_isocenter"] = length("DistanceOriginSource")
    sizes["source_to_detector"] = length("DistanceOriginSource") + length("DistanceOriginDetector")
    return FanBeam(**sizes) if ndim == 2 else ConeBeam(**sizes)


def to_astra(geometry: AbstractGeometry | Grid, *, unit: float = 1.0) -> dict[str, Any]:
    """A scanner as ASTRA's vectors, or a `Grid` as its volume geometry: `from_astra` reversed.

    An arc detector needs ASTRA 2.4, which has it only in 3-D, so a `FanBeam`'s becomes one row.
    """
    unit = _checked_unit(unit)
    if isinstance(geometry, Grid):
        return _volume(geometry, unit)
    vectors, ndim = vectors_of(geometry) * _MIRROR / unit, geometry.ndim
    if isinstance(geometry, FanBeam | ConeBeam) and geometry.detector == "arc":
        radii = np.full(geometry.num_views, float(geometry.source_to_detector) / unit)
        panel = dict(zip(_PANEL, geometry.detector_shape, strict=True))
        return {"type": _ARC_TYPE, **panel, "Vectors": np.column_stack([*vectors, radii])}
    counts = zip(_PANEL if ndim == 3 else ("DetectorCount",), geometry.data_shape[1:], strict=True)
    by_view = vectors[: ndim + 1, :, :ndim].swapaxes(0, 1).reshape(geometry.num_views, -1)
    return {"type": _VECTOR_TYPES[ndim][geometry.is_parallel], **dict(counts), "Vectors": by_view}


def _checked_unit(unit: float) -> float:
    return float(np.asarray(Quantity("mm", "positive", SCALAR).convert(unit, "unit")))


def _require_keys(
    geometry: Mapping[str, Any], keys: tuple[str, ...], options: tuple[str, ...]
) -> None:
    unknown = [key for key in geometry if key not in (*keys, "option", "options")]
    unknown += [key for key in _options(geometry) if key not in options]
    if unknown:
        hint = suggestion(str(unknown[0]), (*keys, *options))
        raise ValueError(f"diffho cannot represent the ASTRA geometry's {unknown[0]!r}. {hint}")
    if missing := [key for key in keys if key not in geometry]:
        raise ValueError(f"The ASTRA geometry lacks {', '.join(missing)}.")


def _options(geometry: Mapping[str, Any]) -> dict[str, ArrayLike]:
    return {**geometry.get("option", {}), **geometry.get("options", {})}


def _numbers(source: Mapping[str, ArrayLike], key: str, shapes: Shapes = SCALAR) -> np.ndarray:
    Quantity("", "any", shapes).convert(source[key], f"ASTRA's {key}")
    return np.asarray(source[key], float)


def _read_vector_table(geometry: Mapping[str, Any], width: int) -> Float[np.ndarray, "view width"]:
    if np.shape(geometry["Vectors"])[1:] != (width,):
        shape = np.shape(geometry["Vectors"])
        raise ValueError(f"ASTRA's Vectors must have shape (views, {width}); got {shape}.")
    return _numbers(geometry, "Vectors", ((None, width),))


def _convert_vectors(table: Float[np.ndarray, "view width"], ndim: int) -> Vectors:
    vectors = np.zeros((4, len(table), 3))
    vectors[3, :, 2] = 1.0
    vectors[: ndim + 1, :, :ndim] = table.reshape(-1, ndim + 1, ndim).swapaxes(0, 1)
    return vectors * _MIRROR


def _volume(grid: Grid, unit: float) -> dict[str, Any]:
    if (known := on_host(grid)) is None:
        raise ValueError("A traced grid cannot be exported. Do it outside jit and vmap.")
    counts, window = grid.shape[::-1], {}
    for axis, pitch in enumerate(per_axis(known.pixel_size, grid.ndim)):
        center, half = known.center[axis] * _MIRROR[axis], pitch * counts[axis] / 2
        window[f"WindowMin{'XYZ'[axis]}"] = float(center - half) / unit
        window[f"WindowMax{'XYZ'[axis]}"] = float(center + half) / unit
    return dict(zip(_COUNTS, counts, strict=False)) | {"option": window}


def _grid(geometry: Mapping[str, Any], unit: float) -> Grid:
    keys = _COUNTS if "GridSliceCount" in geometry else _COUNTS[:2]
    edges = [(f"WindowMin{axis}", f"WindowMax{axis}") for axis in "XYZ"[: len(keys)]]
    _require_keys(geometry, keys, sum(edges, ()))
    counts = np.array([_numbers(geometry, key) for key in keys])
    if counts.min() < 1:
        raise ValueError(f"ASTRA's {', '.join(keys)} must be positive; got {counts}.")
    window: dict[str, ArrayLike] = {}
    for (low, high), count in zip(edges, counts, strict=True):
        window |= {low: -count / 2, high: count / 2}
    window |= _options(geometry)
    lows, highs = unit * np.array([[_numbers(window, key) for key in pair] for pair in edges]).T
    center = (lows + highs) / 2 * _MIRROR[: len(keys)] + 0.0
    return Grid(shape=tuple(counts[::-1]), pixel_size=(highs - lows) / counts, center=center)

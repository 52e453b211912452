"""Other programs' per-view vectors as the most specific scanner that has their rays."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from .._core.arrays import on_host
from ..geometry import AbstractGeometry, ConeBeam, FanBeam, Orbit, ParallelBeam
from ..geometry.angles import TURN

# The sources, the detectors' centres, the bin steps and the row steps, in mm.
Vectors = Float[np.ndarray, "4 view 3"]
PerView = Float[np.ndarray, " view"]

# Vectors are often in single precision. Smaller departures from a scanner are rounding.
TOLERANCE = 1e-5
# Fitted lengths are rounded to this many decimals of a mm, so that 458 comes back as 458.
DECIMALS = 10
# The steps, in mm, to which files round their table positions.
_TABLE_RESOLUTIONS = (0.1, 0.01)
# The largest deviation from a helix that counts as rounding, in rows at the isocentre.
_MAX_TABLE_ERROR_ROWS = 0.1


def vectors_of(geometry: AbstractGeometry) -> Vectors:
    if not isinstance(geometry, AbstractGeometry):
        raise ValueError(f"Expected a scanner, such as study.geometry; got {type(geometry)}.")
    if (known := on_host(geometry)) is None:
        raise ValueError("A traced geometry cannot be exported. Do it outside jit and vmap.")
    views = known.views()
    return np.array([views.source, views.detector_center, views.bin_step, views.row_step], float)


def scanner_of(
    vectors: Vectors,
    *,
    num_bins: int,
    num_rows: int | None,
    parallel: bool,
    subsamples: int | None,
    angles: PerView | None = None,
) -> AbstractGeometry:
    """A `FanBeam`, `ConeBeam` or `ParallelBeam` if one has these rays, and otherwise an `Orbit`.

    `angles` are those of the detector about z, if the file states them.
    """
    sizes: dict[str, Any] = {"num_bins": num_bins, "subsamples": subsamples}
    sizes |= {} if num_rows is None else {"num_rows": num_rows}
    sources, centers, bin_steps, row_steps = vectors
    row_steps = None if num_rows is None else row_steps
    orbit = Orbit(sources, centers, bin_steps, row_steps, **sizes, parallel=parallel)
    if angles is None:
        angles = np.unwrap(np.arctan2(-vectors[2, :, 1], vectors[2, :, 0]))
    if num_rows is not None and not parallel:
        vectors = _remove_table_rounding(vectors, angles)
    for build in _candidates(vectors, angles, parallel, has_rows=num_rows is not None):
        # A scanner that refuses the fitted values is not the one.
        with contextlib.suppress(ValueError):
            if _has_rays(scanner := build(**sizes), vectors):
                return scanner
    return orbit


def convert_to_arc(scanner: AbstractGeometry, origin: str) -> AbstractGeometry:
    """Bend a flat detector round the source. `origin` names what declared the arc, for errors."""
    if getattr(scanner, "detector", None) != "flat" or not scanner.views().is_upright:
        raise ValueError(
            f"diffho can represent an arc ({origin}) only on an upright circle, or on a helix "
            "with a constant table feed. These views are tilted or lie on another orbit."
        )
    return scanner.replace({"detector": "arc"})


def flatten_arc(vectors: Vectors, radii: PerView) -> Vectors:
    """The vectors of the flat detector that `convert_to_arc` bends into these arcs.

    An arc's vectors hold the centre and the tangent at its middle bin.
    """
    source, center, bin_step, row_step = vectors
    distances = np.hypot(*(center - source)[:, :2].T)
    to_middle = (center - source) * (1, 1, 0) / distances[:, None]
    bin_sizes = np.linalg.norm(bin_step, axis=1)
    is_concentric = abs(radii - distances) <= TOLERANCE * distances
    is_concentric &= abs(np.vecdot(bin_step, to_middle)) <= TOLERANCE * bin_sizes
    if not is_concentric.all():
        view = is_concentric.argmin()
        raise ValueError(
            f"diffho can represent only an upright arc that is centred on the source. In view "
            f"{view}, the radius is {radii[view]:g} mm, the source is {distances[view]:g} mm away, "
            "and the two must be equal, with the bins at right angles to the central ray."
        )
    angles = np.arctan2(source[:, 0], source[:, 1])
    outward = np.stack([np.sin(angles), np.cos(angles), 0 * angles], axis=1)
    across = np.cross(outward, (0, 0, 1))
    fan_angles = np.arctan2(np.vecdot(to_middle, across), -np.vecdot(to_middle, outward))
    flat_center = source + distances[:, None] * (fan_angles[:, None] * across - outward)
    flat_center[:, 2] = center[:, 2]
    # Turn the tangent back by the fan angle, which keeps any mirroring or slope.
    flat_step = np.vecdot(bin_step, np.cross((0, 0, 1), to_middle))[:, None] * across
    flat_step[:, 2] = bin_step[:, 2]
    return np.array([source, flat_center, flat_step, row_step])


def _remove_table_rounding(vectors: Vectors, angles: PerView) -> Vectors:
    """Put the source and the detector on a helix if their z differs from one only by rounding."""
    source, center, _, row_step = vectors
    heights, row_shifts = source[:, 2], center[:, 2] - source[:, 2]
    magnification = np.hypot(*(center - source)[:, :2].T).mean() / np.hypot(*source.T[:2]).mean()
    row_spacing = np.linalg.norm(row_step, axis=1).min() / magnification
    coarse, fine = _TABLE_RESOLUTIONS
    is_coarse = np.allclose(heights, coarse * np.round(heights / coarse), rtol=0, atol=fine / 10)
    max_error = min(coarse if is_coarse else fine, _MAX_TABLE_ERROR_ROWS * row_spacing)
    if not (np.ptp(angles) and np.ptp(heights) > row_spacing):
        return vectors
    fitted = np.polynomial.Polynomial.fit(angles, heights, 1)(angles)
    if abs(fitted - heights).max() > max_error:
        return vectors
    # The detector's z is rounded separately from the source's.
    if abs(row_shifts - row_shifts.mean()).max() <= max_error:
        row_shifts = row_shifts.mean()
    smoothed = vectors.copy()
    smoothed[0, :, 2], smoothed[1, :, 2] = fitted, fitted + row_shifts
    return smoothed


def _candidates(
    vectors: Vectors, angles: PerView, parallel: bool, has_rows: bool
) -> Iterator[Callable[..., AbstractGeometry]]:
    source, center, bin_step, row_step = vectors
    outward = np.stack([np.sin(angles), np.cos(angles), 0 * angles], axis=1)
    if parallel:
        fields: dict[str, Any] = _detector(center, vectors, has_rows) | {"angles": angles}
        yield partial(ParallelBeam, **fields)
        return
    kind: Callable[..., AbstractGeometry] = ConeBeam if has_rows else FanBeam
    tilt = np.arctan2(-np.vecdot(row_step, outward), row_step[:, 2])
    toward = outward * np.cos(tilt)[:, None] + np.sin(tilt)[:, None] * (0, 0, 1)
    radius = np.vecdot(source, outward).sum() / np.cos(tilt).sum()
    turning = _detector(center - source, vectors, has_rows)
    turning |= _distances(radius, np.vecdot(source - center, toward).mean())
    if has_rows and abs(tilt).max() > TOLERANCE:
        turning["tilt"] = tilt if np.ptp(tilt) > TOLERANCE else tilt.mean()
    yield partial(kind, angles=angles, **turning)
    arc = np.arctan2(source[:, 0], source[:, 1])
    radius = np.hypot(source[:, 0], source[:, 1]).mean()
    still = _detector(center, vectors, has_rows) | _distances(radius, radius - center[:, 1].mean())
    yield partial(kind, angles=arc, detector="stationary", **still)
    if not has_rows:
        return
    heights = source[:, 2] - turning["source_to_isocenter"] * np.sin(tilt)
    yield partial(kind, angles=angles, table_position=heights.mean().round(DECIMALS), **turning)
    if np.ptp(angles):
        turns = (angles - (angles.min() + angles.max()) / 2) / TURN
        feed, position = np.polyfit(turns, heights, 1).round(DECIMALS) + 0.0
        yield partial(kind, angles=angles, table_feed=feed, table_position=position, **turning)


def _distances(to_isocenter: float, to_detector: float) -> dict[str, Any]:
    names = ("source_to_isocenter", "source_to_detector")
    return dict(zip(names, np.round([to_isocenter, to_detector], DECIMALS), strict=True))


def _detector(shift: np.ndarray, vectors: Vectors, has_rows: bool) -> dict[str, Any]:
    """The pitches, and the offsets that `shift` makes in the detector's plane."""
    fields, names = {}, [("bin_size", "offset"), ("row_size", "row_offset")]
    for steps, (size, offset) in zip(vectors[2 : 3 + has_rows], names, strict=False):
        lengths = np.linalg.norm(steps, axis=1)
        along = np.vecdot(shift, steps) / lengths
        along = along if np.ptp(along) > 10.0**-DECIMALS else along.mean()
        fields[size] = lengths.mean().round(DECIMALS + 4)
        fields[offset] = along.round(DECIMALS) / fields[size] + 0.0
    return fields


def _has_rays(scanner: AbstractGeometry, vectors: Vectors) -> bool:
    own, lengths = vectors_of(scanner), np.linalg.norm(vectors, axis=-1)
    errors = own - vectors
    if scanner.is_parallel:
        # Neither the rays' sense nor the detector's place along them matters.
        errors[:2] = np.cross(own[0], [vectors[0], errors[1]])
        lengths[1] += scanner.num_bins * lengths[2]
    else:
        lengths[1] = lengths[0]
    is_close = np.linalg.norm(errors, axis=-1) <= TOLERANCE * lengths
    return bool(is_close[: scanner.ndim + 1].all())

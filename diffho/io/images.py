"""Stacks of grey images from DICOM, MetaImage, NIfTI, TIFF and NumPy files."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, final

import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from .._core.fields import Choice, Count
from .exposure import Exposure, compute_mean_exposure
from .folders import open_stacks
from .pooling import (
    get_shared_unit,
    require_alike,
    require_same_dose_across_series,
    require_same_dose_within_series,
    shared_origin,
    shared_settings,
)
from .stacks import MAX_IMAGES, Stack, require_room

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
SeriesLabels = str | int | Iterable[str | int] | None


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Images:
    """A stack of images from files, and where they lie.

    Attributes:
        values: as [image, y, x], in the file's own units and orientation.
        spacing: (x, y) in mm, with z if the images are evenly spaced slices of one volume. It is
            None if the files do not say.
        origin: the centre of the first pixel, as (x, y[, z]) in mm, or None likewise.
        direction: its columns are the unit vectors along a row, down a column and from slice to
            slice.
        misplaced: names the odd file if the images' origins disagree.
        settings: from DICOM files, the scan settings by tag.
        series: from DICOM files, the UIDs of the series.
        exposure: from DICOM files, the means of tube current, exposure, CTDIvol and so on, by tag.
        unit: from DICOM files, "HU" or the attribute that declares another unit, such as
            "RescaleType Z_EFF". It is None if the files do not say.
    """

    values: Float[np.ndarray, "image y x"]
    spacing: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None
    direction: Float[np.ndarray, "3 3"] = dataclasses.field(default_factory=lambda: np.eye(3))
    misplaced: str | None = None
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    series: tuple[str, ...] = ()
    exposure: Exposure = dataclasses.field(default_factory=dict)
    unit: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        size = "×".join(map(str, self.shape))
        return f"Images(<{size} array>, spacing={self.spacing}, origin={self.origin})"

    def to_pixels(
        self, center: Sequence[float], *, relative_to: Literal["file", "middle"] = "file"
    ) -> tuple[float, float]:
        """A point in mm as fractional pixels (x, y), which is (column, row), counted from 0.

        With "file", `center` is (x, y[, z]) in the file's coordinates, DICOM's patient system:
        center = origin + direction @ (spacing · pixels). With "middle", it is (x, y) along the
        rows and columns from index (n − 1)/2, as in a `Grid`.
        """
        Choice(("file", "middle")).convert(relative_to, "relative_to")
        point = np.asarray(center, float)
        if point.shape not in ((2,), (3,)) or not np.isfinite(point).all():
            raise ValueError(f"center must be (x, y) or (x, y, z) in mm; got {center!r}.")
        if self.spacing is None:
            raise ValueError(
                "These images have no spacing. Read them with spacing, or give a centre in pixels."
            )
        if relative_to == "middle":
            pixels = point[:2] / self.spacing[:2] + (np.array(self.shape[:0:-1]) - 1) / 2
        else:
            pixels = self._in_plane(point) / self.spacing[:2]
        return float(pixels[0]), float(pixels[1])

    def _in_plane(self, point: np.ndarray) -> np.ndarray:
        if self.misplaced:
            raise ValueError(
                f"These images have no origin in common: {self.misplaced}. Leave the odd ones out "
                "or, if their pixels do correspond, give the centre in pixels."
            )
        if self.origin is None:
            raise ValueError(
                "These images have no origin. Give the centre in pixels, or in mm with "
                'relative_to="middle".'
            )
        if (
            len(point) == 2
            and abs(np.r_[self.direction[2, :2], self.direction[:2, 2]]).max() > 1e-3
        ):
            raise ValueError("These images are not axial, or are sheared, so give x, y and z.")
        shift = point - (*self.origin, 0.0)[: len(point)]
        return np.linalg.solve(self.direction[: len(point), : len(point)], shift)[:2]


def read_images(
    paths: Paths,
    *,
    step: int = 1,
    series: SeriesLabels = None,
    key: str | None = None,
    spacing: float | Sequence[float] | None = None,
    dtype: DTypeLike = np.float64,
    mixed_scans: bool = False,
) -> Images:
    """Read a file, a folder, or a list of them, as one stack.

    `step` keeps every step-th slice, since neighbouring slices share noise; repeated DICOM scans
    of a kept slice are all kept. `series` picks one DICOM series or several by number,
    description or UID, and `key` an array of a .npz file. `spacing`, in mm, once for x and y or as
    (x, y[, z]), replaces that of the files. Scans that differ in kernel, kVp, slice thickness,
    dose level or the like are refused, unless `mixed_scans`.
    """
    Count(1, MAX_IMAGES, per_axis=False).convert(step, "step")
    step, given = int(step), _checked_spacing(spacing)
    if np.dtype(dtype).kind != "f":
        raise ValueError(f"dtype must be a floating-point type; got {np.dtype(dtype)}.")
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not listed or "" in listed:
        raise ValueError("No path was given. Name a file, a folder, or a list of them.")
    labels = [series] if isinstance(series, str | int | np.integer) else series
    files = [Path(path).expanduser() for path in listed]
    series_labels = [] if labels is None else list(map(str, labels))
    stacks = open_stacks(files, series_labels, key)
    parts = [part for stack in stacks for part in stack.parts or [stack]]
    if given:
        stacks, parts = (
            [dataclasses.replace(each, spacing=given) for each in group]
            for group in (stacks, parts)
        )
    require_alike(stacks)
    settings = {} if mixed_scans else shared_settings((part.name, part.settings) for part in parts)
    unit = get_shared_unit((part.name, part.unit) for part in parts)
    if not mixed_scans:
        for stack in stacks:
            require_same_dose_within_series(stack)
        # Listing several series by label is an explicit request to pool them.
        if len(series_labels) < 2:
            require_same_dose_across_series(stacks)
    first, kept = stacks[0], _kept_indices(stacks, step)
    shape = (sum(map(len, kept)), *first.shape[1:])
    require_room(listed[0], shape, np.dtype(dtype).itemsize)
    values, filled = np.empty(shape, dtype), 0
    for stack, indices in zip(stacks, kept, strict=True):
        for image in stack.load(indices) if indices else ():
            values[filled] = image
            filled += 1
    values.flags.writeable = False
    pitch = first.spacing
    if pitch and len(pitch) == 3:
        pitch = (*pitch[:2], pitch[2] * step) if given or len(stacks) == 1 else pitch[:2]
    origin, misplaced = shared_origin(parts)
    uids = tuple(dict.fromkeys(stack.series for stack in stacks if stack.series))
    exposure = compute_mean_exposure(part.exposure for part in parts)
    return Images(values, pitch, origin, first.direction, misplaced, settings, uids, exposure, unit)


def _checked_spacing(spacing: float | Sequence[float] | None) -> tuple[float, ...] | None:
    if spacing is None:
        return None
    values = np.asarray(spacing, float)
    if values.shape not in ((), (2,), (3,)) or not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(f"spacing must be 1, 2 or 3 positive numbers, in mm; got {spacing!r}.")
    return tuple(np.broadcast_to(values, values.shape or 2).tolist())


def _kept_indices(stacks: Sequence[Stack], step: int) -> list[list[int]]:
    """Each volume is stepped through from its first slice, and single images as one volume."""
    kept, singles = [], 0
    for stack in stacks:
        slices = stack.slices or range(stack.shape[0])
        if len(slices) == 1:
            slices, singles = [singles], singles + 1
        kept.append([index for index, number in enumerate(slices) if number % step == 0])
    return kept

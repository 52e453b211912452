"""Voxel backgrounds and signals from image files."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .._core.fields import SCALAR, Choice, Quantity
from ..phantoms import Material, TissueVoxels, Voxels, WaterEquivalentVoxels
from ..phantoms.materials import unit_attenuation
from ..phantoms.tissues import DEFAULT_REFERENCE_ENERGY, find_reference_energy
from .images import Paths, read_images

# The stored value of air, in each unit that gives tissues.
_AIR_VALUES = {"HU": -1000, "HU + 1000": 0}
_HOUNSFIELD_UNITS = (*_AIR_VALUES, "HU difference")
_UNITS = (None, "1/mm", "1/cm", *_HOUNSFIELD_UNITS)
# Water is at least this in 1/cm at diagnostic energies, so smaller values can only be in 1/mm.
_PLAINLY_PER_MM = 0.15


def read_voxels(
    paths: Paths,
    *,
    units: Literal["1/mm", "1/cm", "HU", "HU + 1000", "HU difference"] | None = None,
    water: float | None = None,
    metal: str | Material | None = None,
    pixel_size: float | Sequence[float] | None = None,
    center: Sequence[float] = (0.0, 0.0),
    index: int | None = None,
    series: str | int | None = None,
    key: str | None = None,
) -> Voxels | TissueVoxels | WaterEquivalentVoxels:
    """An object from anything that `read_images` reads, with its middle at `center`.

    Values v in "HU" become tissues that attenuate max(water·(1 + v/1000), 0), with `metal` from
    3,000 HU. In "HU difference", for a signal, they become water that attenuates water·v/1000.
    `water` is its attenuation in 1/mm, and sets the energy at which these formulas hold; left
    out, that is 70 keV. `units` may be left out only if all values are below 0.15 in size, and
    they are then in 1/mm. One image, or the one at `index`, gives a 2-D object. `pixel_size`, in
    mm, replaces the files' spacing.
    """
    Choice(_UNITS).convert(units, "units")
    if water is not None and units not in _HOUNSFIELD_UNITS:
        raise ValueError(f'water needs units="HU" or "HU difference"; got units={units!r}.')
    if metal is not None and units not in _AIR_VALUES:
        raise ValueError(f'metal needs units="HU"; got units={units!r}.')
    if water is not None:
        Quantity("1/mm", "positive", SCALAR).convert(water, "water")
        if water >= _PLAINLY_PER_MM:
            raise ValueError(f"water must be in 1/mm, about 0.02 at 60 keV; got {water}.")
    images = read_images(paths, series=series, key=key, mixed_scans=True)
    if len(images.series) > 1 and index is None:
        raise ValueError(
            f"These images are {len(images.series)} scans, and an object needs one. Pick it with "
            f"series, by its number or UID, such as {images.series[0]!r}."
        )
    if units in _HOUNSFIELD_UNITS and images.unit not in (None, "HU"):
        raise ValueError(
            f"These images are not in HU, as units={units!r} says: they have {images.unit}."
        )
    values = images.values
    if index is not None or len(images) == 1:
        if index not in (None, *range(-len(images), len(images))):
            raise ValueError(f"index must be from 0 to {len(images) - 1}; got {index!r}.")
        values = values[int(index or 0)]
    if pixel_size is None:
        if len(images.spacing or ()) < values.ndim:
            lack = "no even spacing between slices" if images.spacing else "no spacing"
            raise ValueError(f"These images have {lack}. Give pixel_size, in mm.")
        is_square = np.allclose(images.direction.T @ images.direction, np.eye(3), atol=1e-3)
        if values.ndim == 3 and (images.misplaced or not is_square):
            raise ValueError(
                "These slices are sheared or shifted in their plane, as under a tilted gantry. "
                "Resample them, or give pixel_size to stack them as they are stored."
            )
        pixel_size = (images.spacing or ())[: values.ndim]
    fields: dict[str, Any] = {"pixel_size": pixel_size, "center": center}
    if units not in _HOUNSFIELD_UNITS:
        return Voxels(values=_convert_to_per_mm(values, units), **fields)
    fields["energy"] = DEFAULT_REFERENCE_ENERGY if water is None else find_reference_energy(water)
    water = water or float(unit_attenuation("water", np.asarray(fields["energy"])))
    if units not in _AIR_VALUES:
        return WaterEquivalentVoxels(values=water * values / 1000, **fields)
    # Scanners pad outside the field of view with values far below air's.
    attenuations = np.maximum(water * (values / 1000 - _AIR_VALUES[units] / 1000), 0)
    return TissueVoxels(values=attenuations, metal=metal, **fields)  # type: ignore[arg-type]


def _convert_to_per_mm(values: np.ndarray, units: str | None) -> Any:
    if units is None and abs(values).max() >= _PLAINLY_PER_MM:
        raise ValueError(
            f"The values run from {values.min():g} to {values.max():g}, so they may not be in "
            '1/mm. Give units: "HU" or "HU difference" (relative to water), "1/cm" or "1/mm".'
        )
    return values / 10 if units == "1/cm" else values

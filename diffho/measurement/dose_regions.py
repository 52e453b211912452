"""The matter that a mask of voxels selects.

A mask is a set of whole voxels. Interpolating it would include the tissue beside it, which for a
lung is four times as dense. In a voxel background it selects the matter of its voxels instead,
wherever interpolation has spread that. The mass inside is then Σ mask·density·(a voxel's volume),
and masks that partition the voxels partition the energy.
"""

import jax.numpy as jnp

from .._core.arrays import on_host
from ..geometry.upright import Vector
from ..phantoms import AbstractPhantom
from ..phantoms.lines import total
from ..phantoms.voxel_lookup import sample_voxel
from ..phantoms.voxels import AbstractVoxels
from .transport.medium import Medium, PerPhoton
from .transport.walk import Step

# An image in 1/mm stays below this, and a mask does not.
MIN_MASK_PEAK = 0.15


def check_mask(region: AbstractPhantom) -> None:
    for shape in region.shapes():
        values = on_host(shape.voxels())
        if values is not None and 0 < values.max() < MIN_MASK_PEAK:
            raise ValueError(
                f"within holds an image whose values reach only {values.max():.3g}. A mask's "
                "values are the fractions of its voxels that count, from 0 to 1."
            )


def is_voxel_mask(region: AbstractPhantom) -> bool:
    return any(isinstance(shape, AbstractVoxels) for shape in region.shapes())


def compute_masked_densities(mask: AbstractPhantom, step: Step, medium: Medium) -> list[PerPhoton]:
    """`step.densities`, in expectation, of the matter that `mask` selects."""
    # Seven bits of the step's spare random number serve each axis.
    jitter = [(step.chance * 128**axis) % 1 - 0.5 for axis in range(3)]
    profiles = []
    for shape, profile in zip(medium.shapes, step.profiles, strict=True):
        point = step.point
        if isinstance(shape, AbstractVoxels):
            profile, point = sample_voxel(shape, point, jitter)
        profiles.append(profile * _evaluate_mask(mask, point))
    return [x * step.density_scale for x in medium.densities(profiles, step.photons.as_water)]


def _evaluate_mask(mask: AbstractPhantom, point: Vector) -> PerPhoton:
    values = (
        sample_voxel(shape, point)[0] if isinstance(shape, AbstractVoxels) else shape.profile(point)
        for shape in mask.shapes()
    )
    return jnp.clip(total(values), 0, 1)

"""Whether the data show a body that extends beyond the field.

There are two tests. Rays that miss the field must be unattenuated. That is blind to a body which
only rays through the field cross, such as one longer than the field along z. So wherever the image
reaches a face of the field, a uniform layer outside that face is fitted together with the image,
and its attenuation must be negligible. A body that merely ends at the face passes.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import Scalar, safe_divide
from ...geometry import Grid
from ...geometry.patches import PatchData
from ..base import Image
from .field import on_axis
from .normal_equations import Hessian, NormalEquations
from .penalty import Penalty
from .projection import Projection

# Attenuation outside the field counts from this fraction of the body's, and from this many times
# its own standard error.
MIN_RELATIVE_ATTENUATION, MIN_Z_SCORE = 0.02, 6.0
# The same fraction for a fitted layer, which also absorbs some of the projector's own error.
MIN_LAYER_ATTENUATION = 0.1
# The error of a layer's fit is quadratic in that of its solve.
LAYER_TOLERANCE, LAYER_MAX_ITERATIONS = 1e-3, 1000
# The penalty's strength in that fit, relative to the approximate diagonal of PᵀWP.
LAYER_RELATIVE_STRENGTH = 0.1

# The first and the last face along each array axis.
PerFace = Bool[Array, " face"]


def _compute_path_lengths(hessian: Hessian) -> PatchData:
    return hessian.projection(jnp.ones((1, *hessian.field.grid.shape), hessian.weights.dtype))[0]


def _estimate_body_attenuation(data: PatchData, hessian: Hessian) -> Scalar:
    """The mean attenuation along the rays in the field, weighted so that air does not count."""
    magnitudes = jnp.where(hessian.weights > 0, abs(data), 0)
    return safe_divide(jnp.sum(magnitudes**2), jnp.sum(magnitudes * _compute_path_lengths(hessian)))


def are_missing_rays_empty(data: PatchData, hessian: Hessian) -> Bool[Array, ""]:
    """Whether the rays that miss the field have a negligible mean."""
    lengths = _compute_path_lengths(hessian)
    misses, hits = (side & (hessian.weights > 0) for side in (lengths == 0, lengths > 0))
    mean, std = jnp.mean(data, where=misses), jnp.std(data, where=misses)
    is_significant = mean * jnp.sqrt(misses.sum()) > MIN_Z_SCORE * std
    is_large = mean > MIN_RELATIVE_ATTENUATION * jnp.mean(abs(data), where=hits)
    return ~(is_significant & is_large & (misses.sum() > MIN_Z_SCORE**2))


def _average_faces(image: Image) -> Float[Array, " face"]:
    return jnp.stack(
        [image.take(end, axis).mean() for axis in range(image.ndim) for end in (0, -1)]
    )


def find_reached_faces(image: Image, data: PatchData, hessian: Hessian) -> PerFace:
    """The faces of the field at which `image`, the solution on the whole field, is not empty."""
    return _average_faces(image) > MIN_RELATIVE_ATTENUATION * _estimate_body_attenuation(
        data, hessian
    )


def _project_layer(face: Int[Array, ""], hessian: Hessian) -> PatchData:
    """The data of a layer of unit attenuation, one pixel thick, that covers a face from outside."""
    grid = hessian.field.grid
    shape = tuple(size + 2 for size in grid.shape)
    layer = jnp.ones(shape, hessian.weights.dtype)
    for axis, size in enumerate(shape):
        index = np.arange(size)
        is_layer, is_interior = index == face % 2 * (size - 1), (index > 0) & (index < size - 1)
        layer *= on_axis(jnp.where(face // 2 == axis, is_layer, is_interior), axis, len(shape))
    padded = Grid.unchecked(**vars(grid) | {"shape": shape})
    return Projection(hessian.projection.patch, padded)(layer[None])[0]


def _estimate_variance(data: PatchData, weights: PatchData) -> Float[Array, "view row bin"]:
    """Each datum's noise variance, from second differences along the bins that have weight."""
    before, after = (jnp.roll(data, shift, -1) for shift in (1, -1))
    is_usable = (jnp.roll(weights, 1, -1) > 0) & (jnp.roll(weights, -1, -1) > 0)
    return jnp.where(is_usable, (before - 2 * data + after) ** 2 / 6, 0)


def _build_test_equations(hessian: Hessian) -> NormalEquations:
    """With a weak penalty of their own, since a strong one's blur would pass for a layer."""
    diagonal = hessian.coverage().mean() * hessian.field.grid.pixel_size.min()
    penalty = Penalty.of(LAYER_RELATIVE_STRENGTH * diagonal, hessian.field)
    hessian = dataclasses.replace(hessian, penalty=penalty)
    return NormalEquations.of(hessian, LAYER_TOLERANCE, LAYER_MAX_ITERATIONS)


def fit_outer_layers(image: Image, data: PatchData, hessian: Hessian) -> Float[Array, " face"]:
    """The attenuation that the data need beyond each face, or zero where it is negligible."""
    equations, reached = _build_test_equations(hessian), find_reached_faces(image, data, hessian)
    hessian, weights = equations.hessian, hessian.weights
    residual = data - hessian.projection(image[None])[0]
    variance = _estimate_variance(data, weights)
    references = jnp.maximum(_estimate_body_attenuation(data, hessian), _average_faces(image))

    def fit_layer(layer: PatchData, threshold: Scalar) -> Scalar:
        # Eliminating the image leaves one unknown, the layer's attenuation: slope/curvature. The
        # slope does not depend on `image`, which only makes it less sensitive to the solve's error.
        equivalent = equations.solve(hessian.spread((weights * layer)[None]))
        remainder, roughness = (
            layer - hessian.projection(equivalent)[0],
            hessian.penalty(equivalent),
        )
        slope = jnp.sum(weights * remainder * residual) + jnp.sum(roughness * image)
        curvature = jnp.sum(weights * remainder**2) + jnp.sum(roughness * equivalent)
        slope_error = jnp.sqrt(jnp.sum((weights * remainder) ** 2 * variance))
        is_needed = (slope > threshold * curvature) & (slope > MIN_Z_SCORE * slope_error)
        return jnp.where(is_needed, slope / curvature, 0)

    def fit_face(face: Int[Array, ""]) -> Scalar:
        layer, threshold = _project_layer(face, hessian), MIN_LAYER_ATTENUATION * references[face]
        needs_fit = reached[face] & (weights * layer).any()
        return jax.lax.cond(
            needs_fit, fit_layer, lambda *_: jnp.zeros_like(threshold), layer, threshold
        )

    return jax.lax.map(fit_face, jnp.arange(len(reached)))

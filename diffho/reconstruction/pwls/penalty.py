"""The quadratic penalty on differences between neighbours."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..base import Image
from .field import Field, along_axes, linear_weights, on_axis


def has_axes(shape: tuple[int, ...], ndim: int) -> bool:
    """Whether a strength of this shape has one entry, a number or a map, for each axis."""
    return len(shape) in (1, ndim + 1)


def _at_pixels(strength: Array, field: Field) -> Float[Array, "*#image"]:
    """A number as it is, or a map whose knots run from the field's first pixel to its last."""
    if not strength.ndim:
        return strength
    matrices = []
    for knots, size, count in zip(strength.shape, field.grid.shape, field.counts, strict=True):
        pitch = (knots - 1) / jnp.maximum(count - 1, 1).astype(strength.dtype)
        matrices.append(linear_weights(pitch * np.arange(size, dtype=strength.dtype), knots))
    return along_axes(matrices, strength)


@final
class Penalty(eqx.Module):
    """R, where x·Rx = Σ strength·(xⱼ − xₖ)² over each pair of neighbours.

    `strengths` holds, for each array axis, that of each pixel's pair with the next one.
    """

    strengths: tuple[Float[Array, "*#image"], ...]

    @staticmethod
    def of(strength: Array, field: Field) -> "Penalty":
        shape, ndim = field.grid.shape, field.grid.ndim
        each = strength[::-1] if has_axes(strength.shape, ndim) else [strength] * ndim
        strengths = []
        for axis, one in enumerate(each):
            values = _at_pixels(one, field)
            values = (values + jnp.roll(values, -1, axis)) / 2 if values.ndim else values
            has_next = on_axis(np.arange(shape[axis]), axis, ndim) < field.counts[axis] - 1
            strengths.append(values * has_next)
        return Penalty(tuple(strengths))

    def __call__(self, images: Image) -> Image:
        """For one image or a stack, which is zero outside the field."""
        total = jnp.zeros_like(images)
        for axis, strength in enumerate(self.strengths, -len(self.strengths)):
            pull = strength * (images - jnp.roll(images, -1, axis))
            total += pull - jnp.roll(pull, 1, axis)
        return total

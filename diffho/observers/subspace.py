"""An orthonormal basis for the span of some channels, which may be redundant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import HIGHEST, Scalar, safe_divide
from .._core.batching import lapack_call

Rows = Float[Array, "channel pixel"]
Square = Float[Array, "channel channel"]

# A combination of channels this many times as large as their rounding is known to a percent at
# worst, and typically to a part in a thousand.
CLEAR_OF_ROUNDING = 100


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=HIGHEST)


def unit_rows(channels: Float[Array, "channel *image"]) -> Rows:
    """Each channel flattened and scaled to norm 1, in float64 if JAX has it. Zero stays zero."""
    rows = channels.reshape(len(channels), -1).astype(jnp.result_type(float))
    rows = safe_divide(rows, jax.lax.stop_gradient(abs(rows).max(axis=1, keepdims=True)))
    return rows / jnp.sqrt(jnp.maximum(jnp.sum(rows * rows, axis=1, keepdims=True), 0.5))


def _principal_axes(rows: Rows) -> tuple[Float[Array, " channel"], Square]:
    """The singular values, largest first, and the combination of rows that has each."""
    padded = jnp.pad(rows.T, ((0, max(len(rows) - rows.shape[1], 0)), (0, 0)))
    _, sizes, axes = jnp.linalg.svd(jnp.linalg.qr(padded, mode="r"))
    return sizes, axes


def _distinct_pixels(rows: Rows) -> Int[Array, ""]:
    """How many pixels the channels tell apart, which is the most that their rank can be."""
    marks = jnp.sort(matmul(jnp.sqrt(jnp.arange(2.0, len(rows) + 2)), rows))
    return 1 + jnp.sum(jnp.diff(marks) > 1000 * jnp.finfo(rows.dtype).eps * abs(marks[1:]))


class Span(NamedTuple):
    """`basis` = `mixing`·`rows`, where `rows` are the channels scaled to norm 1.

    Without noise, the rows of `basis` are orthonormal where `independent`, and else zero.
    `resolved` is false if rounding leaves the span unknown.
    """

    rows: Rows
    basis: Rows
    mixing: Square
    independent: Bool[Array, " channel"]
    resolved: Bool[Array, ""]

    def repeated(self, images: int) -> "Span":
        """The same channels in each of several images."""
        if images == 1:
            return self
        rows, basis, mixing = (jnp.kron(jnp.eye(images, dtype=x.dtype), x) for x in self[:3])
        return Span(rows, basis, mixing, jnp.tile(self.independent, images), self.resolved)

    @staticmethod
    def of(channels: Float[Array, "channel *image"], noise: Scalar | float = 0.0) -> "Span":
        """`noise` is each channel's own variance, as a fraction. It hides weak combinations."""
        rows = unit_rows(channels)
        # Any invertible mixing spans the same images, so the factorisation needs no derivative.
        sizes, axes = lapack_call(_principal_axes, jax.lax.stop_gradient(rows))
        rounding = sizes[0] * (2 * jnp.finfo(channels.dtype).eps + 8 * jnp.finfo(rows.dtype).eps)
        sizes = jnp.sqrt(sizes**2 + jax.lax.stop_gradient(noise))
        independent = sizes > rounding
        mixing = jnp.where(independent, 1 / sizes, 0)[:, None] * axes
        basis = matmul(mixing, rows)
        # `drift` is zero. Its derivative is the basis's turning within its own span, which
        # changes no figure but, for nearly redundant channels, would swamp the gradient.
        fixed = jax.lax.stop_gradient(basis)
        drift = matmul(basis - fixed, fixed.T)
        basis, mixing = basis - matmul(drift, basis), mixing - matmul(drift, mixing)
        # Truly redundant channels end in a cliff. Wide ones fade in steps, and the
        # one after the last that is seen may be lost in the rounding.
        weakest = jnp.min(sizes, where=independent, initial=jnp.inf)
        steps = jnp.min(sizes[1:] / sizes[:-1], where=independent[1:], initial=1)
        is_full = independent.sum() >= jnp.minimum(len(rows), _distinct_pixels(rows))
        has_ended = is_full | (weakest * steps > CLEAR_OF_ROUNDING * rounding)
        resolved = has_ended & (weakest > CLEAR_OF_ROUNDING * rounding)
        return Span(rows, basis, mixing, independent, resolved)

"""Vector algebra on tuples of broadcasting arrays, in two or three dimensions."""

import functools
import operator
from collections.abc import Iterable, Sequence
from itertools import combinations

import jax.numpy as jnp
from jaxtyping import Array

from .._core.arrays import Real, safe_sqrt
from ..geometry.upright import Vector


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def dot(a: Sequence[Array], b: Sequence[Array]) -> Array:
    return total(x * y for x, y in zip(a, b, strict=True))


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def along(origin: Sequence[Array], direction: Sequence[Array], distance: Real) -> Vector:
    x, y, z = (a + b * distance for a, b in zip(origin, direction, strict=True))
    return x, y, z


def scaled(vector: Sequence[Array], sizes: Sequence[Real]) -> tuple[Array, ...]:
    """`vector` in units of `sizes`. With two sizes z is dropped, as the shape is uniform there."""
    return tuple(x * (1 / size) for x, size in zip(vector, sizes, strict=False))


def closest_approach(origin: Sequence[Array], direction: Sequence[Array]) -> tuple[Array, Array]:
    """The squared distance of each line from zero, and 1/|direction|².

    The cross product avoids the cancellation in |o|² − (o·d)²/|d|².
    """
    pairs = combinations(range(len(origin)), 2)
    moment = [origin[i] * direction[j] - origin[j] * direction[i] for i, j in pairs]
    inverse = 1 / dot(direction, direction)
    return dot(moment, moment) * inverse, inverse


def chord(origin: Vector, direction: Vector, radii: Sequence[Real]) -> tuple[Array, Array]:
    """The middle and half the width of the range of t inside an ellipse or an ellipsoid."""
    start, step = scaled(origin, radii), scaled(direction, radii)
    distance_squared, inverse = closest_approach(start, step)
    return -dot(start, step) * inverse, safe_sqrt((1 - distance_squared) * inverse)


def slab_crossings(z: Array, slope: Array, low: Real, high: Real) -> tuple[Array, Array]:
    """The range of t in which low ≤ z + t·slope ≤ high."""
    level = slope == 0
    a, b = ((limit - z) / jnp.where(level, 1, slope) for limit in (low, high))
    endless = jnp.where((low <= z) & (z <= high), 1e30, -1e30).astype(a.dtype)
    return jnp.where(level, -endless, jnp.minimum(a, b)), jnp.where(
        level, endless, jnp.maximum(a, b)
    )


def cut_span(
    origin: Vector, direction: Vector, radii: Sequence[Real], cuts: tuple[Real, Real] | None
) -> tuple[Array, Array]:
    """The range of t inside an ellipse or an ellipsoid, and between two heights."""
    middle, half = chord(origin, direction, radii)
    if cuts is None:
        return middle - half, middle + half
    enters, leaves = slab_crossings(origin[2], direction[2], *cuts)
    return jnp.maximum(middle - half, enters), jnp.minimum(middle + half, leaves)

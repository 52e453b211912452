"""Helpers for values that may be concrete or traced."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from .jax_internals import Tracer, concrete_value

T = TypeVar("T")

Scalar = Float[Array, ""]
# What code that runs both on the host and under a trace computes with.
Real = Array | np.ndarray | float

# GPUs and TPUs otherwise contract float32 with a 10-bit or 7-bit mantissa.
HIGHEST = jax.lax.Precision.HIGHEST


def on_host(tree: T) -> T | None:
    """A copy of `tree` with NumPy leaves, or None if any value is only known to a trace."""
    leaves, structure = jax.tree.flatten(tree)
    known = [*map(concrete_value, leaves)]
    if any(x is None for x in known):
        return None
    return jax.tree.unflatten(structure, [np.asarray(x) for x in known])


def is_traced(tree: object) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def namespace(*trees: object) -> ModuleType:
    """NumPy for host values, which spares checks and sizing a compilation; else jax.numpy."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(trees)) else np


def to_device(value: npt.ArrayLike, dtype: DTypeLike) -> Array:
    """`value` as an array of `dtype` that stays concrete, if it is, inside a trace."""
    if isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type:
        return value
    if is_traced(value):
        return jnp.asarray(value, dtype)
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(value, dtype))


def cast(tree: T, dtype: DTypeLike) -> T:
    """`tree` with every floating-point leaf in `dtype`."""

    def cast_leaf(leaf: ArrayLike) -> ArrayLike:
        floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return to_device(leaf, dtype) if floating else leaf

    return jax.tree.map(cast_leaf, tree)


def safe_sqrt(x: Array) -> Array:
    """sqrt(max(x, 0)), with a zero gradient and not NaN where x ≤ 0."""
    outside = x <= 0
    return jnp.where(outside, 0, jnp.sqrt(jnp.where(outside, 1, x)))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero with a zero gradient where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def per_axis(values: Any, ndim: int, fill: float | None = None) -> tuple[Any, ...]:
    """`ndim` scalars from one shared value or one per axis; `fill` stands for missing axes."""
    if not isinstance(values, tuple | list) and np.ndim(values) == 0:
        return (values,) * ndim
    return tuple(values[axis] if axis < len(values) else fill for axis in range(ndim))


def spread(value: Array, length: int) -> Array:
    """`value` as a vector, with a scalar repeated `length` times."""
    if value.ndim:
        return value
    if is_traced(value):
        return jnp.broadcast_to(value, (length,))
    return to_device(np.full(length, np.asarray(value)), value.dtype)


def inner(a: Array, b: Array) -> Scalar:
    return jnp.sum(a * b)


def one_or_nan(condition: Array, like: Array) -> Array:
    """A factor that, unlike `where` on the value, makes the gradient NaN too."""
    return jnp.where(condition, 1, jnp.nan).astype(like.dtype)


def take(values: Array, index: ArrayLike) -> Array:
    """values[index], for indices that are known to be in range."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(values: Array, index: Array, added: Array) -> Array:
    """The transpose of `take`."""
    return values.at[index].add(added, mode="promise_in_bounds", wrap_negative_indices=False)

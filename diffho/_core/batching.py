"""Loops over a leading axis in batches, so that memory is bounded in values and gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .arrays import T

# The working memory of a batch of whole problems.
ACCELERATOR_BYTES = 2**32


def batch_size(length: int, elements_each: int, *, cpu: int = 2**18, other: int = 2**26) -> int:
    """Items in a batch of about a cache's worth of elements, or enough to fill an accelerator.

    A divisor of `length` is preferred, since a remainder is compiled separately.
    """
    budget = cpu if jax.default_backend() == "cpu" else other
    most = max(1, min(length, budget // max(1, elements_each)))
    return next((size for size in range(most, most // 3, -1) if length % size == 0), most)


def recomputed(function: Callable[[PyTree], T]) -> Callable[[PyTree], T]:
    """A gradient repeats its work, and does not store it."""
    # JAX hashes the function, which for a module's method would hash the module's tracers.
    return jax.checkpoint(lambda batch: function(batch), prevent_cse=False)


def _split(tree: PyTree, size: int) -> tuple[PyTree, PyTree | None]:
    """Whole batches stacked on a new leading axis, and the remainder or None."""
    length = len(jax.tree.leaves(tree)[0])
    whole = length - length % size
    batches = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), tree)
    return batches, jax.tree.map(lambda x: x[whole:], tree) if whole < length else None


def map_batches(function: Callable[[PyTree], T], tree: PyTree, size: int) -> T:
    """`function(tree)` for a function that keeps the leading axis, `size` items at a time."""
    if size >= len(jax.tree.leaves(tree)[0]):
        return function(tree)
    batches, rest = _split(tree, size)
    result = jax.lax.map(recomputed(function), batches)
    result = jax.tree.map(lambda x: x.reshape(x.shape[0] * size, *x.shape[2:]), result)
    if rest is None:
        return result
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), result, function(rest))


def map_views(function: Callable[[PyTree], T], tree: PyTree, size: int) -> T:
    """`map_batches` for results whose views are the third axis from the end, behind any others."""

    def views_first(batch: PyTree) -> T:
        return jax.tree.map(lambda x: jnp.moveaxis(x, -3, 0), function(batch))

    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -3), map_batches(views_first, tree, size))


def sum_batches(function: Callable[[PyTree], jax.Array], tree: PyTree, size: int) -> jax.Array:
    """`function(tree)` for a function that sums over the leading axis, `size` items at a time."""
    if size >= len(jax.tree.leaves(tree)[0]):
        return function(tree)
    batches, rest = _split(tree, size)
    if rest is None:
        start = jnp.zeros_like(jax.eval_shape(function, jax.tree.map(lambda x: x[0], batches)))
    else:
        start = function(rest)
    term = recomputed(function)
    return jax.lax.scan(lambda total, batch: (total + term(batch), None), start, batches)[0]


def lapack_call(
    function: Callable[..., T], *arguments: jax.Array, on_cpu: Callable[..., T] | None = None
) -> T:
    """`function(*arguments)`, which under `vmap` becomes a loop on a CPU. It has no derivative.

    A batched LAPACK call holds one of XLA's threads while it waits for the others, so as many
    such calls at once as there are cores wait for ever.
    """
    looped = jax.custom_batching.sequential_vmap(on_cpu or function)
    return jax.lax.platform_dependent(*arguments, cpu=looped, default=function)


def map_items(function: Callable[[PyTree], T], tree: PyTree, bytes_each: int) -> T:
    """`vmap(function)(tree)` for a large function.

    A CPU takes the items in turn, which keeps each in its caches. An accelerator takes batches.
    """
    length = len(jax.tree.leaves(tree)[0])
    size = batch_size(length, bytes_each, cpu=0, other=ACCELERATOR_BYTES)
    if size >= length > 1:
        return jax.vmap(function)(tree)
    if length * bytes_each > ACCELERATOR_BYTES // 4:
        function = recomputed(function)
    return jax.lax.map(function, tree, batch_size=size if size > 1 else None)

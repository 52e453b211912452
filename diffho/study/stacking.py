"""Several studies as one, for `jax.vmap`."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from .._core import paths
from .._core.arrays import is_traced, to_device
from .._core.parts import Part, describe
from ..measurement import Layout
from .checks import require_study
from .study import Study


def stack(studies: Iterable[Study]) -> Study:
    """Studies that differ only in their numbers, as one whose leaves have a leading axis.

    `jax.vmap(diffho.efficiency)(stack(studies))` then gives the efficiency of each.
    """
    members = list(studies)
    if not members:
        raise ValueError("stack needs at least one study.")
    for member in members:
        require_study(member)
    layout = functools.reduce(Layout.union, (member.layout for member in members))
    members = [member.with_layout(layout) for member in members]
    for number, member in enumerate(members):
        if _form(member) != _form(members[0]):
            raise ValueError(_difference(members[0], member, number))
    return jax.tree.map(_stacked, *members)


def _stacked(*leaves: jax.Array) -> jax.Array:
    return jnp.stack(leaves) if is_traced(leaves) else to_device(np.stack(leaves), leaves[0].dtype)


def _form(tree: object) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype) if hasattr(x, "dtype") else x for x in leaves]


def _difference(first: Study, other: Study, number: int) -> str:
    for (path, a), (_, b) in zip(paths.walk(first), paths.walk(other), strict=False):
        has_parts = any(isinstance(x, Part) for x in (a if isinstance(a, tuple) else [a]))
        if not (has_parts and type(a) is type(b)) and _form(a) != _form(b):
            shown = [f"{x.dtype} {x.shape}" if hasattr(x, "dtype") else describe(x) for x in (a, b)]
            return (
                f"Studies can be stacked only if they differ in numbers alone. {path} is "
                f"{shown[0]} in the first and {shown[1]} in number {number}."
            )
    return f"Study {number} has another structure than the first."

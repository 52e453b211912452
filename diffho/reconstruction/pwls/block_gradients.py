"""Conjugate gradients for several right-hand sides, which share their search directions.

Each then takes far fewer steps than it would alone, most of all with few views or a short arc.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._core.arrays import HIGHEST, safe_divide
from ..._core.batching import lapack_call

Stack = Float[Array, "count *image"]
Square = Float[Array, "count count"]

# What the last 1/WINDOW of the steps have gained stands for the error that is left.
WINDOW = 8


class Solution(NamedTuple):
    images: Stack
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class _State(NamedTuple):
    step: Int[Array, ""]
    solutions: Stack
    # The residuals are `mixing`·`basis`. They grow alike, so their basis is kept orthonormal.
    mixing: Square
    basis: Stack
    directions: Stack
    # H·directions, and the inverse of the directions' Gram matrix under H.
    products: Stack
    inverse: Square
    # x·Hx for each solution, and each step's greatest relative gain in that.
    energies: Float[Array, " count"]
    gains: Float[Array, " step"]


def _gram(a: Stack, b: Stack) -> Square:
    if len(a) == 1:
        return jnp.sum(a * b).reshape(1, 1)
    return jnp.matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T, precision=HIGHEST)


def _mixed(matrix: Square, stack: Array) -> Array:
    if len(stack) == 1:
        return matrix[0, 0] * stack
    return jnp.matmul(matrix, stack.reshape(len(stack), -1), precision=HIGHEST).reshape(stack.shape)


def _factor_and_inverse(matrix: Square) -> tuple[Square, Square]:
    factor = jnp.linalg.cholesky(matrix)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return factor, jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


def _root(gram: Square) -> tuple[Square, Square]:
    """L and L⁻¹, where L·Lᵀ is `gram`, raised so that repeated or empty rows do no harm."""
    sizes = jnp.sqrt(jnp.where(jnp.diagonal(gram) == 0, 1, jnp.diagonal(gram)))
    if len(gram) == 1:
        return sizes[None], 1 / sizes[None]
    rounding = 8 * len(gram) * jnp.finfo(gram.dtype).eps
    unit = jnp.where(np.eye(len(gram), dtype=bool), 1 + rounding, gram / sizes / sizes[:, None])
    factor, inverse = lapack_call(_factor_and_inverse, unit)
    return sizes[:, None] * factor, inverse / sizes


def block_gradients(
    product: Callable[[Stack], Stack],
    precondition: Callable[[Stack], Stack],
    targets: Stack,
    tolerance: float,
    most_steps: int,
) -> Solution:
    """H⁻¹·targets, each with a relative error of about `tolerance` at most, in the norm of H."""
    count, axes = len(targets), tuple(range(1, targets.ndim))
    # With a peak of 1, float32 neither overflows nor underflows.
    peaks = abs(targets).max(axis=axes, keepdims=True)
    targets = safe_divide(targets, peaks)
    first = jnp.sum(targets**2)

    def has_converged(state: _State) -> Array:
        is_recent = np.arange(most_steps + 1) >= state.step - state.step // WINDOW
        has_settled = jnp.sum(state.gains, where=is_recent) <= tolerance**2
        # Where H is singular, the gains can also fade while the equations stay unsolved.
        left = jnp.sum(state.mixing**2 * jnp.sum(state.basis**2, axes))
        return has_settled & (left <= tolerance * first)

    def goes_on(state: _State) -> Array:
        is_finite = jnp.isfinite(state.energies).all()
        return ~has_converged(state) & (state.step < most_steps) & is_finite

    def advance(state: _State) -> _State:
        factor, whitening = _root(_gram(state.basis, state.basis))
        mixing, basis = _mixed(state.mixing, factor), _mixed(whitening, state.basis)
        fresh = precondition(basis)
        overlap = _mixed(_gram(fresh, state.products), state.inverse)
        directions = fresh - _mixed(overlap, state.directions)
        products = product(directions)
        _, root = _root(_gram(directions, products))
        inverse, slopes = _mixed(root.T, root), _gram(basis, directions)
        lengths = _mixed(slopes, inverse)
        moves = _mixed(mixing, lengths)
        gains = jnp.sum(moves * _mixed(mixing, slopes), axis=1)
        energies = state.energies + gains
        return _State(
            state.step + 1,
            state.solutions + _mixed(moves, directions),
            mixing,
            basis - _mixed(lengths, products),
            directions,
            products,
            inverse,
            energies,
            state.gains.at[state.step + 1].set(abs(safe_divide(gains, energies)).max()),
        )

    zeros, identity = jnp.zeros_like(targets), jnp.eye(count, dtype=targets.dtype)
    gains = jnp.zeros(most_steps + 1, targets.dtype).at[0].set(1)
    start = _State(
        jnp.int32(0), zeros, identity, targets, zeros, zeros, identity, 0 * identity[0], gains
    )
    end = jax.lax.while_loop(goes_on, advance, start)
    return Solution(end.solutions * peaks, has_converged(end), end.step)

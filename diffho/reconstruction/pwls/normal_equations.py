"""H = PᵀWP + R, its inverse, and the derivatives of that."""

import dataclasses
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._core.arrays import T, one_or_nan
from ..._core.devices import AXIS
from ...geometry.patches import PatchData
from ..base import Image
from .block_gradients import Stack, block_gradients
from .field import Field
from .filter_bank import FilterBank
from .penalty import Penalty
from .projection import DataStack, Projection


@final
class Hessian(eqx.Module):
    """H. If `is_split`, each device holds some of the views, and all hold the same images."""

    projection: Projection
    weights: PatchData
    penalty: Penalty
    field: Field
    is_split: bool = eqx.field(static=True)

    def over_all_views(self, parts: T) -> T:
        return jax.lax.psum(parts, AXIS) if self.is_split else parts

    def shared(self, images: Stack) -> Stack:
        """The devices' mean. Taking it first keeps H symmetric when their cotangents differ."""
        return jax.lax.pmean(images, AXIS) if self.is_split else images

    def spread(self, data: DataStack) -> Stack:
        """Pᵀ·data, from all the views."""
        return self.over_all_views(self.projection.transpose(data)) * self.field.mask()

    def coverage(self) -> Image:
        """PᵀW·1."""
        return self.spread(self.weights[None])[0]

    def of_data(self, images: Stack) -> Stack:
        """PᵀWP·images."""
        return self.spread(self.weights * self.projection(images))

    def __call__(self, images: Stack) -> Stack:
        """For images that are zero outside the field."""
        return self.of_data(images) + self.penalty(images)


@final
class NormalEquations(eqx.Module):
    hessian: Hessian
    preconditioner: FilterBank
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    @staticmethod
    def of(hessian: Hessian, tolerance: float, max_iterations: int) -> "NormalEquations":
        frozen = jax.lax.stop_gradient(hessian)
        bank = FilterBank.of(frozen.of_data, frozen.coverage(), frozen.penalty, frozen.field)
        return NormalEquations(hessian, bank, tolerance, max_iterations)

    def loosened(self, tolerance: float) -> "NormalEquations":
        return dataclasses.replace(self, tolerance=max(self.tolerance, tolerance))

    def _iterate(self, targets: Stack) -> tuple[Stack, Int[Array, ""]]:
        """The solve itself, which has no derivative, and its steps."""
        hessian, preconditioner, targets = jax.lax.stop_gradient(
            (self.hessian, self.preconditioner, targets)
        )
        targets = hessian.shared(targets) * hessian.field.mask()
        images, converged, steps = block_gradients(
            hessian, preconditioner, targets, self.tolerance, self.max_iterations
        )
        return images * one_or_nan(converged, images), steps

    def solve_and_count(self, targets: Stack) -> tuple[Stack, Int[Array, ""]]:
        # With the loop outside the derivative's rule, a long program can stop in it for Ctrl-C.
        solutions, steps = self._iterate(targets)
        return _implied((self, targets), solutions), steps

    def solve(self, targets: Stack) -> Stack:
        """H⁻¹·targets, or NaN if that does not converge."""
        return self.solve_and_count(targets)[0]


Problem = tuple[NormalEquations, Stack]


@eqx.filter_custom_jvp
def _implied(problem: Problem, solutions: Stack) -> Stack:
    """`solutions`, with the derivative that H·x = target implies."""
    return solutions


@_implied.def_jvp
def _implied_jvp(
    primals: tuple[Problem, Stack], tangents: tuple[PyTree, ...]
) -> tuple[Stack, Stack]:
    problem, solutions = primals[0], _implied(*primals)
    equations, hessian = problem[0], problem[0].hessian

    def residual(problem: Problem) -> Stack:
        return problem[1] - problem[0].hessian(solutions)

    _, change = eqx.filter_jvp(residual, (problem,), (tangents[0],))
    return solutions, jax.lax.custom_linear_solve(
        lambda images: hessian(hessian.shared(images) * hessian.field.mask()),
        jnp.zeros_like(solutions) if change is None else change,
        lambda _, targets: equations._iterate(targets)[0],
        symmetric=True,
    )

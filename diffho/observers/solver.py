"""The maximum over w of J(w) = 2·w·Δ − w·Cw, which is Δ·C⁻¹Δ, and its derivatives."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from .._core.arrays import Scalar, inner, one_or_nan, safe_divide
from .preconditioners import AbstractPreconditioner
from .statistics import AbstractCovariance, Image, Observation, StepReport

# Fewer steps than this say nothing about a plateau, unless the preconditioner is nearly exact.
MIN_STEPS = 10
# With a nearly exact preconditioner, the error is taken to be this many times its estimate.
SAFETY = 100
# Steps that each cut r·M⁻¹r this much or more are trusted to go on doing so, up to the limit.
FAST, FASTEST = 1e-2, 1e-4

Problem = tuple[Image, AbstractCovariance]
Solver = tuple[AbstractCovariance, AbstractPreconditioner, float, int]


def default_tolerance(dtype: DTypeLike) -> float:
    return 1e-4 if dtype == jnp.float32 else 1e-8


class _State(NamedTuple):
    step: Int[Array, ""]
    solution: Image
    residual: Image
    direction: Image
    # r·M⁻¹r, and the factor by which the last step cut it.
    energy: Scalar
    contraction: Scalar
    bounds: Float[Array, " step"]


def _conjugate_gradients(
    covariance: AbstractCovariance,
    preconditioner: AbstractPreconditioner,
    tolerance: float,
    max_iterations: int,
    target: Image,
    report: StepReport | None = None,
) -> tuple[Image, tuple[Array, Array, Array]]:
    """C⁻¹·target, with whether it converged, its steps, and J after each.

    It stops on J, since the residual and J's last step both understate the error.
    """
    exact = preconditioner.is_nearly_exact()
    negligible = tolerance / SAFETY if exact else (10 * jnp.finfo(target.dtype).eps) ** 2

    def ends_freely(state: _State) -> Array:
        """Whether the next step is known to have length 1, and so costs nothing."""
        return exact & (state.contraction < FAST)

    first = preconditioner(target)
    # In units where J starts near 1, so that float32 neither overflows nor underflows.
    unit = inner(target, first)
    scale = safe_divide(jnp.ones_like(unit), jnp.sqrt(unit))

    def has_converged(state: _State) -> Array:
        bound = state.bounds[state.step]
        # In a slow tail, twice as much may be left as the last half of the steps gained.
        plateau = 2 * (bound - state.bounds[state.step // 2]) <= tolerance * bound
        left = state.energy * jnp.where(ends_freely(state), state.contraction.clip(FASTEST), 1)
        return (left <= negligible * bound) | (plateau & (state.step >= MIN_STEPS))

    def goes_on(state: _State) -> Array:
        return ~has_converged(state) & (state.step < max_iterations) & jnp.isfinite(state.energy)

    def advance(state: _State) -> _State:
        product = covariance(state.direction)
        length = state.energy / inner(state.direction, product)
        residual = state.residual - length * product
        preconditioned = preconditioner(residual)
        energy = inner(residual, preconditioned)
        bound = state.bounds[state.step] + length * state.energy
        if report is not None:
            jax.debug.callback(report, state.step + 1, bound * unit)
        return _State(
            state.step + 1,
            state.solution + length * state.direction,
            residual,
            preconditioned + energy / state.energy * state.direction,
            energy,
            energy / state.energy,
            state.bounds.at[state.step + 1].set(bound),
        )

    bounds = jnp.full(max_iterations + 1, jnp.nan, target.dtype).at[0].set(0)
    energy = scale**2 * unit
    start = _State(jnp.int32(0), 0 * target, scale * target, scale * first, energy, energy, bounds)
    end = jax.lax.while_loop(goes_on, advance, start)
    converged = has_converged(end)
    solution = end.solution + (converged & ends_freely(end)) * end.direction
    return solution * jnp.sqrt(unit), (converged, end.step, end.bounds * unit)


@eqx.filter_custom_jvp
def _template(problem: Problem, solution: Image, solver: Solver) -> Image:
    """`solution`, with the derivative that C·w = Δ implies."""
    return solution


@_template.def_jvp
def _template_jvp(
    primals: tuple[Problem, Image, Solver], tangents: tuple[PyTree, ...]
) -> tuple[Image, Image]:
    problem, solver = primals[0], primals[2]
    template = _template(*primals)

    def solve(_: object, target: Image) -> Image:
        solution, (converged, *_) = _conjugate_gradients(*solver, target)
        return solution * one_or_nan(converged, solution)

    _, change = eqx.filter_jvp(lambda p: p[0] - p[1](template), (problem,), (tangents[0],))
    return template, jax.lax.custom_linear_solve(
        lambda w: problem[1](w), change, solve, symmetric=True
    )


def _objective(problem: Problem, template: Image) -> Scalar:
    difference, covariance = problem
    return 2 * inner(template, difference) - covariance.variance(template)


_at_maximum = eqx.filter_custom_jvp(_objective)


@_at_maximum.def_jvp
def _at_maximum_jvp(
    primals: tuple[Problem, Image], tangents: tuple[PyTree, ...]
) -> tuple[Scalar, Scalar]:
    # ∂J/∂w is zero at the maximum, so a gradient needs no second solve. The template still
    # carries its implicit derivative, which differentiating this rule then picks up.
    problem, template = primals
    return eqx.filter_jvp(lambda problem: _objective(problem, template), (problem,), (tangents[0],))


def maximise(
    difference: Image,
    covariance: AbstractCovariance,
    tolerance: float,
    max_iterations: int,
    report: StepReport | None = None,
) -> Observation:
    """The template C⁻¹Δ and J there, evaluated with the true operator: always a lower bound."""
    problem = (difference, covariance)
    target, frozen = jax.lax.stop_gradient(problem)
    frozen = frozen.for_solving()
    solver: Solver = (frozen, frozen.preconditioner(), tolerance, max_iterations)
    solution, (converged, steps, bounds) = _conjugate_gradients(*solver, target, report)
    template = _template(problem, solution, solver)
    value = _at_maximum(problem, template)
    # Rounding can make the recurrence drift from the true J; then its plateau means nothing.
    agrees = bounds[steps] - value <= jnp.maximum(tolerance, 1e-9) * bounds[steps]
    if accuracy := covariance.accuracy():
        # Inner solves move J either way, by more than their own error if C is nearly singular.
        allowed = max(tolerance, accuracy**0.5)
        agrees = abs(bounds[steps] - value) <= allowed * bounds[steps]
    return Observation(value, template, converged & agrees, steps, bounds)

"""Cutting a traced function into pieces that are compiled on their own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import jax_internals as internals
from .jax_internals import Atom, ClosedJaxpr, FlatFunction, JaxprEqn, Var, variables

# Kept values larger than this many elements would cost more memory than their time is worth.
LARGEST_KEPT = 2**26
LARGEST_RESHAPED = 2**18


def _size(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _is_cheaper_to_repeat(equation: JaxprEqn) -> bool:
    """Broadcasts fuse into their users for nothing, and would be large if they were kept."""
    produced, consumed = (sum(map(_size, side)) for side in (equation.outvars, equation.invars))
    name = equation.primitive.name
    if name in ("iota", "tile", "empty", "stop_gradient") or produced > LARGEST_KEPT:
        return True
    if name == "broadcast_in_dim":
        # One that only reshapes indices would cost a copy, and a kernel to compile.
        return produced > consumed or produced > LARGEST_RESHAPED
    return produced > 4 * consumed and name in ("add", "mul", "sub")


def _needed_for(
    outputs: Sequence[Atom],
    equations: Sequence[JaxprEqn],
    runs_here: Callable[[JaxprEqn], bool] = lambda equation: True,
) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations that `outputs` need and that run here, and the variables that feed them."""
    needed, chosen = dict.fromkeys(variables(outputs)), []
    for equation in reversed(equations):
        if any(variable in needed for variable in equation.outvars) and runs_here(equation):
            chosen.append(equation)
            for variable in equation.outvars:
                needed.pop(variable, None)
            needed.update(dict.fromkeys(variables(equation.invars)))
    return chosen[::-1], list(needed)


class Halves(NamedTuple):
    """after(*before(*fixed), *free) is the whole function. `kept` describes what `before` gives."""

    before: FlatFunction
    after: FlatFunction
    kept: list[jax.ShapeDtypeStruct]


def halves(whole: ClosedJaxpr, num_fixed: int) -> Halves:
    """Split off all that depends only on the first `num_fixed` inputs, even inside a `jit`."""
    jaxpr = whole.jaxpr
    constants = dict(zip(jaxpr.constvars, whole.consts, strict=True))
    fixed, free = jaxpr.invars[:num_fixed], jaxpr.invars[num_fixed:]
    varying, equations, pending = set(free), [], jaxpr.eqns[::-1]
    while pending:
        equation = pending.pop()
        if not varying.isdisjoint(variables(equation.invars)):
            is_mixed = not varying.issuperset(variables(equation.invars))
            if is_mixed and (inner := internals.inlined(equation, constants)) is not None:
                pending += inner[::-1]
                continue
            varying.update(equation.outvars)
        equations.append(equation)

    def is_late(equation: JaxprEqn) -> bool:
        return not varying.isdisjoint(equation.outvars) or _is_cheaper_to_repeat(equation)

    late, feeding = _needed_for(jaxpr.outvars, equations, is_late)
    kept = [name for name in feeding if name not in varying and name not in constants]
    early, _ = _needed_for(kept, equations)
    before = internals.as_function(whole, [*constants, *fixed], early, kept)
    after = internals.as_function(whole, [*constants, *kept, *free], late, jaxpr.outvars)
    return Halves(
        functools.partial(before, *constants.values()),
        functools.partial(after, *constants.values()),
        [*map(internals.shape_of, kept)],
    )


class Piece(NamedTuple):
    """A function between numbered slots of values.

    A loop's function also takes the most steps to make, and also returns whether more remain.
    """

    function: Any
    inputs: list[int]
    outputs: list[int]
    is_loop: bool = False


class Pieces(NamedTuple):
    """Pieces to run in order. The arguments fill the first slots, and `constants` some others."""

    pieces: list[Piece]
    constants: dict[int, Any]
    results: list[int]


def cut_at_loops(whole: ClosedJaxpr) -> tuple[Pieces, list[jax.ShapeDtypeStruct]]:
    """`whole` with each outer `while_loop` as a piece of its own, and the shape in each slot."""
    jaxpr = whole.jaxpr
    slots: dict[int, int] = {}
    shapes: list[jax.ShapeDtypeStruct] = []
    constants: dict[int, Any] = {}

    def slot(atom: Atom) -> int:
        if id(atom) not in slots:
            slots[id(atom)] = len(shapes)
            shapes.append(internals.shape_of(atom))
            if isinstance(atom, internals.Literal):
                constants[slots[id(atom)]] = np.asarray(atom.val, shapes[-1].dtype)
        return slots[id(atom)]

    for variable in jaxpr.invars:
        slot(variable)
    constants.update(zip(map(slot, jaxpr.constvars), map(_on_host, whole.consts), strict=True))
    groups: list[list[JaxprEqn]] = [[]]
    for equation in _needed_for(jaxpr.outvars, jaxpr.eqns)[0]:
        if internals.loop_parts(equation) is None:
            groups[-1].append(equation)
        else:
            groups += [[equation], []]
    pieces, wanted = [], dict.fromkeys(variables(jaxpr.outvars))
    for group in filter(None, reversed(groups)):
        inputs: Sequence[Atom]
        function: FlatFunction
        if (loop := internals.loop_parts(group[0])) is not None:
            inputs, outputs = group[0].invars, group[0].outvars
            function = functools.partial(_some_steps, *loop, len(outputs))
        else:
            outputs = [name for equation in group for name in equation.outvars if name in wanted]
            inputs = _needed_for(outputs, group)[1]
            function = internals.as_function(whole, inputs, group, outputs)
        wanted.update(dict.fromkeys(variables(inputs)))
        pieces.append(Piece(function, [*map(slot, inputs)], [*map(slot, outputs)], bool(loop)))
    return Pieces(pieces[::-1], constants, [*map(slot, jaxpr.outvars)]), shapes


def _on_host(constant: jax.Array) -> jax.Array | np.ndarray:
    return (
        constant
        if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.extended)
        else np.asarray(constant)
    )


def _some_steps(
    condition: Callable[..., jax.Array],
    body: FlatFunction,
    num_carried: int,
    most_steps: jax.Array,
    *operands: jax.Array,
) -> list[jax.Array]:
    steady, start = operands[:-num_carried], list(operands[-num_carried:])
    _, end = jax.lax.while_loop(
        lambda state: (state[0] < most_steps) & condition(*steady, *state[1]),
        lambda state: (state[0] + 1, body(*steady, *state[1])),
        (np.int32(0), start),
    )
    return [*end, condition(*steady, *end)]

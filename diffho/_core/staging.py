"""Splitting a function in two, so that what its free argument does not affect is done once."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from .arrays import is_traced
from .jax_internals import ClosedJaxpr, detach_constants, eval_context
from .jaxprs import halves
from .programs import Duration, Program, few_runs, recent, signature, without_collection
from .status import Status
from .user_code import contains_user_code

Prepared = list[jax.Array]
Run = Callable[[Prepared, Any], Any]


class Split(NamedTuple):
    """run(prepare(fixed), free) is the whole function. `shapes` are those that `prepare` gives."""

    prepare: Callable[[Any], Prepared]
    run: Run
    shapes: list[jax.ShapeDtypeStruct]


def split(function: Callable[[Any, Any], Any], fixed: Any, free: Any) -> Split:
    """The two halves of function(fixed, free), for any arguments with the shapes of these."""
    return _split_traced(*jax.make_jaxpr(function, return_shape=True)(fixed, free), fixed)


def _split_traced(whole: ClosedJaxpr, result: Any, fixed: Any) -> Split:
    before, after, shapes = halves(whole, len(jax.tree.leaves(fixed)))
    structure: Any = jax.tree.structure(result)
    return Split(
        lambda fixed: before(*jax.tree.leaves(fixed)),
        lambda prepared, free: structure.unflatten(after(*prepared, *jax.tree.leaves(free))),
        shapes,
    )


def as_it_is(run: Run) -> Run:
    return run


def with_gradient(run: Run) -> Run:
    """For a `run` that returns a number and a status."""
    return jax.value_and_grad(run, argnums=1, has_aux=True)


def _total_product(a: Any, b: Any) -> jax.Array:
    # Outside `jit`, the operators of jax.numpy would each be traced again on every call.
    products = map(jax.lax.mul, jax.tree.leaves(a), jax.tree.leaves(b))
    sums = (jax.lax.reduce_sum(x, tuple(range(x.ndim))) if x.ndim else x for x in products)
    return functools.reduce(jax.lax.add, sums)


class Staged:
    """A split function. It is traced only if a program made from it is not found on disk."""

    def __init__(self, split: Callable[[], Split], identity: Any, duration: Duration) -> None:
        self.split, self._identity, self._duration = functools.cache(split), identity, duration

    def _program(
        self, key: tuple[Any, ...], function: Callable[..., Any], how: Duration
    ) -> Program:
        identity = None if self._identity is None else (self._identity, key)
        return recent((self, key), lambda: Program(function, identity, how))

    @property
    def prepare(self) -> Program:
        return self._program((), lambda fixed: self.split().prepare(fixed), self._duration)

    def program(self, transform: Callable[..., Run] = as_it_is, *settings: Hashable) -> Program:
        """transform(run, *settings), compiled. It takes the prepared values and the free ones."""

        def function(prepared: Prepared, free: Any) -> Any:
            return transform(self.split().run, *settings)(prepared, free)

        is_repeated = self._duration == "brief" and not few_runs.get()
        duration: Duration = "usual" if is_repeated else self._duration
        return self._program((transform, *settings), function, duration)

    def differentiable(self, prepared: Prepared, free: Any) -> tuple[jax.Array, Status]:
        """A number and its status. Its gradient is one compiled call even without `jit`."""
        if is_traced(prepared):
            return self.program()(prepared, free)

        value, both = (
            functools.partial(self.program(x), prepared) for x in (as_it_is, with_gradient)
        )
        return with_own_gradient(value, both, free)


def with_own_gradient(
    value: Callable[[Any], tuple[jax.Array, Status]], both: Callable[[Any], Any], free: Any
) -> tuple[jax.Array, Status]:
    """value(free), whose derivative comes from one call to both(free).

    Without `jit`, JAX would run the two passes apart, and store all that lies between them.
    """

    def derivative(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        # Concrete values can skip the trace that is under way, which is slow.
        with contextlib.nullcontext() if is_traced(primals) else eval_context():
            (number, status), gradient = both(*primals)
        unmoved = Status(np.zeros((), jax.dtypes.float0), np.zeros((), status.photons.dtype))  # type: ignore[arg-type]
        return (number, status), (_total_product(gradient, tangents), unmoved)

    function = jax.custom_jvp(lambda free: value(free))
    function.defjvp(derivative)
    return function(free)


def stage(
    function: Callable[[Any, Any], Any],
    fixed: Any,
    free: Any,
    *,
    duration: Duration = "usual",
    next_program: Callable[[Staged], tuple[Program, Any]] | None = None,
) -> tuple[Staged, Prepared]:
    """The compiled function(fixed, ·), and its prepared values.

    Arrays are arguments, so new values never recompile. User code in `fixed` may read variables
    that have changed since its last use. It is traced again, and reuses compiled code only if
    the jaxpr is the same.

    `next_program` gives the program that will be run next, with a free argument for it, so that
    both halves can be compiled at once.
    """
    arrays, structure, filled = signature(fixed)
    free_arrays, free_structure, filled_free = signature(free)
    # Shapes alone, so that a kept function does not keep a study's arrays alive.
    like, free_like = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in some] for some in (arrays, free_arrays)
    )
    has_user_code = contains_user_code((structure, free_structure))

    @without_collection()
    def trace() -> tuple[ClosedJaxpr, Any]:
        make_jaxpr = jax.make_jaxpr(lambda a, b: function(filled(a), b), return_shape=True)
        whole, result = make_jaxpr(like, filled_free(free_like))
        if has_user_code:
            detach_constants(whole)
        return whole, result

    def build_staged(identity: Any) -> Staged:
        return Staged(lambda: _split_traced(*trace(), like), identity, duration)

    key = (function, structure, free_structure)
    staged = build_staged(None) if has_user_code else recent(key, lambda: build_staged(key))
    if next_program is not None and not is_traced(arrays) and staged.prepare.needs_compiling():
        program, argument = next_program(staged)
        if not is_traced(argument):
            program.start_compiling(staged.split().shapes, argument)
    return staged, staged.prepare(arrays)

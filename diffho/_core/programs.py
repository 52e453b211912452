"""`jit` as diffho needs it: bounded in number, kept on disk, and open to Ctrl-C."""

import contextlib
import contextvars
import functools
import gc
import itertools
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np

from . import disk_cache
from . import jax_internals as internals
from .arrays import is_traced
from .jaxprs import Piece, Pieces, cut_at_loops
from .threads import stop_if_asked
from .user_code import contains_user_code

P = ParamSpec("P")
T = TypeVar("T")

# Each program holds hundreds of memory mappings, and Linux allows a process 65,530.
MOST_PROGRAMS = 32
# JAX's own caches keep about 1.5 MB of traces for each structure, without limit.
DROPPED_PER_CLEARING = 128
# A long loop returns to Python about this often, in seconds.
LOOP_SLICE = 0.2
# Most solves end within this many steps, and each return costs fresh memory for the next.
FIRST_STEPS = 3

# "brief" work takes less time than optimising its code would; "long" work may run for minutes.
Duration = Literal["brief", "usual", "long"]

# Set by a caller that will run each program only a few times, as most commands do. Brief work
# is then never optimised.
few_runs = contextvars.ContextVar("few_runs", default=False)

_user_code_scope = contextvars.ContextVar[object]("user_code_scope", default=None)

_recent: OrderedDict[Hashable, Any] = OrderedDict()
_dropped = itertools.count(1)
_recent_lock = threading.Lock()
# Python can trace the next program, or take Ctrl-C, while XLA compiles here.
_compiler = ThreadPoolExecutor(4, "diffho-compiler")


def recent(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave for this key, while it is among the last `MOST_PROGRAMS` asked for."""
    key = (key, few_runs.get(), jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    with _recent_lock:
        if key in _recent:
            _recent.move_to_end(key)
            return _recent[key]
    made = make()
    with _recent_lock:
        made = _recent.setdefault(key, made)
        if len(_recent) > MOST_PROGRAMS:
            _recent.popitem(last=False)
            if next(_dropped) % DROPPED_PER_CLEARING == 0:
                jax.clear_caches()
    return made


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Tracing makes many objects that last, and scanning them would take a quarter of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def trace_user_code_once() -> Iterator[None]:
    """Reuse traces of user code in this block, which must not change anything that it reads."""
    token = _user_code_scope.set(_user_code_scope.get() or object())
    try:
        yield
    finally:
        _user_code_scope.reset(token)


class Program:
    """A function of one structure of arrays. Dropping it frees all the code compiled for it.

    An `identity` that fixes what it computes lets other processes reuse it without tracing.
    Without one it is traced, and shares the compiled code of any program with an equal jaxpr.
    """

    def __init__(
        self, function: Callable[..., Any], identity: Any = None, duration: Duration = "usual"
    ) -> None:
        self._function, self._identity, self._duration = function, identity, duration
        self._transformable = jax.jit(lambda *arguments: function(*arguments), inline=True)
        self._compiled: Future[tuple[Pieces, Any] | None] | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def _path(self) -> Path | None:
        return self._identity and disk_cache.path_for((self._identity, self._duration))

    def needs_compiling(self) -> bool:
        return self._compiled is None and not (self._path and self._path.exists())

    def start_compiling(self, *arguments: Any) -> "Future[tuple[Pieces, Any] | None]":
        """Load it, or trace it for arrays like these and leave XLA to work on another thread."""
        with self._lock:
            if self._compiled is None:
                with without_collection():
                    self._compiled = self._loaded() or self._lowered(arguments)
            return self._compiled

    def _loaded(self) -> "Future[Any] | None":
        if self._path is None or (stored := disk_cache.read(self._path)) is None:
            return None
        plan, result = stored
        return _done((_mapped(internals.deserialized, plan), jax.tree.structure(result)))

    def _lowered(self, arguments: tuple[Any, ...]) -> "Future[Any]":
        leaves, structure = jax.tree.flatten(arguments)
        results: list[Any] = []

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            values, result = jax.tree.flatten(
                self._function(*jax.tree.unflatten(structure, leaves))
            )
            results.append(result)
            return values

        traced = jax.jit(flat).trace(*leaves)
        if is_traced(traced.jaxpr.consts) or len(traced.jaxpr.in_avals) > len(leaves):
            # A user's function has closed over a value of some outer trace.
            return _done(None)
        start = functools.partial(self._submit_compilation, traced, results[0])
        if self._identity is not None:
            return start()
        internals.detach_constants(traced.jaxpr)
        return recent((internals.get_fingerprint(traced.jaxpr), results[0], self._duration), start)

    def _submit_compilation(self, traced: jax.stages.Traced, result: Any) -> "Future[Any]":
        if self._duration == "long":
            plan, shapes = cut_at_loops(traced.jaxpr)
            plan = plan._replace(pieces=[_lowered_piece(piece, shapes) for piece in plan.pieces])
        else:
            input_count = len(traced.jaxpr.in_avals)
            outputs = [*range(input_count, input_count + result.num_leaves)]
            plan = Pieces([Piece(traced.lower(), [*range(input_count)], outputs)], {}, outputs)
        path = None if traced.jaxpr.effects else self._path
        is_brief = self._duration == "brief" and jax.default_backend() == "cpu"
        options = internals.quick_compiler_options() if is_brief else None

        def compile_all() -> tuple[Pieces, Any]:
            executables = _mapped(lambda lowered: lowered.compile(options), plan)
            if path is not None:
                _store(path, executables, result)
            return executables, result

        return _compiler.submit(compile_all)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        if not _runs_as_compiled(leaves):
            return self._transformable(*arguments)
        compiled = (self._compiled or self.start_compiling(*arguments)).result()
        if compiled is None:
            return self._transformable(*arguments)
        plan, result = compiled
        if self._duration != "long":
            return result.unflatten(plan.pieces[0].function(*leaves))
        return _run_in_pieces(plan, dict(enumerate(leaves)) | plan.constants, result)


def _done(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _mapped(function: Callable[[Any], Any], plan: Pieces) -> Pieces:
    return plan._replace(pieces=[p._replace(function=function(p.function)) for p in plan.pieces])


def _lowered_piece(piece: Piece, shapes: Sequence[jax.ShapeDtypeStruct]) -> Piece:
    steps = [jax.ShapeDtypeStruct((), np.int32)] if piece.is_loop else []
    inputs = [*steps, *(shapes[slot] for slot in piece.inputs)]
    return piece._replace(function=jax.jit(piece.function).lower(*inputs))


def _store(path: Path, plan: Pieces, result: Any) -> None:
    # Not every backend can serialise its code.
    with contextlib.suppress(ValueError, NotImplementedError, RuntimeError, pickle.PicklingError):
        like = result.unflatten(range(result.num_leaves))
        disk_cache.write(path, (_mapped(internals.serialized, plan), like))


def _runs_as_compiled(leaves: list[Any]) -> bool:
    """Tracers, chosen devices and JAX's debugging modes need `jit` itself."""
    config: Any = jax.config
    if config.jax_disable_jit or config.jax_debug_nans or config.jax_default_device is not None:
        return False
    return not any(
        isinstance(leaf, internals.Tracer) or getattr(leaf, "committed", False) for leaf in leaves
    )


def _run_in_pieces(plan: Pieces, slots: dict[int, Any], result: Any, in_full: bool = True) -> Any:
    """On Ctrl-C in a loop, the exception's `finish()` gives the result as the loop left it."""
    for number, piece in enumerate(plan.pieces):
        if not piece.is_loop:
            values = piece.function(*(slots[slot] for slot in piece.inputs))
            slots.update(zip(piece.outputs, values, strict=True))
            continue
        steady = [slots[slot] for slot in piece.inputs[: -len(piece.outputs)]]
        carried = [slots[slot] for slot in piece.inputs[-len(piece.outputs) :]]
        steps, goes_on = FIRST_STEPS, in_full
        try:
            jax.block_until_ready(steady if in_full else [])
            while goes_on:
                stop_if_asked()
                start = time.monotonic()
                *carried, goes_on = piece.function(np.int32(steps), *steady, *carried)
                jax.block_until_ready(goes_on)
                fitting = int(steps * LOOP_SLICE / (time.monotonic() - start + 1e-6))
                steps = max(1, min(fitting, 16 * steps, 2**20))
        except KeyboardInterrupt as interrupt:
            rest = plan._replace(pieces=plan.pieces[number + 1 :])
            interrupt.finish = functools.partial(_run_in_pieces, rest, slots, result, False)  # type: ignore[attr-defined]
            raise
        finally:
            slots.update(zip(piece.outputs, carried, strict=True))
    return result.unflatten([slots[slot] for slot in plan.results])


def _named(dtype: object) -> object:
    """That of a random key as text, which can name a program on disk."""
    return dtype if isinstance(dtype, np.dtype) else str(dtype)


def signature(tree: Any) -> tuple[list[Any], tuple[Any, ...], Callable[[Sequence[Any]], Any]]:
    """The arrays of `tree`, all else about it, and a function that puts other arrays in it."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    is_array = [eqx.is_array(leaf) for leaf in leaves]
    pairs = list(zip(leaves, is_array, strict=True))
    kinds = tuple((x.shape, _named(x.dtype)) if array else (type(x), x) for x, array in pairs)

    def filled(arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        slots = zip(kinds, is_array, strict=True)
        return structure.unflatten([next(given) if array else kind[1] for kind, array in slots])

    return [leaf for leaf, array in pairs if array], (structure, kinds), filled


def compiled(
    function: Callable[P, T], duration: Callable[P, Duration] | None = None
) -> Callable[P, T]:
    """`function`, compiled for each structure of its arguments. All but arrays are static.

    If the arguments hold user code, every call is traced, since what that code reads may change.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        arrays, structure, filled = signature((arguments, named))

        def of_arrays(*arrays: jax.Array) -> T:
            arguments, named = filled(arrays)
            return function(*arguments, **named)

        def build_program(identity: Any) -> Program:
            expected = "usual" if duration is None else duration(*arguments, **named)
            return Program(of_arrays, identity, expected)

        key = (function, structure)
        program = recent(key, lambda: None if contains_user_code(structure) else build_program(key))
        if program is None and (scope := _user_code_scope.get()):
            program = recent((key, scope), lambda: build_program(None))
        return (program or build_program(None))(*arrays)

    return call

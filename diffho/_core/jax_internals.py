"""All that diffho uses of JAX beyond its promised API: jaxprs, tracers and stored executables.

When a new JAX breaks something here, tests/test_jax_internals.py names it.
"""

import copyreg
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_context
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

__all__ = ["ClosedJaxpr", "JaxprEqn", "Literal", "Tracer", "Var", "eval_context", "jaxpr_as_fun"]

Atom = Var | Literal
FlatFunction = Callable[..., list[jax.Array]]

# Primitives with custom transformation rules, and the parameter that holds the untransformed body.
_BODY_PARAMETERS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "linear_call": "callee",
}
_pickle_lock = threading.Lock()


def concrete_value(leaf: Any) -> Any:
    """The value of a leaf, or None if only a trace knows it. Eager `grad` knows its primals."""
    return leaf.to_concrete_value() if isinstance(leaf, Tracer) else leaf


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def detach_constants(value: Any) -> None:
    """Replace the NumPy constants of a jaxpr, and of those nested in it, with copies.

    They are views of arrays that user code may later modify in place.
    """
    if isinstance(value, ClosedJaxpr):
        value.consts[:] = [x.copy() if isinstance(x, np.ndarray) else x for x in value.consts]
    if isinstance(value, Jaxpr | ClosedJaxpr):
        value = [item for equation in value.eqns for item in equation.params.values()]
    if isinstance(value, tuple | list):
        for item in value:
            detach_constants(item)


def get_fingerprint(closed: ClosedJaxpr) -> Hashable:
    """A key that is equal only for jaxprs that compile to the same function, constants included.

    It omits rules for derivatives and `vmap`, so it identifies a jaxpr only if that is not
    transformed further. Other callables, such as host callbacks, are compared by identity.
    """
    keys_by_id: dict[int, Hashable] = {}

    def get_key(value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if id(value) not in keys_by_id:
                jaxpr = value.jaxpr if isinstance(value, ClosedJaxpr) else value
                constants = tuple(map(_hash_array, getattr(value, "consts", ())))
                keys_by_id[id(value)] = (get_jaxpr_key(jaxpr), constants)
            return keys_by_id[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(get_key, value))
        if isinstance(value, np.ndarray | jax.Array):
            return _hash_array(value)
        return type(value).__name__, value

    def get_jaxpr_key(jaxpr: Jaxpr) -> Hashable:
        indices: dict[Var, int] = {}

        def get_atom_key(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, _hash_array(atom.val)
            return atom.aval, indices.setdefault(atom, len(indices))

        def get_equation_key(equation: JaxprEqn) -> Hashable:
            parameters = equation.params
            if body_name := _BODY_PARAMETERS.get(equation.primitive.name):
                parameters = {body_name: parameters[body_name]}
            atoms = tuple(map(get_atom_key, (*equation.invars, *equation.outvars)))
            return equation.primitive, tuple(parameters), get_key([*parameters.values()]), atoms

        inputs = tuple(map(get_atom_key, (*jaxpr.constvars, *jaxpr.invars)))
        equations = tuple(map(get_equation_key, jaxpr.eqns))
        return inputs, equations, tuple(map(get_atom_key, jaxpr.outvars))

    return get_key(closed)


def _hash_array(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with eval_context():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def shape_of(atom: Atom) -> jax.ShapeDtypeStruct:
    value: Any = atom.aval
    return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)


def as_function(
    whole: ClosedJaxpr, inputs: Sequence[Var], equations: list[JaxprEqn], outputs: Sequence[Atom]
) -> FlatFunction:
    """Some of the equations of `whole`, as a function from `inputs` to `outputs`."""
    debug = whole.jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    effects = {effect for equation in equations for effect in equation.effects}
    part = Jaxpr((), list(inputs), list(outputs), equations, effects, debug)
    return jaxpr_as_fun(ClosedJaxpr(part, ()))


def inlined(equation: JaxprEqn, constants: dict[Var, Any]) -> list[JaxprEqn] | None:
    """The equations inside a call to `jit`, or None. Its constants are added to `constants`."""
    if equation.primitive.name != "jit":
        return None
    called = equation.params["jaxpr"]
    # One jaxpr may be called twice, so each call needs variables of its own.
    names: dict[Var, Atom] = dict(zip(called.jaxpr.invars, equation.invars, strict=True))

    def renamed(variable: Var) -> Var:
        names[variable] = fresh = Var(variable.aval)
        return fresh

    def read(atom: Atom) -> Atom:
        return atom if isinstance(atom, Literal) else names[atom]

    constants.update(zip(map(renamed, called.jaxpr.constvars), called.consts, strict=True))
    inner = [
        step.replace(invars=[*map(read, step.invars)], outvars=[*map(renamed, step.outvars)])
        for step in called.jaxpr.eqns
    ]
    copy: dict[str, Any] = {"primitive": jax.lax.copy_p, "params": {}, "effects": frozenset()}
    results = zip(called.jaxpr.outvars, equation.outvars, strict=True)
    return inner + [equation.replace(invars=[read(a)], outvars=[b], **copy) for a, b in results]


def loop_parts(equation: JaxprEqn) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """For a `while_loop`: its condition and its body, as functions of all its operands.

    The body returns new values for the last of those.
    """
    if equation.primitive.name != "while":
        return None
    condition, body = (equation.params[name] for name in ("cond_jaxpr", "body_jaxpr"))
    if condition.out_avals[0].shape:
        return None
    first = equation.params["cond_nconsts"]
    carry = first + equation.params["body_nconsts"]
    return (
        lambda *operands: jaxpr_as_fun(condition)(*operands[:first], *operands[carry:])[0],
        lambda *operands: jaxpr_as_fun(body)(*operands[first:]),
    )


def lapack_target(routine: str, dtype: np.dtype) -> str:
    """The name under which `jax.ffi` finds a LAPACK routine. This also loads LAPACK."""
    from jaxlib import lapack

    return lapack.prepare_lapack_call(f"{routine}_ffi", dtype)


@functools.cache
def quick_compiler_options() -> dict[str, Any]:
    """Options with which XLA makes CPU code in a third of the time, to run several times slower."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    # Later versions have only the emitters that this turns off, and refuse the option.
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def get_target_fingerprint(device: jax.Device) -> int:
    """XLA's hash of what it compiles for: on a CPU, the triple, the model and every feature."""
    from jaxlib import xla_client

    return xla_client.get_topology_for_devices([device]).fingerprint()


def _build_array_type(shape: tuple[int, ...], dtype: Any, weak_type: bool) -> ShapedArray:
    # An unpickled dtype is a copy of NumPy's own instance too.
    if isinstance(dtype, np.dtype) and dtype.names is None:
        dtype = np.dtype(dtype.type)
    return ShapedArray(shape, dtype, weak_type)


def _reduce_array_type(aval: ShapedArray) -> tuple[Any, ...]:
    return _build_array_type, (aval.shape, aval.dtype, aval.weak_type)


def serialized(executable: jax.stages.Compiled) -> tuple[Any, ...]:
    """A single-device executable as picklable parts, whose array types are rebuilt on loading.

    JAX 0.12 compares an array type's layout by identity, so a pickled copy matches no other type.
    """
    from jax.experimental.serialize_executable import serialize

    # JAX's pickler takes no options, but it consults `copyreg`.
    with _pickle_lock:
        copyreg.pickle(ShapedArray, _reduce_array_type)
        try:
            return serialize(executable)
        finally:
            del copyreg.dispatch_table[ShapedArray]


def deserialized(parts: tuple[Any, ...]) -> jax.stages.Compiled:
    from jax.experimental.serialize_executable import deserialize_and_load

    # Lowering would have loaded LAPACK. Without it, a call into LAPACK ends the process.
    if b"lapack_" in parts[0]:
        lapack_target("potrf", np.dtype(float))
    code, inputs, outputs = parts
    return deserialize_and_load(code, inputs, outputs, execution_devices=jax.local_devices()[:1])

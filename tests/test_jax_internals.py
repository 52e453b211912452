"""Each test names one thing that diffho/_core/jax_internals.py assumes and JAX does not promise."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from diffho._core import jax_internals as internals


def test_no_other_file_uses_what_jax_does_not_promise():
    unstable = re.compile(r"jax\.(core|extend|_src|experimental|interpreters)|(from|import) jaxlib")
    sources = Path(internals.__file__).parents[1].rglob("*.py")
    users = [path.name for path in sources if unstable.search(path.read_text(encoding="utf-8"))]
    assert users == ["jax_internals.py"]


def test_eager_grad_knows_its_primals_and_jit_does_not():
    seen = []
    for transform in (jax.grad, jax.jit):
        transform(lambda x: seen.append(internals.concrete_value(x)) or x)(2.0)
    assert seen == [2.0, None]


def test_a_jaxpr_can_be_rebuilt_with_a_jit_opened():
    whole = jax.make_jaxpr(jax.jit(lambda x: jnp.sin(x) * np.arange(3.0)))(np.ones(3))
    constants = dict(zip(whole.jaxpr.constvars, whole.consts, strict=True))
    equations = internals.inlined(whole.jaxpr.eqns[-1], constants)
    assert equations is not None, "the primitive of a jitted call is no longer named 'jit'"
    inputs = [*constants, *whole.jaxpr.invars]
    function = internals.as_function(whole, inputs, equations, whole.jaxpr.outvars)
    np.testing.assert_allclose(function(*constants.values(), np.ones(3))[0], np.sin(1) * np.r_[0:3])


def test_a_while_loop_has_its_constants_before_its_carry():
    def loop(limit, step, x):
        return jax.lax.while_loop(lambda x: x < limit, lambda x: x + step, x)

    parts = internals.loop_parts(jax.make_jaxpr(loop)(5.0, 2.0, 1.0).jaxpr.eqns[-1])
    assert parts is not None, "the primitive of a while_loop is no longer named 'while'"
    assert (parts[0](5.0, 2.0, 1.0), parts[0](5.0, 2.0, 6.0)) == (True, False)
    assert parts[1](5.0, 2.0, 1.0) == [3.0]


def test_quickly_compiled_code_that_calls_lapack_survives_serialising():
    assert internals.lapack_target("potrf", np.dtype(float)) == "lapack_dpotrf_ffi"
    lowered = jax.jit(jnp.linalg.cholesky).lower(np.eye(2))
    parts = internals.serialized(lowered.compile(internals.quick_compiler_options()))
    assert b"lapack_" in parts[0], "a stored program no longer shows that it needs LAPACK"
    np.testing.assert_allclose(internals.deserialized(parts)(4 * np.eye(2)), 2 * np.eye(2))


def test_a_deserialized_program_returns_the_same_array_types():
    inputs = (np.float64(1), np.ones(3, np.float32), np.int32(2), np.True_, jax.random.key(0))
    executable = jax.jit(lambda *values: values).lower(*inputs).compile()
    loaded = internals.deserialized(pickle.loads(pickle.dumps(internals.serialized(executable))))
    results, expected = loaded(*inputs), executable(*inputs)
    assert [*map(jax.typeof, results)] == [*map(jax.typeof, expected)]
    assert results[0].dtype is np.dtype(float)


def test_fingerprints_ignore_the_rules_that_each_trace_creates():
    def get_fingerprint(scale):
        def function(x):
            with_jvp, with_vjp = (
                wrap(lambda x: scale * x) for wrap in (jax.custom_jvp, jax.custom_vjp)
            )
            with_jvp.defjvps(lambda tangent, *_: tangent)
            with_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
            x = jax.custom_batching.sequential_vmap(lambda x: with_jvp(with_vjp(x)))(x)
            return jax.custom_derivatives.linear_call(lambda _, x: -x, lambda _, x: -x, (), x)

        return internals.get_fingerprint(jax.make_jaxpr(function)(1.0))

    assert get_fingerprint(2.0) == get_fingerprint(2.0) != get_fingerprint(3.0)

"""Results follow the current state of whatever user code reads."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho._core import disk_cache, programs, staging
from diffho._core.user_code import contains_user_code
from diffho.geometry import Patch
from diffho.reconstruction import AbstractFilter

from .cases import CUTOFF, approx, small_cone, small_fan

GLOBAL_CUTOFF = 1.5


@functools.cache
def build_study():
    return dh.Study(
        geometry=dh.FanBeam(400, 700, 12, num_bins=48, bin_size=4.0, subsamples=1),
        measurement=dh.QuantumNoise(1e8),
        task=dh.Task(
            dh.Ellipse((40, 32), attenuation=0.02),
            dh.Gaussian(fwhm=4.0, attenuation=5e-4),
            position=(9, 5),
        ),
        reconstruction=dh.FBP(dh.Hann(1.0)),
        roi=dh.ROI(size=4, pixel_size=2.0),
        observer=dh.NonPrewhitening(),
    )


@functools.wraps(dh.FBP.__call__)
def reconstruct_image(data, geometry, grid):
    return dh.FBP(dh.Hann(GLOBAL_CUTOFF))(data, geometry, grid)


class GlobalHann(AbstractFilter):
    def window(self, frequencies):
        return dh.Hann(GLOBAL_CUTOFF).window(frequencies)


@pytest.fixture
def set_cutoff(monkeypatch):
    return functools.partial(monkeypatch.setattr, sys.modules[__name__], "GLOBAL_CUTOFF")


@programs.compiled
def call_compiled(function, x):
    return function(x)


def call_long(function, x):
    return programs.compiled(lambda f, x: f(x), lambda *_: "long")(function, x)


def call_staged(function, x):
    staged, prepared = staging.stage(apply_function, function, x)
    return staged.program()(prepared, x)[0]


def apply_function(function, x):
    return function(x), ()


CALLERS = {
    "compiled": call_compiled,
    "long": call_long,
    "staged": call_staged,
    "vmap": lambda function, x: jax.vmap(lambda x: call_compiled(function, x))(x[None])[0],
    "nested": lambda function, x: call_compiled(lambda x: call_compiled(function, x), x),
}


@pytest.mark.parametrize("call", CALLERS.values(), ids=CALLERS)
def test_closures_and_arrays_modified_in_place_are_read_again(call):
    weights, x = np.ones(3000), np.arange(3000.0)

    def compute_sum(x):
        def add_term(index, total):
            return total + scale * jnp.vdot(weights, x)

        return jax.lax.fori_loop(0, 2, jax.checkpoint(add_term), 0.0)

    for scale, weight in ((1.0, 1.0), (3.0, 1.0), (3.0, 7.0), (1.0, 1.0)):
        weights[1500] = weight
        assert call(compute_sum, x) == 2 * scale * weights @ x


@pytest.mark.parametrize("call", [call_compiled, call_long, call_staged])
def test_a_cached_program_does_not_alias_the_users_array(call):
    first, second, x = np.full(3000, 5.0), np.full(3000, 5.0), np.ones(3000)
    assert call(lambda x: first @ x, x) == 15_000
    first[:] = 0
    assert call(lambda x: second @ x, x) == 15_000


def test_a_staged_function_keeps_the_arrays_that_it_was_traced_with():
    weights, x = np.ones(3000), np.ones(3000)
    staged, prepared = staging.stage(apply_function, lambda x: weights @ x, x)
    weights[:] = 2
    assert staged.program()(prepared, x)[0] == 3000


def test_a_change_in_a_derivative_rule_alone_is_detected():
    @jax.custom_jvp
    def identity(x):
        return x

    identity.defjvps(lambda tangent, *_: slope * tangent)
    for slope in (2.0, 5.0):
        staged, prepared = staging.stage(apply_function, identity, np.float64(1))
        assert staged.program(staging.with_gradient)(prepared, np.float64(1))[1] == slope
        assert jax.grad(lambda x: call_compiled(identity, x))(1.0) == slope


def test_host_callbacks_with_different_closures_share_no_program():
    def build_function(offset):
        return lambda x: jax.pure_callback(lambda x: x + np.float32(offset), x, x)

    assert [call_compiled(build_function(offset), np.float32(1)) for offset in (1, 2)] == [2, 3]


def test_a_scope_traces_once_and_the_next_scope_traces_again():
    traces = []

    def count_trace(x):
        traces.append(x.shape)
        return x * len(traces)

    for expected in (1, 2):
        with programs.trace_user_code_once():
            assert [call_compiled(count_trace, np.float64(1)) for _ in range(3)] == [expected] * 3


def test_a_redefined_method_takes_effect():
    class Window(AbstractFilter):
        def window(self, frequencies):
            return frequencies

    def apply_window(part):
        return programs.compiled(get_window)(part, np.float64(3))

    assert apply_window(Window()) == 3
    Window.window = lambda self, frequencies: -frequencies
    assert apply_window(Window()) == -3


def get_window(part, frequencies):
    return part.window(frequencies)


def test_copied_names_do_not_make_user_code_library_code():
    names = {"__module__": dh.Hann.__module__, "__qualname__": "Hann"}
    window = type(GlobalHann)("Hann", (GlobalHann,), names)()
    objective = functools.wraps(dh.efficiency)(lambda study: 0.0)
    for value in (
        dh.FBP(window),
        dh.LinearReconstruction(reconstruct_image),
        dh.mean_over(objective, {CUTOFF: [1.5]}),
        dh.mean_over(dh.efficiency, {"reconstruction.filter": [dh.Hann(), GlobalHann()]}),
        functools.partial(dh.efficiency),
    ):
        structure = programs.signature(value)[1]
        assert contains_user_code(structure) and disk_cache.path_for(structure) is None


def test_library_parts_are_not_user_code():
    parts = (
        small_fan(),
        small_cone(),
        dh.PWLS(1.0),
        Patch.whole(small_fan().geometry.views()),
        dh.mean_over(dh.snr, {CUTOFF: [1.5]}, devices="all"),
    )
    assert not contains_user_code(programs.signature(parts)[1])


@pytest.mark.slow
def test_efficiency_follows_a_global_and_recompiles_only_after_a_change(set_cutoff, caplog):
    study = build_study().replace({"reconstruction": dh.LinearReconstruction(reconstruct_image)})
    for cutoff in (1.5, 0.2):
        set_cutoff(cutoff)
        assert dh.efficiency(study) == approx(
            dh.efficiency(build_study().replace({CUTOFF: cutoff}))
        )
    with jax.log_compiles():
        dh.efficiency(study)
    assert not [record for record in caplog.records if "Compiling" in record.message]


WIDTH = "task.signal.fwhm"
ENTRY_POINTS = {
    "grad": lambda study: jax.grad(lambda x: dh.efficiency(study.replace({WIDTH: x})))(4.0),
    "sweep": lambda study: dh.sweep(study, {WIDTH: [3.5, 4.5]}).efficiency.values,
}


@pytest.mark.slow
@pytest.mark.parametrize("compute", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_a_subclass_follows_a_global(compute, set_cutoff):
    study = build_study().replace({"reconstruction.filter": GlobalHann()})
    compute(study)
    set_cutoff(0.2)
    assert compute(study) == approx(compute(build_study().replace({CUTOFF: 0.2})))

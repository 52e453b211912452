"""Compiled programs are shared, bounded, stored safely, and stop for Ctrl-C."""

import gc
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho._core import disk_cache, programs, staging
from diffho._core.arrays import inner

from .cases import CUTOFF, approx, small_cone, small_fan


def test_one_program_serves_all_the_figures(caplog):
    result = dh.evaluate(small_fan())
    with jax.log_compiles():
        figures = [f(small_fan()) for f in (dh.efficiency, dh.snr, dh.auc, dh.snr_squared)]
    assert not caplog.records
    assert figures == approx([result.efficiency, result.snr, result.auc, float(result.snr) ** 2])


def test_studies_that_differ_in_numbers_stack():
    studies = [
        small_fan(),
        small_fan().replace({"task.position": (-12, 9), "roi.pixel_size": (2.9, 3.1)}),
    ]
    assert jax.tree.structure(studies[0]) != jax.tree.structure(studies[1])
    found = jax.vmap(dh.efficiency)(dh.stack(studies))
    assert found == approx([dh.efficiency(study) for study in studies])
    with pytest.raises(ValueError, match=r"roi.size is \(7, 6\) in the first and 5 in number 1"):
        dh.stack([small_fan(), small_fan().replace({"roi.size": 5})])


def test_staging_sees_through_a_users_jit():
    plain, jitted = (
        dh.function_of(small_fan(), [CUTOFF], objective=objective)
        for objective in (lambda s: dh.efficiency(s), jax.jit(dh.efficiency))
    )
    assert jitted.value_and_grad(jitted.start)[0] == approx(dh.efficiency(small_fan()))

    def steps(function):
        run = jax.make_jaxpr(function.staged.split().run)(function.prepared, function.start)
        return [equation.primitive.name for equation in run.eqns]

    assert "exp" not in steps(jitted), "the data's statistics are prepared once"
    assert steps(plain).count("while") == steps(jitted).count("while") == 1


def test_a_short_jit_is_opened_too():
    halves = staging.split(jax.jit(lambda fixed, free: jnp.exp(fixed) * free), 1.0, 2.0)
    assert halves.prepare(1.0) == approx([np.e])


def test_functions_that_differ_only_in_their_gradient_share_no_code():
    def slope(function):
        staged, prepared = staging.stage(lambda f, x: (f(x), ()), function, jnp.ones(()))
        return staged.program(staging.with_gradient)(prepared, jnp.array(3.0))[1]

    assert (slope(lambda x: x * jax.lax.stop_gradient(x)), slope(lambda x: x * x)) == (3, 6)


def test_a_long_program_may_hold_a_key():
    key = jax.random.key(0)
    program = programs.Program(lambda x: x + jax.random.normal(key), duration="long")
    assert program(np.float64(1)) == approx(1 + jax.random.normal(key))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's mappings")
def test_hundreds_of_structures_hold_no_more_than_the_last_few():
    function = programs.compiled(lambda x: jnp.sin(x).sum())

    def mappings_after(sizes):
        for size in sizes:
            assert function(np.zeros(size)) == 0
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    assert mappings_after(range(1, 41)) + 150 > mappings_after(range(41, 141)), "each has three"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFHO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_recent", type(programs._recent)())
    return tmp_path / "cache"


def compilations(caplog, function, *arguments):
    """In what is, to diffho, a new process."""
    programs._recent.clear()
    caplog.clear()
    with jax.log_compiles():
        result = function(*arguments)
    return result, sum("Compiling" in record.message for record in caplog.records)


def test_a_stored_search_is_not_traced_again(cache, caplog, monkeypatch):
    def search():
        return dh.optimize(small_fan(), {CUTOFF: (0.1, 2)}).value

    value, count = compilations(caplog, search)
    assert count == 2 and cache.stat().st_mode & 0o77 == 0
    monkeypatch.setattr(staging, "halves", None)
    assert compilations(caplog, search) == (value, 0)


@pytest.mark.parametrize(
    "job",
    [
        lambda s: dh.optimize(s, {CUTOFF: (0.1, 2)}, objective=dh.snr, max_steps=1).value,
        lambda s: float(dh.sample_images(s, jax.random.key(3), 2)[0].sum()),
    ],
    ids=["an objective", "a key"],
)
def test_programs_that_take_a_figure_or_a_key_are_stored_too(job, cache, caplog):
    value, _ = compilations(caplog, job, small_fan())
    assert compilations(caplog, job, small_fan()) == (value, 0)


def test_no_stale_damaged_or_foreign_program_is_used(cache, caplog, monkeypatch):
    function, x = programs.compiled(inner), np.arange(3.0)
    assert [compilations(caplog, function, x, x) for _ in range(2)] == [(5, 1), (5, 0)]
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert [compilations(caplog, function, x, x) for _ in range(2)] == [(5, 1), (5, 0)]
    with jax.default_matmul_precision("bfloat16"):
        assert compilations(caplog, function, x, x) == (5, 1)
    with monkeypatch.context() as edited:
        edited.setattr(disk_cache, "_installation", lambda: "another version")
        assert compilations(caplog, function, x, x) == (5, 1)
    cache.chmod(0o777)
    assert compilations(caplog, function, x, x) == (5, 1)


def test_a_users_own_code_is_never_stored(cache):
    class Own(dh.Hann):
        pass

    def own(data, geometry, grid):
        return jnp.zeros(grid.shape) + data.sum()

    assert disk_cache.path_for(jax.tree.structure(small_fan())) is not None
    for part in (dh.FBP(Own()), dh.LinearReconstruction(own), dh.mean_over(own, {CUTOFF: [1.5]})):
        assert disk_cache.path_for(programs.signature(part)[1]) is None


def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2500)
    paths = [disk_cache.path_for(number) for number in range(5)]
    for age, path in enumerate(paths):
        disk_cache.write(path, bytes(1000))
        os.utime(path, (age, age))
    assert set(cache.iterdir()) == set(paths[-2:])


@pytest.fixture
def ctrl_c_after(monkeypatch):
    """Presses Ctrl-C before the given slice of a long loop. Each slice is one step."""
    monkeypatch.setitem(dh.study.costs.LONG_WORK, "cpu", 0)
    monkeypatch.setattr(programs, "LOOP_SLICE", 0)
    monkeypatch.setattr(programs, "FIRST_STEPS", 1)
    slices = []

    def press(after):
        def count():
            slices.append(1)
            if len(slices) == after + 1:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(programs, "stop_if_asked", count)
        return slices

    return press


def slow_solve():
    return small_cone().replace({"observer.max_iterations": 77, CUTOFF: 0.3})


def test_ctrl_c_in_a_solve_keeps_its_lower_bound(ctrl_c_after):
    slices = ctrl_c_after(2)
    with pytest.raises(KeyboardInterrupt) as caught:
        dh.evaluate(slow_solve())
    partial = caught.value.partial
    assert len(slices) == 3 and partial.iterations == 2 and not partial.converged
    whole = dh.evaluate(slow_solve())
    assert whole.converged and partial.efficiency == approx(whole.lower_bounds[2])


def test_ctrl_c_in_a_sweep_keeps_the_points_that_are_done(ctrl_c_after, monkeypatch):
    monkeypatch.setattr("diffho.design.sweeps.usable_cores", lambda: 1)
    slices, axes = ctrl_c_after(10**6), {CUTOFF: [0.3, 0.4]}
    whole = dh.sweep(slow_solve(), axes)
    slices.clear()
    ctrl_c_after(int(whole.iterations[0]) + 1)
    with pytest.raises(KeyboardInterrupt) as caught:
        dh.sweep(slow_solve(), axes)
    np.testing.assert_array_equal(caught.value.partial.snr, [whole.snr[0], np.nan])

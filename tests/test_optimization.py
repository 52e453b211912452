import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import threadpoolctl

import diffho as dh
from diffho._core.threads import serial_lapack
from diffho.design.search import Search

from . import dense
from .cases import CUTOFF, approx, small_fan

FREE = {CUTOFF: (0.1, 3.0)}
CURRENT, PHOTONS = "measurement.tube_current", "measurement.photons"


@pytest.fixture(scope="module")
def best():
    return dh.optimize(small_fan(), FREE)


def test_the_result_describes_the_run(best):
    assert best.status == "converged" and not best.at_bounds
    assert best.value == approx(dense.figures(best.study)[0])
    assert best.study.get(CUTOFF) == best.parameters[CUTOFF]
    assert best.history.sizes["step"] == best.evaluations and best.history[CUTOFF][0] == approx(
        0.83
    )
    assert "converged after" in repr(best)


@pytest.mark.parametrize("optimizer", [optax.adam(0.03), optax.lbfgs()])
def test_any_optax_optimiser(best, optimizer):
    found = dh.optimize(small_fan(), FREE, optimizer=optimizer)
    assert found.converged and found.value == approx(best.value, abs=1e-6)


def test_bounds_and_step_limits_are_reported():
    held = dh.optimize(small_fan().replace({CUTOFF: 0.2}), {CUTOFF: (0.2, 0.3)})
    assert held.parameters[CUTOFF] == 0.3 and held.at_bounds == (CUTOFF,)
    assert held.status == "stopped on a bound" and held.converged
    early = dh.optimize(small_fan().replace({CUTOFF: 0.2}), FREE, max_steps=1)
    assert early.status == "ran out of steps" and not early.converged


def test_a_free_form_filter_beats_the_best_hann(best):
    spline = dh.SplineFilter.from_filter(best.study.reconstruction.filter, num_knots=12)
    study = small_fan().replace({"reconstruction.filter": spline})
    found = dh.optimize(study, {"reconstruction.filter.values": (0, np.full(12, 2.0))})
    assert found.converged and best.value + 1e-3 < found.value <= 1


@pytest.mark.slow
def test_windows_follow_the_bounds_and_several_starts_find_the_higher_peak():
    study = small_fan().replace({"roi.pixel_size": 0.2})

    def two_peaks(study):
        size = study.roi.pixel_size
        return (
            jnp.exp(-(((size - 0.25) / 0.1) ** 2))
            + 2 * jnp.exp(-((size - 3) ** 2))
            + 0 * dh.snr(study)
        )

    found = dh.optimize(study, {"roi.pixel_size": (0.1, 4)}, objective=two_peaks, starts=4)
    assert found.parameters["roi.pixel_size"] == approx(3, abs=1e-3)
    assert found.runs[0].parameters["roi.pixel_size"] == approx(0.25, abs=1e-3)


def test_the_default_objective_cannot_gain_by_spoiling_the_data():
    found = dh.optimize(small_fan(), {"measurement.photons": (0, 6e7)})
    assert found.parameters["measurement.photons"] == 6e7
    assert found.value == approx(2 * dense.figures(small_fan())[0])


def test_tube_current_recovers_the_known_optimum_at_fixed_photons():
    # One pixel's variance is Σ aᵥ/nᵥ, which at a fixed Σ nᵥ is least for nᵥ ∝ √aᵥ.
    study = small_fan().replace(
        {
            "roi.size": 1,
            CURRENT: np.ones(13),
            "task.background.radii": (20, 7),
            "task.background.attenuation": 0.1,
        }
    )
    task, geometry = study.task, study.geometry
    under = dense.project(task.background, geometry)
    variance = (
        np.exp(under) * (1 + np.exp(dense.project(task.signal, geometry, task.position))) / 2 + 1
    )
    known = np.sqrt(
        (dense.reconstruction_matrix(study).reshape(variance.shape) ** 2 * variance).sum((1, 2))
    )
    found = dh.optimize(
        study, {CURRENT: (0.05, 5)}, constraints=[dh.FixedPhotons()], tolerance=1e-7
    )
    current = found.parameters[CURRENT]
    np.testing.assert_allclose(current / current.sum(), known / known.sum(), rtol=1e-3)


@pytest.mark.transport
def test_fixed_dose_holds_at_every_step():
    study = small_fan().replace({CURRENT: np.ones(13)})
    free = {CURRENT: (0.1, 3), "geometry.bin_size": (0.5, 1.0)}
    found = dh.optimize(study, free, constraints=[dh.FixedDose()], max_steps=5)
    assert found.value > found.values[0] and found.study.get("measurement.photons") != 3e7
    assert dh.dose(found.study) == approx(dh.dose(study), rel=1e-12)
    watched = dh.optimize(study, free, objective=dh.dose, constraints=[dh.FixedDose()])
    np.testing.assert_allclose(watched.values, dh.dose(study), rtol=1e-12)


def test_least_dose_reaches_the_target():
    beam = dh.Polyenergetic(
        3e7, dh.Spectrum([50.0], [1.0]), detector=dh.EnergyIntegrating(electronic_noise=500.0)
    )
    least = dh.least_dose(small_fan().replace({"measurement": beam}), 0.9)
    assert dh.auc(least) == approx(0.9, abs=1e-8)
    with pytest.raises(ValueError, match="cannot be met"):
        dh.least_dose(small_fan(), 1.0)


@pytest.mark.slow
def test_ensembles_cross_their_axes():
    study = small_fan()
    axes = {"task.position[0]": [-9.0, 4.5], "roi.size": [3, 9]}
    values = np.array(
        [
            [
                dense.figures(study.replace({"task.position[0]": x, "roi.size": n}))[0]
                for n in (3, 9)
            ]
            for x in (-9, 4.5)
        ]
    )
    weights = np.array([[1, 2], [3, 4.0]])
    mean = dh.mean_over(dh.efficiency, axes, weights=weights)
    assert mean(study) == approx(np.average(values, weights=weights))
    worst = dh.function_of(study, [CUTOFF], objective=dh.worst_over(dh.efficiency, axes))
    assert worst({CUTOFF: 0.83}) == approx(values.min())


def test_function_of_transforms_and_never_gives_a_wrong_value():
    study = small_fan().replace({"roi.pixel_size": 0.5, "headroom": 1.2})
    function = dh.function_of(study, ["roi.pixel_size"])
    expected = [dense.figures(study.replace({"roi.pixel_size": size}))[0] for size in (0.4, 3.0)]
    traced = jax.jit(jax.vmap(function))({"roi.pixel_size": jnp.array([0.4, 3.0])})
    np.testing.assert_allclose(traced, [expected[0], np.nan], rtol=1e-6)
    assert function({"roi.pixel_size": 3.0}) == approx(expected[1])
    with pytest.raises(ValueError, match="pixel_size must be finite and positive"):
        function({"roi.pixel_size": -1.0})
    with pytest.raises(ValueError, match="keys"):
        function({CUTOFF: 1.0})


def test_sensitivities():
    table = dh.sensitivity(
        small_fan(), ["measurement.photons", "task.position", "geometry.angles"], objective=dh.snr
    )
    assert table.loc["measurement.photons", "elasticity"] == approx(0.5)
    assert set(table.index) == {
        "measurement.photons",
        "task.position[0]",
        "task.position[1]",
        "geometry.angles",
    }


def test_a_nan_names_its_place_and_keeps_the_best_design():
    def rising(study):
        return study.get(CUTOFF) + 0 * jnp.log(2.5 - study.get(CUTOFF))

    with pytest.raises(
        dh.OptimizationError, match=f"NaN .* at {CUTOFF} = .* objective function"
    ) as caught:
        dh.optimize(small_fan(), FREE, objective=rising)
    assert 2.499 < caught.value.best.value < 2.5 and caught.value.best.status == "failed"
    with pytest.raises(dh.OptimizationError, match="field of view"):
        dh.optimize(
            small_fan(),
            {"task.position[0]": (0, None)},
            objective=lambda s: s.task.position[0] + 0 * dh.data_snr(s),
        )


@pytest.mark.parametrize("optimizer", [None, optax.sgd(5.0)])
def test_a_search_steps_back_from_invalid_designs(optimizer):
    def peak_near_an_edge(study):
        cutoff = study.get(CUTOFF)
        return 1 - (cutoff - 0.9) ** 2 + 0 * jnp.log(0.91 - cutoff)

    options = {"objective": peak_near_an_edge, "optimizer": optimizer}
    found = dh.optimize(small_fan(), FREE, starts=3, **options)
    assert [run.status for run in found.runs] == ["converged"] * 3
    assert found.parameters[CUTOFF] == approx(0.9, abs=1e-3) and np.isfinite(found.values).all()
    with pytest.raises(dh.OptimizationError, match=f"{CUTOFF} = 1") as caught:
        dh.optimize(small_fan(), FREE, starts=[{CUTOFF: 1.0}], **options)
    assert caught.value.best is None


def test_other_parameters_go_on_when_one_presses_against_invalid_designs():
    def starved(study):
        photons = study.get(PHOTONS)
        return -photons / 1e7 - (study.get(CUTOFF) - 2) ** 2 + 0 * jnp.log(photons - 2e7)

    with pytest.raises(dh.OptimizationError) as caught:
        dh.optimize(small_fan(), FREE | {PHOTONS: (0, 1e8)}, objective=starved)
    assert list(caught.value.best.parameters.values()) == approx([2, 2e7], rel=2e-3)


def test_a_run_stopped_by_invalid_designs_does_not_hide_a_better_one():
    def peak_and_ramp(study):
        cutoff = study.get(CUTOFF)
        return jnp.maximum(5 - 20 * (cutoff - 1) ** 2, cutoff) + 0 * jnp.log(2.5 - cutoff)

    found = dh.optimize(small_fan(), FREE, objective=peak_and_ramp, starts=[{CUTOFF: 2}, {}])
    assert [run.status for run in found.runs] == ["failed", "converged"]
    assert found.converged and found.value == approx(5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_the_optimum_does_not_depend_on_the_width_of_the_bounds(dtype):
    study = dh.presets.microcalcification().astype(dtype)
    assert dh.optimize(study, {CUTOFF: (0.1, 2)}).evaluations <= 6
    runs = [dh.optimize(study, {CUTOFF: (0, high)}) for high in (50, 1e5, 1e12, 1e300, None)]
    runs.append(dh.optimize(study, {CUTOFF: (0, 1e5)}, starts=3))
    if dtype == np.float64:
        runs += runs[-1].runs
        runs.append(dh.optimize(study, {CUTOFF: (0, 1e5)}, optimizer=optax.adam(0.02)))
    for run in runs:
        assert run.status == "converged" and run.parameters[CUTOFF] == approx(0.7774, abs=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_coupled_parameters_of_any_unit_start_and_bounds(seed):
    rng = np.random.default_rng(seed)
    names = ["task.signal.angle", "task.background.angle", "task.background.attenuation"]
    units, peak = 10.0 ** rng.integers(-9, 10, 3), rng.uniform(0.5, 2, 3)
    mixing = np.eye(3) + 0.4 * rng.uniform(-1, 1, (3, 3))

    def hill(study):
        values = jnp.stack([study.get(name) for name in names]) / units
        return 1 / (1 + jnp.sum((mixing @ (values - peak)) ** 2))

    units[2] = min(units[2], 1e-2)
    start = dict(zip(names, units * rng.choice([0, 1e-7, 3], 3), strict=True))
    ends = units * rng.choice([5, 1e5, 1e13, np.inf], 3)
    free = {name: (-end, end) for name, end in zip(names, ends, strict=True)}
    found = dh.optimize(small_fan().replace(start), free, objective=hill)
    assert found.status == "converged" and found.value == approx(1, abs=1e-4)


def test_an_objective_that_rises_for_ever_has_not_converged():
    rising = {"objective": lambda study: study.get(PHOTONS), "max_steps": 3}
    assert dh.optimize(small_fan(), {PHOTONS: (0, None)}, **rising).status == "ran out of steps"


def test_an_interrupted_run_keeps_the_best_design(monkeypatch, best):
    visit = Search.visit

    def interrupted(search, position):
        if search.evaluations == 3:
            raise KeyboardInterrupt
        return visit(search, position)

    monkeypatch.setattr(Search, "visit", interrupted)
    found = dh.optimize(small_fan(), FREE)
    assert found.status == "interrupted" and found.value == best.values[:3].max()


@pytest.mark.parametrize(
    "free, options, message",
    [
        ({"roi.size": (4, 20)}, {}, "sweep"),
        ({"geometry.num_views": (4, 20)}, {}, "whole number.*sweep"),
        ({CUTOFF: (1, 2)}, {}, "starts at 0.83, outside its bounds"),
        ({CUTOFF: (2, 0.1)}, {}, "low ≤ high"),
        ({CUTOFF: 1}, {}, r"needs bounds \(low, high\)"),
        ({CURRENT: (0, 1)}, {}, "is not set"),
        ({}, {}, "at least one path"),
        ({"measurement.photons": (1, 1e9)}, {"constraints": [dh.FixedDose()]}, "cannot be free"),
        (FREE, {"objective": lambda study: study.task.position}, "one real number"),
        (FREE, {"objective": dh.mean_over(dh.snr, {"reconstruction": [dh.FBP()]})}, "no effect"),
        (FREE, {"optimizer": optax.adam}, "optax.adam"),
    ],
)
def test_bad_problems(free, options, message):
    with pytest.raises(ValueError, match=message):
        dh.optimize(small_fan(), free, **options)


@pytest.mark.slow
def test_a_dose_that_cannot_be_met():
    empty = small_fan().replace({"task.background.attenuation": 0})
    with pytest.raises(ValueError, match="cannot be met"):
        dh.optimize(empty, FREE, constraints=[dh.FixedDose(1.0)])


def test_an_objective_sees_the_variables_that_it_reads_change():
    def nearness(study):
        return -jnp.sum((study.get(CUTOFF) - targets) ** 2)

    for targets in (np.full(500, 0.5), np.r_[np.full(250, 0.5), 250.5, np.full(249, 0.5)], 1.5):
        found = dh.optimize(small_fan(), FREE, objective=nearness)
        assert found.parameters[CUTOFF] == approx(np.mean(targets), abs=1e-3)


def test_an_auc_near_one_is_still_maximised(best):
    study = small_fan().replace({"measurement.photons": 1e6})
    found = dh.optimize(study, FREE, objective=dh.auc)
    assert 0 < 1 - found.value < 1e-5
    assert found.parameters[CUTOFF] == approx(best.parameters[CUTOFF], abs=1e-2)


def test_lapack_gets_its_threads_back_after_overlapping_calls():
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    first, second = serial_lapack(), serial_lapack()
    with threadpoolctl.threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__(), first.__exit__()
        assert threads() == {1}
        second.__exit__()
        assert threads() == {2}

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import diffho as dh

from . import dense
from .cases import CUTOFF, approx, small_cone, small_fan

FAN = {
    "plain": {},
    "narrow filter": {CUTOFF: 0.21},
    "at the object's edge": {"task.position": (15.5, 4.0), CUTOFF: 0.4},
    "off the detector's edge": {"task.position": (21.5, 3.0), "geometry.offset": 0.9},
    "more pixels than data": {"geometry.num_views": 2, "roi.size": 15, "roi.pixel_size": 0.2},
    "arc, offsets per view": {
        "geometry.detector": "arc",
        "geometry.offset": np.linspace(-2, 3, 13),
    },
    "fixed grid, discrimination": {
        "roi": dh.Grid((9, 11), pixel_size=3.1, center=(0.4, 0.3)),
        "task.alternative": dh.Ellipse((0.8, 0.5), attenuation=0.07),
        "measurement.blank_scan_noise": False,
    },
}
CONE = {
    "plain": {},
    "more voxels than data": {"roi.size": 7, "roi.pixel_size": 0.3, CUTOFF: 0.4},
    "off the top row": {"task.position": (1.0, 2.0, 11.0)},
    "arc, quantum noise": {"geometry.detector": "arc", "measurement": dh.QuantumNoise(1e9)},
}
# Too many for a dense preconditioner.
MANY_VOXELS = {"roi.size": (9, 9, 30), "geometry.num_views": 90}


@pytest.mark.parametrize(
    "make, changes",
    [pytest.param(small_fan, changes, id=f"fan, {name}") for name, changes in FAN.items()]
    + [pytest.param(small_cone, changes, id=f"cone, {name}") for name, changes in CONE.items()]
    + [pytest.param(small_cone, MANY_VOXELS, id="cone, many voxels", marks=pytest.mark.slow)],
)
def test_agrees_with_the_dense_reference(make, changes):
    study = make().replace(changes)
    result = dh.evaluate(study)
    assert result.converged and 0 <= result.efficiency <= 1
    assert (result.efficiency, result.snr) == approx(dense.figures(study), rel=1e-6)
    assert result.auc == approx(stats.norm.cdf(result.snr / np.sqrt(2)))


def test_covariance_template_and_mean_images():
    study = small_fan()
    difference, covariance, data_snr_squared = dense.statistics(study)
    operator = dh.ROICovariance(study)
    np.testing.assert_allclose(operator.matrix(), covariance, atol=1e-12 * covariance.max())
    template = dh.evaluate(study.replace({"observer.tolerance": 1e-12})).template
    np.testing.assert_allclose(operator(template).ravel(), difference, atol=1e-6 * difference.max())
    np.testing.assert_allclose(dh.difference_image(study).ravel(), difference, atol=1e-11)
    background = dense.project(study.task.background, study.geometry).ravel()
    absent = dense.reconstruction_matrix(study) @ background
    np.testing.assert_allclose(dh.mean_image(study, present=False).ravel(), absent, atol=1e-11)
    np.testing.assert_allclose(dh.mean_image(study).ravel(), absent + difference, atol=1e-11)
    assert dh.data_snr(study) ** 2 == approx(data_snr_squared)
    with pytest.raises(ValueError, match="shape"):
        operator(np.zeros((7, 6)))


def test_the_covariance_is_a_module_that_transforms():
    study, image = small_fan(), jnp.ones((6, 7))

    def variance(photons):
        return jnp.vdot(
            image, dh.ROICovariance(study.replace({"measurement.photons": photons}))(image)
        )

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(variance)))(jnp.array([1e7, 2e7]))
    assert values[0] == approx(2 * values[1])
    np.testing.assert_allclose(slopes, -values / np.array([1e7, 2e7]))


def test_one_row_equals_the_fan_beam():
    fan = small_fan()
    scanner = {
        name: getattr(fan.geometry, name)
        for name in ("num_views", "num_bins", "bin_size", "offset", "subsamples")
    }
    geometry = dh.ConeBeam(210.0, 377.0, **scanner, num_rows=1, row_size=0.01)
    cone = dh.Study(
        geometry,
        fan.measurement,
        fan.task,
        dh.FDK(dh.Hann(0.83)),
        dh.ROI((7, 6, 1), pixel_size=(0.71, 0.62, 1), offset=(0.21, -0.13, 0.5)),
    )
    one_row, expected = dh.evaluate(cone), dh.evaluate(fan)
    assert (one_row.efficiency, one_row.snr) == approx((expected.efficiency, expected.snr))


def test_an_unconverged_solve_is_only_a_lower_bound():
    study = small_cone().replace({"observer.max_iterations": 2, CUTOFF: 0.3})
    result = dh.evaluate(study)
    assert not result.converged and result.iterations == 2
    assert 0 < result.lower_bounds[1] < result.lower_bounds[2] < dense.figures(study)[0]
    assert result.efficiency == approx(result.lower_bounds[2])
    assert "efficiency≥" in repr(result) and "2 iterations" in repr(result)
    assert np.isnan(dh.efficiency(study))


@pytest.mark.parametrize("is_factored", [True, False])
def test_a_whole_image_converges_with_progress(is_factored, capsys, monkeypatch):
    if not is_factored:
        monkeypatch.setattr("diffho.geometry.sizes.FACTORED", 0)
    monkeypatch.setattr("diffho._core.progress.DELAY", 0)
    study = small_fan().replace({"roi": dh.Grid((108, 110), pixel_size=0.3), CUTOFF: 1.5})
    result = dh.evaluate(study, progress=True)
    # With far more pixels than data, solve in the data's space.
    matrix = dense.reconstruction_matrix(study)
    under, signal = (
        dense.project(*pair).ravel()
        for pair in (
            (study.task.background, study.geometry),
            (study.task.signal, study.geometry, study.task.position),
        )
    )
    deviation = np.sqrt(np.exp(under) * (1 + np.exp(signal)) / 2 + 1)
    gram = (matrix * deviation).T @ (matrix * deviation)
    whitened = signal / deviation
    floored = gram + 1e-10 * np.trace(gram) / len(matrix) * np.eye(len(gram))
    exact = whitened @ np.linalg.solve(floored, gram @ whitened) / (whitened @ whitened)
    assert result.converged and exact * (1 - 2e-3) < result.efficiency <= exact
    assert (result.iterations <= 5) == is_factored
    assert np.all(np.diff(result.lower_bounds[: result.iterations + 1]) >= 0)
    assert "SNR ≥" in capsys.readouterr().err


def test_traced_values_past_the_headroom_or_the_checks_are_nan():
    study = small_fan().replace({"roi.pixel_size": 0.5, "headroom": 1.5})
    sizes = jnp.array([0.7, 3.0, -0.5])

    def values(study):
        return jax.vmap(lambda size: dh.efficiency(study.replace({"roi.pixel_size": size})))(sizes)

    expected = [dense.figures(study.replace({"roi.pixel_size": size}))[0] for size in sizes[:2]]
    np.testing.assert_allclose(values(study), [expected[0], np.nan, np.nan], rtol=1e-6)
    np.testing.assert_allclose(
        values(study.replace({"headroom": 7})), [*expected, np.nan], rtol=1e-6
    )


def test_a_study_changed_behind_its_checks_is_resized_or_refused():
    study = small_fan()
    wider = eqx.tree_at(lambda s: s.roi.pixel_size, study, jnp.array([3.0, 3.0]))
    assert dh.evaluate(wider).efficiency == approx(dense.figures(wider)[0])
    with pytest.raises(ValueError, match="pixel_size must be finite and positive"):
        dh.evaluate(eqx.tree_at(lambda s: s.roi.pixel_size, study, jnp.array([-1.0, 1.0])))


def test_new_values_do_not_retrace():
    traces = []

    @jax.jit
    def traced(study):
        traces.append(1)
        return study.roi.pixel_size

    for changes in ({}, {CUTOFF: 1}, {"roi.pixel_size": (0.9, 1)}, {"task.position[0]": -9}):
        traced(small_fan().replace(changes))
    assert len(traces) == 1


def test_problems_too_large_or_without_a_signal_are_refused():
    huge = small_cone().replace({"roi": dh.Grid((9000,) * 3, pixel_size=0.001)})
    with pytest.raises(MemoryError, match=r"would need about [\d,.]+ GB"):
        dh.evaluate(huge)
    signal = small_fan().task.signal
    nothing = signal + signal.replace({"attenuation": -0.1})
    with pytest.raises(ValueError, match="identical data"):
        dh.data_snr(small_fan().replace({"task.signal": nothing}))


def test_a_study_built_under_a_trace_reads_the_whole_detector():
    study = small_fan()

    def efficiency(size):
        parts = (study.geometry, study.measurement, study.task, study.reconstruction)
        return dh.efficiency(dh.Study(*parts, dh.ROI(5, pixel_size=size)))

    expected = dense.figures(study.replace({"roi": dh.ROI(5, pixel_size=4.0)}))[0]
    assert jax.jit(efficiency)(4.0) == approx(expected)

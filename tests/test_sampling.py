import jax
import numpy as np
import pytest

import diffho as dh

from . import dense
from .cases import CUTOFF, approx, small_cone, small_fan

KEY = jax.random.key(0)


def blurred_fan():
    beam = dh.Spectrum([40.0, 60.0], [1.0, 2.0])
    detector = dh.EnergyIntegrating(electronic_noise=300.0)
    return small_fan().replace(
        {"measurement": dh.Polyenergetic(3e7, beam, blur=1.4, detector=detector)}
    )


def assert_has_covariance(images, covariance):
    """Whitened by `covariance`, the samples must have the spectrum of white noise."""
    flat = np.asarray(images).reshape(len(images), -1)
    white = np.linalg.solve(np.linalg.cholesky(covariance), flat.T)
    edges = (1 + 1.15 * np.array([-1, 1]) * np.sqrt(len(covariance) / len(images))) ** 2
    eigenvalues = np.linalg.eigvalsh(np.cov(white))
    assert edges[0] < eigenvalues[0] and eigenvalues[-1] < edges[1]
    assert eigenvalues.mean() == approx(1, abs=0.01)


@pytest.mark.parametrize(
    "make, through_data",
    [(small_fan, False), (small_fan, True), (small_cone, True), (blurred_fan, True)],
)
@pytest.mark.slow
def test_the_covariance_agrees_with_monte_carlo(make, through_data):
    study = make()
    present, absent = dh.sample_images(study, KEY, 6000, through_data=through_data)
    assert_has_covariance(absent, dh.ROICovariance(study).matrix())
    estimate = dh.estimation.unknown_means(present, absent, confidence=0.999)
    assert estimate.snr_interval[0] < dh.evaluate(study).snr < estimate.snr_interval[1]


def test_correlated_data_noise_agrees_with_a_dense_solve():
    study = blurred_fan()
    patch = dh.geometry.Patch.whole(study.geometry.views())

    @jax.jit
    def dense_data():
        difference, noise = study.measurement.contrast(
            study.task.classes(), study.geometry, patch, study.layout
        )
        return difference.ravel(), jax.jacfwd(lambda x: noise(x.reshape(13, 1, 91)).ravel())(
            difference.ravel()
        )

    difference, covariance = map(np.asarray, dense_data())
    matrix, result = dense.reconstruction_matrix(study), dh.evaluate(study)
    assert result.data_snr**2 == approx(difference @ np.linalg.solve(covariance, difference))
    image = matrix @ difference
    assert result.snr**2 == approx(image @ np.linalg.solve(matrix @ covariance @ matrix.T, image))


def test_images_through_the_data_are_reconstructions_of_the_same_scans():
    study = small_cone()
    data = dh.sample_data(study, KEY, 2)
    images = dh.sample_images(study, KEY, 3, through_data=True)
    for scans, stack in zip(data, images, strict=True):
        expected = study.reconstruction(scans[1], study.geometry, study.grid)
        np.testing.assert_allclose(stack[1], expected, atol=1e-12)


def test_one_key_is_the_same_noise_at_another_cutoff():
    first, second = (
        dh.sample_images(small_fan().replace({CUTOFF: c}), KEY, 6000)[1] for c in (0.8, 0.9)
    )
    assert np.corrcoef(first[:, 3, 3], second[:, 3, 3])[0, 1] > 0.95


def test_the_roi_rule_ends_at_the_least_signal_energy():
    study = dh.presets.microcalcification()
    energy = dh.radial_signal_energy(study)
    size = dh.with_roi_rule(study).roi.size
    assert size * 0.324 / 2 == approx(float(energy.idxmin()))
    assert dh.with_roi_rule(study.replace({CUTOFF: 0.25})).roi.size > size


def test_bad_requests():
    with pytest.raises(ValueError, match="JAX key"):
        dh.sample_images(small_fan(), 0, 10)
    with pytest.raises(MemoryError, match="GB"):
        dh.sample_data(dh.presets.breast_cone_beam(), KEY, 1000)

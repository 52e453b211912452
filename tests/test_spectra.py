"""A study's noise power spectrum and task transfer function."""

import jax
import numpy as np
import pytest
from scipy import optimize

import diffho as dh

from .cases import CUTOFF, approx, small_fan


def test_the_noise_power_spectrum_is_that_of_sample_images():
    study = small_fan()
    exact = dh.noise_power_spectrum(study)
    sampled = dh.estimation.noise_power_spectrum(
        dh.sample_images(study, jax.random.key(0), 6000)[1], pixel_size=(0.71, 0.62)
    )
    np.testing.assert_allclose(sampled.values, exact, rtol=0.08)
    np.testing.assert_allclose(sampled.frequencies[0], exact.fx)


@pytest.mark.slow
def test_a_large_roi_has_the_expected_periodogram_too():
    study = small_fan().replace({"roi.size": (67, 62), "roi.pixel_size": (0.31, 0.36)})
    power, covariance = dh.noise_power_spectrum(study), dh.ROICovariance(study)
    x, y = np.arange(67) * 0.31, np.arange(62)[:, None] * 0.36
    rng = np.random.default_rng(0)
    places = [power.argmax(...)] + [
        {"fx": rng.integers(21, 46), "fy": rng.integers(19, 44)} for _ in range(30)
    ]
    found, exact = [], []
    for value in map(power.isel, places):
        phase = 2 * np.pi * (float(value.fx) * x + float(value.fy) * y)
        variance = sum(np.vdot(wave, covariance(wave)) for wave in (np.cos(phase), np.sin(phase)))
        found.append(float(value))
        exact.append(variance * 0.31 * 0.36 / power.size)
    errors = abs(np.divide(found, exact) - 1)
    assert errors[0] < 0.02 and np.median(errors) < 0.02 and power.min() >= 0
    np.testing.assert_allclose(found, exact, atol=0.03 * exact[0])


def many_views():
    return dh.Study(
        dh.FanBeam(500, 1000, 240, num_bins=256, bin_size=0.4, subsamples=4),
        dh.QuantumNoise(1e9),
        dh.Task(
            dh.Ellipse((20, 20), attenuation=0.02),
            dh.Gaussian(0.7, attenuation=0.1),
            position=(6, 5),
        ),
        dh.FBP(dh.Hann(0.8)),
        dh.ROI(32, pixel_size=0.2),
    )


def closed_form(frequency, cutoff):
    """The window, a bin's aperture, and linear interpolation, for bins of 0.2 mm."""
    window = np.cos(np.pi / 2 * np.minimum(frequency / 2.5 / cutoff, 1)) ** 2
    return window * np.sinc(0.2 * frequency) ** 3


@pytest.mark.parametrize(
    "task",
    [{}, {"task.signal.fwhm": 2.0}, {"task.alternative": dh.Gaussian(1.0, attenuation=0.049)}],
)
def test_task_transfer_is_the_window_times_the_interpolation(task):
    transfer = dh.task_transfer_function(many_views().replace(task))
    assert transfer.dims == ("fy", "fx")
    expected = closed_form(np.hypot(transfer.fx, transfer.fy), 0.8).transpose(*transfer.dims)
    # The closed form leaves out the bins' aliasing, which adds up in a few directions.
    errors = abs(transfer - expected).to_numpy()
    assert errors.mean() < 0.01 and errors.max() < 0.1
    along_x = {"fy": 0, "fx": slice(0, 1.45)}
    np.testing.assert_allclose(transfer.sel(along_x), expected.sel(along_x), atol=0.01)


def test_coarse_pixels_do_not_lose_a_wide_signal_between_them():
    study = many_views().replace({"task.signal.fwhm": 3.0, "roi.pixel_size": 0.8, "roi.size": 16})
    along_x = dh.task_transfer_function(study).sel(fy=0, fx=slice(0, 0.25))
    np.testing.assert_allclose(along_x, closed_form(along_x.fx, 0.8), atol=0.02)


@pytest.mark.parametrize("cutoff, pixel_size", [(0.8, 0.2), (0.6, 0.6), (0.3, 0.05)])
def test_the_radial_curve_reaches_nyquist_and_knows_where_it_falls(cutoff, pixel_size):
    study = many_views().replace({CUTOFF: cutoff, "roi.pixel_size": pixel_size})
    curve = dh.task_transfer_function(study, radial=True)
    assert curve.frequency[-1] == approx(0.5 / pixel_size)
    np.testing.assert_allclose(curve, closed_form(curve.frequency, cutoff), atol=0.01)
    for found, fraction in ((curve.f50, 0.5), (curve.f10, 0.1)):
        expected = optimize.brentq(lambda f, at: closed_form(f, cutoff) - at, 0, 5, (fraction,))
        assert found == approx(expected, rel=0.01)


def test_a_cone_beam_has_the_radial_curve_of_its_fan():
    cone = dh.ConeBeam(500, 1000, 40, num_bins=256, bin_size=0.4, num_rows=24, row_size=0.5)
    changes = {"geometry": cone, "reconstruction": dh.FDK(dh.Hann(0.8)), "roi.offset": 0}
    study = many_views().replace(changes | {"roi.size": 4, "task.position": (6, 5, 1)})
    curve = dh.task_transfer_function(study, radial=True)
    np.testing.assert_allclose(curve, closed_form(curve.frequency, 0.8), atol=0.02)

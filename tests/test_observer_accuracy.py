"""Every observer's figure is accurate, or is not called converged."""

import dataclasses
import decimal
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho import estimation
from diffho.observers import ImageStatistics
from diffho.observers.base import FLOAT32_NOISE, ROUNDING_ALLOWED
from diffho.study.statistics import reconstructed

from .cases import CUTOFF, approx, assert_gradients, small_fan

observe = jax.jit(lambda observer, statistics: observer.observe(statistics))


@jax.jit
def statistics_of(study):
    found = reconstructed(study)
    return found.statistics(), found.data_snr_squared


PITCH = 0.324
SQUARES = np.add.outer(*[(np.arange(14) - 6.5) ** 2] * 2).ravel()


@functools.cache
def preset():
    """The microcalcification's difference image, covariance and data SNR²."""
    study = dh.presets.microcalcification()
    statistics, data_snr_squared = statistics_of(study)
    matrix = dh.ROICovariance(study).matrix()
    return np.asarray(statistics.difference), np.asarray(matrix), float(data_snr_squared)


def seen(channels, dtype=np.float64, **noise):
    """The efficiency and whether it converged, with offsets rounded as a study's are."""
    difference, matrix, data_snr_squared = preset()
    offsets = [(at + (np.arange(14) - 6.5) * PITCH).astype(dtype) - at for at in (20, -63)]
    statistics = ImageStatistics.from_matrix(
        difference.astype(dtype), matrix.astype(dtype), offsets
    )
    result = observe(dh.Channelized(channels, **noise).astype(dtype), statistics)
    return float(result.snr_squared) / data_snr_squared, bool(result.converged)


def true_span(profiles):
    """The efficiency of round channels, functions of r², by Gram-Schmidt in 300 digits."""
    rings, ring = np.unique(SQUARES, return_inverse=True)
    basis = []
    with decimal.localcontext(prec=300):
        for profile in profiles[: len(rings)]:
            row = np.array([profile(decimal.Decimal(s * PITCH**2)) for s in rings])
            row -= sum(other * (other @ row) for other in basis)
            basis.append(row / (row @ row).sqrt())
    rows, (difference, matrix, data_snr_squared) = np.array(basis, float)[:, ring], preset()
    responses = rows @ difference.ravel()
    return responses @ np.linalg.solve(rows @ matrix @ rows.T, responses) / data_snr_squared


def laguerre_gauss_span(count, fwhm):
    rate = decimal.Decimal(4 * np.log(2) / fwhm**2)
    return true_span([lambda s, j=j: s**j * (-rate * s).exp() for j in range(count)])


@pytest.mark.parametrize("fwhm", [0.15, 0.56, 5.0, 1e4])
@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_laguerre_gauss_channels_of_any_width_keep_their_span(fwhm, dtype, tolerance):
    efficiency, converged = seen(dh.LaguerreGauss(10, fwhm), dtype)
    assert converged and efficiency == approx(laguerre_gauss_span(10, fwhm), rel=tolerance)
    assert fwhm != 5 or efficiency == approx(0.493, abs=5e-4)


def test_redundant_channels_gain_nothing_from_the_rounding_of_the_offsets():
    efficiency, converged = seen(dh.LaguerreGauss(50, 5.0), np.float32)
    assert converged and efficiency == approx(laguerre_gauss_span(50, 5.0), rel=1e-4)


def test_differences_of_gaussians_keep_their_span_or_say_so():
    def band(width, s):
        rate, ratio = 2 * decimal.Decimal(np.pi * width) ** 2, decimal.Decimal("1.67") ** 2
        return ratio * (-ratio * rate * s).exp() - (-rate * s).exp()

    for pitch in PITCH * np.geomspace(1, 1e4, 17):
        channels = dh.DifferenceOfGaussians.dense(pitch)
        efficiency, converged = seen(channels)
        expected = true_span([functools.partial(band, float(width)) for width in channels.widths])
        assert converged or pitch > 2 * PITCH
        assert efficiency <= expected * (1 + 1e-3), "an unconverged figure is a lower bound"
        assert not converged or efficiency == approx(expected, rel=1e-3)


@pytest.mark.parametrize("size, rings", [(6, 6), (8, 9)])
def test_the_dense_bands_are_redundant_on_a_small_roi(size, rings):
    present, absent = np.random.default_rng(0).normal(size=(2, 20, size, size))
    channels = dh.DifferenceOfGaussians.dense(PITCH)
    found = estimation.unknown_means(present, absent, channels=channels, pixel_size=PITCH)
    assert found.num_features == rings


def test_custom_channels_may_be_redundant_but_not_lost_in_their_rounding():
    powers = (SQUARES / SQUARES.max()) ** np.arange(10)[:, None]
    wide = dh.CustomChannels(powers.reshape(10, 14, 14))
    assert seen(wide) == (approx(laguerre_gauss_span(10, 1e9)), True)
    assert not seen(wide, np.float32)[1]
    mixtures = 1e-25 * np.random.default_rng(0).normal(size=(10, 3)) @ powers[:3]
    redundant = dh.CustomChannels(mixtures.reshape(10, 14, 14))
    for dtype in (np.float64, np.float32):
        assert seen(redundant, dtype) == (approx(laguerre_gauss_span(3, 1e9), rel=1e-4), True)


def test_channel_noise_is_on_the_stated_channels():
    channels, (difference, matrix, data_snr_squared) = dh.LaguerreGauss(10, 5.0), preset()
    rows = np.reshape(channels.images([(np.arange(14) - 6.5) * PITCH] * 2), (10, -1))
    gram, responses = rows @ matrix @ rows.T, rows @ difference.ravel()
    for noise in (1e-6, 0.3):
        exact = responses @ np.linalg.solve(gram + noise * np.diag(np.diag(gram)), responses)
        assert seen(channels, channel_noise=noise) == (approx(exact / data_snr_squared), True)
    assert seen(channels, channel_noise=0.0) == (approx(laguerre_gauss_span(10, 5.0)), True)


def test_wide_channels_have_the_right_gradients_where_pixels_are_equally_distant():
    roi, observer = dh.ROI(8, pixel_size=0.6), dh.Channelized(dh.LaguerreGauss(6, 9.0))
    study = small_fan().replace({"roi": roi, "observer": observer})
    assert_gradients(study, ["observer.channels.fwhm", "roi.offset", "roi.pixel_size"])


def test_estimates_use_the_same_span():
    difference, matrix, data_snr_squared = preset()
    noise = np.random.default_rng(0).normal(size=(300, 196))
    white = np.sqrt(299) * np.linalg.qr(noise - noise.mean(axis=0))[0]
    images = (white @ np.linalg.cholesky(matrix).T).reshape(-1, 14, 14)
    estimate = functools.partial(
        estimation.known_difference, None, images, difference, pixel_size=PITCH
    )
    found = estimate(channels=dh.LaguerreGauss(10, 5.0))
    exact = laguerre_gauss_span(10, 5.0) * data_snr_squared
    assert found.num_features == 10 and found.snr_squared == approx(exact * 288 / 299)
    with pytest.raises(ValueError, match="rounding hides part of their span"):
        estimate(channels=dh.DifferenceOfGaussians.dense(30 * PITCH))


OBSERVERS = {
    "hotelling": dh.Hotelling(),
    "laguerre-gauss": dh.Channelized(dh.LaguerreGauss(12, 4.0)),
    "gabor": dh.Channelized(dh.Gabor.standard(PITCH)),
    "fourier": dh.Fourier(),
    "matched": dh.NonPrewhitening(),
    "eye": dh.NonPrewhitening(dh.EyeFilter()),
}


@functools.cache
def random_statistics():
    """Pairs in float64 and float32, from the narrowest filter to the widest."""
    rng, study = np.random.default_rng(0), dh.presets.microcalcification()
    studies = [
        study.replace(
            {
                CUTOFF: cutoff,
                "task.position": rng.uniform(-35, 35, 2),
                "task.signal.fwhm": rng.uniform(0.07, 0.1),
                "roi.offset": rng.choice([0, 0.5, rng.uniform()], 2),
            }
        )
        for cutoff in (0.02, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.6, 1.0, 2.0)
    ]
    return [[statistics_of(s.astype(t))[0] for t in (np.float64, np.float32)] for s in studies]


@jax.jit
def compute_rounding_sensitivity(statistics, template):
    """The relative rise in a template's variance from white noise of float32's level."""
    white_variance = FLOAT32_NOISE * statistics.covariance.mean_variance()
    variance = jnp.vdot(template, statistics.covariance(template))
    return white_variance * jnp.vdot(template, template) / variance


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.slow
def test_float32_converges_exactly_where_its_rounding_is_negligible(name):
    for double, single in random_statistics():
        expected = observe(OBSERVERS[name], double)
        actual = observe(OBSERVERS[name].astype(np.float32), single)
        is_resolvable = compute_rounding_sensitivity(double, expected.template) <= ROUNDING_ALLOWED
        assert expected.converged and actual.converged == is_resolvable
        if is_resolvable:
            assert actual.snr_squared == approx(expected.snr_squared, rel=ROUNDING_ALLOWED)
        else:
            assert 0 < actual.snr_squared <= expected.snr_squared


@pytest.mark.parametrize("name", OBSERVERS)
def test_float32_is_blind_to_the_scale_of_the_signal(name):
    observer, statistics = OBSERVERS[name].astype(np.float32), random_statistics()[-2][1]
    usual = float(observe(observer, statistics).snr_squared)
    for scale in (1e-7, 1e-13, 1e10):
        difference = np.float32(scale) * statistics.difference
        found = observe(observer, dataclasses.replace(statistics, difference=difference))
        assert found.converged and float(found.snr_squared) / scale**2 == approx(usual, rel=1e-4)

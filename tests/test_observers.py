import jax
import numpy as np
import pytest
from scipy import linalg

import diffho as dh
from diffho.observers import ImageStatistics

from . import dense
from .cases import CUTOFF, approx, assert_gradients, leaf_paths, small_fan

OBSERVERS = {
    "laguerre-gauss": dh.Channelized(
        dh.LaguerreGauss(4, 1.5), channel_noise=0.1, internal_noise=0.2
    ),
    "gabor": dh.Channelized(dh.Gabor.standard(0.5)),
    "dense": dh.Channelized(dh.DifferenceOfGaussians.dense(0.3)),
    "eye": dh.NonPrewhitening(dh.EyeFilter(), internal_noise=0.5),
    "fourier": dh.Fourier(),
}


def statistics_of(study):
    difference, covariance, _ = dense.statistics(study)
    offsets = [
        np.asarray(axis - at)
        for axis, at in zip(study.grid.axes(), study.task.position, strict=True)
    ]
    return ImageStatistics.from_matrix(difference.reshape(study.grid.shape), covariance, offsets)


@jax.jit
def observe(observer, statistics):
    return observer.observe(statistics)


@pytest.mark.parametrize("name", OBSERVERS)
def test_each_is_differentiable_and_below_hotelling(name):
    study = small_fan().replace({"observer": OBSERVERS[name]})
    names = [CUTOFF] + [path for path in leaf_paths(study) if path.startswith("observer")]
    assert_gradients(study, names)
    function = dh.function_of(study, names, objective=dh.snr)
    value = function.value_and_grad(function.start)[0]
    assert 0 < value < dense.figures(study)[1]
    assert value**2 == approx(observe(study.observer, statistics_of(study)).snr_squared)


def test_channelized_is_the_hotelling_observer_of_the_responses():
    statistics = statistics_of(small_fan())
    channels = np.random.default_rng(0).normal(size=(5, 6, 7))
    rows, covariance = channels.reshape(5, -1), np.asarray(statistics.covariance.matrix)
    gram, responses = rows @ covariance @ rows.T, rows @ statistics.difference.ravel()
    expected = responses @ np.linalg.solve(gram + 0.3 * np.diag(np.diag(gram)), responses) / 1.5
    observer = dh.Channelized(dh.CustomChannels(channels), channel_noise=0.3, internal_noise=0.5)
    assert observe(observer, statistics).snr_squared == approx(expected)


def test_fifty_rank_deficient_channels_have_the_right_gradient():
    study = dh.presets.microcalcification().replace(
        {CUTOFF: 0.7513, "observer": dh.Channelized(dh.LaguerreGauss(50, 0.56))}
    )
    assert_gradients(study, [CUTOFF, "observer.channels.fwhm"])


def test_fourier_is_exact_for_circulant_noise():
    rng = np.random.default_rng(0)
    factors = [linalg.circulant(rng.normal(size=n)) for n in (6, 7)]
    covariance = np.kron(*(factor @ factor.T for factor in factors))
    difference = rng.normal(size=(6, 7))
    statistics = ImageStatistics.from_matrix(
        difference, covariance, (np.arange(7.0) - 2, np.arange(6.0) - 3)
    )
    exact = difference.ravel() @ np.linalg.solve(covariance, difference.ravel())
    seen = observe(dh.Fourier(), statistics)
    assert (seen.snr_squared, seen.nominal_snr_squared) == approx((exact, exact), rel=1e-6)


def test_fourier_stays_sound_where_its_circulant_is_indefinite():
    study = dh.presets.rayleigh().replace({"observer": dh.Fourier()})
    swept = dh.sweep(study, {CUTOFF: [0.25, 0.75]})
    assert np.all(swept.efficiency > 0) and np.all(swept.efficiency < [0.013446, 0.950645])
    assert np.all(swept.nominal_efficiency > 0) and np.all(swept.nominal_efficiency < 1.2)


def test_fourier_has_no_pole_where_an_eigenvalue_passes_through_zero():
    study = dh.presets.microcalcification().replace({"observer": dh.Fourier()})
    swept = dh.sweep(study, {CUTOFF: np.linspace(1.5, 2.2, 15)})
    assert swept.efficiency.min() > 0.15 and swept.nominal_efficiency.max() < 0.5

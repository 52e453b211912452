import json

import jax
import numpy as np
import pytest
from scipy import special, stats

from diffho import estimation as est
from diffho.observers import (
    Channelized,
    CustomChannels,
    EyeFilter,
    Hotelling,
    ImageStatistics,
    LaguerreGauss,
    NonPrewhitening,
)


def classes(m, n, shape=(3, 4), snr=1.5, seed=0):
    """Images in correlated noise on a bright background, and their mean difference."""
    rng, p = np.random.default_rng(seed), np.prod(shape)
    mixing = np.eye(p) + 0.5 * np.eye(p, k=1)
    difference = (np.full(p, snr / np.sqrt(p)) @ mixing).reshape(shape)
    noise = 100 + (rng.normal(size=(m + n, p)) @ mixing).reshape(-1, *shape)
    return noise[:m] + difference, noise[m:], difference


def white(n, p, seed):
    """Images whose sample mean is zero and whose sample covariance is the identity."""
    noise = np.random.default_rng(seed).normal(size=(n, p))
    return np.sqrt(n - 1) * np.linalg.qr(noise - noise.mean(axis=0))[0].reshape(n, 1, p)


def test_published_interval_for_unknown_means(agrees):
    distance = np.sqrt(2) * special.ndtri(0.890) * np.sqrt(298 / 257)
    result = est.unknown_means(white(150, 40, 0) + distance / np.sqrt(40), white(150, 40, 1))
    for end, found, expected in zip(
        ("low", "high"), result.auc_interval, (0.819, 0.907), strict=True
    ):
        agrees("IQmodelo", f"AUC interval, unknown means, {end}", found, expected, abs=0.002)
    assert result.snr_squared == pytest.approx(distance**2 * 257 / 298 - 40 / 75)


def test_published_interval_for_a_known_difference(agrees):
    unbiasing = np.sqrt(2 * np.pi / 299) / special.beta(148, 0.5)
    difference = np.full((1, 3), np.sqrt(2 / 3) * special.ndtri(0.794) / unbiasing)
    noise = white(300, 3, 0)
    result = est.known_difference(noise[:150] + difference, noise[150:], difference)
    assert result.auc == pytest.approx(0.794)
    for end, found, expected in zip(
        ("low", "high"), result.auc_interval, (0.775, 0.813), strict=True
    ):
        agrees("IQmodelo", f"AUC interval, known difference, {end}", found, expected, abs=0.002)
    assert est.known_difference(None, noise, difference).snr == pytest.approx(result.snr)


@pytest.mark.parametrize(
    "center, held_out, resubstituted",
    [
        ((160, 94), (0.84, 1.698530), (0.91, 1.850735)),
        ((95, 160), (0.8, 1.309201), (0.99, 2.979127)),
    ],
)
def test_values_of_the_fda_low_contrast_toolbox(
    external_data, center, held_out, resubstituted, agrees
):
    def read(name):
        files = sorted((external_data / "lcd_ct" / name).glob("*.raw"))
        images = [np.fromfile(file, "<i2").reshape(256, 256) for file in files]
        return est.crop(images, center=center, size=21)

    images = read("signal_present"), read("signal_absent")
    for estimator, expected in ((est.holdout, held_out), (est.resubstitution, resubstituted)):
        result = estimator(*images, channels=LaguerreGauss(3, 9.39437), pixel_size=1)
        assert result.auc == pytest.approx(expected[0], abs=1e-5)
        agrees(
            "LCD_CT", f"SNR at {center}, {estimator.__name__}", result.snr, expected[1], abs=1e-5
        )


def test_gaussian_estimators_are_unbiased_and_their_exact_intervals_cover():
    rows = []
    for seed in range(2000):
        present, absent, difference = classes(14, 18, seed=seed)
        known = est.known_difference(present, absent, difference)
        unknown = est.unknown_means(present, absent)
        misses = [(r.snr_interval[0] > 1.5, r.snr_interval[1] < 1.5) for r in (known, unknown)]
        rows.append([known.snr, known.snr_squared, unknown.snr_squared, *misses[0], *misses[1]])
    expected = [1.5, 2.25, 2.25, 0.025, 0.025, 0.025, 0.025]
    np.testing.assert_array_less(np.abs(np.mean(rows, axis=0) - expected), 3 * stats.sem(rows))


def test_holdout_is_biased_low_and_resubstitution_high():
    samples = [classes(30, 30, seed=seed)[:2] for seed in range(100)]
    for estimator, sign in ((est.holdout, -1), (est.resubstitution, 1)):
        results = [(r.snr, r.auc) for r in (estimator(*sample) for sample in samples)]
        bias = np.mean(results, axis=0) - [1.5, special.ndtr(1.5 / np.sqrt(2))]
        np.testing.assert_array_less(5 * stats.sem(results), sign * bias)


@pytest.mark.parametrize("snr", [1e-3, 50.0, 900.0, 1e7])
def test_exact_interval_is_finite_for_any_signal(snr):
    result = est.unknown_means(*classes(200, 200, snr=snr)[:2])
    assert result.snr_interval[0] <= snr <= result.snr_interval[1] < 1.2 * snr + 1


def test_redundant_channels_count_by_their_rank():
    present, absent, difference = classes(20, 20, (14, 14))
    # Fifty round channels span one image for each of the 25 distances from the middle.
    squares = np.add.outer(*[(np.arange(14) - 6.5) ** 2] * 2)
    rings = CustomChannels(1.0 * (squares == np.unique(squares)[:, None, None]))
    many = est.known_difference(
        present, absent, difference, channels=LaguerreGauss(50, 0.56), pixel_size=0.324
    )
    few = est.known_difference(present, absent, difference, channels=rings)
    assert many.num_features == few.num_features == 25
    assert many.snr_interval == pytest.approx(few.snr_interval)


def test_pixels_that_repeat_others_are_not_counted():
    images = classes(30, 30)
    enlarged = est.known_difference(*(np.repeat(x, 2, axis=-1) for x in images))
    assert enlarged.num_features == 12
    assert enlarged.snr_interval == pytest.approx(est.known_difference(*images).snr_interval)


@pytest.mark.parametrize(
    "observer", [NonPrewhitening(EyeFilter()), Channelized(LaguerreGauss(3, 1.0))]
)
def test_templates_are_those_of_the_exact_route(observer):
    present, absent, _ = classes(40, 40, (2, 3, 4))
    result = est.resubstitution(
        present, absent, observer=observer, pixel_size=(0.3, 0.4, 0.5), center=(1, 0.5, 0)
    )
    covariance = sum(np.cov(x.reshape(40, -1).T) for x in (present, absent)) / 2
    offsets = (0.3 * (np.arange(4) - 1), 0.4 * (np.arange(3) - 0.5), 0.5 * np.arange(2))
    problem = ImageStatistics.from_matrix((present - absent).mean(axis=0), covariance, offsets)
    seen = jax.jit(lambda: observer.observe(problem))()
    np.testing.assert_allclose(result.template, seen.template, rtol=1e-5)
    assert result.snr_squared == pytest.approx(float(seen.snr_squared))


@pytest.mark.parametrize(
    "observer",
    [
        Hotelling(internal_noise=3.0),
        Channelized(CustomChannels(np.ones((1, 1, 1))), channel_noise=3),
    ],
)
def test_internal_noise_is_added_to_the_scores(observer):
    present, absent, _ = classes(10_000, 10_000, (1, 1), snr=2.0)
    assert est.holdout(present, absent, observer=observer).snr == pytest.approx(1, abs=0.06)


def test_integer_images_do_not_overflow():
    present, absent = (np.clip(40 * x - 3880, 0, 255).astype(np.uint8) for x in classes(30, 30)[:2])
    for estimator in (est.holdout, est.unknown_means):
        assert (
            estimator(present, absent).to_dict() == estimator(1.0 * present, 1.0 * absent).to_dict()
        )
    spectra = [est.noise_power_spectrum(x, pixel_size=1).values for x in (absent, 1.0 * absent)]
    np.testing.assert_allclose(*spectra)


def test_auc_and_roc_curve_with_ties():
    rng = np.random.default_rng(0)
    present, absent = rng.integers(1, 6, 30), rng.integers(0, 5, 41)
    expected = stats.mannwhitneyu(present, absent).statistic / (30 * 41)
    false, true = est.roc_curve(present, absent)
    assert (false[0], true[0], false[-1], true[-1]) == (0, 0, 1, 1)
    assert np.trapezoid(true, false) == pytest.approx(expected)
    assert est.mann_whitney(present, absent) == pytest.approx(expected)
    assert est.from_scores(present, absent).auc == pytest.approx(expected)


@pytest.mark.parametrize("interval", ["delong", "score_bootstrap", "jackknife", "bootstrap"])
def test_an_auc_of_one_comes_with_a_bound(interval):
    present, absent, _ = classes(40, 60, (1, 2), snr=30)
    result = est.holdout(present, absent, interval=interval, resamples=50)
    assert result.auc == 1
    assert result.auc_interval == pytest.approx((0.025 ** (1 / 20), 1))
    assert "bound" in repr(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    same = est.compare(result, result, paired=True)
    assert same.p_value == 1
    assert same.difference_interval[1] > 0.1


@pytest.mark.parametrize("interval", ["delong", "score_bootstrap"])
def test_two_scores_a_class_give_finite_intervals(interval):
    result = est.from_scores([0.1, 0.2], [0.7, 0.9], interval=interval)
    assert result.auc == 0
    assert np.isfinite(result.snr_interval).all()


def test_crop_takes_the_column_first():
    images = np.arange(2 * 5 * 7 * 9).reshape(2, 5, 7, 9)
    roi = est.crop(images, center=(5, 2.5, 1), size=(3, 4, 1))
    np.testing.assert_array_equal(roi, images[:, 1:2, 1:5, 4:7])


@pytest.mark.parametrize("shape, steps", [((15, 16), (0.5, 0.25)), ((3, 6, 8), (0.5, 0.25, 2.0))])
def test_noise_power_spectrum_of_filtered_white_noise(shape, steps):
    rng = np.random.default_rng(0)
    noise = 3 * rng.normal(size=(3000, *shape))
    images = noise + 0.5 * np.roll(noise, 1, axis=-1) + 1000 * rng.random(shape)
    spectrum = est.noise_power_spectrum(images, pixel_size=steps)
    expected = 9 * np.prod(steps) * (1.25 + np.cos(2 * np.pi * spectrum.frequencies[0] * 0.5))
    np.testing.assert_allclose(spectrum.values / expected, 1, atol=0.1)
    assert spectrum.variance == pytest.approx(images.var(axis=0, ddof=1).mean())
    assert json.loads(json.dumps(spectrum.to_dict()))["num_images"] == 3000
    frequency, value = est.noise_power_spectrum(noise, pixel_size=steps).radial()
    assert frequency[0] == 0 and np.all(np.diff(frequency) > 0) and frequency[-1] <= 1
    np.testing.assert_allclose(value, 9 * np.prod(steps), rtol=0.1)


PRESENT, ABSENT, DIFFERENCE = classes(20, 20)
CORNER = np.arange(12).reshape(3, 4) == 11
CHANNELS = LaguerreGauss(2, 1.0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: est.holdout(PRESENT[:12], ABSENT[:12]), "12 pixels needs at least 14 images"),
        (lambda: est.unknown_means(PRESENT[:7], ABSENT[:8]), "at least 16 images"),
        (lambda: est.known_difference(None, ABSENT[:14], DIFFERENCE), "at least 15 images"),
        (lambda: est.unknown_means(PRESENT[:1], ABSENT), "Each class needs at least 2"),
        (lambda: est.unknown_means(PRESENT[:9], ABSENT[:9], interval="bootstrap"), "distinct"),
        (lambda: est.holdout(PRESENT, ABSENT, train=7, interval="jackknife"), "singular"),
        (lambda: est.holdout(PRESENT, ABSENT, train=19), "2 to test"),
        (lambda: est.holdout(PRESENT, ABSENT, train=1.5), "fraction between 0 and 1"),
        (lambda: est.holdout(PRESENT, ABSENT[:, :2]), r"\(3, 4\) in `present` and \(2, 4\)"),
        (lambda: est.holdout(PRESENT[0], ABSENT), "stack of images"),
        (lambda: est.holdout([PRESENT[0], PRESENT[1, :2]], ABSENT), "one shape"),
        (lambda: est.known_difference(PRESENT, ABSENT, DIFFERENCE.T), "images' shape"),
        (lambda: est.holdout(PRESENT, np.where(CORNER, np.nan, ABSENT)), r"NaN.*\(0, 2, 3\)"),
        (lambda: est.unknown_means(PRESENT * ~CORNER, ABSENT * ~CORNER), r"\(2, 3\), are constant"),
        (lambda: est.holdout(0 * PRESENT, 0 * ABSENT, observer=NonPrewhitening()), "Every pixel"),
        (lambda: est.unknown_means(PRESENT[[0, 1] * 9], ABSENT[[0, 1] * 9]), "spans only 2 of"),
        (lambda: est.unknown_means(ABSENT, ABSENT), "exactly zero"),
        (lambda: est.holdout(PRESENT, ABSENT, channels=CHANNELS), "give the images' `pixel_size`"),
        (lambda: est.holdout(PRESENT, ABSENT, observer=NonPrewhitening(EyeFilter())), "pixel_size"),
        (lambda: est.holdout(PRESENT, ABSENT, channels=CHANNELS, observer=Hotelling()), "not both"),
        (lambda: est.holdout(PRESENT, ABSENT, channels=np.ones((1, 3, 4))), "diffho Channels"),
        (lambda: est.holdout(PRESENT, ABSENT, center=(160, 94)), "lies outside"),
        (lambda: est.holdout(PRESENT, ABSENT, pixel_size=(1, 1, 1)), "one value or 2"),
        (lambda: est.holdout(PRESENT, ABSENT, interval="jacknife"), "Did you mean 'jackknife'"),
        (lambda: est.holdout(PRESENT, ABSENT, confidence=95), "between 0 and 1"),
        (lambda: est.from_scores([1, 1], [0, 0]), "mann_whitney"),
        (lambda: est.crop(PRESENT, center=(0, 0), size=3), "leaves images"),
        (lambda: est.noise_power_spectrum(ABSENT[:1], pixel_size=1), "at least 2 images"),
    ],
)
def test_bad_input_is_told_what_is_needed(call, message):
    with pytest.raises(ValueError, match=message):
        call()

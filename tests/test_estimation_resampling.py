import numpy as np
import pytest
from scipy import stats

from diffho import estimation as est
from diffho.estimation.pooled import PooledFit
from diffho.estimation.resampling import Options
from diffho.estimation.scores import figures
from diffho.observers import Hotelling

from .test_estimation import classes


def refit(groups, difference=None):
    """The template and the squared distance, computed afresh."""
    scatter = sum((len(group) - 1) * np.cov(group.T) for group in groups)
    if difference is None:
        difference = groups[0].mean(axis=0) - groups[1].mean(axis=0)
    template = np.linalg.solve(scatter / (sum(map(len, groups)) - len(groups)), difference)
    return template, template @ difference


def without_each(groups):
    for k, group in enumerate(groups):
        yield [[*groups[:k], np.delete(group, i, 0), *groups[k + 1 :]] for i in range(len(group))]


def bootstrapped(groups, resamples):
    for picks in Options("bootstrap", 0.95, resamples, 0).draws([len(g) for g in groups]):
        for rows in zip(*picks, strict=True):
            yield [group[row] for group, row in zip(groups, rows, strict=True)]


def rows(*stacks):
    return [stack.reshape(len(stack), -1) for stack in stacks]


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("n, shape", [(60, (3, 4)), (75, (7, 7)), (48, (7, 7))])
def test_fast_refits_equal_refitting(known, n, shape):
    present, absent, difference = classes(n, n - 5, shape)
    groups = (
        rows(np.concatenate([present - difference, absent])) if known else rows(present, absent)
    )
    difference = difference.ravel() if known else None
    fit = PooledFit(groups, difference)
    for fast, samples in zip(fit.left_out(), without_each(groups), strict=True):
        templates, distances = zip(*(refit(s, difference) for s in samples), strict=True)
        np.testing.assert_allclose(fast.templates, templates, atol=1e-9)
        np.testing.assert_allclose(fast.distances_squared, distances, rtol=1e-10)

    (picks,) = Options("bootstrap", 0.95, 40, 0).draws(fit.sizes)
    templates, distances = zip(
        *(refit(s, difference) for s in bootstrapped(groups, 40)), strict=True
    )
    np.testing.assert_allclose(fit.resampled(picks, 1e-5).distances_squared, distances, rtol=3e-5)
    errors = np.linalg.norm(fit.resampled(picks, 1e-10).templates - templates, axis=1)
    np.testing.assert_array_less(errors, 1e-4 * np.linalg.norm(templates, axis=1))


@pytest.mark.parametrize("estimator", [est.holdout, est.resubstitution])
@pytest.mark.parametrize("interval", ["jackknife", "bootstrap"])
@pytest.mark.parametrize("observer", [None, Hotelling(internal_noise=0.0)])
def test_refitting_intervals_equal_a_plain_loop(estimator, interval, observer):
    present, absent, _ = classes(30, 34, (2, 2))
    held_out = estimator is est.holdout
    stacks = (
        (present[:15], absent[:17], present[15:], absent[17:]) if held_out else (present, absent)
    )

    def figures(groups):
        a, b = (group @ refit(groups[:2])[0] for group in groups[-2:])
        snr = (a.mean() - b.mean()) / np.sqrt((a.var(ddof=1) + b.var(ddof=1)) / 2)
        return np.mean(a[:, None] > b), snr

    if interval == "jackknife":
        values = [list(map(figures, samples)) for samples in without_each(rows(*stacks))]
        errors = np.sqrt(sum((len(v) - 1) * np.var(v, axis=0) for v in values))
    else:
        errors = np.std(list(map(figures, bootstrapped(rows(*stacks), 60))), axis=0, ddof=1)
    result = estimator(present, absent, observer=observer, interval=interval, resamples=60)
    snr_error = (result.snr_interval[1] - result.snr) / result.spread.quantile(0.95)
    assert (result.auc, result.snr) == pytest.approx(figures(rows(*stacks)))
    assert (result.standard_error, snr_error) == pytest.approx(errors, rel=1e-5)


def test_delong_variance_and_paired_test_follow_the_placement_values():
    rng = np.random.default_rng(0)
    present = np.round(1 + rng.normal(size=25) + rng.normal(size=(2, 25)))
    absent = np.round(rng.normal(size=31) + rng.normal(size=(2, 31)))
    wins = (np.sign(present[:, :, None] - absent[:, None]) + 1) / 2
    covariance = np.cov(wins.mean(axis=2)) / 25 + np.cov(wins.mean(axis=1)) / 31
    first, second = map(est.from_scores, present, absent)
    paired, unpaired = (est.compare(first, second, paired=p) for p in (True, False))
    assert first.standard_error**2 == pytest.approx(covariance[0, 0])
    assert paired.difference == pytest.approx(wins[0].mean() - wins[1].mean())
    assert paired.standard_error**2 == pytest.approx(np.array([1, -1]) @ covariance @ [1, -1])
    assert unpaired.standard_error**2 == pytest.approx(np.trace(covariance))


def test_score_bootstrap_agrees_with_scipy():
    rng = np.random.default_rng(0)
    scores = 1 + rng.normal(size=40), rng.normal(size=50)
    expected = stats.bootstrap(scores, est.mann_whitney, n_resamples=2000, method="basic", rng=1)
    result = est.from_scores(*scores, interval="score_bootstrap", resamples=2000)
    assert result.standard_error == pytest.approx(expected.standard_error, rel=0.07)


@pytest.mark.parametrize("interval", ["jackknife", "bootstrap"])
def test_resampled_intervals_cover_the_true_snr(interval):
    covered = []
    for seed in range(300):
        present, absent, difference = classes(50, 50, (2, 2), seed=seed)
        known = est.known_difference(present, absent, difference, interval=interval, resamples=100)
        unknown = est.unknown_means(present, absent, interval=interval, resamples=100)
        covered.append([r.snr_interval[0] < 1.5 < r.snr_interval[1] for r in (known, unknown)])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.038)


@pytest.mark.parametrize("estimator", [est.unknown_means, est.holdout])
def test_comparisons_hold_their_level_and_pairing_narrows_them(estimator):
    results = []
    for seed in range(300):
        common, *own = (np.array(classes(60, 60, (1, 2), seed=(seed, k))[:2]) for k in range(3))
        first, second = (estimator(*(common + 0.3 * images)) for images in own)
        paired = est.compare(first, second, paired=True)
        unpaired = est.compare(estimator(*own[0]), estimator(*own[1]), paired=False)
        narrowing = paired.standard_error / est.compare(first, second, paired=False).standard_error
        results.append([paired.p_value < 0.1, unpaired.p_value < 0.1, narrowing])
    *rejected, narrowing = np.mean(results, axis=0)
    np.testing.assert_allclose(rejected, 0.1, atol=0.052)
    assert narrowing < 0.7


def test_unlike_estimates_are_not_compared():
    present, absent, _ = classes(30, 30)
    with pytest.raises(ValueError, match="Use one estimator for both"):
        est.compare(est.holdout(present, absent), est.unknown_means(present, absent), paired=False)
    with pytest.raises(ValueError, match="needs matched images"):
        est.compare(est.holdout(present, absent), est.holdout(present[:24], absent), paired=True)


def test_ranking_tells_ties_from_scores_that_differ_in_the_last_bit():
    values = np.array([-1.5, np.nextafter(-1.5, 0), -0.0, 0.0, 5e-324, 2.0, np.nextafter(2.0, 3)])
    present, absent = np.random.default_rng(0).choice(values, (2, 500, 2))
    wins = (1 + np.sign(present[:, :, None] - absent[:, None])).mean(axis=(1, 2)) / 2
    np.testing.assert_array_equal(figures(present, absent)[0], wins)

import subprocess
import sys

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.measurement import AbstractCovarianceTerm
from diffho.observers import preconditioners, quantity

from . import dense
from .cases import CUTOFF, approx, assert_gradients, small_cone, small_fan

PER_VIEW = dh.SplineFilter(np.random.default_rng(0).uniform(0.2, 1, (13, 4)))
BLURRED = dh.Polyenergetic(3e7, dh.Spectrum([40, 60], [2, 3]), blur=0.8)
CASES = {
    "a filter per view, blur, off the detector's edge": (
        small_fan,
        {"reconstruction.filter": PER_VIEW, "measurement": BLURRED, "task.position": (21.5, 3.0)},
    ),
    "thick slices, filtered across rows": (
        small_cone,
        {"roi.slice_thickness": 1.7, "reconstruction.row_filter": dh.Hann(0.8)},
    ),
    "rows that Hu's term couples": (small_cone, {"reconstruction": dh.HuFDK(dh.Hann(0.9))}),
}


@pytest.mark.parametrize("make, changes", CASES.values(), ids=CASES)
def test_the_matrix_is_the_operator(make, changes):
    study = make().replace(changes)
    covariance = dh.ROICovariance(study)
    image = np.random.default_rng(1).normal(size=study.grid.shape)
    applied = np.ravel(covariance(image))
    np.testing.assert_allclose(
        covariance.matrix() @ image.ravel(), applied, atol=1e-12 * abs(applied).max()
    )


def test_the_matrix_has_a_gradient():
    def total(cutoff):
        return dh.ROICovariance(small_fan().replace({CUTOFF: cutoff})).matrix().sum()

    ahead, behind = (
        dense.statistics(small_fan().replace({CUTOFF: 0.83 + h}))[1].sum() for h in (1e-6, -1e-6)
    )
    assert jax.jit(jax.grad(total))(0.83) == approx((ahead - behind) / 2e-6, rel=1e-4)


def test_the_solve_meets_its_tolerance_wherever_the_roi_lies():
    cutoffs, places = [0.3, 0.6, 1.4], [-16.0, 0.0, 7.0, 14.0, 19.0]
    swept = dh.sweep(small_fan(), {CUTOFF: cutoffs, "task.position[0]": places})
    expected = [
        [dense.figures(small_fan().replace({CUTOFF: c, "task.position[0]": x}))[0] for x in places]
        for c in cutoffs
    ]
    np.testing.assert_allclose(swept.efficiency, expected, rtol=1e-8)
    # Inside the body each view's noise follows a trend, which the preconditioner models.
    assert swept.iterations.sel({"task.position[0]": 7.0}).max() <= 3


def test_a_factorisation_can_be_the_first_use_of_lapack():
    code = (
        "import jax, numpy; from diffho.observers.preconditioners import Cholesky; "
        "print(jax.jit(Cholesky.of)(numpy.eye(2) * 4).factor[0, 0])"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code])) == approx(2)


class GainError(AbstractCovarianceTerm):
    std: float = quantity("of each bin's gain, the same in every view")

    def sources(self, views):
        return (views.num_bins,)

    def __call__(self, normals, patch):
        return self.std * normals.at[patch.bins()].get(mode="fill", fill_value=0)


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_term_that_couples_the_views_agrees_with_a_dense_reference(devices):
    study = small_fan().replace(
        {"measurement": dh.AffineNoise(0, 1e-4, extra_noise=GainError(0.02))}
    )
    matrix = dense.reconstruction_matrix(study)
    signal = dense.project(study.task.signal, study.geometry, study.task.position).ravel()
    noise = 1e-4 * np.eye(len(signal)) + 0.02**2 * np.tile(np.eye(91), (13, 13))
    in_image = matrix @ signal @ np.linalg.solve(matrix @ noise @ matrix.T, matrix @ signal)
    result = dh.evaluate(study, devices=devices)
    assert result.snr**2 == approx(in_image, rel=1e-6)
    assert result.data_snr**2 == approx(signal @ np.linalg.solve(noise, signal), rel=1e-6)
    if devices is None:
        assert_gradients(study, ["measurement.extra_noise[0].std"], objective=dh.efficiency)
        rings = np.asarray(dh.sample_data(study, jax.random.key(0), 200)[1]).mean(axis=1)
        assert rings.var(axis=0).mean() == approx(0.02**2 + 1e-4 / 13, rel=0.03)


def test_a_factor_made_in_panels_inverts_its_matrix(monkeypatch):
    monkeypatch.setattr(preconditioners, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(preconditioners, "PANEL", 4)
    root = np.random.default_rng(0).normal(size=(11, 20))
    matrix, vector = root @ root.T, np.arange(11.0)
    solve = jax.jit(lambda upper: preconditioners.Cholesky.of_upper(upper)(vector))
    np.testing.assert_allclose(solve(np.triu(matrix)), np.linalg.solve(matrix, vector))

"""Penalised least squares in a study, against explicit matrices and samples."""

import functools

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.measurement import AbstractCovarianceTerm
from diffho.observers import ImageStatistics, quantity

from . import dense_pwls
from .cases import approx, assert_gradients, small_cone, small_fan

STRENGTH = "reconstruction.strength"
CURRENT = "measurement.tube_current"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def fan():
    """The ROI is off the field's lattice, the current is uneven, and the strength is two maps."""
    rng = np.random.default_rng(0)
    field = dh.Grid((17, 20), pixel_size=(2.1, 1.9), center=(0.9, -0.6))
    return small_fan().replace(
        {
            "measurement": dh.QuantumNoise(3e7, tube_current=rng.uniform(0.5, 2, 13)),
            "task.signal.fwhm": (3.0, 4.0),
            "reconstruction": dh.PWLS(rng.uniform(2e4, 2e5, (2, 3, 4)), field),
            "roi": dh.ROI((4, 3), pixel_size=(2.3, 2.0), offset=(0.21, -0.13)),
        }
    )


@functools.cache
def cone():
    field = dh.Grid((9, 8, 10), pixel_size=(2.6, 2.7, 2.5), center=(0.4, -0.3, 0.2))
    return small_cone().replace(
        {
            "geometry.num_bins": 21,
            "geometry.num_rows": 19,
            "geometry.bin_size": 2.8,
            "geometry.row_size": 2.3,
            "task.signal.fwhm": (3.1, 3.4, 2.9),
            "reconstruction": dh.PWLS((2e4, 5e4, 1e4), field),
            "roi": dh.ROI((3, 2, 2), pixel_size=(2.7, 2.9, 2.8), slice_thickness=3.1),
        }
    )


def plain_figures(study, **named):
    """The efficiency and the SNR, with the study's observer on the explicit matrices."""
    _, difference, covariance, in_data = dense_pwls.statistics(study, **named)
    if isinstance(study.observer, dh.Hotelling):
        squared = difference @ np.linalg.solve(covariance, difference)
    else:
        offsets = [x - at for x, at in zip(study.grid.axes(), study.task.position, strict=True)]
        given = ImageStatistics.from_matrix(
            difference.reshape(study.grid_shape), covariance, offsets
        )
        squared = jax.jit(study.observer.observe)(given).snr_squared
    return [float(squared / in_data), float(squared) ** 0.5]


def assert_matches_dense(study, rel=1e-6, devices=None, **named):
    found = dh.evaluate(study, devices=devices)
    assert found.converged
    assert [float(found.efficiency), float(found.snr)] == approx(plain_figures(study, **named), rel)


@pytest.mark.parametrize("case", [fan, slow(cone)])
def test_hotelling_matches_explicit_matrices(case):
    assert_matches_dense(case())


@pytest.mark.parametrize(
    "observer",
    [
        dh.NonPrewhitening(),
        slow(dh.Channelized(dh.LaguerreGauss(3, 6.0), channel_noise=0.1)),
        slow(dh.Fourier()),
    ],
    ids=["matched", "channels", "fourier"],
)
def test_other_observers_match_explicit_matrices(observer):
    assert_matches_dense(fan().replace({"observer": observer}))


def test_the_default_field_is_on_the_rois_lattice_and_covers_the_body():
    study = fan().replace({"reconstruction": dh.PWLS(5e4), "observer": dh.NonPrewhitening()})
    _, field = study.reconstruction.with_fixed_field(study)
    # The half-sides of the box round the turned ellipse.
    reach = np.hypot(*(np.outer([1, 1], [17, 13]) * abs(np.sin(0.4 + np.pi / 2 * np.eye(2)))).T)
    axes = zip(field.axes(), study.grid.axes(), (1.1, -0.7), reach, strict=True)
    for centres, own, middle, half in axes:
        assert centres[0] < middle - half < centres[2] and centres[-3] < middle + half < centres[-1]
        assert abs(np.subtract.outer(own, centres)).min(axis=1).max() < 1e-9
    assert_matches_dense(study, field=field)


def test_a_field_that_misses_part_of_the_body_is_refused():
    with pytest.raises(ValueError, match="does not cover the body"):
        dh.efficiency(fan().replace({"reconstruction.field.pixel_size": (1.5, 1.9)}))


def test_a_solve_that_has_not_converged_gives_no_figure():
    study = fan().replace({"reconstruction.max_iterations": 3, "observer": dh.NonPrewhitening()})
    with pytest.raises(ValueError, match="solve did not converge"):
        dh.evaluate(study)


@pytest.mark.slow
def test_nor_does_it_give_an_image_or_a_traced_figure():
    study = fan().replace({"reconstruction.max_iterations": 3})
    with pytest.raises(ValueError, match="solve did not converge"):
        dh.mean_image(study)
    assert np.isnan(jax.jit(dh.efficiency)(study))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({STRENGTH: -1.0}, "strength must be finite and non-negative"),
        ({STRENGTH: (1.0, 2.0, 3.0)}, "strength must be one number, 2 numbers"),
        ({STRENGTH: np.ones((3, 2, 2))}, "strength must be one number, 2 numbers"),
        ({"reconstruction.field": dh.Grid((4, 4, 4), pixel_size=9.0)}, "field must be 2-D"),
        ({"reconstruction.field.center": (60, 0)}, "roi lies outside reconstruction.field"),
        ({"reconstruction.tolerance": 0.5}, "tolerance must be at most"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fan().replace(changes)


def test_study_files_keep_it(tmp_path):
    for study in (fan(), cone(), fan().replace({"reconstruction": dh.PWLS(tolerance=1e-4)})):
        dh.save(study, tmp_path / "study.toml")
        loaded = dh.load(tmp_path / "study.toml")
        assert jax.tree.structure(loaded.reconstruction) == jax.tree.structure(study.reconstruction)
        jax.tree.map(np.testing.assert_array_equal, loaded.reconstruction, study.reconstruction)


GRADIENT_PATHS = [
    STRENGTH,
    "reconstruction.field.center",
    "reconstruction.field.pixel_size",
    "geometry.angles",
    "geometry.source_to_isocenter",
    "geometry.bin_size",
    "task.position",
    "task.background.attenuation",
    "roi.pixel_size",
]


def tight(study):
    """Finite differences need figures that are smooth to rounding."""
    return study.replace({"reconstruction.tolerance": 1e-11})


@pytest.mark.parametrize(
    "observer, paths",
    [
        (dh.NonPrewhitening(), [STRENGTH, CURRENT, "measurement.photons"]),
        slow(dh.Hotelling(), [*GRADIENT_PATHS, CURRENT]),
    ],
    ids=["weights", "all"],
)
def test_gradients(observer, paths):
    assert_gradients(tight(fan()).replace({"observer": observer}), paths)


def along_a_line(study, sizes):
    """The study as a function of a distance in a random direction, with steps of these sizes."""
    rng = np.random.default_rng(1)
    steps = {path: size * rng.normal(size=study.get(path).shape) for path, size in sizes.items()}
    return lambda t: study.replace({path: study.get(path) + t * x for path, x in steps.items()})


@pytest.mark.slow
def test_a_cone_beams_gradient_matches_explicit_matrices():
    study = cone().replace({"observer": dh.NonPrewhitening()})
    moved = along_a_line(study, {STRENGTH: 1e4, "geometry.angles": 0.01, "geometry.row_size": 0.05})
    behind, ahead = (plain_figures(moved(t))[1] for t in (-1e-5, 1e-5))
    assert jax.grad(lambda t: dh.snr(moved(t)))(0.0) == approx((ahead - behind) / 2e-5, 1e-4)


@pytest.mark.slow
def test_second_derivatives_match_explicit_matrices():
    sizes = {STRENGTH: 1e4, CURRENT: 0.1, "measurement.photons": 3e6, "geometry.angles": 1e-4}
    moved = along_a_line(tight(fan()), sizes)
    slope, curvature = jax.jit(
        lambda t: jax.jvp(jax.grad(lambda t: dh.snr(moved(t))), (t,), (1.0,))
    )(0.0)
    behind, at, ahead = (plain_figures(moved(t))[1] for t in (-2e-3, 0.0, 2e-3))
    assert slope == approx((ahead - behind) / 4e-3, 1e-5)
    assert curvature == approx((ahead - 2 * at + behind) / 4e-6, 1e-3)


@pytest.mark.slow
def test_reconstructed_samples_have_the_exact_mean_and_covariance():
    count, (mean, difference, covariance, _) = 200, dense_pwls.statistics(fan())
    study = fan().replace({"reconstruction.tolerance": 1e-4})
    stacks = dh.sample_images(study, jax.random.key(0), count, through_data=True)
    noise = np.asarray(stacks).reshape(2, count, -1) - np.stack([mean + difference, mean])[:, None]
    white = np.linalg.solve(np.linalg.cholesky(covariance), noise.reshape(2 * count, -1).T)
    error = (2 * count) ** -0.5
    assert abs(white.mean(axis=1)).max() < 4 * error
    np.testing.assert_allclose(np.cov(white), np.eye(len(white)), atol=5 * error)
    assert white.var() == approx(1, abs=3 * (2 / white.size) ** 0.5)


@pytest.mark.slow
def test_noise_power_and_transfer():
    covariance = dense_pwls.statistics(fan())[2]
    waves = np.fft.fft2(np.eye(12).reshape(12, 3, 4), norm="ortho").reshape(12, 12)
    power = np.einsum("pf,pq,qf->f", waves, covariance, waves.conj()).real * 2.3 * 2.0
    found = dh.noise_power_spectrum(fan())
    np.testing.assert_allclose(found, np.fft.fftshift(power.reshape(3, 4)), rtol=1e-6)
    sharp, smooth = (
        dh.task_transfer_function(fan().replace({STRENGTH: strength}), radial=True).attrs["f50"]
        for strength in (1e6, 1e7)
    )
    assert 0.02 < smooth < 0.8 * sharp < 0.2


class GainError(AbstractCovarianceTerm):
    std: float = quantity("of each bin's gain", "", "non-negative")

    def sources(self, views):
        return (views.num_bins,)

    def __call__(self, normals, patch):
        return self.std * normals.at[patch.bins()].get(mode="fill", fill_value=0)


@pytest.mark.slow
def test_noise_that_couples_views_split_unevenly_over_devices():
    study = fan().replace({"measurement.extra_noise": GainError(0.01)})
    assert_matches_dense(study, devices="all", sources=0.01 * np.tile(np.eye(91), (13, 1)))


@pytest.mark.slow
def test_a_roi_too_large_to_tabulate(monkeypatch):
    monkeypatch.setattr("diffho.reconstruction.pwls.operator.MOST_TABULATED", 0)
    assert_matches_dense(fan().replace({"roi.size": (5, 4)}))


@pytest.mark.slow
def test_float32():
    found = dh.evaluate(fan().astype(np.float32))
    assert found.converged and found.snr.dtype == np.float32
    assert [float(found.efficiency), float(found.snr)] == approx(plain_figures(fan()), 2e-4)


@pytest.mark.slow
def test_sweep_and_optimize_agree():
    study = fan().replace({"reconstruction": dh.PWLS(1e5), "observer": dh.NonPrewhitening()})
    strengths = np.geomspace(1e4, 1e7, 13)
    swept = dh.sweep(study, {STRENGTH: strengths}).efficiency.values
    assert swept[4] == approx(dh.efficiency(study), 1e-6)
    best = dh.optimize(study, {STRENGTH: (1e4, 1e7)}, progress=False)
    assert swept.max() - 1e-6 <= best.value < 1.02 * swept.max()

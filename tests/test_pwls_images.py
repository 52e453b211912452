"""Penalised least squares called on data, and its solver."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.reconstruction.pwls.block_gradients import block_gradients

from . import dense, dense_pwls
from .cases import approx
from .test_pwls import cone, fan, slow


def scan_of(study):
    """Noisy data, and uneven weights."""
    rng, shape = np.random.default_rng(2), study.geometry.data_shape
    mean = dense.project(study.task.background, study.geometry).reshape(shape)
    return mean + 0.01 * rng.normal(size=shape), rng.uniform(5e3, 2e4, shape)


@pytest.mark.parametrize("case", [fan, slow(cone)])
def test_the_image_and_its_transpose_match_explicit_matrices(case):
    study = case()
    (data, weights), geometry, field = scan_of(study), study.geometry, study.reconstruction.field
    method = dh.PWLS(study.reconstruction.strength)
    matrix = dense_pwls.image_matrix(geometry, field, method.strength, weights)
    image = method(data, geometry, field, weights=weights)
    np.testing.assert_allclose(image.ravel(), matrix @ data.ravel(), atol=1e-7)
    expected = matrix.T @ np.ravel(image)
    found = method.transpose(image, geometry, field, weights=weights).ravel()
    np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.slow
def test_a_study_weights_by_the_inverse_of_its_datas_variance():
    study = fan()
    data = dense.project(study.task.background, study.geometry)[:, 0]
    weights = 1 / dh.data_variance(study)
    image = study.reconstruction(data, study.geometry, study.grid, weights=weights)
    np.testing.assert_allclose(image.ravel(), dense_pwls.statistics(study)[0], rtol=1e-6)
    assert image.mean() == approx(0.03, 0.03)


def test_bad_input_is_named():
    study = fan()
    (data, weights), geometry, field = scan_of(study), study.geometry, study.reconstruction.field
    method, small = dh.PWLS(study.reconstruction.strength), field.replace({"pixel_size": (1, 1)})
    for arguments, given, message in [
        ((data, geometry, small), weights, "does not cover the body"),
        ((data * np.nan, geometry, field), weights, "data must be finite"),
        ((data, geometry, field), -weights, "weights must be finite and non-negative"),
        ((data, geometry, field), weights.T, "weights must broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            method(*arguments, weights=given)


def solved(matrix, targets, steps=200):
    def run(targets):
        return block_gradients(lambda x: x @ matrix, lambda x: x, targets, 1e-8, steps)

    return jax.jit(run)(targets)


def test_the_solver_takes_repeated_empty_and_tiny_targets():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(80, 80)))[0]
    matrix = axes * np.geomspace(1, 1e4, 80) @ axes.T
    a, b = rng.normal(size=(2, 80))
    targets = np.stack([a, a, 0 * a, 1e-30 * b, a + b])
    found, expected = solved(matrix, targets), np.linalg.solve(matrix, targets.T).T
    assert found.converged
    assert (abs(found.images - expected).max(axis=1) <= 1e-6 * abs(expected).max(axis=1)).all()
    assert not solved(matrix, targets, steps=5).converged


def test_equations_with_no_solution_do_not_converge():
    assert not solved(np.diag(np.arange(20.0)), np.ones((1, 20))).converged

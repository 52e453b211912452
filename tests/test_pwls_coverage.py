"""On data, PWLS refuses a field that the body extends beyond, and accepts one that it fills."""

import jax
import numpy as np
import pytest

import diffho as dh

pytestmark = pytest.mark.slow

FAN = dh.FanBeam(150.0, 300.0, 30, num_bins=48, bin_size=4.0, subsamples=3)
GRID = dh.Grid((24, 28), pixel_size=2.5)


def project_with_noise(phantom, geometry=FAN):
    noise = np.random.default_rng(0).normal(0, 0.01, geometry.data_shape)
    return dh.Projector(geometry)(phantom) + noise


def test_a_grid_shorter_than_the_beam_is_refused_and_a_longer_one_reads_water():
    cone = dh.ConeBeam(150.0, 300.0, 12, num_bins=16, bin_size=10.0, num_rows=6, row_size=10.0)
    short, long = (dh.Grid((5, 14, 14), pixel_size=(5.0, 5.0, dz)) for dz in (5.0, 8.0))
    cylinder = dh.Ellipse((30.0, 30.0), attenuation=0.02)
    data, method = dh.Projector(cone)(cylinder), dh.PWLS(100.0, tolerance=1e-3)
    with pytest.raises(ValueError, match="grid does not cover the body.*along z"):
        method(data, cone, short)
    is_interior = np.hypot(*long.coordinates()[:2]) < 24
    image = np.asarray(method(data, cone, long))
    np.testing.assert_allclose(image[:, is_interior].mean(axis=1), 0.02, rtol=0.02)


@pytest.mark.parametrize("strength", [0.1, 30.0, 1e4])
@pytest.mark.parametrize("radii, axis", [((25.0, 34.0), "y"), ((40.0, 20.0), "x")])
def test_a_grid_slightly_narrower_than_the_body_is_refused(radii, axis, strength):
    data = project_with_noise(dh.Ellipse(radii, attenuation=0.02))
    with pytest.raises(ValueError, match=f"does not cover the body.*along {axis}"):
        dh.PWLS(strength)(data, FAN, GRID)


@pytest.mark.parametrize("strength", [0.1, 30.0, 1e4])
def test_a_body_that_ends_at_the_faces_of_the_grid_is_accepted(strength):
    slab = 0.05 * (np.indices(GRID.shape)[0] < 2)
    for values in (slab, 0.04 * np.random.default_rng(0).random(GRID.shape)):
        data = project_with_noise(dh.Voxels(values, pixel_size=2.5))
        assert np.isfinite(dh.PWLS(strength)(data, FAN, GRID)).all()


def test_under_a_trace_an_uncovered_body_gives_nan_and_a_covered_one_its_gradient():
    evaluate = jax.jit(jax.value_and_grad(lambda data: dh.PWLS(30.0)(data, FAN, GRID).mean()))
    covered, uncovered = (
        project_with_noise(dh.Ellipse((25.0, radius), attenuation=0.02)) for radius in (29.0, 34.0)
    )
    value, gradient = evaluate(covered)
    assert np.vdot(gradient, covered) == pytest.approx(float(value), rel=1e-5)
    assert np.isnan(evaluate(uncovered)[0])

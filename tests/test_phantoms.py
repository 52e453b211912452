import jax
import numpy as np
import pytest

import diffho as dh
from diffho.geometry import Patch

from . import dense
from .cases import approx, small_cone, small_fan

PLACED = {"attenuation": 0.7, "center": (1.2, -0.8, 0.9), "angle": 0.6}


@pytest.mark.parametrize("make", [small_fan, small_cone])
def test_projections_match_the_dense_reference(make):
    study = make()
    phantom = study.task.background + study.task.signal
    expected = dense.project(phantom, study.geometry).reshape(study.geometry.data_shape)
    np.testing.assert_allclose(dh.Projector(study.geometry)(phantom), expected, atol=1e-11)


@pytest.mark.parametrize(
    "shape, tolerance",
    [
        (dh.BlurredBar(6.0, 3.0, **PLACED), 1e-9),
        (dh.BlurredBar(6.0, 3.0, attenuation=1.0), 1e-9),
        (dh.Gaussian((3.0, 5.0), **PLACED), 1e-9),
        (dh.Cylinder((5.0, 4.0), 6.0, **PLACED), 5e-3),
        (dh.HalfEllipsoid((5.0, 4.0, 6.0), **PLACED | {"center": (1, 0, -1)}), 5e-3),
    ],
)
def test_line_integrals_are_integrals_of_the_profile(shape, tolerance):
    # The second view's middle ray runs along x and is level, the hardest case for both kinds.
    geometry = dh.ConeBeam(60, 100, 4, num_bins=9, bin_size=2.1, num_rows=7, row_size=2.3)

    @jax.jit
    def by_quadrature():
        rays = Patch.whole(geometry.views()).rays()
        t, step = np.linspace(-25, 25, 20_001, retstep=True)
        pairs = zip(rays.origin, rays.direction, strict=True)
        points = [o[..., None] + t * d[..., None] for o, d in pairs]
        return 0.0 + shape.attenuation * shape.profile(points).sum(-1) * step * rays.length()

    np.testing.assert_allclose(dh.Projector(geometry)(shape), by_quadrature(), atol=tolerance)
    gradient = jax.jit(jax.grad(lambda shape: dh.Projector(geometry)(shape).sum()))(shape)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_the_rayleigh_classes_have_one_integral_and_attenuation_is_the_peak():
    task, grid = dh.presets.rayleigh().task, dh.Grid((201, 201), pixel_size=0.03)
    pair, bar = jax.jit(lambda: (task.signal.sample(grid), task.alternative.sample(grid)))()
    assert pair.sum() == approx(bar.sum(), rel=1e-9)
    assert bar.max() == approx(task.alternative.attenuation)

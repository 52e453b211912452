import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho._core.staging import with_gradient

from .cases import CUTOFF, approx, assert_gradients, leaf_paths, small_cone, small_fan

RIPPLE = 1 + 0.2 * np.sin(np.arange(13))


def test_every_fan_beam_leaf():
    bar = dh.BlurredBar(1.4, 0.7, attenuation=0.08, angle=0.3)
    changes = {
        "task.alternative": bar,
        "reconstruction.view_weights": RIPPLE,
        "measurement.tube_current": RIPPLE[::-1],
    }
    study = small_fan().replace(changes)
    assert_gradients(study, leaf_paths(study))


@pytest.mark.slow
def test_every_cone_beam_leaf():
    changes = {
        "reconstruction": dh.HuFDK(
            dh.Butterworth(0.7), row_filter=dh.Hann(1.13), row_filter_reach=3
        ),
        "roi.slice_thickness": 1.2,
        "task.background": dh.HalfEllipsoid((11, 9, 10), attenuation=0.03)
        + dh.Cylinder((5, 6), 9.1, attenuation=0.01),
        "observer.tolerance": 1e-13,
    }
    study = small_cone().replace(changes)
    assert_gradients(study, leaf_paths(study))


def test_a_short_scan_on_an_arc_with_a_filter_per_view():
    spline = dh.SplineFilter.from_filter(dh.Hann(0.9), 6, num_views=13, smoothing=0.03)
    angles = np.linspace(0.3, 4.2, 13) + 0.1 * RIPPLE
    study = small_fan().replace(
        {"geometry.angles": angles, "geometry.detector": "arc", "reconstruction.filter": spline}
    )
    names = [
        "geometry.angles",
        "geometry.bin_size",
        "reconstruction.filter.values",
        "reconstruction.filter.smoothing",
    ]
    assert_gradients(study, names)


@pytest.mark.parametrize(
    "changes", [{CUTOFF: 0.13}, {"geometry.num_views": 2, "roi.size": 15, "roi.pixel_size": 0.2}]
)
def test_singular_covariances(changes):
    assert_gradients(
        small_fan().replace(changes), [CUTOFF, "roi.pixel_size"], dh.efficiency, rel=1e-3
    )


def test_forward_mode_and_the_hessian():
    names = [CUTOFF, "roi.pixel_size[0]", "task.position[1]"]
    function = dh.function_of(small_fan(), names)
    start = np.array([function.start[name] for name in names])

    def of_vector(x):
        return function(dict(zip(names, x, strict=True)))

    def gradient(x):
        slopes = function.value_and_grad(dict(zip(names, x, strict=True)))[1]
        return np.array([slopes[name] for name in names])

    np.testing.assert_allclose(jax.jacfwd(of_vector)(start), gradient(start), rtol=1e-9)
    expected = [
        (gradient(start + step) - gradient(start - step)) / 2e-6 for step in 1e-6 * np.eye(3)
    ]
    np.testing.assert_allclose(jax.hessian(of_vector)(start), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_reverse_over_reverse_and_the_gradient_of_a_whole_study():
    study = small_fan()
    slope = jax.jit(jax.grad(dh.efficiency))
    ahead, behind = (slope(study.replace({CUTOFF: 0.83 + h})).get(CUTOFF) for h in (1e-6, -1e-6))
    curvature = jax.jit(jax.grad(jax.grad(lambda c: dh.efficiency(study.replace({CUTOFF: c})))))
    assert curvature(0.83) == approx((ahead - behind) / 2e-6, rel=1e-4)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(slope(study)))


def test_a_gradient_runs_one_solve():
    function = dh.function_of(small_fan(), [CUTOFF])

    def loops(program):
        lowered = jax.jit(program).lower(function.prepared, function.start)
        return lowered.as_text().count("stablehlo.while")

    assert loops(function.staged.program(with_gradient)) == loops(function.staged.program())


@pytest.mark.parametrize("platform, dtype", [("cuda", np.float64), ("tpu", np.float32)])
@pytest.mark.parametrize("make", [small_fan, small_cone])
@pytest.mark.slow
def test_lowers_for_accelerators(make, platform, dtype):
    study = make().astype(dtype)
    leaves, structure = jax.tree.flatten(study)

    def total(leaves):
        study = structure.unflatten(leaves)
        data = dh.Projector(study.geometry)(study.task.background)
        return dh.efficiency(study) + study.reconstruction(data, study.geometry, study.grid).sum()

    exported = jax.export.export(jax.jit(jax.value_and_grad(total)), platforms=[platform])(leaves)
    assert exported.out_avals[0].dtype == dtype
    if platform == "tpu":
        # Only scalar constants may be 64-bit, since they fold away.
        assert "xf64>" not in exported.mlir_module()

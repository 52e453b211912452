import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh

from . import dense
from .cases import approx, assert_gradients, small_cone, small_fan

TURN = np.linspace(0, 2 * np.pi, 180, endpoint=False)
SCANS = {
    "full": TURN,
    "uneven and shuffled": np.random.default_rng(0).permutation(TURN + 0.6 * np.sin(TURN)),
    "three turns": np.linspace(0, 6 * np.pi, 180, endpoint=False),
    "short, backwards through zero": np.linspace(1.0, -3.0, 180),
}


@pytest.mark.parametrize("detector", ["flat", "arc"])
@pytest.mark.parametrize("scan", SCANS)
def test_a_disc_has_its_attenuation(scan, detector):
    geometry = dh.FanBeam(
        120,
        200,
        angles=SCANS[scan],
        num_bins=255,
        bin_size=0.55,
        offset=0.25,
        detector=detector,
        subsamples=4,
    )
    data = dh.Projector(geometry)(dh.Ellipse((25, 25), attenuation=0.02, center=(6, -5)))
    image = dh.FBP(dh.Hann(0.5))(data, geometry, dh.Grid((21, 20), pixel_size=1.2, center=(6, -5)))
    np.testing.assert_allclose(image, 0.02, rtol=5e-3)


def ball_scan(angles=TURN, detector="flat"):
    geometry = dh.ConeBeam(
        100,
        170,
        angles=angles,
        num_bins=96,
        bin_size=1.3,
        num_rows=96,
        row_size=1.3,
        detector=detector,
        subsamples=2,
    )
    return dh.Projector(geometry)(dh.Ellipsoid((28, 28, 28), attenuation=0.02)), geometry


@pytest.mark.parametrize(
    "reconstruction, scan, detector",
    [
        (dh.FDK(dh.Hann(0.6)), "full", "flat"),
        (dh.FDK(dh.Hann(0.6), row_filter=dh.Hann(0.7)), "uneven and shuffled", "arc"),
        (dh.FDK(dh.Hann(0.6)), "short, backwards through zero", "flat"),
        (dh.HuFDK(dh.Hann(0.6)), "full", "flat"),
    ],
)
def test_a_ball_has_its_attenuation_in_the_mid_plane(reconstruction, scan, detector):
    image = reconstruction(*ball_scan(SCANS[scan], detector), dh.Grid((1, 11, 12), pixel_size=2.0))
    np.testing.assert_allclose(image, 0.02, rtol=5e-3)


def test_hus_term_removes_most_of_the_drop_along_the_axis():
    grid = dh.Grid((1, 1, 1), pixel_size=1.0, center=(0, 0, 20))
    fdk, hu = (
        float(kind(dh.Hann(0.6))(*ball_scan(), grid).sum()) / 0.02 - 1
        for kind in (dh.FDK, dh.HuFDK)
    )
    assert fdk < -0.04 and abs(hu) < abs(fdk) / 2


@pytest.mark.parametrize(
    "make, reconstruction, grid",
    [
        (small_fan, dh.FBP(dh.Hann(0.8)), dh.Grid((37, 41), pixel_size=1.7, center=(3, 1))),
        (
            small_fan,
            dh.FBP(dh.SplineFilter(np.random.default_rng(0).random((13, 5)))),
            dh.Grid((300, 310), pixel_size=0.2),
        ),
        (
            small_cone,
            dh.FDK(row_filter=dh.Hann(0.8)),
            dh.Grid((50, 61, 47), pixel_size=(0.9, 0.7, 0.6)),
        ),
        (small_cone, dh.FDK(), dh.Grid((200, 21, 23), pixel_size=(2, 2, 0.13))),
        (small_cone, dh.HuFDK(), dh.Grid((9, 12, 11), pixel_size=3.9, slice_thickness=2.5)),
    ],
)
def test_the_transpose_is_exact_past_the_detectors_edges(make, reconstruction, grid):
    geometry, rng = make().geometry, np.random.default_rng(1)
    data, image = rng.normal(size=geometry.data_shape), rng.normal(size=grid.shape)
    forward, back = (
        reconstruction(data, geometry, grid),
        reconstruction.transpose(image, geometry, grid),
    )
    assert np.vdot(forward, image) == approx(np.vdot(data, back), rel=1e-11)


@pytest.mark.parametrize("make, shape", [(small_fan, (150, 141)), (small_cone, (14, 13, 12))])
def test_whole_grids_match_the_dense_reference_in_the_datas_dtype(make, shape):
    study = make().replace({"roi": dh.Grid(shape, pixel_size=45 / shape[0])})
    data = np.random.default_rng(0).normal(size=study.geometry.data_shape)
    expected = (dense.reconstruction_matrix(study) @ data.ravel()).reshape(shape)
    for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 3e-5)):
        image = study.reconstruction(data.astype(dtype), study.geometry, study.roi)
        assert image.dtype == dtype
        np.testing.assert_allclose(image, expected, atol=tolerance * abs(expected).max())


def test_a_thick_slice_is_the_mean_of_thin_ones():
    geometry = small_cone().geometry
    data = np.random.default_rng(0).normal(size=geometry.data_shape)
    center = (1.0, 2.0, 10.0)
    thick = dh.FDK()(
        data, geometry, dh.Grid((1, 3, 4), pixel_size=1.0, center=center, slice_thickness=6.0)
    )
    thin = dh.FDK()(data, geometry, dh.Grid((3000, 3, 4), pixel_size=(1, 1, 0.002), center=center))
    np.testing.assert_allclose(thick[0], thin.mean(axis=0), atol=1e-5 * abs(thick).max())


def test_a_row_filter_smooths_the_rows():
    geometry, grid = small_cone().geometry, small_cone().grid
    data = np.random.default_rng(0).normal(size=geometry.data_shape)
    u, v = dense.detector(geometry)
    cosine = 270 / np.sqrt(270**2 + u[:, None, :] ** 2 + v[:, :, None] ** 2)
    smoothed = (
        np.apply_along_axis(np.convolve, 1, cosine * data, [0.25, 0.5, 0.25], "same") / cosine
    )
    filtered = dh.FDK(row_filter=dh.Hann(1.0))(data, geometry, grid)
    np.testing.assert_allclose(filtered, dh.FDK()(smoothed, geometry, grid), atol=1e-12)


@pytest.mark.parametrize(
    "window, at_quarters",
    [
        (dh.Hann(0.5), [1, 0.5, 0, 0]),
        (dh.Hamming(0.5), [1, 0.54, 0.08, 0]),
        (dh.Cosine(0.5), [1, 0.5**0.5, 0, 0]),
        (dh.SheppLogan(0.5), [1, 8**0.5 / np.pi, 2 / np.pi, 0]),
        (dh.Butterworth(0.5, 2), [1, (17 / 16) ** -0.5, 0.5**0.5, (1 + 1.5**4) ** -0.5]),
        (dh.GaussianFilter(0.5), [1, 0.5, 2**-4, 2**-9]),
        (dh.SplineFilter([0.9, 0.4, 0.3, 0.1]), [1, 0.9, 0.4, 0.3]),
    ],
)
def test_windows_and_their_gradients(window, at_quarters):
    sampled = jax.jit(lambda window: window.sampled(64, np.float64))
    np.testing.assert_allclose(sampled(window)[:32:8], at_quarters, atol=1e-12)
    ahead, at, behind = (
        jax.tree.map(lambda x, h=h: x + 0.013 + h, window) for h in (1e-7, 0, -1e-7)
    )
    slope = jax.jit(lambda w: jax.jvp(sampled, (w,), (jax.tree.map(jnp.ones_like, w),))[1])(at)
    np.testing.assert_allclose(slope, (sampled(ahead) - sampled(behind)) / 2e-7, atol=1e-6)


def test_a_spline_follows_its_filter_and_smoothing_keeps_unit_gain():
    spline = dh.SplineFilter.from_filter(dh.Hann(0.9), num_knots=32)
    hann = dh.Hann(0.9).sampled(2048, np.float64)
    np.testing.assert_allclose(spline.sampled(2048, np.float64), hann, atol=5e-4)
    rough = spline.replace({"values[10]": 3.0})
    smooth = rough.replace({"smoothing": 0.1}).sampled(2048, np.float64)
    assert smooth[0] == approx(1) and smooth.max() < 1.2
    assert rough.roughness() > 100 * spline.roughness()


def own_fbp(data, geometry, grid, cutoff):
    return dh.FBP(dh.Hann(cutoff))(data, geometry, grid)


def test_any_linear_function_is_a_reconstruction():
    study = small_fan().replace(
        {"reconstruction": dh.LinearReconstruction(own_fbp, {"cutoff": 0.83})}
    )
    assert dh.efficiency(study) == approx(dense.figures(small_fan())[0], rel=1e-7)
    assert_gradients(study, ["reconstruction.parameters.cutoff"])


@pytest.mark.parametrize("spoil", [jnp.abs, lambda x: x + 1e-3, lambda x: jnp.clip(x, -50, 50)])
def test_a_function_that_is_not_linear_is_refused(spoil):
    crop = dh.LinearReconstruction(lambda data, geometry, grid: spoil(data[:6, :7]))
    with pytest.raises(ValueError, match="not linear"):
        small_fan().replace({"reconstruction": crop})


def test_wrong_shapes_are_named():
    study = small_fan()
    with pytest.raises(ValueError, match=r"data must have shape \(13, 91\)"):
        study.reconstruction(np.zeros((91, 13)), study.geometry, study.grid)
    with pytest.raises(ValueError, match="must be a Grid"):
        study.reconstruction(np.zeros((13, 91)), study.geometry, study.roi)
    with pytest.raises(ValueError, match="returned shape"):
        study.replace({"reconstruction": dh.LinearReconstruction(lambda data, *_: data)})


def test_the_projector_and_fbp_jit_grad_and_vmap_alone():
    study = small_fan()
    project, reconstruct = jax.jit(dh.Projector(study.geometry)), jax.jit(study.reconstruction)

    def mean(attenuation):
        data = project(study.task.background.replace({"attenuation": attenuation}))
        return reconstruct(data, study.geometry, study.grid).mean()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(mean)))(jnp.array([0.01, 0.02]))
    np.testing.assert_allclose(values, [0.01, 0.02], rtol=0.01)
    np.testing.assert_allclose(slopes, values / np.array([0.01, 0.02]))

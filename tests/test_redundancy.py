"""One continuous rule shares each line among the rays that measure it."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.geometry import Patch
from diffho.measurement import Layout, Scan
from diffho.reconstruction.redundancy import ray_weights

from .cases import approx, assert_gradients, small_fan

ANGLES = "geometry.angles"


def efficiency(degrees=None, radians=None, **changes):
    angles = np.deg2rad(degrees) if radians is None else radians
    return float(dh.efficiency(dh.presets.microcalcification().replace({ANGLES: angles} | changes)))


def test_rounded_angles_of_three_turns_give_what_one_turn_does():
    assert efficiency(radians=(np.arange(150) * 2 * np.pi / 50).round(4)) == approx(0.595, abs=2e-3)


def test_a_stray_view_does_not_spoil_a_short_scan():
    short = np.arange(0, 209, 2.0)
    alone, with_stray = efficiency(short), efficiency([*short, 285])
    assert alone > 0.538 and with_stray == approx(alone, rel=0.02)


def test_there_is_no_jump_between_a_short_scan_and_a_full_one():
    ranges = np.arange(300, 353, 0.5)
    arcs = np.deg2rad([np.linspace(0, degrees, 50) for degrees in ranges])
    # A signal on the axis has no ripples of its own.
    study = dh.presets.microcalcification().replace({"task.position": (0, 0)})
    values = dh.sweep(study, {ANGLES: arcs}).efficiency.values
    assert abs(np.diff(values) / values[1:]).max() < 0.02


@pytest.mark.parametrize("redundancy", ["auto", "full"])
def test_the_end_views_of_an_arc_count_as_the_others_do(redundancy):
    # Half weight at the ends gives 0.434, and the whole gap 0.051.
    changes = {"observer": dh.NonPrewhitening(), "reconstruction.redundancy": redundancy}
    assert efficiency(np.linspace(-25, 25, 25), **changes) == approx(0.4536, abs=1e-4)


@jax.jit
def weights_of(geometry):
    scan = Scan.bare(geometry, Layout())
    return ray_weights(scan, Patch.whole(scan.views))[:, 0]


def arc_scanner(angles, offset=0.0):
    """Its bins are half a degree apart, so the ray across the circle from one is another."""
    size = 500 * np.deg2rad(0.5)
    return dh.FanBeam(
        300, 500, angles=angles, num_bins=61, bin_size=size, offset=offset, detector="arc"
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_rays_on_each_measured_line_sum_to_one(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([60, 150, 215, 300, 360, 500, 720, 1080])
    degrees = rng.permutation(rng.integers(360) + rng.choice([-1, 1]) * np.arange(count))
    offset = rng.choice([0, 5, 20, -27]) if count >= 360 else 0
    weights = np.asarray(weights_of(arc_scanner(np.deg2rad(degrees % 360), offset)))
    side = np.arange(61) - 30 + offset + 0 * degrees[:, None]
    # The line of ray (t, γ) has the direction t − γ, here in half degrees.
    direction = (2 * degrees[:, None] - side) % 720
    line = np.where(direction < 360, 1000 * direction + side, 1000 * (direction - 360) - side)
    sums = np.bincount(np.unique(line.ravel(), return_inverse=True)[1], weights.ravel())
    np.testing.assert_allclose(sums, np.deg2rad(1), rtol=1e-6)
    assert weights.min() > 0, "no view's dose is thrown away"


@pytest.mark.parametrize("offset", [0, 0.25, -0.9])
@pytest.mark.parametrize("views", [1, 2, 3, 9, 50])
def test_even_scans_have_even_weights(views, offset):
    angles = 0.3 + 2 * np.pi * np.arange(views) / views
    np.testing.assert_allclose(weights_of(arc_scanner(angles, offset)), np.pi / views, rtol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_moving_or_adding_a_view_changes_the_figure_a_little(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, rng.uniform(1, 13), 60) + rng.normal(0, 0.005, 60)
    study = small_fan().replace({ANGLES: angles, "task.signal.fwhm": 2.0})
    start, moved = dh.efficiency(study), angles + 0.01 * (np.arange(60) == rng.integers(60))
    assert dh.efficiency(study.replace({ANGLES: moved})) == approx(start, rel=0.01)
    for added in rng.uniform(0, 2 * np.pi, 5):
        assert dh.efficiency(study.replace({ANGLES: [*angles, added]})) == approx(start, rel=0.06)


SCANS = {
    "half fan": (np.arange(360.0), 90),
    "half fan, other side": (np.arange(360.0), -90),
    "short": (np.arange(0, 199, 1.0), 0),
    "short, with a stray view": (np.r_[0:209:1.0, 285], 0),
    "two turns and a bit": (np.rad2deg(np.deg2rad(np.arange(0, 800, 2.0)).round(4)), 0),
}


@pytest.mark.parametrize("detector", ["flat", "arc"])
@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("scan", SCANS)
def test_a_uniform_body_is_flat(scan, ndim, detector):
    degrees, offset = SCANS[scan]
    # A short scan must see the whole body in each view.
    bins = {"num_bins": 256, "bin_size": 1.0 if offset else 1.1, "offset": offset}
    common = {"angles": np.deg2rad(degrees), "detector": detector, "subsamples": 2} | bins
    if ndim == 2:
        geometry, method = dh.FanBeam(458, 878, **common), dh.FBP(dh.Hann(0.5))
    else:
        geometry = dh.ConeBeam(458, 878, **common, num_rows=6, row_size=4.0)
        method = dh.FDK(dh.Hann(0.5))
    grid = dh.Grid((2, 25, 25)[-ndim:], pixel_size=(5.0, 5.0, 4.0)[:ndim])
    data = dh.Projector(geometry)(dh.Ellipse((70, 70), attenuation=0.024))
    inside = np.broadcast_to(np.hypot(*grid.coordinates()[:2]) < 63, grid.shape)
    np.testing.assert_allclose(method(data, geometry, grid)[inside], 0.024, rtol=0.02)


def test_a_half_fan_study_sees_past_the_short_side():
    geometry = dh.FanBeam(458, 878, 360, num_bins=256, bin_size=1, offset=90)
    study = dh.presets.microcalcification().replace(
        {"geometry": geometry, "task.position": (50, 5)}
    )
    np.testing.assert_allclose(dh.mean_image(study, present=False), 0.024, rtol=0.02)
    result = dh.evaluate(study)
    assert result.converged and 0 < result.efficiency < 1
    with pytest.raises(ValueError, match="field of view"):
        study.replace({"task.position": (115, 0)})


def test_a_half_fan_has_its_transpose_and_is_the_same_under_jit():
    geometry, rng = small_fan().geometry.replace({"offset": -33.3}), np.random.default_rng(0)
    method, grid = dh.FBP(dh.Hamming(0.7)), dh.Grid((31, 30), pixel_size=3.0)
    data, image = rng.normal(size=geometry.data_shape), rng.normal(size=grid.shape)
    forward = method(data, geometry, grid)
    assert np.vdot(forward, image) == approx(np.vdot(data, method.transpose(image, geometry, grid)))
    np.testing.assert_allclose(jax.jit(method)(data, geometry, grid), forward, atol=1e-12)


def test_gradients_in_the_angles_and_offset_of_an_even_short_scan():
    study = small_fan().replace({ANGLES: np.linspace(0, 4.5, 23), "geometry.offset": 1.6})
    assert_gradients(study, [ANGLES, "geometry.offset"])

"""`redundancy="parker"` gives Parker's weights, and is refused where they are not defined."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.geometry import Patch
from diffho.measurement import Layout, Scan
from diffho.reconstruction.redundancy import ray_weights

from .cases import assert_gradients, small_fan
from .test_redundancy import arc_scanner

PARKER = dh.FBP(dh.Hann(0.5), redundancy="parker")


@jax.jit
def compute_weights(geometry):
    scan = Scan.bare(geometry, Layout())
    return ray_weights(scan, Patch.whole(scan.views), redundancy="parker")[:, 0]


@pytest.mark.parametrize("start, direction", [(0, 1), (117, 1), (300, -1)])
@pytest.mark.parametrize("arc", [212, 270])
def test_weights_match_parkers_formula(arc, start, direction):
    degrees = np.random.default_rng(0).permutation(arc + 1)
    weights = compute_weights(arc_scanner(np.deg2rad((start + direction * degrees) % 360)))
    # Parker's conjugate ray is (β + 180° + 2γ, −γ).
    beta, gamma, delta = degrees[:, None], -direction * (np.arange(61) - 30) / 2, (arc - 180) / 2
    expected = np.select(
        [beta <= 2 * delta - 2 * gamma, beta <= 180 - 2 * gamma],
        [np.sin(np.pi / 4 * beta / (delta - gamma)) ** 2, 1],
        np.sin(np.pi / 4 * (180 + 2 * delta - beta) / (delta + gamma)) ** 2,
    )
    np.testing.assert_allclose(weights / np.deg2rad(1), expected, atol=1e-9)


@pytest.mark.slow
def test_a_minimal_short_scan_reconstructs_a_uniform_body():
    angles = np.linspace(0, np.pi + 2 * np.arctan(128 * 1.1 / 878), 200)
    geometry = dh.FanBeam(458, 878, angles=angles, num_bins=256, bin_size=1.1, subsamples=2)
    data = dh.Projector(geometry)(dh.Ellipse((55, 55), center=(10, -6), attenuation=0.024))
    grid = dh.Grid((13, 13), pixel_size=5.0, center=(10, -6))
    for scanner in (geometry, geometry.as_orbit()):
        np.testing.assert_allclose(PARKER(data, scanner, grid), 0.024, rtol=0.005)


@pytest.mark.parametrize(
    "degrees, offset, message",
    [
        (np.arange(0, 360, 5), 0, "whole circle"),
        (np.arange(0, 500, 5), 0, "whole circle"),
        (np.arange(0, 181, 5), 0, r"π plus the fan angle \(3.36\d rad\), but they cover 3.229"),
        (np.r_[0:100:5, 140:240:5], 0, "unbroken arc"),
        (np.arange(0, 240, 5), 12, "centred detector"),
    ],
)
def test_other_scans_are_refused(degrees, offset, message):
    changes = {"geometry.angles": np.deg2rad(degrees), "geometry.offset": offset}
    with pytest.raises(ValueError, match=f"redundancy='parker' needs .*{message}"):
        small_fan().replace(changes | {"reconstruction": PARKER})


@pytest.mark.slow
def test_traced_angles_have_gradients_and_give_nan_if_the_arc_is_too_short():
    angles = np.linspace(0, 4.0, 13)
    study = small_fan().replace({"geometry.angles": angles, "reconstruction": PARKER})
    assert_gradients(study, ["geometry.angles"])
    function = dh.function_of(study, ["geometry.angles"], objective=dh.snr)
    assert np.isnan(function.value_and_grad({"geometry.angles": angles / 2})[0])

"""Pixel values from RTK 2.7's FDKConeBeamReconstructionFilter, with its default ramp.

They were made by `rtk_work` in experiments/benchmarks/peers_worker.py, from the analytic
projections below in float32. RTK was given the fan beam as two equal rows, 0.01 mm apart.
"""

import numpy as np
import pytest

import diffho as dh

from .orbits import scanners

BALL = dh.Ellipsoid((30.0, 24.0, 27.0), attenuation=0.02, center=(3.0, -2.0, 4.0), angle=0.5)
SPOT = dh.Gaussian(fwhm=9.0, attenuation=0.03, center=(-10.0, 8.0, -6.0))
ROW = {"num_bins": 48, "bin_size": 4.0, "offset": 1.25}
FAN = dh.FanBeam(200.0, 380.0, 36, **ROW)
CONE = dh.ConeBeam(200.0, 380.0, 36, **ROW, num_rows=40, row_size=4.0, row_offset=-0.75)

FAN_VALUES = {
    (10, 10): 2.0016404e-02,
    (12, 6): 2.8157812e-02,
    (9, 11): 1.9992154e-02,
    (4, 13): 1.9946447e-02,
    (1, 16): -2.8720524e-04,
    (18, 3): -9.9104119e-04,
    (9, 0): -8.6745259e-04,
}
CONE_VALUES = {
    (10, 10, 10): 2.0000633e-02,
    (7, 12, 6): 4.5412652e-02,
    (2, 9, 11): 1.0902119e-02,
    (17, 4, 13): 1.6775254e-02,
    (11, 1, 16): -6.5691449e-04,
    (14, 18, 3): 1.2548879e-04,
    (9, 9, 0): -5.0392607e-04,
}


@pytest.mark.parametrize(
    "method, geometry, expected", [(dh.FBP, FAN, FAN_VALUES), (dh.FDK, CONE, CONE_VALUES)]
)
def test_the_ramp_reconstruction_is_rtks(method, geometry, expected, agrees):
    data = dh.Projector(geometry)(BALL + SPOT)
    grid = dh.Grid((20,) * geometry.ndim, pixel_size=3.0)
    image = np.asarray(method(dh.Ramp())(data, geometry, grid))
    found = [image[index] for index in expected]
    ours, theirs = max(zip(found, expected.values(), strict=True), key=lambda x: abs(x[0] - x[1]))
    agrees("RTK", f"{method.__name__}, the worst of 7 pixels (1/mm)", ours, theirs, abs=1e-5 * 0.02)


# From RTK's JosephForwardProjectionImageFilter, on the files that `write_rtk_geometry` wrote.
PROJECTIONS = {
    "helix": {
        (67, 2, 12): 5.2088399,
        (56, 2, 28): 7.6846061,
        (49, 7, 27): 7.1322083,
        (37, 7, 11): 3.7282333,
        (39, 6, 14): 7.6269093,
        (22, 7, 27): 6.8869486,
        (26, 4, 26): 9.224514,
    },
    "tilted": {
        (6, 5, 24): 2.3303874,
        (4, 14, 18): 11.815269,
        (3, 17, 27): 8.8524981,
        (1, 24, 22): 6.8449526,
        (2, 8, 32): 2.6753416,
        (0, 11, 22): 9.4869585,
        (0, 16, 30): 4.3011389,
    },
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections_off_the_circle_are_rtks(name, agrees):
    image = np.pad(np.random.default_rng(0).uniform(size=(14, 14, 14)), 2)
    data = np.asarray(dh.Projector(scanners()[name])(dh.Voxels(image, 1.25)))
    found = [data[index] for index in PROJECTIONS[name]]
    pairs = zip(found, PROJECTIONS[name].values(), strict=True)
    ours, theirs = max(pairs, key=lambda x: abs(x[0] / x[1] - 1))
    agrees("RTK", f"projection, {name}, the worst of 7 rays", ours, theirs, rel=1e-6)

"""Small studies that are shifted, odd-sized and anisotropic, and checks that many tests share."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest

import diffho as dh
from diffho._core import paths

CUTOFF = "reconstruction.filter.cutoff"


def approx(expected, *tolerances, **named):
    """`pytest.approx`, which cannot take JAX arrays as they are."""
    return pytest.approx(np.asarray(expected).tolist(), *tolerances, **named)


@functools.cache
def small_fan():
    return dh.Study(
        geometry=dh.FanBeam(
            210.0, 377.0, 13, num_bins=91, bin_size=0.93, offset=0.31, subsamples=3
        ),
        measurement=dh.QuantumNoise(3e7),
        task=dh.Task(
            dh.Ellipse((17.0, 13.0), attenuation=0.03, center=(1.1, -0.7), angle=0.4),
            dh.Gaussian((0.9, 1.3), attenuation=0.1, center=(0.05, -0.1), angle=0.2),
            position=(4.3, -2.9),
        ),
        reconstruction=dh.FBP(dh.Hann(0.83)),
        roi=dh.ROI((7, 6), pixel_size=(0.71, 0.62), offset=(0.21, -0.13)),
    )


@functools.cache
def small_cone():
    return dh.Study(
        geometry=dh.ConeBeam(
            150.0, 270.0, 9, num_bins=45, bin_size=1.3, offset=-0.4, subsamples=2,
            num_rows=37, row_size=1.1, row_offset=0.7,
        ),
        measurement=dh.AffineNoise(1e-4, 2e-5),
        task=dh.Task(
            dh.Ellipsoid((11.0, 9.0, 10.0), attenuation=0.03, center=(0.5, -0.4, 0.3), angle=0.3),
            dh.Gaussian((1.1, 1.4, 0.9), attenuation=0.1, center=(0.05, -0.1, 0.02)),
            position=(2.3, -1.9, 3.4),
        ),
        reconstruction=dh.FDK(dh.Hann(0.91)),
        roi=dh.ROI((5, 4, 3), pixel_size=(0.9, 1.0, 0.8), offset=(0.2, -0.1, 0.3)),
    )  # fmt: skip


def leaf_paths(study):
    return [path for path, leaf in paths.walk(study) if eqx.is_inexact_array(leaf)]


def assert_gradients(study, names, objective=dh.snr, rel=2e-4):
    """Reverse mode against central differences, along a random direction in each leaf."""
    function = dh.function_of(study, names, objective=objective)
    start = {path: np.asarray(value) for path, value in function.start.items()}
    value, gradients = jax.device_get(function.value_and_grad(start))
    rng = np.random.default_rng(0)
    for path, x in start.items():
        # Interpolation has kinks, so steps must move shadows by far less than a bin.
        size = abs(x).max() or 1.0
        size = min(size, 1.0) if paths.unit_at(study, path) in ("mm", "rad") else size
        step = 1e-6 * size * rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1, x.shape)
        ahead, behind = (function.value_and_grad(start | {path: x + s})[0] for s in (step, -step))
        expected = float(ahead - behind) / 2
        assert np.vdot(gradients[path], step) == approx(expected, rel, 1e-12 * value), path

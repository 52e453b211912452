"""Efficiencies of penalised least squares from a separate NumPy implementation."""

import numpy as np
import pytest

import diffho as dh

from .cases import approx


@pytest.mark.slow
@pytest.mark.long_solve
@pytest.mark.parametrize(
    "views, expected",
    [
        (np.arange(180) * 2.0, [[0.889826, 0.647428], [0.929151, 0.687683]]),
        (np.arange(20) * 18.0, [[0.531859, 0.288177], [0.911670, 0.628705]]),
        (np.linspace(-25, 25, 25), [[0.437008, 0.122567], [0.729428, 0.355081]]),
    ],
    ids=["180 views", "20 views", "arc"],
)
def test_values_from_a_separate_implementation(views, expected, request):
    if request.config.getoption("--quick-compile"):
        pytest.skip("these solves take many minutes without optimised code")
    detector = {"num_bins": 128, "bin_size": 1.5, "offset": 0.25, "subsamples": 1}
    study = dh.Study(
        dh.FanBeam(400, 700, angles=np.radians(views), **detector),
        dh.QuantumNoise(1e8),
        dh.Task(
            dh.Ellipse((40, 32), attenuation=0.02),
            dh.Gaussian(4.0, attenuation=1e-4),
            position=(9, 5),
        ),
        dh.PWLS(1e5, dh.Grid((48, 48), pixel_size=2.0)),
        dh.Grid((10, 10), pixel_size=2.0, center=(10, 6)),
    )
    for strength, pair in zip((1e5, 1e7), expected, strict=True):
        for observer, value in zip((dh.Hotelling(), dh.NonPrewhitening()), pair, strict=True):
            one = study.replace({"reconstruction.strength": strength, "observer": observer})
            assert dh.efficiency(one) == approx(value, abs=2e-6)

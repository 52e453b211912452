"""A bare `attenuation` under a spectrum is resolved as water, or its use is refused."""

import numpy as np
import pytest

import diffho as dh
from diffho.study.effective_attenuation import resolve_attenuations

from .cases import approx

BEAM = dh.Spectrum([35.0, 50.0, 70.0, 95.0], [1.0, 3.0, 3.0, 1.0]).filtered("aluminium", 1.0)
THICKNESS = "measurement.spectrum.filters[0].thickness"
WATER = float(dh.Material("water").attenuation(BEAM.mean_energy()))
BARE_TASK = dh.Task(
    dh.Ellipse((60, 60), attenuation=WATER), dh.Gaussian(8.0, attenuation=WATER / 100)
)
WATER_TASK = dh.Task(dh.Ellipse((60, 60), material="water"), dh.Gaussian(8.0, hounsfield=10))
CLUTTER = dh.PowerLaw(WATER / 20, 2.0, 40.0, 20.0)


def build_study(task, **measurement_options):
    return dh.Study(
        dh.FanBeam(400, 700, 16, num_bins=48, bin_size=5.0, subsamples=2),
        dh.Polyenergetic(1e9, BEAM, num_energies=4, **measurement_options),
        task,
        dh.FBP(dh.Hann(1.0)),
        dh.ROI(3, pixel_size=4.0),
    )


def test_water_correction_returns_a_bare_attenuation():
    image = dh.mean_image(build_study(BARE_TASK, water_correction=True), present=False)
    np.testing.assert_allclose(image, WATER, 0.005)


@pytest.mark.slow
def test_energy_channels_read_bare_attenuations_as_water():
    counter = dh.PhotonCounting([20.0, 60.0])
    density_clutter = dh.PowerLaw(
        0.05, 2.0, 40.0, 20.0, materials=(dh.Material("water", 0), "water")
    )
    result, expected = (
        dh.data_snr(build_study(task.replace({"clutter": clutter}), detector=counter))
        for task, clutter in ((BARE_TASK, CLUTTER), (WATER_TASK, density_clutter))
    )
    assert result == approx(expected, 1e-5)


def test_one_channel_resolves_only_a_background_whose_hardening_matters():
    measurement = dh.Polyenergetic(1e9, BEAM)
    assert resolve_attenuations(BARE_TASK, measurement) is BARE_TASK
    task = resolve_attenuations(BARE_TASK.replace({"signal.material": "iodine"}), measurement)
    assert task.background.hounsfield == approx(1000)


@pytest.mark.parametrize(
    "changes, path",
    [
        ({"background": BARE_TASK.background}, "task.background.attenuation"),
        (
            {"background": WATER_TASK.background + dh.Voxels(np.full((2, 2), 0.01), 1.0)},
            r"parts\[1\]",
        ),
        ({"signal": BARE_TASK.signal}, "task.signal.attenuation"),
        ({"alternative": BARE_TASK.signal}, "task.alternative.attenuation"),
        ({"clutter": CLUTTER}, "task.clutter.std"),
    ],
)
def test_changing_the_spectrum_is_refused_by_name(changes, path, tmp_path):
    dh.save(build_study(WATER_TASK.replace(changes)), tmp_path / "study.toml")
    study = dh.load(tmp_path / "study.toml")
    message = f"{path}.*holds for one spectrum only"
    with pytest.raises(ValueError, match=message):
        study.replace({THICKNESS: 3.0})
    with pytest.raises(ValueError, match=message):
        dh.sweep(study, {THICKNESS: [1.0, 3.0]})
    with pytest.raises(ValueError, match=message):
        dh.optimize(study, {THICKNESS: (1.0, 3.0)})


def test_the_spectrum_may_change_with_the_attenuations():
    changes = {THICKNESS: 3.0, "task.background.attenuation": 0.02, "task.signal.hounsfield": 10}
    assert build_study(BARE_TASK).replace(changes).get(THICKNESS) == 3
    assert build_study(BARE_TASK).replace({"measurement.spectrum.calibration": 2.0})

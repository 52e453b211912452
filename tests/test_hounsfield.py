"""The scale of HU does not depend on truncation."""

import numpy as np
import pytest

import diffho as dh
from diffho.phantoms import TissueVoxels
from diffho.study.hounsfield import shown_units, water_reading

from .cases import approx

WATER = float(dh.Material("water").attenuation(60.0))
BODY = dh.Ellipse((160, 130), center=(6, -4), material="water")


def build_study(bin_size, background=BODY, measurement=None, view_count=48, **geometry_options):
    beam = dh.Polyenergetic(mas=200.0, spectrum=dh.Spectrum([60.0], [1e6], calibration=1.0))
    return dh.Study(
        dh.FanBeam(
            570, 1040, view_count, num_bins=96, bin_size=bin_size, row_size=5.0, subsamples=2,
            **geometry_options,
        ),
        measurement or beam,
        dh.Task(background, dh.Gaussian(6.0, attenuation=2e-4)),
        dh.FBP(dh.Hann(1.0)),
        dh.ROI(3, pixel_size=2.0),
        headroom=4.0,
    )  # fmt: skip


@pytest.mark.slow
def test_pixel_noise_ignores_truncation():
    # The field of view is 105 mm, in a body of 320 mm.
    study = build_study(2.0)
    deviation = np.sqrt(np.diag(dh.ROICovariance(study).matrix()).mean())
    assert dh.pixel_noise(study) == approx(1000 * deviation / WATER, 0.005)


@pytest.mark.slow
def test_scale_with_beam_hardening_is_the_same_for_any_field_of_view():
    spectrum = dh.Spectrum([40.0, 60.0, 90.0], [1e6, 2e6, 1e6], calibration=1.0)
    beam = dh.Polyenergetic(mas=200.0, spectrum=spectrum, num_energies=3)
    expected, *scales = (shown_units(build_study(x, measurement=beam))[0] for x in (7.0, 4.0, 2.0))
    assert scales == approx([expected] * 2, 0.005)


@pytest.mark.slow
def test_water_reading_of_a_truncated_half_fan_orbit():
    study = build_study(2.0, offset=30.0)
    orbit = study.replace({"geometry": study.geometry.as_orbit()})
    assert water_reading(orbit) == approx(WATER, 0.01)


def test_water_reading_in_an_imported_lung_is_water_at_the_reference_energy():
    radius = np.hypot(*8.0 * np.indices((40, 40)) - 156)
    water = float(dh.Material("water").attenuation(80.0))
    values = water * np.select([radius < 60, radius < 140], [0.15, 1.0], 0.002)
    image = TissueVoxels(values, 8.0, energy=80.0)
    # Fewer views than bins would alias the voxels' stepped outline into the ROI.
    study = build_study(3.0, image, dh.QuantumNoise(1e10), view_count=256)
    assert water_reading(study) == approx(water, 0.01)

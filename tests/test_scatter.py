"""Scatter's noise, the water correction, and noise in HU."""

import jax
import numpy as np
import pytest

import diffho as dh

from .cases import approx, assert_gradients
from .test_dose import ALUMINIUM, BOWTIE, CURRENT, MAS, breast

SCATTER = "measurement.scatter"


def with_scatter(scatter, **changes):
    return breast().replace({SCATTER: scatter, "measurement.blank_scan_noise": False} | changes)


def test_a_stated_ratio_and_a_grid_change_the_snr_as_the_textbook_says():
    grid = dh.AntiScatterGrid(primary=0.7, scatter=0.15)
    clean, gridded = (
        dh.data_snr(with_scatter(x)) ** 2 for x in (None, dh.Scatter(ratio=2.0, grid=grid))
    )
    assert gridded / clean == approx(0.7**2 / (0.7 + 2.0 * 0.15))
    assert dh.scatter_to_primary(with_scatter(dh.Scatter(ratio=2.0, grid=grid)))[0] == approx(3 / 7)


def cone(**changes):
    geometry = dh.ConeBeam(400, 500, 6, num_bins=25, bin_size=6.0, num_rows=15, row_size=8.0)
    counter = {"measurement.detector": dh.PhotonCounting(), "task.signal.fwhm": 1.0}
    study = with_scatter(
        dh.Scatter(), geometry=geometry, reconstruction=dh.FDK(), roi=dh.ROI(2, pixel_size=4.0)
    )
    return study.replace(counter | changes)


@pytest.mark.transport
def test_computed_scatter_is_the_noise_and_follows_the_air_gap_and_the_cone():
    study = cone()
    ratio = dh.scatter_to_primary(study).mean()
    clean = dh.data_snr(study.replace({SCATTER: None}))
    assert (clean / dh.data_snr(study)) ** 2 == approx(1 + ratio, 0.02)
    twice = {"source_to_detector": 1000, "bin_size": 12.0, "row_size": 16.0}
    far = dh.scatter_to_primary(study.replace({f"geometry.{k}": x for k, x in twice.items()}))
    low = dh.scatter_to_primary(study.replace({"geometry.row_size": 2.0}))
    assert far.mean() < 0.4 * ratio and 0.2 * ratio < low.mean() < 0.5 * ratio


@pytest.mark.transport
def test_gradients_with_computed_scatter():
    grid = dh.AntiScatterGrid(0.8, 0.5)
    study = with_scatter(dh.Scatter(grid=grid, tolerance=0.05), **{"geometry.row_size": 100.0})
    study = study.replace({"measurement.water_correction": True})
    exact = [MAS, CURRENT, ALUMINIUM, BOWTIE, f"{SCATTER}.grid.scatter", f"{SCATTER}.grid.primary"]
    assert_gradients(study, exact)


@pytest.mark.transport
def test_the_derivative_of_scatter_in_the_air_gap():
    study, path = cone(), "geometry.source_to_detector"

    def ratio(distance):
        return dh.scatter_to_primary(study.replace({path: distance})).mean()

    assert jax.grad(ratio)(520.0) == approx((ratio(535.0) - ratio(505.0)) / 30, 0.15)


def water_disc(is_corrected):
    energies = np.arange(20.0, 121, 2)
    beam = dh.Spectrum(energies, (121 - energies) / energies).filtered("aluminium", 5.0)
    bowtie = dh.Bowtie([25.0, 8.0, 0.0, 8.0, 25.0], 0.3)
    return dh.Study(
        dh.FanBeam(570, 1040, 90, num_bins=256, bin_size=2.6, offset=0.25, subsamples=3),
        dh.Polyenergetic(1e12, beam, bowtie=bowtie, water_correction=is_corrected),
        dh.Task(dh.Ellipse((150, 150), material="water"), dh.Gaussian(5.0, hounsfield=10)),
        dh.FBP(dh.Hann(0.7)),
        dh.Grid((1, 14), pixel_size=10.0, center=(65, 0)),
    )


def test_water_correction_makes_a_disc_flat():
    cupped, flat = (dh.mean_image(water_disc(x), present=False) for x in (False, True))
    water = dh.Material("water").attenuation(water_disc(True).measurement.spectrum.mean_energy())
    assert 1000 * np.ptp(cupped) / cupped.mean() > 20
    assert abs(1000 * (flat / water - 1)).max() < 3


def test_water_correction_leaves_the_datas_snr():
    corrected = breast().replace({"measurement.water_correction": True})
    assert dh.data_snr(corrected) == approx(dh.data_snr(breast()), 1e-9)


def test_pixel_noise_is_the_deviation_over_what_water_would_read():
    study = breast().replace(
        {
            "task.background": breast().task.background
            + dh.Ellipse((5, 5), center=(-20, 0), material="bone")
        }
    )
    water = breast().replace({"task.background.material": "water"})
    deviation = np.sqrt(np.diag(dh.ROICovariance(study).matrix()).mean())
    expected = 1000 * deviation / dh.mean_image(water, present=False).mean()
    assert dh.pixel_noise(study) == approx(expected, 1e-4)

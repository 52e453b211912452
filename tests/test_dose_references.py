"""Photon transport against published Monte Carlo results and measured doses."""

import math

import numpy as np
import pytest

import diffho as dh

from .cases import approx

MILLIJOULES_PER_EV = 1.602176634e-16
PMMA = dh.Material("pmma", 1.19)


def study_of(geometry, measurement, body):
    task = dh.Task(body, dh.Gaussian(fwhm=5.0, attenuation=0.001))
    algorithm = dh.FBP() if geometry.ndim == 2 else dh.FDK()
    return dh.Study(geometry, measurement, task, algorithm, dh.ROI(2, pixel_size=2.0))


def isotropic(energy):
    return {"mas": 1.0, "spectrum": dh.Spectrum([energy], [1.0], calibration=1.0)}


def case_4_per_photon(region, tolerance):
    """In eV. The report's air takes 1% of the beam."""
    geometry = dh.FanBeam(600, 1200, 36, num_bins=64, bin_size=10.0, row_size=20.0)
    body = dh.Cylinder((160, 160), 3000, material=PMMA)
    study = study_of(geometry, dh.Polyenergetic(**isotropic(56.4)), body)
    solid_angle = 4 * math.atan(160 * 5 / (600 * math.hypot(160, 5, 600)))
    energy = dh.dose(study, within=region, tolerance=tolerance)
    return 0.99 * energy / (1e6 * solid_angle * MILLIJOULES_PER_EV)


@pytest.mark.parametrize("z, expected", [(0, 11592), (10, 2577), (20, 1767), (30, 1331)])
@pytest.mark.transport
def test_tg195_case_4_discs(z, expected, agrees):
    disc = dh.Cylinder((160, 160), 10, center=(0, 0, z), material=PMMA)
    found = case_4_per_photon(disc, 0.005)
    agrees("TG-195", f"case 4, disc at z = {z} mm (eV a photon)", found, expected, rel=0.02)


@pytest.mark.transport
@pytest.mark.parametrize("x, expected", [(0, 12.14), (150, 35.24)])
def test_tg195_case_4_rods(x, expected, agrees):
    rod = dh.Cylinder((5, 5), 100, center=(x, 0, 0), material=PMMA)
    found = case_4_per_photon(rod, 0.02)
    agrees("TG-195", f"case 4, rod at x = {x} mm (eV a photon)", found, expected, rel=0.05)


@pytest.mark.transport
def test_tg195_case_2_scatter_to_primary(agrees):
    # Along the beam, which runs down y, the slab spans 1,550 to 1,750 mm from the source.
    geometry = dh.ConeBeam(
        1650, 1800, angles=[0.0], num_bins=13, bin_size=30.0, num_rows=13, row_size=30.0
    )
    slab = dh.Voxels(np.ones((78, 40, 78)), pixel_size=5.0, material=dh.Material("water", 1.03))
    beam = dh.Polyenergetic(**isotropic(56.4), scatter=dh.Scatter(tolerance=0.015))
    found = dh.scatter_to_primary(study_of(geometry, beam, slab))[0]
    agrees("TG-195", "case 2, scatter over primary", found, 3.63, rel=0.05)


@pytest.mark.transport
def test_absorbed_fractions_of_a_breast():
    far, pitch = 1e5, 140 / 8
    geometry = dh.ConeBeam(far, far, 1, num_bins=8, bin_size=pitch, num_rows=6, row_size=pitch)
    breast = dh.Cylinder((70, 70), 105, material="breast")
    fractions = {20: 0.871, 25: 0.753, 30: 0.620, 40: 0.417, 50: 0.308, 60: 0.255, 80: 0.221}
    for energy, expected in fractions.items():
        absorbed = dh.QuantumNoise(1e9, energy=energy).absorbed_energy(breast, geometry)
        assert absorbed / (1e12 * energy * MILLIJOULES_PER_EV) == approx(expected, 0.03)


@pytest.mark.parametrize("kvp, hvl, expected", [(49, 1.40, 0.372), (80, None, 0.573)])
@pytest.mark.transport
def test_glandular_dose_per_air_kerma(kvp, hvl, expected, agrees):
    beam = dh.breast_ct_spectrum(min_kvp=kvp, max_kvp=kvp + 1) if kvp == 80 else None
    if beam is None:
        beam = dh.breast_ct_spectrum(min_kvp=45, max_kvp=80).replace({"kvp": kvp})
        thicknesses = np.linspace(1, 2.5, 4)
        layers = [beam.replace({"filters[1].thickness": x}).half_value_layer() for x in thicknesses]
        beam = beam.replace({"filters[1].thickness": np.interp(hvl, layers, thicknesses)})
    geometry = dh.ConeBeam(650, 900, 8, num_bins=16, bin_size=15.0, num_rows=16, row_size=12.0)
    breast = dh.Cylinder((70, 70), 105, material="hammerstein breast")
    study = study_of(geometry, dh.Polyenergetic(mas=10.0, spectrum=beam), breast)
    found = dh.glandular_dose(study) / dh.air_kerma(study)
    agrees(
        "Sarno and others", f"glandular dose over air kerma, {kvp} kVp", found, expected, rel=0.05
    )


@pytest.mark.parametrize(
    "kvp, degrees, filters, photons, kerma",
    [
        (80, 12, [("beryllium", 0.8), ("aluminium", 2.5)], 1.487e6, 0.0798),
        (120, 7, [("aluminium", 7.0)], 1.934e6, 0.0689),
    ],
)
def test_output_and_air_kerma_are_spekpys(kvp, degrees, filters, photons, kerma, agrees):
    beam = dh.TubeSpectrum(
        kvp,
        filters=[dh.Layer(*layer) for layer in filters],
        anode_angle=math.radians(degrees),
        min_kvp=kvp,
        max_kvp=kvp,
    )
    geometry = dh.FanBeam(500, 1000, 4, num_bins=9, bin_size=2.0, row_size=3.0)
    study = study_of(
        geometry, dh.Polyenergetic(mas=8.0, spectrum=beam), dh.Ellipse((3, 3), hounsfield=1)
    )
    assert study.measurement.photons_per_ray(geometry)[0] == approx(photons * 2 * 6, 0.03)
    found = dh.air_kerma(study) / (8 * 4)
    agrees("SpekPy", f"air kerma at 1 m, {kvp} kVp (mGy/mAs)", found, kerma, rel=0.03)


@pytest.mark.transport
def test_ctdi_trends_after_calibrating_the_filter(agrees):
    # That scanner's filters are not public. The 9 mm is a calibration: it was chosen to match these
    # values' trend in kVp, so only the ratio of head to body is an independent check.
    changes = {"measurement.mas": 100, "measurement.spectrum.filters[0].thickness": 9.0}
    study = dh.presets.abdomen().replace(changes)
    published = {"body": [1.92, 4.01, 6.69, 9.75], "head": [4.5, 8.87, 14.3, 20.2]}
    found = {
        phantom: np.array(
            [
                dh.ctdi(study.replace({"measurement.spectrum.kvp": kvp}), phantom, tolerance=0.01)
                for kvp in (80, 100, 120, 140)
            ]
        )
        for phantom in published
    }
    for phantom, values in published.items():
        for kvp, ours, theirs in zip((80, 100, 120, 140), found[phantom], values, strict=True):
            quantity = f"CTDIvol, {phantom}, {kvp} kVp (mGy/100 mAs)"
            agrees("Dinwiddie and others", quantity, ours, theirs, rel=0.25)
        assert found[phantom] / found[phantom][2] == approx(np.divide(values, values[2]), 0.1)
    assert found["head"] / found["body"] == approx(np.divide(*[*published.values()][::-1]), 0.1)

"""Dose, scatter, clutter and PWLS with each other, and on every orbit."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.measurement.collimation import Collimation

from .cases import approx, assert_gradients
from .orbits import BODY, scanners, study_on

ORBITS = ["helix", "stationary cone", "tilted", "parallel", "orbit"]
CLUTTER = dh.PowerLaw(0.003, 2.0, 12.0, 8.0)


def coarse(name, **changes):
    roi = dh.ROI(2, pixel_size=3.0)
    return study_on(name).replace({"roi": roi, "task.signal.fwhm": 4.0} | changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ORBITS)
def test_pwls_on_every_orbit_matches_explicit_matrices(name):
    ndim = scanners()[name].ndim
    field = dh.Grid((5,) * ndim, pixel_size=5.0, center=BODY.center[:ndim])
    roi = dh.Grid((3,) * ndim, pixel_size=5.0, center=field.center)
    study = coarse(name, reconstruction=dh.PWLS(1e5, field), roi=roi)
    project = dh.Projector(study.geometry)
    impulses = np.eye(field.size).reshape(-1, *field.shape)
    rays = np.array([np.ravel(project(dh.Voxels(x, 5.0, center=field.center))) for x in impulses])
    under = np.ravel(project(BODY))
    signal = np.ravel(project(study.task.signal.moved(study.task.position)))
    weights = 3e8 / under.size / (np.exp(under) + 1)
    variance = ((np.exp(under + signal) + np.exp(under)) / 2 + 1) * under.size / 3e8
    steps = [np.diff(impulses, axis=axis + 1).reshape(field.size, -1) for axis in range(ndim)]
    hessian = rays * weights @ rays.T + 1e5 * sum(x @ x.T for x in steps)
    inner = np.arange(field.size).reshape(field.shape)[(slice(1, 4),) * ndim].ravel()
    matrix = np.linalg.solve(hessian, rays * weights)[inner]
    image = matrix @ signal
    expected = image @ np.linalg.solve(matrix * variance @ matrix.T, image)
    assert dh.snr_squared(study) == approx(expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["helix", "stationary cone", "parallel", "tilted"])
def test_clutter_on_every_orbit_lowers_the_snr(name):
    method = {"reconstruction": dh.PWLS(1e6)} if name in ("tilted", "parallel") else {}
    study = coarse(name, **method)
    found = dh.evaluate(study.replace({"task.clutter": CLUTTER}))
    assert found.converged and 0 < found.efficiency < 1
    assert found.data_snr < 0.8 * dh.data_snr(study)


@pytest.mark.slow
def test_turning_the_scanner_into_an_orbit_keeps_the_clutter():
    study = coarse("stationary cone", **{"task.clutter": CLUTTER})
    free = study.replace({"geometry": study.geometry.as_orbit(), "reconstruction": dh.PWLS()})
    assert dh.data_snr(free) == approx(dh.data_snr(study), 1e-3)


@pytest.mark.slow
def test_gradients_with_mas_scatter_clutter_and_pwls_together():
    beam = dh.Polyenergetic(
        mas=5.0,
        spectrum=dh.Spectrum([30.0, 60.0], [1e5, 2e5], calibration=1.0),
        scatter=dh.Scatter(ratio=0.4),
        water_correction=True,
    )
    clutter = dh.PowerLaw(0.2, 2.0, 12.0, 4.0, materials=("adipose", "glandular"))
    study = coarse("stationary fan", measurement=beam, reconstruction=dh.PWLS(1e6, tolerance=1e-10))
    study = study.replace({"task.clutter": clutter, "task.background.material": "breast"})
    paths = ["measurement.mas", "measurement.scatter.ratio", "task.clutter.std", "geometry.angles"]
    assert_gradients(study, [*paths, "reconstruction.strength"], rel=2e-3)
    assert dh.pixel_noise(study) == approx(dh.pixel_noise(study.replace({"task.clutter": None})))


def tube_on(geometry, body, **options):
    beam = dh.Polyenergetic(
        mas=100.0, spectrum=dh.Spectrum([60.0], [1e6], calibration=1.0), **options
    )
    task = dh.Task(body, dh.Gaussian(10.0, hounsfield=10))
    return dh.Study(geometry, beam, task, dh.PWLS(), dh.ROI(2, pixel_size=20.0))


PANEL = {"num_bins": 32, "bin_size": 12.0, "num_rows": 4, "row_size": 9.0}
TURNS = 2 * np.pi * np.arange(240) / 24


@pytest.mark.transport
def test_ctdi_is_inversely_proportional_to_the_pitch():
    water = dh.Ellipse((80, 80), material="water")
    axial, helical = (
        tube_on(dh.ConeBeam(500, 900, angles=angles, table_feed=feed, **PANEL), water)
        for angles, feed in ((TURNS % (2 * np.pi), 0.0), (TURNS, 30.0))
    )
    # Ten turns at a pitch of 1.5 spread the same charge over fifteen widths of the beam.
    assert dh.ctdi(helical, "head") == approx(dh.ctdi(axial, "head") / 15, 0.02)


@pytest.mark.transport
def test_on_a_helix_only_the_current_over_the_body_gives_it_dose_and_scatter():
    geometry = dh.ConeBeam(500, 900, angles=TURNS, table_feed=40.0, **PANEL)
    ball = dh.Ellipsoid((60, 60, 60), material="water")
    study = tube_on(geometry, ball, tube_current=np.ones(240), scatter=dh.Scatter(tolerance=0.05))
    # The first two turns are over 120 mm from the ball's middle, and now take half of the charge.
    early = study.replace({"measurement.tube_current": np.r_[np.full(48, 4.0), np.ones(192)]})
    assert dh.dose(early) == approx(dh.dose(study) * 240 / 384, 0.01)
    ratios = dh.scatter_to_primary(study)
    assert ratios[:48].max() == 0 and ratios[110:130].mean() > 0.02


@pytest.mark.transport
def test_a_ball_absorbs_the_same_from_any_direction():
    ball, panel = dh.Ellipsoid((60, 60, 60), material="water"), PANEL | {"num_rows": 32}
    level = dh.ConeBeam(500, 900, 6, **panel)
    expected = dh.dose(tube_on(level, ball))
    tilted = level.replace({"tilt": np.linspace(-1.2, 1.2, 6)}).as_orbit()
    assert dh.dose(tube_on(tilted, ball)) == approx(expected, 0.02)
    assert dh.air_kerma(tube_on(tilted, ball)) == approx(dh.air_kerma(tube_on(level, ball)))


@pytest.mark.transport
def test_a_parallel_beam_is_absorbed_as_a_far_sources_is():
    geometry = dh.ParallelBeam(3, num_bins=8, bin_size=17.5, num_rows=6, row_size=17.5)
    breast = dh.Cylinder((70, 70), 105, material="breast")
    absorbed = dh.QuantumNoise(1e9, energy=30.0).absorbed_energy(breast, geometry)
    assert absorbed / (30e9 * 1.602176634e-13) == approx(0.620, 0.03)


def test_a_parallel_beam_has_no_mas():
    with pytest.raises(ValueError, match="photons in place of mas"):
        tube_on(scanners()["parallel"], BODY)


def test_scatter_is_not_computed_on_a_detector_inside_the_body():
    with pytest.raises(ValueError, match="detector lies inside the body"):
        tube_on(dh.ConeBeam(500, 505, 6, **PANEL), BODY, scatter=dh.Scatter())


def test_a_helix_is_calibrated_with_its_table_at_rest():
    with pytest.raises(ValueError, match="table_feed=0"):
        dh.calibrated(
            tube_on(dh.ConeBeam(500, 900, angles=TURNS, table_feed=30.0, **PANEL), BODY), 5.0
        )


def test_a_bowtie_is_as_wide_for_dose_in_a_tilted_view():
    level = dh.ConeBeam(500, 900, 3, **PANEL)
    limits = [Collimation.of(x).fan_limits() for x in (level, level.replace({"tilt": 0.5}))]
    assert np.array(limits).tolist() == [approx([-192 / 900, 192 / 900])] * 2


def test_two_constraints_are_refused():
    with pytest.raises(ValueError, match="one constraint"):
        dh.function_of(coarse("parallel"), ["roi.offset"], constraints=[dh.FixedPhotons(1e9)] * 2)


@pytest.mark.slow
def test_evaluations_with_readings_can_be_stacked():
    study = tube_on(dh.FanBeam(500, 900, 6, num_bins=32, bin_size=12.0), BODY)
    first, second = (dh.evaluate(study.replace({"reconstruction": dh.FBP()})) for _ in range(2))
    assert first.readings and jax.tree.map(lambda *x: np.stack(x), first, second).snr.shape == (2,)

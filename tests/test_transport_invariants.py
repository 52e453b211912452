"""Superposition, locality and symmetry of dose and scatter, and the definition of CTDIvol."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho._core.status import Fault
from diffho.measurement.collimation import Collimation
from diffho.study.data import scan_of

from .cases import approx

pytestmark = pytest.mark.transport

CURRENT, SCATTER = "measurement.tube_current", "measurement.scatter"
LINE = dh.Spectrum([60.0], [2e6], calibration=1.0)


def build_study(geometry, measurement, body, reconstruction, position=(0, 0, 0)):
    task = dh.Task(body, dh.Gaussian(fwhm=8.0, hounsfield=10), position=position[: geometry.ndim])
    return dh.Study(geometry, measurement, task, reconstruction, dh.ROI(2, pixel_size=3.0))


def build_helix(angles, feed, thickness):
    detector = {"num_bins": 48, "bin_size": 12.0, "num_rows": 4, "row_size": thickness / 2}
    return dh.ConeBeam(500, 1000, angles=angles, table_feed=feed, **detector)


def select_views(orbit, index):
    names = ("sources", "detector_centers", "bin_steps", "row_steps")
    return orbit.replace({name: getattr(orbit, name)[index] for name in names})


@pytest.mark.parametrize("seed", range(3))
def test_organ_dose_is_additive_over_a_split_of_the_views(seed):
    rng = np.random.default_rng(seed)
    orbit = build_helix(2 * np.pi * np.arange(2400) / 100, 20.0, 20.0).as_orbit()
    # Half of the views: runs of random length, some within a turn and some over several.
    runs = np.repeat(rng.random(2400), rng.choice([3, 40, 300], 2400))[:2400]
    halves = np.sort(np.argsort(runs).reshape(2, -1))
    body = dh.Ellipse((90, 70), material="water")
    organ = dh.Ellipsoid((25, 25, 30), center=(0, 40, rng.uniform(-30, 30)), attenuation=1.0)

    def compute_dose(orbit, photons, current=None):
        beam = dh.QuantumNoise(photons, tube_current=current, energy=60.0)
        study = build_study(orbit, beam, body, dh.PWLS(1.0), (0, 0, orbit.sources[0, 2]))
        return dh.dose(study, within=organ, tolerance=0.015, with_error=True)

    weights, current = (1.0, 0.1), np.empty(2400)
    current[halves[0]], current[halves[1]] = weights
    whole = compute_dose(orbit, 1e9 * current.sum(), current)
    parts = [
        compute_dose(select_views(orbit, index), 1.2e12 * weight)
        for index, weight in zip(halves, weights, strict=True)
    ]
    error = np.linalg.norm([x.error for x in (whole, *parts)])
    assert whole.error < 1.25 * 0.015 * whole.value
    assert whole.value == approx(parts[0].value + parts[1].value, abs=3 * error)


def test_scatter_near_a_shoulder_does_not_depend_on_distant_views():
    trunk = dh.Cylinder((100, 100), 200, center=(0, 0, -80), material="water")
    neck = dh.Cylinder((40, 40), 200, center=(0, 0, 120), material="water")
    beam = dh.Polyenergetic(1e13, LINE, scatter=dh.Scatter(tolerance=0.04), blank_scan_noise=False)
    ratios, snrs = [], []
    for turn_count in (2, 12):
        angles = 2 * np.pi * (np.arange(20 * turn_count + 1) / 20 - turn_count / 2)
        study = build_study(build_helix(angles, 40.0, 40.0), beam, trunk + neck, dh.HelicalFBP())
        study = study.replace({"measurement.photons": 1e10 * len(angles)})
        middle = len(angles) // 2
        ratios.append(np.asarray(dh.scatter_to_primary(study))[middle - 20 : middle + 21])
        snrs.append(dh.data_snr(study))
    assert ratios[1] == approx(ratios[0], 3 * 0.04)
    assert snrs[1] == approx(snrs[0], 0.02)


def test_scatter_between_nodes_is_that_of_the_view_in_any_order():
    angles = np.random.default_rng(0).permutation(2 * np.pi * np.arange(240) / 240)
    scanner = dh.FanBeam(500, 900, angles=angles, num_bins=48, bin_size=6.0, row_size=80.0)
    body = dh.Ellipse((70, 25), center=(5, 0), material="water")
    beam = dh.Polyenergetic(1e13, LINE, scatter=dh.Scatter())
    study = build_study(scanner, beam, body, dh.FBP(), (30, 5))
    assert study.layout.scatter.stride > 1
    alone = study.replace({"geometry.angles": angles[:6], f"{SCATTER}.tolerance": 0.005})
    assert dh.scatter_to_primary(study)[:6] == approx(dh.scatter_to_primary(alone), 3 * 0.02)


def test_noise_on_a_tomosynthesis_panel_has_the_scatter_of_each_bin():
    panel = {"num_bins": 160, "bin_size": 1.4, "num_rows": 63, "row_size": 1.4, "row_offset": 31.5}
    scanner = dh.ConeBeam(700, 700.001, angles=[-0.1, 0.1], detector="stationary", **panel)
    breast = dh.HalfEllipsoid((72, 25, 72), center=(0, 50, 0), material="breast")
    beam = dh.Polyenergetic(
        1e12, dh.Spectrum([20.0], [1.0]), detector=dh.PhotonCounting(), blank_scan_noise=False
    )
    clean = build_study(scanner, beam, breast, dh.FDK(), (0, 50, 30))
    clean = clean.replace({"task.signal.fwhm": 0.7})
    for x, z in [(10, 30), (0, 5), (0, 60), (55, 20), (40, 45)]:
        clean = clean.replace({"task.position": (x, 50, z)})
        study = clean.replace({SCATTER: dh.Scatter(tolerance=0.01)})
        # The ratio is tallied in the bin itself, and the noise is interpolated across the panel.
        expected = 1 / np.mean(1 / (1 + dh.scatter_to_primary(study)))
        assert (dh.data_snr(clean) / dh.data_snr(study)) ** 2 == approx(expected, 0.015)


def test_dose_in_a_voxel_mask_over_its_mass_is_the_dose_of_its_tissue():
    y, x = 4.0 * np.mgrid[-24.5:25, -24.5:25]
    is_lung, is_body = np.hypot(x - 30, y) < 35, np.hypot(x, y) < 95
    density = np.where(is_lung, 0.26, 1.0) * is_body
    scanner = dh.FanBeam(500, 900, 12, num_bins=48, bin_size=8.0, row_size=1.8)
    beam = dh.QuantumNoise(1e12, energy=60.0)
    voxels = build_study(scanner, beam, dh.Voxels(density, 4.0, material="water"), dh.FBP())
    lung = dh.Ellipse((35, 35), center=(30, 0), material=dh.Material("water", 0.26))
    shapes = voxels.replace({"task.background": dh.Ellipse((95, 95), material="water") + lung})

    def compute_energy(mask):
        return dh.dose(voxels, within=dh.Voxels(mask, 4.0), tolerance=0.005)

    expected = dh.dose(shapes, within=lung, tolerance=0.005) / (np.pi * 35**2)
    assert compute_energy(is_lung) / (16 * is_lung.sum()) == approx(expected, 0.025)
    assert compute_energy(is_lung) + compute_energy(~is_lung) == approx(dh.dose(voxels), 0.02)


@pytest.mark.parametrize("radii", [(80, 80), (90, 55)])
def test_a_symmetric_body_has_a_symmetric_tube_current(radii):
    view_count = 40
    scanner = dh.FanBeam(500, 900, view_count, num_bins=48, bin_size=8.0, row_size=8.0)
    beam = dh.QuantumNoise(1e11, tube_current=np.ones(view_count), energy=60.0)
    study = build_study(scanner, beam, dh.Ellipse(radii, material="water"), dh.FBP(dh.Hann(1.0)))
    best = dh.optimize(study, {CURRENT: (0.1, 5)}, constraints=[dh.FixedDose()], objective=dh.snr)
    current = best.parameters[CURRENT] / best.parameters[CURRENT].mean()
    assert best.value == approx(dh.snr(best.study), 1e-6)
    assert current == approx(np.roll(current, view_count // 2), abs=0.05)
    doses = [dh.dose(x, key=jax.random.key(5), tolerance=0.002) for x in (study, best.study)]
    assert doses[1] == approx(doses[0], 0.01)
    if radii[0] == radii[1]:
        assert best.value == approx(dh.snr(study), 0.005)
    else:
        assert best.value > 1.01 * dh.snr(study)


def test_a_gain_that_is_only_noise_returns_the_start():
    scanner = dh.FanBeam(500, 900, 32, num_bins=48, bin_size=8.0, row_size=8.0)
    beam = dh.QuantumNoise(1e11, tube_current=np.ones(32), energy=60.0)
    study = build_study(scanner, beam, dh.Ellipse((100, 100), material="water"), dh.FBP())
    free, held = {CURRENT: (0.1, 5)}, [dh.FixedDose()]
    best = dh.optimize(study, free, constraints=held, objective=dh.data_snr)
    assert best.value == approx(dh.data_snr(study), 1e-4)
    assert best.parameters[CURRENT] == approx(np.ones(32), 0.01)


def test_an_optimum_with_scatter_has_the_value_and_dose_of_its_study():
    scanner = dh.FanBeam(500, 700, 8, num_bins=32, bin_size=8.0, row_size=100.0)
    spectrum = dh.Spectrum([30.0, 50, 80], [4e6, 2e6, 1e6], calibration=1.0)
    beam = dh.Polyenergetic(
        mas=10.0, spectrum=spectrum.filtered("aluminium", 1.0), scatter=dh.Scatter(tolerance=0.05)
    )
    study = build_study(scanner, beam, dh.Ellipse((70, 50), material="water"), dh.FBP())
    free = {"measurement.spectrum.filters[0].thickness": (0.5, 30)}
    best = dh.optimize(study, free, constraints=[dh.FixedDose(1.0)], objective=dh.data_snr)
    assert best.value != best.values.max()
    assert best.value == approx(dh.data_snr(best.study), 1e-5)
    assert dh.dose(best.study) == approx(1.0, 1e-9)


def test_ctdi_is_the_axial_value_over_the_pitch():
    def compute_ctdi(geometry, turn_count, reconstruction):
        beam = dh.Polyenergetic(mas=100.0 * turn_count, spectrum=LINE)
        study = build_study(geometry, beam, dh.Ellipse((50, 50), material="water"), reconstruction)
        return dh.ctdi(study, "head", tolerance=0.01)

    def build_turns(turn_count, pitch):
        return build_helix(2 * np.pi * turn_count * np.arange(96) / 96, 20.0 * pitch, 20.0)

    def shift_views(orbit, heights):
        shift = np.outer(heights, [0, 0, 1])
        moved = {name: getattr(orbit, name) + shift for name in ("sources", "detector_centers")}
        return orbit.replace(moved)

    axial = compute_ctdi(build_turns(1, 0), 1, dh.FDK())
    assert compute_ctdi(build_turns(3, 0), 3, dh.FDK()) == approx(3 * axial, 0.01)
    for turn_count, pitch in [(2, 0.2), (3, 0.05), (4, 1.0)]:
        helix = build_turns(turn_count, pitch)
        assert compute_ctdi(helix, turn_count, dh.HelicalFBP()) == approx(axial / pitch, 0.01)
    for turn_count, increment in [(2, 20.0), (2, 10.0), (3, 30.0)]:
        station = np.arange(96) * turn_count // 96 - (turn_count - 1) / 2
        orbit = shift_views(build_turns(turn_count, 0).as_orbit(), increment * station)
        assert compute_ctdi(orbit, turn_count, dh.PWLS(1.0)) == approx(axial * 20 / increment, 0.01)
    wobble = 0.1 * np.random.default_rng(0).uniform(-1, 1, 96)
    measured = shift_views(build_turns(1, 0).as_orbit(), wobble)
    assert compute_ctdi(measured, 1, dh.PWLS(1.0)) == approx(axial, 0.02)


@pytest.mark.parametrize(
    "degrees, heights",
    [
        (np.linspace(0, 200, 96), 0.65 * np.cos(np.linspace(0, np.deg2rad(200), 96))),
        (np.r_[np.arange(0, 360, 5), np.full(24, 360)], np.r_[np.zeros(72), np.linspace(0, 6, 24)]),
    ],
    ids=["sagging arc", "circle and line"],
)
def test_an_orbit_that_is_no_helix_is_not_divided_by_a_pitch(degrees, heights):
    orbit = build_helix(np.deg2rad(degrees), 0.0, 20.0).as_orbit()
    shift = np.outer(heights, [0, 0, 1])
    moved = {name: getattr(orbit, name) + shift for name in ("sources", "detector_centers")}
    assert Collimation.of(orbit.replace(moved)).scanned_length() == approx(20 + np.ptp(heights))


def test_the_derivative_of_dose_in_the_table_position_does_not_depend_on_the_origin():
    beam, slopes = dh.QuantumNoise(1e12, energy=60.0), []
    for z in (0.0, 1200.0):
        scanner = build_helix(np.arange(6.0), 0.0, 20.0).replace({"table_position": z})
        study = build_study(
            scanner, beam, dh.Ellipse((50, 50), material="water"), dh.FDK(), (0, 0, z)
        )
        organ = dh.Cylinder((50, 50), 16, center=(0, 0, z + 10), attenuation=1.0)

        def compute_dose(position, study=study, organ=organ):
            return dh.dose(study.replace({"geometry.table_position": position}), within=organ)

        slopes.append(jax.grad(compute_dose)(z))
    assert slopes[0] > 0 and slopes[1] == approx(slopes[0], 0.05)


def test_an_optimum_with_a_rescaled_free_exposure_has_the_value_of_its_study():
    low, high = (
        dh.Polyenergetic(mas=10.0, spectrum=dh.Spectrum([energy], [2e6], calibration=1.0))
        for energy in (40.0, 90.0)
    )
    scanner = dh.FanBeam(500, 900, 6, num_bins=32, bin_size=8.0, row_size=4.0)
    body = dh.Ellipse((50, 40), material="water")
    study = build_study(scanner, dh.DualEnergy(low, high), body, dh.FBP())
    free, held = {"measurement.low.mas": (1, 40)}, [dh.FixedDose(0.02)]
    best = dh.optimize(study, free, constraints=held, objective=dh.data_snr)
    assert best.value == approx(dh.data_snr(best.study), 1e-5)


def test_traced_angles_that_outgrow_the_scatter_nodes_are_flagged():
    scanner = dh.FanBeam(500, 900, angles=np.linspace(0, 3.0, 160), num_bins=24, bin_size=8.0)
    beam = dh.Polyenergetic(1e12, LINE, scatter=dh.Scatter(tolerance=0.05))
    study = build_study(scanner, beam, dh.Ellipse((40, 30), material="water"), dh.FBP())

    def get_fault(angles):
        return scan_of(study.replace({"geometry.angles": angles}))[1].code

    assert jax.jit(get_fault)(np.linspace(0, 6.2, 160)) == Fault.OUTGREW_LAYOUT

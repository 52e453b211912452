"""Photon counters with several thresholds, dual energy, and the images made from them."""

import functools
import math

import equinox as eqx
import jax
import numpy as np
import pytest

import diffho as dh
from diffho.geometry import Patch
from diffho.study.data import scan_of

from .cases import approx, assert_gradients
from .orbits import scanners

slow = pytest.mark.slow
THRESHOLD, OUTPUT = "measurement.detector.threshold", "reconstruction.output"
LINES = np.array([30.0, 40.0, 55.0, 70.0, 95.0])
FLUENCE = np.array([1.0, 3.0, 4.0, 2.0, 1.0]) / 11
IODINE = dh.Material("iodine", 0.002)


def counter(thresholds, **options):
    detector = dh.PhotonCounting(thresholds, resolution=8.0, **options)
    return dh.Polyenergetic(
        1e9, dh.Spectrum(LINES, FLUENCE), detector=detector, blank_scan_noise=False
    )


def dual(**options):
    beams = [dh.Spectrum(LINES, x, calibration=1e5) for x in ([2, 4, 2, 0, 0], [0, 1, 3, 3, 2])]
    return dh.DualEnergy(
        *(
            dh.Polyenergetic(spectrum=x, mas=m, **options)
            for x, m in zip(beams, (8, 3), strict=True)
        )
    )


@functools.cache
def base():
    return dh.Study(
        dh.FanBeam(200, 360, 9, num_bins=31, bin_size=3.5, row_size=3.5, offset=0.3, subsamples=1),
        counter([20.0, 47.0, 65.0]),
        dh.Task(
            dh.Ellipse((24, 18), center=(1, -1), material="water"),
            dh.Gaussian((5.0, 5.0), material=IODINE, displaces=False),
            position=(4, -3),
        ),
        dh.FBP(dh.Hann(0.9)),
        dh.ROI((3, 2), pixel_size=2.5),
    )


def study(measurement, **changes):
    return base().replace({"measurement": measurement} | changes)


def shared():
    return study(counter([12.0, 47.0], charge_sharing=0.5))


@jax.jit
def statistics(study):
    """The data's mean difference and their covariance, flat."""
    scan, _ = scan_of(study)
    noise = scan.noise(Patch.whole(scan.views))
    difference = scan.difference(noise.patch)
    impulses = np.eye(difference.size).reshape(-1, *difference.shape)
    return difference.ravel(), jax.lax.map(noise, impulses).reshape(difference.size, -1)


def hotelling(difference, covariance):
    return difference @ np.linalg.solve(covariance, difference)


def one_ray(thickness, thresholds):
    """The data's SNR² for a trace of iodine, in an ideal counter."""
    beam = dh.TubeSpectrum(
        120,
        filters=[dh.Layer("aluminium", 7.0)],
        anode_angle=math.radians(7),
        min_kvp=120,
        max_kvp=120,
    )
    detector = dh.PhotonCounting(thresholds, resolution=0.1)
    return dh.Study(
        dh.FanBeam(600, 1000, 1, num_bins=3, bin_size=0.1, subsamples=1),
        dh.Polyenergetic(1e12, beam, detector=detector, blank_scan_noise=False),
        dh.Task(
            dh.Ellipse((thickness / 2,) * 2, material="water"),
            dh.Ellipse((5, 5), material=dh.Material("iodine", 1e-5), displaces=False),
        ),
        dh.FBP(),
        dh.ROI(1, pixel_size=0.05),
    )


@slow
@pytest.mark.parametrize(
    "thickness, best, two, many", [(100, 51, 1.388, 1.598), (300, 62, 1.332, 1.544)]
)
def test_the_best_threshold_and_its_gain_on_one_ray(thickness, best, two, many):
    single, seconds = dh.data_snr(one_ray(thickness, 20.0)) ** 2, np.arange(30.0, 100)
    pair = one_ray(thickness, [20.0, 50.0])
    gains = np.array(
        [dh.data_snr(pair.replace({THRESHOLD: [20, x]})) ** 2 / single for x in seconds]
    )
    assert abs(seconds[gains.argmax()] - best) <= 2 and gains.max() == approx(two, 0.02)
    three = one_ray(thickness, [20.0, 50.0, 100.0])
    for x, gain in zip(seconds, gains, strict=True):
        assert dh.data_snr(three.replace({THRESHOLD: [20, x, x + 2]})) ** 2 / single > gain
    assert dh.data_snr(one_ray(thickness, np.arange(20.0, 119))) ** 2 / single == approx(many, 0.02)


@slow
def test_the_condensed_spectrum_holds_as_a_threshold_crosses_it_and_a_k_edge():
    energies = np.arange(15.25, 120, 0.5)
    beam = dh.Spectrum(energies, 120 - energies).filtered("aluminium", 4.0)
    gadolinium = dh.Ellipse((9, 9), material=dh.Material("Gd", 0.02), displaces=False)
    body = dh.Ellipse((100, 100), material="water") + gadolinium
    geometry = dh.FanBeam(600, 1000, 1, num_bins=1, bin_size=0.1)
    depths = 200 * dh.Material("water").attenuation(energies)
    passed = np.exp(-depths - 18 * gadolinium.material.attenuation(energies))

    @jax.jit
    def both(threshold):
        detector = dh.PhotonCounting([25.0, threshold], resolution=2.0)
        model = dh.Polyenergetic(1e9, beam, detector=detector)
        counts = beam.bins()[1] * detector.detected(energies)
        found = model.moments(body, geometry, Patch.whole(geometry.views()), 1)[0].ravel()
        return found, -jax.numpy.log(counts @ passed / counts.sum(1))

    for threshold in np.arange(40.0, 110, 1.7):
        assert both(threshold)[0] == approx(both(threshold)[1], 0, 0.003)


def test_one_threshold_in_a_list_and_no_sharing_change_nothing():
    expected = dh.data_snr(study(counter(35.0)))
    assert dh.data_snr(study(counter([35.0], charge_sharing=0.0))) == approx(expected, 1e-7)


def simulated_counts(rng, sent, detector, scans):
    """Photon by photon, on a panel that wraps round. The axes are [scan, channel, row, bin]."""
    shape, thresholds = (scans, *sent.shape[:2]), np.asarray(detector.threshold)
    numbers = rng.poisson(np.broadcast_to(sent, (*shape, len(LINES))))
    scan, row, bin, line = (
        np.repeat(x.ravel(), numbers.ravel()) for x in np.indices(numbers.shape)
    )
    given = rng.uniform(0, 0.5, len(line)) * (rng.random(len(line)) < detector.charge_sharing)
    step = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])[rng.integers(4, size=len(line))]
    counts = np.zeros((scans, len(thresholds), *shape[1:]))
    for share, (down, aside) in ((1 - given, (0, 0)), (given, step.T)):
        measured = share * LINES[line] + rng.normal(0, detector.resolution / 2.3548, len(line))
        channel = np.searchsorted(thresholds, measured) - 1
        place = (scan, channel, (row + down) % shape[1], (bin + aside) % shape[2])
        np.add.at(counts, tuple(x[(channel >= 0) & (share > 0)] for x in place), 1)
    return counts


def test_charge_sharing_agrees_with_a_simulation_photon_by_photon():
    geometry = dh.ConeBeam(
        500, 1000, 1, num_bins=7, bin_size=1.0, num_rows=7, row_size=1.0, subsamples=1
    )
    model = shared().measurement.replace({"photons": 49 * 60.0})
    # A thin rod shades the middle column alone, so that its neighbours' counts spill into it.
    rod = dh.Ellipse((0.2, 5), attenuation=0.02)
    task = dh.Task(rod, dh.Gaussian(1.0, attenuation=1e-9))
    small = dh.Study(geometry, model, task, dh.FDK(), dh.ROI(1, pixel_size=1.0))
    rng, sent = np.random.default_rng(0), np.tile(60 * FLUENCE, (7, 7, 1))
    blank = simulated_counts(rng, sent, model.detector, 1000).mean((0, 2, 3))
    sent[:, 3] *= np.exp(-0.2)
    counts = simulated_counts(rng, sent, model.detector, 4000)
    mean = jax.jit(lambda m: m.moments(rod, geometry, Patch.whole(geometry.views()), 1)[0])(model)
    expected = np.log(blank[:, None] / counts.mean((0, 2)))
    np.testing.assert_allclose(mean[:, 0, 3], expected, atol=0.005)

    covariance = np.reshape(statistics(small)[1], (2, 7, 7) * 2)
    relative = counts / counts.mean((0, 2), keepdims=True) - 1
    for down, aside in ((0, 0), (0, 1), (1, 0), (1, 1)):
        moved = np.roll(relative, (-down, -aside), (2, 3))
        found = np.einsum("scr,sdr->cd", relative[..., 2], moved[..., 2]) / (4000 * 7)
        predicted = covariance[:, 3, 2, :, 3 + down, 2 + aside]
        np.testing.assert_allclose(predicted, found, atol=0.02 * covariance.max())
    assert covariance[0, 3, 2, 0, 3, 3] > 0.06 * covariance[0, 3, 2, 0, 3, 2]


CLUTTER = dh.PowerLaw(0.1, 2.0, 20.0, 6.0, materials=("adipose", "glandular"))
CASES = {
    "counter": base,
    "sharing": shared,
    "dual": lambda: study(dual(blur=2.0, scatter=dh.Scatter(ratio=0.3))),
    "clutter": lambda: shared().replace({"task.clutter": CLUTTER}),
}


@pytest.mark.parametrize(
    "name", ["sharing", *(pytest.param(x, marks=slow) for x in ("counter", "dual", "clutter"))]
)
def test_all_channels_match_explicit_matrices(name):
    case = CASES[name]()
    difference, covariance = map(np.asarray, statistics(case))
    impulses = np.eye(6).reshape(6, 2, 3)
    one = np.array(
        [np.ravel(case.reconstruction.transpose(x, case.geometry, case.grid)) for x in impulses]
    )
    matrix, found = np.kron(np.eye(case.measurement.num_channels), one), dh.evaluate(case)
    assert found.data_snr**2 == approx(hotelling(difference, covariance), 1e-5)
    assert found.snr**2 == approx(
        hotelling(matrix @ difference, matrix @ covariance @ matrix.T), 1e-5
    )
    assert found.template.shape == (case.measurement.num_channels, 2, 3)


@slow
def test_each_tube_of_a_dual_energy_scan_adds_its_own_snr_squared():
    both = study(dual())
    parts = [study(x) for x in (both.measurement.low, both.measurement.high)]
    assert dh.snr_squared(both) == approx(sum(map(dh.snr_squared, parts)), 1e-7)
    assert dh.air_kerma(both) == approx(sum(map(dh.air_kerma, parts)))


@slow
@pytest.mark.parametrize("name", ["sharing", "dual", "clutter"])
def test_a_material_image_matches_the_derivative_of_the_call_on_data(name):
    case = CASES[name]().replace({OUTPUT: dh.MaterialImage(), "task.signal.material.density": 1e-5})
    difference, covariance = map(np.asarray, statistics(case))
    model, geometry = case.measurement, case.geometry
    mean = model.moments(case.task.background, geometry, Patch.whole(geometry.views()), 1)[0][
        :, :, 0
    ]
    call = functools.partial(
        case.reconstruction, geometry=geometry, grid=case.grid, measurement=model
    )
    matrix = np.reshape(jax.jit(jax.jacrev(call))(mean), (6, -1))
    expected = hotelling(matrix @ difference, matrix @ covariance @ matrix.T)
    found = dh.evaluate(case)
    assert found.snr**2 == approx(expected, 0.01) and 0 < found.efficiency < 1


def test_a_decomposed_ray_has_the_cramer_rao_bound():
    case = base().replace({OUTPUT: dh.MaterialImage("iodine", basis=("water", "iodine"))})
    length = dh.Projector(case.geometry)(dh.Ellipse((24, 18), center=(1, -1), attenuation=1.0))[
        0, 15
    ]
    attenuations = np.array([dh.Material(x, 1.0).attenuation(LINES) for x in ("water", "iodine")])
    counts = 1e9 / (9 * 31) * FLUENCE * np.exp(-length * attenuations[0])
    counts = counts * case.measurement.detector.detected(LINES)
    slopes = counts @ attenuations.T
    bound = np.linalg.inv(slopes.T / counts.sum(1) @ slopes)[1, 1]
    assert dh.data_variance(case)[0, 15] == approx(1e6 * bound, 1e-6)


@slow
@pytest.mark.parametrize("kind", ["counter", "dual"])
def test_images_read_a_known_concentration(kind):
    energies = np.arange(20.5, 140)
    low, high = (
        dh.Spectrum(energies, np.maximum(kvp - energies, 0)).filtered("aluminium", 6.0)
        for kvp in (80, 140)
    )
    bowtie = dh.Bowtie([20.0, 5.0, 0.0, 5.0, 20.0], 0.3)
    if kind == "dual":
        model = dh.DualEnergy(*(dh.Polyenergetic(1e13, x, bowtie=bowtie) for x in (low, high)))
    else:
        detector = dh.PhotonCounting([20.0, 50.0, 70.0], charge_sharing=0.2)
        model = dh.Polyenergetic(1e13, high, detector=detector, bowtie=bowtie)
    insert = dh.Ellipse((30, 30), center=(50, 0), material=dh.Material("I", 0.01), displaces=False)
    case = dh.Study(
        dh.FanBeam(570, 1040, 120, num_bins=200, bin_size=3.2, offset=0.25, subsamples=2),
        model,
        dh.Task(dh.Ellipse((150, 120), material="water") + insert, base().task.signal),
        dh.FBP(dh.Hann(0.8), output=dh.MaterialImage()),
        dh.Grid((1, 2), pixel_size=100.0),
    )
    assert dh.mean_image(case, present=False)[0] == approx([0, 10], 0, 0.2)
    virtual = case.replace({OUTPUT: dh.Monoenergetic(60.0)})
    expected = dh.hounsfield_contrast(insert, dh.Ellipse((99, 99), material="water"), 60.0)
    assert dh.mean_image(virtual, present=False)[0] == approx([0, expected], 0, 5)


@slow
@pytest.mark.parametrize("output", [None, dh.Monoenergetic(60.0)])
def test_samples_have_the_exact_covariance(output):
    case = shared().replace({OUTPUT: output})
    covariance = np.asarray(dh.ROICovariance(case).matrix())
    data = dh.sample_data(case, jax.random.key(0), 3000)[1]
    assert data.shape == (3000, 2, 9, 31)
    call = functools.partial(case.reconstruction, geometry=case.geometry, grid=case.grid)
    images = jax.jit(jax.vmap(lambda x: call(x, measurement=case.measurement)))(data)
    scale = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    for stack in (images, dh.sample_images(case, jax.random.key(1), 3000, through_data=True)[1]):
        stack = np.reshape(np.asarray(stack), (3000, -1))
        assert abs((np.cov(stack.T) - covariance) / scale).max() < 0.09
        offsets = stack.mean(0) - dh.mean_image(case, present=False).ravel()
        assert abs(offsets / np.sqrt(np.diag(covariance))).max() < 0.1


@slow
def test_gradients_with_sharing():
    detector = [THRESHOLD, "measurement.detector.charge_sharing", "measurement.detector.resolution"]
    assert_gradients(shared(), [*detector, "task.background.radii"], objective=dh.efficiency)


@slow
def test_gradients_through_a_decomposition():
    paths = ["measurement.low.mas", "measurement.high.spectrum.energies", f"{OUTPUT}.energy"]
    assert_gradients(study(dual(), **{OUTPUT: dh.Monoenergetic(63.0)}), paths)


@slow
def test_a_search_keeps_the_thresholds_in_order():
    best = dh.optimize(base(), {THRESHOLD: (15.0, 90.0)}, starts=4)
    assert best.value > best.runs[0].values[0]
    assert all(np.all(np.diff(run.parameters[THRESHOLD]) > 0) for run in best.runs)


@slow
@pytest.mark.parametrize(
    "observer", [dh.NonPrewhitening(), dh.Channelized(dh.LaguerreGauss(2, 5.0))]
)
def test_other_observers_see_all_the_channels(observer):
    covariance, difference = dh.ROICovariance(base()).matrix(), dh.difference_image(base()).ravel()
    rows = difference[None]
    if isinstance(observer, dh.Channelized):
        offsets = tuple(
            x - at for x, at in zip(base().grid.axes(), base().task.position, strict=True)
        )
        rows = np.kron(np.eye(3), observer.channels.images(offsets).reshape(2, 6))
    expected = hotelling(rows @ difference, rows @ covariance @ rows.T)
    assert dh.snr_squared(base().replace({"observer": observer})) == approx(expected, 1e-6)


@slow
def test_pwls_weights_each_channel_by_its_own_noise():
    method = dh.PWLS(1e7, dh.Grid((8, 8), pixel_size=7.0))
    both = study(dual(), reconstruction=method, roi=dh.ROI(2, pixel_size=7.0))
    parts = [
        both.replace({"measurement": x}) for x in (both.measurement.low, both.measurement.high)
    ]
    assert dh.snr_squared(both) == approx(sum(map(dh.snr_squared, parts)), 1e-4)
    assert (
        0
        < dh.efficiency(both.replace({OUTPUT: dh.MaterialImage(), "reconstruction.strength": 0.1}))
        < 1
    )


@slow
def test_a_helix_float32_and_devices():
    case = shared().replace(
        {
            "geometry": scanners()["helix"].replace({"subsamples": 1}),
            "reconstruction": dh.HelicalFBP(),
            "roi": dh.ROI(2, pixel_size=1.5),
            "task.background.radii": (11, 9),
        }
    )
    expected = dh.efficiency(case)
    assert 0 < expected < 1
    assert dh.efficiency(case.astype("float32"), devices="all") == approx(expected, 2e-3)


@pytest.mark.transport
def test_a_dose_constraint_covers_both_tubes():
    both = study(dual())
    parts = [study(x) for x in (both.measurement.low, both.measurement.high)]
    assert dh.dose(both) == approx(sum(map(dh.dose, parts)), 1e-5)
    best = dh.optimize(both, {"measurement.low.mas": (1, 30)}, constraints=[dh.FixedDose()])
    assert dh.dose(best.study) == approx(dh.dose(both))
    assert best.parameters["measurement.low.mas"] == approx(best.study.measurement.low.mas)
    least = dh.least_dose(both, 0.999)
    assert dh.auc(least) == approx(
        0.999
    ) and least.measurement.low.mas / least.measurement.high.mas == approx(8 / 3)


@pytest.mark.transport
def test_computed_scatter_is_shared_among_the_channels():
    scatter = {"measurement.scatter": dh.Scatter(), "geometry.row_size": 60.0}
    split, whole = (study(counter(x), **scatter) for x in ([20.0, 47.0], 20.0))
    low, high = dh.scatter_to_primary(split).mean(1)
    assert low > dh.scatter_to_primary(whole).mean() > high > 0
    assert dh.data_snr(split) < dh.data_snr(split.replace({"measurement.scatter": None}))


@pytest.mark.parametrize("name", ["sharing", "dual"])
def test_files_and_the_plot(name, tmp_path):
    case = CASES[name]().replace({OUTPUT: dh.MaterialImage("I", basis=["water", "I"])})
    dh.save(case, tmp_path / "study.toml")
    assert eqx.tree_equal(dh.load(tmp_path / "study.toml"), case)
    assert len(dh.plot.channels(case).lines) == 2


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: counter([50.0, 20.0]), "out of order"),
        (lambda: counter([20.0, 100.0]), "above the whole spectrum"),
        (lambda: counter(20.0, charge_sharing=30), "at most 1"),
        (lambda: shared().replace({"measurement.blur": 1.0}), "cannot be combined"),
        (
            lambda: shared().replace({OUTPUT: dh.Monoenergetic(basis=["water", "I", "Gd"])}),
            "3 basis materials, and the measurement has 2",
        ),
        (
            lambda: base().replace({OUTPUT: dh.Monoenergetic(basis=["water", "H2O"])}),
            "cannot tell the basis",
        ),
        (
            lambda: study(dh.DualEnergy(dual().low, dual().low), **{OUTPUT: dh.MaterialImage()}),
            "cannot tell the basis",
        ),
        (
            lambda: study(dh.QuantumNoise(1e9, energy=50), **{OUTPUT: dh.MaterialImage()}),
            "has 1 energy channel",
        ),
        (
            lambda: study(dual(water_correction=True), **{OUTPUT: dh.MaterialImage()}),
            "water_correction",
        ),
        (lambda: dh.MaterialImage("bone"), "not in its basis"),
        (lambda: dh.DualEnergy(counter(20.0), dual().low), "both have mas"),
        (lambda: dh.DualEnergy(counter(20.0), counter([20.0, 50.0])), "several thresholds"),
        (
            lambda: dh.FBP(output=dh.MaterialImage())(
                np.zeros((3, 9, 31)), base().geometry, base().grid
            ),
            "measurement=",
        ),
        (lambda: dh.noise_power_spectrum(base()), "one for each energy channel"),
        (
            lambda: dh.snr(base().replace({"observer": dh.Fourier()})),
            "Fourier observer reads one image",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@slow
def test_pwls_of_a_material_is_no_smoother_than_that_of_attenuation():
    changes = {"reconstruction": dh.PWLS(1e4, output=dh.MaterialImage("iodine"))}
    image = dh.difference_image(study(dual(), **changes))
    assert 0.6 * 2.0 < image.max() < 1.1 * 2.0

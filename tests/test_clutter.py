import functools
import json
import sys

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.cli import main
from diffho.study import data

from . import dense_clutter
from .cases import CUTOFF, approx, assert_gradients, leaf_paths

STD, SHORTEST = "task.clutter.std", "task.clutter.shortest"
TISSUES = ("adipose", "glandular")
EXACT = {"task.clutter.tolerance": 1e-12, "observer.tolerance": 1e-12}
KEY = jax.random.key(0)


@functools.cache
def fan():
    return dh.Study(
        geometry=dh.FanBeam(210.0, 377.0, 7, num_bins=37, bin_size=1.9, offset=0.31, subsamples=2),
        measurement=dh.QuantumNoise(3e7),
        task=dh.Task(
            dh.Ellipse((13.0, 10.0), attenuation=0.03, center=(1.1, -0.7), angle=0.4),
            dh.Gaussian((3.1, 3.7), attenuation=0.01, angle=0.2),
            position=(3.3, -2.1),
            clutter=dh.PowerLaw(0.003, exponent=2.3, longest=9.0, shortest=2.1),
        ),
        reconstruction=dh.FBP(dh.Hann(0.93)),
        roi=dh.ROI((5, 4), pixel_size=(1.71, 1.62), offset=(0.21, -0.13)),
    )


@functools.cache
def cone():
    return dh.Study(
        geometry=dh.ConeBeam(
            150.0, 270.0, 5, num_bins=15, bin_size=2.3, offset=-0.4, subsamples=1,
            num_rows=13, row_size=2.1, row_offset=0.3,
        ),
        measurement=dh.QuantumNoise(3e7),
        task=dh.Task(
            dh.Ellipsoid((7.0, 6.0, 6.5), attenuation=0.03, center=(0.5, -0.4, 0.3), angle=0.3),
            dh.Gaussian((3.1, 3.4, 2.9), attenuation=0.01),
            position=(1.3, -0.9, 1.4),
            clutter=dh.PowerLaw(0.003, exponent=3.0, longest=6.0, shortest=2.2),
        ),
        reconstruction=dh.FDK(dh.Hann(0.91)),
        roi=dh.ROI((4, 3, 3), pixel_size=(1.9, 2.0, 1.8), offset=(0.2, -0.1, 0.3)),
    )  # fmt: skip


def in_tissue(study, measurement):
    return study.replace(
        {
            "measurement": measurement,
            "task.background": dh.Ellipse((13.0, 10.0), material="breast"),
            "task.clutter": dh.PowerLaw(0.25, 2.3, 9.0, 2.1, materials=TISSUES),
        }
    )


def polyenergetic_fan():
    spectrum = dh.Spectrum([25.0, 40.0, 60.0], [1.0, 2.0, 1.0])
    beam = dh.Polyenergetic(3e7, spectrum=spectrum, blur=1.1, focal_spot=0.9)
    return in_tissue(fan(), beam)


def reference_scan(**views):
    return dh.Study(
        geometry=dh.FanBeam(
            400, 700, num_bins=128, bin_size=1.5, offset=0.25, subsamples=1, **views
        ),
        measurement=dh.QuantumNoise(1e8),
        task=dh.Task(
            dh.Ellipse((40, 32), attenuation=0.02),
            dh.Gaussian(4, attenuation=0.004),
            position=(9, 5),
            clutter=dh.PowerLaw(std=0.002, exponent=2, longest=20, shortest=1.5),
        ),
        reconstruction=dh.FBP(dh.Hann(1)),
        roi=dh.ROI(size=12, pixel_size=1),
    )


@functools.cache
def dense_statistics(study):
    return dense_clutter.statistics(study(), dense_clutter.data_covariance(study(), nodes=12))


@pytest.mark.parametrize(
    "views, without, in_data, in_image",
    [
        pytest.param({"num_views": 180}, 12.548, 2.009, 2.008, marks=pytest.mark.slow),
        pytest.param({"num_views": 20}, 12.548, 1.603, 1.502, marks=pytest.mark.slow),
        ({"angles": np.radians(np.linspace(-25, 25, 25))}, 13.298, 1.237, None),
    ],
)
def test_values_of_a_separate_implementation(views, without, in_data, in_image):
    study = reference_scan(**views)
    assert dh.data_snr(study.replace({"task.clutter": None})) == approx(without, 1e-4)
    if in_image is None:
        assert dh.data_snr(study) == approx(in_data, 0.01)
    else:
        result = dh.evaluate(study)
        assert (result.data_snr, result.snr) == approx([in_data, in_image], 0.01)


@pytest.mark.parametrize("make", [fan, cone])
def test_figures_agree_with_a_dense_reference_that_has_no_grid(make):
    difference, covariance, in_data = dense_statistics(make)
    result = dh.evaluate(make())
    assert result.converged
    assert result.data_snr == approx(np.sqrt(in_data), 0.01)
    assert result.snr == approx(np.sqrt(difference @ np.linalg.solve(covariance, difference)), 0.01)


def test_the_covariance_and_the_noise_power_agree_with_the_dense_reference():
    _, expected, _ = dense_statistics(fan)
    matrix = dh.ROICovariance(fan()).matrix()
    assert np.linalg.norm(matrix - expected) < 0.01 * np.linalg.norm(expected)
    power = dh.noise_power_spectrum(fan())
    cell = float(power.fx[1] - power.fx[0]) * float(power.fy[1] - power.fy[0])
    assert float(power.sum()) * cell == approx(np.diag(expected).mean(), 0.01)


@pytest.mark.slow
def test_every_observer_sees_the_clutter():
    difference, covariance, _ = dense_statistics(fan)
    matched = dh.snr(fan().replace({"observer": dh.NonPrewhitening()}))
    expected = difference @ difference / np.sqrt(difference @ covariance @ difference)
    assert matched == approx(expected, 0.01)
    channels = dh.Channelized(dh.LaguerreGauss(3, 6.0))
    for observer in (channels, dh.Fourier(), dh.NonPrewhitening(eye=dh.EyeFilter())):
        result = dh.evaluate(fan().replace({"observer": observer}))
        w = np.ravel(result.template)
        assert result.snr == approx(w @ difference / np.sqrt(w @ covariance @ w), 0.01), observer


@pytest.mark.slow
def test_clutter_within_a_shape():
    inner = dh.Ellipse((7.0, 5.5), attenuation=1.0, center=(2.0, -1.0), angle=-0.3)
    study = fan().replace({"task.clutter.within": inner})
    _, _, in_data = dense_clutter.statistics(study, dense_clutter.data_covariance(study, 12))
    assert dh.data_snr(study) == approx(np.sqrt(in_data), 0.01)


@pytest.mark.slow
def test_sampled_images_have_the_exact_variance():
    result, count = dh.evaluate(fan()), 4000
    scores = [np.tensordot(x, result.template, 2) for x in dh.sample_images(fan(), KEY, count)]
    # For the Hotelling template, the scores' variance and the gap between their means are SNR².
    assert np.var(scores, axis=1).mean() == approx(result.snr**2, 3 / np.sqrt(count))
    gap = np.mean(scores[0] - scores[1])
    assert gap == pytest.approx(
        float(result.snr**2), abs=3 * float(result.snr) * (2 / count) ** 0.5
    )


@pytest.mark.slow
def test_scans_of_drawn_anatomy_have_the_exact_variance():
    """Each realisation is projected as a phantom, so this does not pass through the term."""
    study = fan().replace({"measurement.photons": 3e10, "task.clutter.pixel_size": 0.25})
    result, projector, count = dh.evaluate(study), dh.Projector(study.geometry), 2000
    quiet = study.replace({"task.clutter": None})
    from_quanta = np.vdot(result.template, dh.ROICovariance(quiet)(result.template))

    def score(key):
        scan = projector(dh.sample_clutter(study, key))
        return (study.reconstruction(scan, study.geometry, study.grid) * result.template).sum()

    scores = jax.jit(lambda keys: jax.lax.map(score, keys))(jax.random.split(KEY, count))
    assert np.var(scores) + from_quanta == approx(result.snr**2, 3 * np.sqrt(2 / count))


@pytest.mark.parametrize("make", [fan, pytest.param(cone, marks=pytest.mark.slow)])
def test_the_transpose_is_the_adjoint(make):
    @jax.jit
    def both(study):
        scan, _ = data.scan_of(study)
        patch = study.reconstruction.operator(scan, study.grid).patch
        (term,) = scan.noise(patch).terms
        x, y = (
            jax.random.normal(KEY, term.sources(scan.views)),
            jax.random.normal(KEY, patch.data_shape),
        )
        y *= patch.on_detector()
        return (term(x, patch) * y).sum(), (x * term.transpose(y, patch)).sum()

    forward, backward = both(make())
    assert forward == approx(backward, 1e-11)


def test_zero_clutter_gives_the_figures_of_none():
    zero, none = (dh.evaluate(fan().replace(x)) for x in ({STD: 0.0}, {"task.clutter": None}))
    assert (zero.snr, zero.data_snr) == approx([none.snr, none.data_snr], 1e-8)


@pytest.mark.slow
def test_dose_stops_paying_and_no_image_beats_the_data():
    swept = dh.sweep(fan(), {"measurement.photons": 3e7 * 10.0 ** np.arange(-2, 4)})
    in_image, in_data = swept.snr.values, swept.data_snr.values
    assert np.all(in_image < in_data) and np.all(np.diff(in_image) > 0)
    assert in_image[-1] == approx(in_image[-2], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, changes",
    [
        (cone, {"geometry.subsamples": None}),
        (
            fan,
            {"task.signal": dh.Ellipse((1.5, 1.5), attenuation=0.01), "geometry.subsamples": None},
        ),
    ],
)
def test_the_default_grid_is_as_good_as_a_finer_one(make, changes):
    study = make().replace(changes)
    finer = study.replace({"task.clutter.pixel_size": study.layout.clutter.pitch / 3})
    assert dh.data_snr(study) == approx(dh.data_snr(finer), 0.01)


@pytest.mark.slow
def test_a_mix_of_materials_is_their_difference_in_attenuation():
    mixed = in_tissue(fan(), dh.QuantumNoise(3e7, energy=30.0))
    fat, gland = (float(dh.Material(name).attenuation(30.0)) for name in TISSUES)
    plain = mixed.replace({"task.clutter": dh.PowerLaw(0.25 * (gland - fat), 2.3, 9.0, 2.1)})
    assert dh.data_snr(mixed) == approx(dh.data_snr(plain), 1e-6)


@pytest.mark.slow
def test_gradients_of_every_leaf_that_the_data_depend_on():
    study = polyenergetic_fan().replace(EXACT | {"measurement.detector.electronic_noise": 20.0})
    names = [path for path in leaf_paths(study) if not path.startswith(("roi", "reconstruction"))]
    assert_gradients(study, names, dh.data_snr)


@pytest.mark.slow
def test_gradients_in_a_cone_beam():
    names = [
        "task.clutter.longest",
        "task.background.radii",
        "geometry.angles",
        "geometry.row_size",
    ]
    assert_gradients(cone().replace(EXACT), names)


def test_gradients_of_the_efficiency():
    names = [CUTOFF, STD, "task.clutter.exponent", SHORTEST, "measurement.photons"]
    assert_gradients(fan().replace(EXACT), names, dh.efficiency)


@pytest.mark.slow
def test_second_derivatives():
    """Along one direction, which moves the clutter, the dose and the geometry at once."""
    study = fan().replace(EXACT)
    rates = {STD: 0.7, SHORTEST: -1.0, "measurement.photons": 1.3, "geometry.bin_size": 0.4}

    def value(t):
        return dh.data_snr(study.replace({p: study.get(p) * (1 + r * t) for p, r in rates.items()}))

    both = jax.jit(lambda t: jax.jvp(jax.grad(value), (t,), (1.0,)))
    assert both(0.0)[1] == approx((both(1e-6)[0] - both(-1e-6)[0]) / 2e-6, 1e-3)


@pytest.mark.slow
def test_float32_and_devices():
    expected = dh.efficiency(fan())
    single = dh.efficiency(fan().astype(np.float32))
    assert single.dtype == np.float32 and single == approx(expected, 1e-3)
    assert dh.efficiency(fan(), devices="all") == approx(expected, 1e-7)


@pytest.mark.slow
def test_a_search_and_a_sweep_that_change_the_grid():
    values = [1.2, 3.0]
    swept = dh.sweep(fan(), {SHORTEST: values}).data_snr.values
    assert swept == approx([dh.data_snr(fan().replace({SHORTEST: x})) for x in values], 0.01)
    best = dh.optimize(fan(), {CUTOFF: (0.2, 2.0)}, objective=dh.snr, progress=False)
    assert best.status == "converged" and best.value > dh.snr(fan())


def test_an_unconverged_solve_for_the_data_is_refused(monkeypatch):
    monkeypatch.setattr(data, "MOST_DATA_STEPS", 3)
    # A tolerance that no other test has, so that the program is compiled with this limit.
    with pytest.raises(ValueError, match="data's own SNR did not converge"):
        dh.data_snr(fan().replace({"task.clutter.tolerance": 1.234e-6}))


def test_a_traced_value_that_outgrows_the_grid_gives_nan():
    traced = jax.jit(lambda x: dh.data_snr(fan().replace({"task.background.radii": x})))
    assert traced(np.array([13.0, 10.0])) == approx(np.sqrt(dense_statistics(fan)[2]), 0.01)
    assert np.isnan(traced(np.array([60.0, 10.0])))


@pytest.mark.parametrize("shape", [(192, 256), (48, 64, 56)])
def test_a_realisation_has_the_laws_autocovariance(shape):
    law, pitch = dh.PowerLaw(0.002, 2.5, longest=5.0, shortest=1.5), 0.5
    field = np.asarray(law.sample(KEY, dh.Grid(shape, pixel_size=pitch)).values)
    lags = np.arange(6)
    found = [np.mean(field[..., lag:] * field[..., : shape[-1] - lag]) for lag in lags]
    expected = dense_clutter.autocovariance(law, len(shape), pitch * lags)
    np.testing.assert_allclose(found, expected, atol=0.06 * expected[0])


def test_a_studys_realisation_fills_the_body_and_can_be_plotted():
    field = dh.sample_clutter(fan(), KEY)
    area = np.count_nonzero(field.values) * float(field.pixel_size) ** 2
    assert 1 < area / (np.pi * 13 * 10) < 1.2
    np.testing.assert_array_equal(dh.plot.clutter(fan(), KEY).images[0].get_array(), field.values)
    gained, lost = dh.sample_clutter(polyenergetic_fan(), KEY).shapes()
    assert (lost.material.name, gained.material.name) == TISSUES
    np.testing.assert_array_equal(gained.values, -lost.values)


def test_study_files(tmp_path):
    inner = dh.Ellipse((7.0, 5.5), attenuation=1.0)
    study = polyenergetic_fan().replace({"task.clutter.within": inner})
    dh.save(study, tmp_path / "study.toml")
    loaded = dh.load(tmp_path / "study.toml")
    assert jax.tree.structure(loaded) == jax.tree.structure(study)
    assert all(map(np.array_equal, *map(jax.tree.leaves, (loaded, study))))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    dh.save(fan().replace({"task.clutter": None}), tmp_path / "plain.toml")
    law = '{type="PowerLaw", std=0.003, exponent=2.3, longest=9, shortest=2.1}'
    command = ["evaluate", str(tmp_path / "plain.toml"), "--json", "--set", f"task.clutter={law}"]
    monkeypatch.setenv("DIFFHO_CACHE", "")
    monkeypatch.setattr(sys, "argv", ["diffho", *command])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
    assert json.loads(capsys.readouterr().out)["snr"] == approx(dh.evaluate(fan()).snr)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: dh.PowerLaw(0.002, longest=2, shortest=3), "shortest is above"),
        (lambda: fan().replace({SHORTEST: 10.0}), "shortest is above"),
        (lambda: dh.PowerLaw(-0.002), "std"),
        (lambda: dh.PowerLaw(0.002, exponent=-3), "exponent"),
        (lambda: dh.PowerLaw(25, materials=TISSUES), "not a percentage"),
        (lambda: dh.PowerLaw(0.2, materials="adipose"), "two materials"),
        (lambda: dh.PowerLaw(0.2, materials=("adipos", "glandular")), "adipose"),
        (lambda: dh.PowerLaw(0.002, tolerance=2.0), "at most 0.5"),
        (lambda: fan().replace({"task.clutter": 0.002}), "PowerLaw"),
        (lambda: fan().replace({"task.clutter": dh.PowerLaw(0.2, materials=TISSUES)}), "energy"),
        (lambda: dh.snr(cone().replace({"task.clutter.pixel_size": 1e-3})), "GB"),
        (lambda: dh.sample_clutter(fan().replace({"task.clutter": None}), KEY), "no task.clutter"),
        (lambda: dh.sample_clutter(fan(), 0), "JAX key"),
        (lambda: dh.PowerLaw(0.002).sample(KEY, (8, 8)), "must be a Grid"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()

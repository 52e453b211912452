import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ive
from scipy.stats import norm

import diffho as dh
from diffho.geometry import Patch
from diffho.measurement import Classes, Layout
from diffho.phantoms.materials import unit_attenuation

ENERGIES, SHARES = np.array([25.0, 40.0, 70.0]), np.array([0.3, 0.5, 0.2])
BEAM = dh.Spectrum(ENERGIES, 7 * SHARES)
WATER = unit_attenuation("water", ENERGIES)
SCANNER = dh.FanBeam(400.0, 800.0, 2, num_bins=21, bin_size=4.0)
FAN_ANGLES = np.arctan((np.arange(21) - 10) * 4 / 800)
BODY = dh.Ellipse(radii=(30, 30), material="water")
CHORDS = 2 * np.sqrt(30**2 - (400 * np.sin(FAN_ANGLES)) ** 2)
CLASSES = Classes(BODY, dh.Gaussian(fwhm=4.0, material="bone", center=(3, 2)), None)
# These problems are tiny, so compiling is all their cost.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@jit
def moments(model, background=BODY, geometry=SCANNER):
    return model.moments(
        background, geometry, Patch.whole(geometry.views()), geometry.subsamples or 1
    )


@jit
def contrast(model, classes=CLASSES, geometry=SCANNER):
    return model.contrast(
        classes,
        geometry,
        Patch.whole(geometry.views()),
        Layout(subsamples=geometry.subsamples or 1),
    )


@jit
def first_view_covariance(noise):
    basis = jnp.eye(21)[:, None, None, :] * jnp.ones((2, 1, 1))
    return jax.vmap(noise)(basis)[:, 0, 0]


def test_one_energy_agrees_with_quantum_noise():
    geometry = SCANNER.replace({"subsamples": 4, "bin_size": 0.5})
    lesion = dh.Gaussian(fwhm=1.0, material=dh.Material("water", density=1.01))
    classes = Classes(BODY, lesion, dh.Gaussian(fwhm=2.0, hounsfield=2))
    mono = dh.QuantumNoise(1e9, energy=40, tube_current=[1, 3])
    poly = dh.Polyenergetic(1e9, dh.Spectrum([40], [1]), tube_current=[1, 3])
    (mean, noise), (expected, reference) = (contrast(m, classes, geometry) for m in (poly, mono))
    assert_allclose(mean, expected, atol=2e-4 * abs(expected).max())
    assert_allclose(noise.variance, reference.variance, rtol=1e-5)


@pytest.mark.parametrize("counting", [False, True])
def test_against_the_formulas(counting):
    sensor = dh.Layer("cesium iodide", 0.3)
    detected = 1 - np.exp(-0.3 * 4.51 * unit_attenuation("CsI", ENERGIES))
    if counting:
        detector = dh.PhotonCounting(27, resolution=8, sensor=sensor)
        detected, gain, dark = detected * norm.sf(27, ENERGIES, 8 / 2.35482005), 1, 0
    else:
        detector, gain, dark = dh.EnergyIntegrating(900, sensor=sensor), ENERGIES, 900**2
    bowtie = dh.Bowtie([6, 1, 3], 0.04)
    model = dh.Polyenergetic(42e4, BEAM, detector=detector, bowtie=bowtie, tube_current=[1, 3])
    thickness = np.interp(FAN_ANGLES, [-0.04, 0, 0.04], [6, 1, 3])[:, None]
    blank = np.array([5e3, 15e3])[:, None, None] * SHARES * detected
    blank = blank * np.exp(-thickness * 2.7 * unit_attenuation("Al", ENERGIES))
    counts = np.stack([blank, blank * np.exp(-CHORDS[:, None] * WATER)])
    readings, variances = (counts * gain).sum(-1), (counts * gain**2).sum(-1) + dark
    mean, noise = moments(model)
    assert_allclose(mean[:, 0], np.log(readings[0] / readings[1]))
    assert_allclose(noise.variance[:, 0], (variances / readings**2).sum(0))


@pytest.mark.parametrize(("blur", "blank_scan_noise"), [(None, True), (6.0, False), (6.0, True)])
def test_against_poisson_counts(blur, blank_scan_noise):
    rng, trials = np.random.default_rng(0), 40_000
    detector = dh.EnergyIntegrating(800)
    model = dh.Polyenergetic(
        42e4, BEAM, detector=detector, blur=blur, blank_scan_noise=blank_scan_noise
    )
    offsets = np.subtract.outer(np.arange(21), np.arange(21))
    spread = ive(offsets, ((blur or 0) / 4 / 2.35482) ** 2)

    def read(expected):
        light = rng.poisson(expected, (trials, 21, 3)) @ ENERGIES
        return light @ spread + rng.normal(0, 800, (trials, 21))

    blank = np.tile(1e4 * SHARES, (21, 1))
    reference = read(blank) if blank_scan_noise else blank @ ENERGIES @ spread
    data = np.log(reference / read(blank * np.exp(-CHORDS[:, None] * WATER)))
    mean, noise = moments(model)
    assert_allclose(mean[0, 0], data.mean(0), atol=1.5e-3)
    covariance = first_view_covariance(noise)
    scale = np.sqrt(np.outer(*[np.diag(covariance)] * 2))
    # The standard error is 0.7% on the diagonal and 0.5% off it.
    assert_allclose(np.cov(data.T) / scale, covariance / scale, atol=0.025)
    assert (covariance[10, 11] / scale[10, 11] > 0.2) == (blur is not None)


def test_blur_and_focal_spot_add_their_variances():
    geometry = dh.ConeBeam(400.0, 1000.0, 1, num_bins=41, bin_size=0.3, num_rows=31, row_size=0.4)
    classes = Classes(dh.Ellipse((9, 9), attenuation=0), dh.Gaussian(0.8, attenuation=1e-6), None)
    model = dh.Polyenergetic(1e9, BEAM, blur=(0.4, 0.6), focal_spot=(0.3, 0.5))
    model.check(classes, geometry)
    image = np.asarray(contrast(model, classes, geometry)[0][0])
    for axis, pitch, blur, spot in ((0, 0.3, 0.4, 0.3), (1, 0.4, 0.6, 0.5)):
        profile = image.sum(axis)
        places = (np.arange(len(profile)) - len(profile) // 2) * pitch
        expected = ((2.5 * 0.8) ** 2 + blur**2) / (8 * np.log(2)) + (1.5 * spot) ** 2 / 12
        assert_allclose(profile @ places**2 / profile.sum(), expected, rtol=1e-4)


def test_subsamples_average_intensities():
    geometry = dh.FanBeam(400.0, 800.0, 1, num_bins=1, bin_size=4.0, subsamples=2)
    wire = dh.Ellipse(radii=(0.4, 0.4), center=(0.5, 0), attenuation=1e4)
    mean, _ = contrast(dh.Polyenergetic(1e9, BEAM), Classes(BODY, wire, None), geometry)
    assert_allclose(mean, np.log(2))


def test_a_patch_is_exact_inside_its_margin_and_at_the_detector_edge():
    model = dh.Polyenergetic(1e9, BEAM, blur=6.0)
    patch = Patch(SCANNER.views(), jnp.zeros(2, int), jnp.full(2, -2), (1, 16))
    part = jit(lambda model: model.contrast(CLASSES, SCANNER, patch, Layout()))(model)
    kept = 14 - model.margin()
    for got, whole in zip(
        *[(x, k.diagonal(), k.scale) for x, k in (part, contrast(model))], strict=True
    ):
        assert_allclose(got[..., 2 : 2 + kept], whole[..., :kept], rtol=1e-12)
    assert (part[1].diagonal() > 0).all()


def test_float32_keeps_weak_signals_and_survives_opaque_objects():
    beam = dh.Spectrum(np.arange(10, 90), np.hanning(80))
    model = dh.Polyenergetic(1e9, beam, blur=6.0, bowtie=dh.Bowtie([2, 0, 2], 0.05))
    classes = Classes(BODY, dh.Gaussian(fwhm=8.0, hounsfield=1e-3), None)
    single = jax.tree.map(jnp.float32, (model, classes, SCANNER))
    (mean, noise), (expected, reference) = contrast(*single), contrast(model, classes)
    assert {leaf.dtype for leaf in jax.tree.leaves((mean, noise))} == {np.dtype(np.float32)}
    assert_allclose(mean, expected, atol=1e-5 * expected.max())
    assert_allclose(noise.diagonal(), reference.diagonal(), rtol=1e-4)
    opaque_body = single[1].background.replace({"material": dh.Material("tungsten")})
    opaque = single[1]._replace(background=opaque_body)
    mean, noise = contrast(single[0], opaque, single[2])
    assert np.isfinite(mean).all() and np.isfinite(noise.diagonal()).all()
    assert noise.diagonal().min() > 1


def test_snr_squared_follows_dose_until_electronic_noise():
    def per_dose(photons, dark):
        model = dh.Polyenergetic(photons, BEAM, detector=dh.EnergyIntegrating(dark))
        mean, noise = contrast(model)
        return (mean**2 / noise.variance).sum() / model.absorbed_energy(BODY, SCANNER)

    assert_allclose(per_dose(1e5, 0), per_dose(7e8, 0), rtol=1e-12)
    assert per_dose(1e5, 2000) < 0.5 * per_dose(7e8, 2000)


def test_every_leaf_against_finite_differences():
    tube = dh.breast_ct_spectrum(min_kvp=60, max_kvp=90).replace({"kvp": 77.3})
    bowtie = dh.Bowtie([3.0, 1.0, 0.5, 2.0], 0.047)
    detector = dh.PhotonCounting(25.0, sensor=dh.Layer("silicon", 3.0))
    lesion = dh.Gaussian(4.0, material=dh.Material("I", 0.01)) + dh.Gaussian(3.0, hounsfield=50)
    classes = Classes(BODY, lesion, None)
    table = dh.Spectrum(np.linspace(20.3, 80, 12), np.hanning(14)[1:-1])
    models = (
        dh.Polyenergetic(1e6, tube, detector=detector, bowtie=bowtie, tube_current=[1.0, 2.0]),
        dh.Polyenergetic(
            1e6,
            table,
            detector=dh.EnergyIntegrating(500),
            blur=3.0,
            blur_support=2,
            focal_spot=3.0,
            num_energies=8,
        ),
        dh.QuantumNoise(1e6, energy=45.0, tube_current=[1.0, 2.0]),
    )
    for model in models:

        def figure(tree):
            model, classes = tree
            mean, noise = model.contrast(classes, SCANNER, Patch.whole(SCANNER.views()), Layout())
            matched = (mean**2).sum() ** 2 / (mean * noise(mean)).sum()
            return jnp.log(matched)

        leaves, structure = jax.tree.flatten((model, classes))
        names = [jax.tree_util.keystr(k) for k, _ in jax.tree.leaves_with_path((model, classes))]
        both = jit(jax.value_and_grad(figure))
        slopes = jax.tree.leaves(both((model, classes))[1])
        rng = np.random.default_rng(0)
        for k, name in enumerate(names):
            assert np.isfinite(slopes[k]).all(), name
            if name.endswith(("center", "angle", "radii")) and "half" not in name:
                continue
            step = 1e-6 * np.asarray(leaves[k]) * rng.uniform(0.5, 1.5, leaves[k].shape)
            ends = [
                both(structure.unflatten([*leaves[:k], x, *leaves[k + 1 :]]))[0]
                for x in (np.asarray(leaves[k]) + step, np.asarray(leaves[k]) - step)
            ]
            change = (np.asarray(slopes[k]) * step).sum()
            assert abs(change) > 1e-11, name
            assert_allclose(change, (ends[0] - ends[1]) / 2, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tube_current": [1, 2, 3]}, "3 values for 2 views"),
        ({"tube_current": [1, 0]}, "positive"),
        ({"blur": 12.0}, "Raise blur_support to 5"),
        ({"focal_spot": 12.0, "focal_samples": 5}, "Raise focal_samples to 6"),
        ({"detector": dh.PhotonCounting(75)}, "above the whole spectrum"),
        ({"detector": dh.EnergyIntegrating(sensor=dh.Layer("Si", 0))}, "nothing is detected"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        dh.Polyenergetic(1e9, BEAM, **options).check(CLASSES, SCANNER)


def test_a_traced_blur_that_is_too_wide_gives_nan():
    assert np.isnan(contrast(dh.Polyenergetic(1e9, BEAM, blur=12.0))[0]).all()


def test_in_a_study_blur_alone_loses_no_information():
    study = dh.Study(
        geometry=dh.FanBeam(400.0, 800.0, 6, num_bins=64, bin_size=2.0, subsamples=3),
        measurement=dh.Polyenergetic(1e9, BEAM, blur=2.0, blur_support=3),
        task=dh.Task(BODY, dh.Gaussian(fwhm=1.5, material="calcium"), position=(3.0, 2.0)),
        reconstruction=dh.FBP(),
        roi=dh.ROI(size=4, pixel_size=1.0),
    )
    mean, noise = contrast(dh.Polyenergetic(1e9, BEAM), study.task.classes(), study.geometry)
    result = dh.evaluate(study)
    assert result.converged and 0 < result.efficiency < 1
    assert_allclose(result.data_snr**2, (mean**2 / noise.variance).sum(), rtol=5e-3)

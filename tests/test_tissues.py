"""Images in HU as tissues, their air, and their agreement with the same body in other forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import binary_erosion

import diffho as dh
from diffho._core.plain import to_plain
from diffho.measurement.composition import Composition
from diffho.phantoms import TissueVoxels

from .cases import approx

SOFT_BEAM = dh.Spectrum([30.0, 40.0, 50.0, 65.0], [1.0, 3.0, 3.0, 1.0])
HARD_BEAM = dh.Spectrum([45.0, 65.0, 90.0, 120.0], [2.0, 3.0, 2.0, 1.0])


@pytest.fixture
def read_hounsfield(tmp_path):
    def read_image(hounsfield, pixel_size=2.0, units="HU", **options):
        np.save(path := tmp_path / "image.npy", np.asarray(hounsfield, float))
        return dh.io.read_voxels(path, units=units, pixel_size=pixel_size, **options)

    return read_image


def get_attenuation(material, energy):
    material = dh.Material(material) if isinstance(material, str) else material
    return float(material.attenuation(energy))


def get_hounsfield(material, energy):
    return 1000 * (get_attenuation(material, energy) / get_attenuation("water", energy) - 1)


def build_study(background, measurement, signal=None, **task_options):
    signal = dh.Gaussian(8.0, hounsfield=20) if signal is None else signal
    return dh.Study(
        dh.FanBeam(400, 700, 12, num_bins=64, bin_size=6.0, row_size=8.0, subsamples=2),
        measurement,
        dh.Task(background, signal, position=(2.0, 20.0), **task_options),
        dh.FBP(dh.Hann(1.0)),
        dh.ROI(3, pixel_size=4.0),
    )


@pytest.mark.parametrize("energy", [40.0, 70.0, 140.0])
def test_tissues_reproduce_hounsfield_at_reference_energy(read_hounsfield, energy):
    hounsfield, water = (
        np.linspace(-1100, 9000, 1200).reshape(30, 40),
        get_attenuation("water", energy),
    )
    image = read_hounsfield(hounsfield, water=water, metal="titanium")
    expected = np.maximum(water * (1 + hounsfield / 1000), 0)
    assert image.energy == approx(energy, 1e-9)
    assert_allclose(image.values, expected, atol=1e-15)
    assert_allclose(dh.at_energy(image, energy).values, expected, atol=1e-11)
    composition = Composition.of(image)
    fractions = np.stack([shape.values for shape in composition.shapes], -1)
    assert (fractions @ composition.amounts).min() > -1e-12


def test_each_tissue_has_its_material_at_other_energies(read_hounsfield):
    materials = [dh.Material("water", 0.26), "adipose", "water", "bone", "titanium"]
    image = read_hounsfield([[get_hounsfield(x, 70.0) for x in materials]], metal="titanium")
    for energy in (25.0, 50.0, 130.0):
        expected = [get_attenuation(x, energy) for x in materials]
        assert_allclose(dh.at_energy(image, energy).values[0], expected, 1e-9)


def test_densities_agree_with_schneider_calibration(read_hounsfield):
    # Schneider, Bortfeld and Schlegel (2000), for a 120 kVp scan.
    hounsfield, expected = [-98, 14, 100, 1600], [0.93, 1.03, 1.1199, 1.9642]
    composition = Composition.of(read_hounsfield([hounsfield]))
    fractions = np.stack([shape.values[0] for shape in composition.shapes], -1)
    assert_allclose((fractions @ composition.amounts).sum(1), expected, 0.03)


def test_offset_and_difference_units(read_hounsfield):
    hounsfield = np.array([[-800.0, -100.0, 50.0, 900.0]])
    offset = read_hounsfield(hounsfield + 1000, units="HU + 1000")
    assert_allclose(offset.values, read_hounsfield(hounsfield).values)
    difference = read_hounsfield(hounsfield, units="HU difference", water=0.02)
    plain = dh.at_energy(difference, 35.0)
    expected = hounsfield / 1000 * get_attenuation("water", 35.0)
    assert_allclose(plain.attenuation * plain.values, expected, 1e-9)


@pytest.mark.parametrize(
    "hounsfield, options, message",
    [
        (3071, {}, r"up to 3,071 HU.*metal="),
        (0, {"water": 0.002}, "water must be in 1/mm"),
        (0, {"units": "1/mm", "metal": "titanium"}, "metal needs"),
        (0, {"metal": "titanum"}, "Unknown material"),
    ],
)
def test_read_voxels_errors(read_hounsfield, hounsfield, options, message):
    with pytest.raises(ValueError, match=message):
        read_hounsfield([[0, hounsfield]], **options)


def test_tissue_voxels_errors():
    with pytest.raises(ValueError, match="takes no material"):
        TissueVoxels(np.zeros((2, 2)), 1.0, material="water")
    with pytest.raises(ValueError, match="non-negative"):
        TissueVoxels(np.full((2, 2), -0.01), 1.0)


def build_chest(air=-1000.0):
    """The image in HU, at 2 mm, and the mask of its body."""
    x, y = np.meshgrid(*2 * [2.0 * np.arange(60) - 59])
    body = (x / 48) ** 2 + (y / 40) ** 2 < 1
    lung = np.hypot(x + 22, y + 8) < 15
    return np.where(lung, -880.0, np.where(body, 50.0, air)), body


def test_model_without_energy_reads_values_and_study_survives_saving(read_hounsfield, tmp_path):
    image, signal = (
        read_hounsfield(build_chest()[0], metal="titanium"),
        dh.Gaussian(8.0, attenuation=1e-3),
    )
    grid = dh.Grid(shape=(60, 60), pixel_size=2.0)
    assert_allclose(image.sample(grid), image.values, atol=1e-15)
    study = build_study(image + dh.Ellipse((3, 3), attenuation=0.01), dh.QuantumNoise(1e8), signal)
    dh.save(study, tmp_path / "study.toml")
    assert to_plain(dh.load(tmp_path / "study.toml")) == to_plain(study)


NOISE = np.random.default_rng(0).normal(size=(60, 60))
AIRS = {
    "noisy": -1000 + 10 * NOISE,
    "offset": -998.0,
    "clipped": -1024.0,
    "padded": np.where(np.hypot(*np.indices((60, 60)) - 29.5) > 30, -3024, -990),
}


@pytest.mark.parametrize("air", AIRS.values(), ids=AIRS)
def test_air_is_outside_the_body_and_lung_is_inside(read_hounsfield, air):
    hounsfield, body = build_chest(air)
    tissues, exact = read_hounsfield(hounsfield), read_hounsfield(build_chest()[0])
    points = (*dh.Grid(shape=(60, 60), pixel_size=2.0).coordinates(), 0.0)
    for image in (tissues, dh.Voxels(tissues.values, 2.0)):
        assert_allclose(image.coverage(points, 2.0, True), body, atol=1e-12)
        assert_allclose(image.contains(points), body)
        assert_allclose(image.as_body().values, body)
        assert_allclose(np.pi * image.section(), 4 * body.sum())
        assert_allclose(image.extent()[1], exact.extent()[1])


def test_imported_air_carries_no_clutter(read_hounsfield):
    clutter, signal = dh.PowerLaw(0.002, 2.0, 30.0, 10.0), dh.Gaussian(8.0, attenuation=1e-3)
    images = [read_hounsfield(build_chest(air)[0]) for air in (-1000.0, *AIRS.values())]
    studies = [build_study(x, dh.QuantumNoise(1e8), signal, clutter=clutter) for x in images]
    expected, *fields = (dh.sample_clutter(study, jax.random.key(0)).values for study in studies)
    assert 0.2 < np.mean(expected != 0) < 0.5
    assert_allclose(fields, [expected] * len(AIRS))


def test_lesion_displaces_mean_of_noisy_tissue_and_refuses_a_boundary(read_hounsfield):
    image = read_hounsfield(build_chest()[0] + 30 * NOISE)
    lesion = dh.Ellipse((10, 10), material="blood")
    # The 79 voxels under the lesion have a mean with a standard error of 3.4 HU.
    contrast = dh.hounsfield_contrast(lesion, image, 70.0, position=(20, 5))
    assert contrast == approx(get_hounsfield("blood", 70.0) - 50, abs=10)
    with pytest.raises(ValueError, match="straddles"):
        dh.hounsfield_contrast(lesion, image, 70.0, position=(-7, -8))


def test_implant_displaces_imported_tissue(read_hounsfield):
    implant = dh.Ellipse((4, 4), center=(20, 5), material="titanium")
    plain = dh.at_energy(read_hounsfield(build_chest()[0]) + implant, 40.0)
    result = plain.sample(dh.Grid(shape=(1, 1), pixel_size=1.0, center=(20, 5)))
    assert result[0, 0] == approx(get_attenuation("titanium", 40.0), 1e-9)


@pytest.mark.slow
def test_lesions_in_a_real_liver_are_accepted(external_data):
    image = dh.io.read_voxels(external_data / "patient" / "ct.nii.gz", units="HU")
    liver = dh.io.read_images(external_data / "patient" / "labels.nii.gz").values == 5
    indices = np.argwhere(binary_erosion(liver, iterations=3))
    lesion = dh.Ellipsoid((4, 4, 4), material="blood")
    for index in np.random.default_rng(0).choice(indices, 30):
        position = 3.0 * (index - (np.array(liver.shape) - 1) / 2)[::-1]
        assert abs(dh.hounsfield_contrast(lesion, image, 70.0, position=position)) < 60


def build_random_body(seed):
    """Fat around muscle, with a lung and a bone, clear of the lesion at (2, 20)."""
    rng = np.random.default_rng(seed)
    radii, shifts = rng.uniform([80, 60], [95, 75]), rng.uniform(-4, 4, (2, 2))
    lung = dh.Material("water", rng.uniform(0.15, 0.4))
    bone = dh.Material("bone", rng.uniform(1.3, 1.92))
    return (
        dh.Ellipse(radii, material="adipose")
        + dh.Ellipse(radii - rng.uniform(4, 12), material="muscle")
        + dh.Ellipse(rng.uniform(14, 22, 2), center=shifts[0] + (-35, 0), material=lung)
        + dh.Ellipse(rng.uniform(8, 13, 2), center=shifts[1] + (10, -28), material=bone)
    )


def rasterize_body(body):
    """The body as one `Voxels` for each material, and in HU at 70 keV, both at 2 mm."""
    points = (*dh.Grid(shape=(400, 400), pixel_size=0.5).coordinates(), 0.0)
    masks = [
        np.asarray(x.profile(points)).reshape(100, 4, 100, 4).mean((1, 3)) for x in body.shapes()
    ]
    fractions = [masks[0] - masks[1], masks[1] - masks[2] - masks[3], *masks[2:]]
    pairs = list(zip(fractions, (shape.material for shape in body.shapes()), strict=True))
    voxels = dh.Sum(
        [dh.Voxels(x, 2.0, material=material, displaces=False) for x, material in pairs]
    )
    return voxels, sum(x * (1000 + get_hounsfield(material, 70.0)) for x, material in pairs) - 1000


@pytest.mark.transport
@pytest.mark.parametrize("seed", range(3))
def test_shapes_voxels_and_hounsfield_give_one_snr_and_dose(read_hounsfield, seed):
    shapes = build_random_body(seed)
    voxels, hounsfield = rasterize_body(shapes)
    noise = np.random.default_rng(seed).normal(0, 10, hounsfield.shape)
    imported = read_hounsfield(hounsfield + noise)
    for spectrum in (SOFT_BEAM, HARD_BEAM):
        measurement = dh.Polyenergetic(1e10, spectrum, num_energies=4)
        studies = [build_study(body, measurement) for body in (shapes, voxels, imported)]
        figures = jax.device_get([(dh.data_snr(x), dh.dose(x, tolerance=0.01)) for x in studies])
        assert_allclose(figures[1:], [figures[0]] * 2, 0.05)

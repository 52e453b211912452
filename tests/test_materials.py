import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xraydb
from numpy.testing import assert_allclose

import diffho as dh
from diffho._core.parts import revalidated
from diffho.measurement import Classes
from diffho.phantoms.materials import NAMED, unit_attenuation

SCANNER = dh.FanBeam(458.0, 878.0, 1, num_bins=1, bin_size=1.0)
BREAST = dh.Ellipse(radii=(70, 70), material="breast")


def mu(name, energy=40.0):
    return float(dh.Material(name).density) * unit_attenuation(name, np.float64(energy))


def disk(radius, x=0.0, **filling):
    return dh.Ellipse(radii=(radius, radius), center=(x, 0), **filling)


def along_x(phantom):
    """The attenuation at 40 keV at x = −60, −50, …, 60."""
    grid = dh.Grid(shape=(1, 13), pixel_size=10.0)
    return jax.jit(lambda phantom: dh.at_energy(phantom, 40.0).sample(grid)[0])(phantom)


def test_known_attenuations():
    assert_allclose(dh.Material("calcium").attenuation(42.93), 0.235, atol=5e-4)
    assert_allclose(dh.Material("Breast").attenuation(42.93), 0.0231, atol=5e-5)
    assert_allclose(
        mu("breast") / 0.98376, (mu("adipose") / 0.95 + mu("glandular") / 1.02) / 2, 1e-4
    )
    assert all(mu(name) > 0 for name in NAMED)


@pytest.mark.parametrize("formula", ["H2O", "I", "Gd2O2S", "Pb", "Ca5(PO4)3OH"])
def test_tables_follow_xraydb_across_edges(formula):
    sides = np.outer([33.169, 50.239, 88.005, 13.035], [0.9997, 1.0003]).ravel()
    energies = np.concatenate([np.random.default_rng(0).uniform(5, 500, 200), sides])
    expected = xraydb.material_mu(formula, 1000 * energies, density=1.0) / 10
    assert_allclose(unit_attenuation(formula, energies), expected, rtol=5e-5)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 0, 1)])
def test_nested_materials_displace_in_any_order(order):
    shapes = [
        disk(55, material="adipose"),
        disk(25, 10, material="glandular"),
        disk(5, 10, material="bone"),
        disk(5, -40, material="air"),
    ]
    names = [None, "adipose", "air", "adipose", "adipose", "glandular", "glandular", "bone"]
    names += ["glandular", "glandular", "adipose", "adipose", None]
    expected = [mu(name) if name else 0 for name in names]
    assert_allclose(along_x(dh.Sum([shapes[k] for k in order])), expected, atol=1e-14)


def test_what_is_added_and_what_displaces():
    agent = disk(5, -20, material=dh.Material("iodine", density=0.005), displaces=False)
    body = disk(65, attenuation=0.02)
    values = along_x(body + agent + disk(5, hounsfield=-30) + disk(5, 20, material="water"))
    iodine = 0.005 * xraydb.mu_elam("I", 40e3) / 10
    expected = [0.02 + iodine, 0.02 - 0.03 * mu("water"), mu("water")]
    assert_allclose(values[np.array([4, 6, 8])], expected, rtol=1e-5)


def test_a_wide_gaussian_is_a_volume_fraction():
    values = along_x(dh.Gaussian(fwhm=40, material="glandular") + disk(65, material="adipose"))
    expected = [mu("glandular"), (mu("glandular") + mu("adipose")) / 2]
    assert_allclose(values[np.array([6, 8])], expected)


def test_a_lesion_displaces_the_tissue_at_its_place():
    body = BREAST + disk(20, 30, material="adipose")
    lesion = dh.Gaussian(fwhm=1.0, material="calcium")
    contrast = jax.jit(lambda x: dh.hounsfield_contrast(lesion, body, 40.0, position=(x, 0.0)))
    for x, host in ((30.0, "adipose"), (-30.0, "breast")):
        assert_allclose(contrast(x), 1000 * (mu("calcium") - mu(host)) / mu("water"))


def test_hounsfield_is_the_same_in_any_beam():
    beam = dh.Spectrum([30, 80], [1, 2])
    assert_allclose(dh.hounsfield_contrast(disk(1, hounsfield=12), BREAST, beam), 12)


def test_projection_at_an_energy():
    phantom = BREAST + disk(10, material="bone")
    data = dh.Projector(SCANNER)(dh.at_energy(phantom, 40.0))
    assert_allclose(data, 120 * mu("breast") + 20 * mu("bone"))
    for refused in (dh.Projector(SCANNER), lambda x: x.sample(dh.Grid((2, 2), pixel_size=1.0))):
        with pytest.raises(ValueError, match="at_energy"):
            refused(phantom)
    with pytest.raises(ValueError, match="energy=…"):
        dh.QuantumNoise(1e9).check(Classes(BREAST, disk(1, attenuation=0.1), None), SCANNER)


def test_straddling_is_refused():
    body = BREAST + disk(20, 30, material="bone")
    task = dh.Task(body, disk(3, material="water"), position=(16, 0))
    with pytest.raises(ValueError, match="lesion.*straddles"):
        task.replace({"position": (11, 0)})
    for other in (disk(20, 60, material="bone"), disk(70, material="bone")):
        with pytest.raises(ValueError, match="background.*straddles"):
            dh.at_energy(BREAST + other, 40.0)


def test_replacing_one_filling_drops_the_other():
    plain = BREAST.replace({"attenuation": 0.02})
    assert plain.material is None and plain.displaces is None
    again = plain.replace({"material": "water"})
    assert again.attenuation is None and again.displaces
    assert again.replace({"material.name": "bone"}).material.density == 1.92
    assert jax.tree.structure(revalidated(again)) == jax.tree.structure(again)
    slope = jax.jit(jax.grad(lambda x: along_x(again.replace({"material.density": x}))[6]))(1.0)
    assert_allclose(slope, mu("water"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: disk(1, material="adipos"), "Unknown material 'adipos'.*mean 'adipose'"),
        (lambda: dh.Material(""), "Unknown material"),
        (lambda: dh.Material("Es"), "Unknown material"),
        (lambda: dh.Material(3), "name or a chemical formula"),
        (lambda: dh.Material("CaCO3"), "needs a density"),
        (lambda: dh.Material("O2"), "needs a density"),
        (lambda: dh.Material("water", density=-1), "non-negative"),
        (lambda: dh.Material("water").attenuation(60e3), "keV"),
        (lambda: dh.QuantumNoise(1e9, energy=60e3), "keV"),
        (lambda: disk(1), "exactly one.*got none"),
        (lambda: disk(1, material="water", attenuation=0.02), "exactly one"),
        (lambda: disk(1, attenuation=0.02, displaces=True), "needs a material"),
    ],
)
def test_errors(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_traced_energy_outside_the_tables_is_nan():
    assert jnp.isnan(jax.jit(dh.Material.attenuation)(dh.Material("water"), 5000.0))


def test_a_map_is_as_large_as_its_filled_part():
    values = np.zeros((3, 15))
    values[1, 3] = 1
    body = dh.Ellipse(radii=(70, 30), material="adipose")
    seen = along_x(body + dh.Voxels(values, 10.0, material="glandular"))
    assert_allclose(seen[2], mu("glandular"))
    assert_allclose(seen[5], mu("adipose"))


def test_a_sparse_map_is_checked_where_it_is_filled():
    water, bone = np.ones((100, 100)), np.zeros((80, 80))
    water[20:22, 20:22], bone[10:12, 10:14] = 0, 1
    both = dh.Voxels(water, 1.0, material="water") + dh.Voxels(bone, 1.0, material="bone")
    with pytest.raises(ValueError, match="straddles"):
        dh.at_energy(both, 60.0)


def test_masks_that_share_out_an_image_keep_their_own_materials():
    gland = np.zeros((3, 13))
    gland[1, 2:4] = 1
    masks = dh.Voxels(1 - gland, 10.0, material="adipose")
    masks += dh.Voxels(gland, 10.0, material="glandular")
    expected = np.where(gland[1], mu("glandular"), mu("adipose"))
    grid = dh.Grid(shape=(1, 13), pixel_size=10.0)
    assert_allclose(dh.at_energy(masks, 40.0).sample(grid)[0], expected)

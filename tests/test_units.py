"""Values in a wrong unit and ambiguous material names are resolved or refused."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho._core.parts import is_valid
from diffho.phantoms.material_names import make_formula_explicit
from diffho.phantoms.materials import NAMED, mass_fractions

from .cases import approx

BEAM = dh.Spectrum([40.0, 60.0], [1.0, 1.0])


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: dh.Material("water", 1200), "at most 23 g/cm³; got 1200. Divide kg/m³"),
        (lambda: dh.Hotelling(tolerance=1), "at most 0.5; got 1. It is a fraction"),
        (lambda: dh.PWLS(tolerance=2), "at most 0.1; got 2. It is a fraction"),
        (lambda: dh.PhotonCounting(20, resolution=5000), "at most 100 keV.*Divide eV"),
        (lambda: dh.PhotonCounting(20, charge_sharing=30), "not a percentage"),
        (lambda: dh.EyeFilter(viewing_distance=50), "at least 120 mm"),
        (
            lambda: dh.Polyenergetic(
                1e8, BEAM, detector=dh.EnergyIntegrating(sensor=dh.Layer("cesium iodide", 600))
            ),
            "at most 100 mm. Divide µm",
        ),
    ],
)
def test_a_value_in_a_wrong_unit_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_traced_value_above_its_maximum_is_invalid():
    validate = jax.jit(lambda density: is_valid(dh.Material("water", density)))
    assert validate(1.2) and not validate(1200.0)


@pytest.mark.parametrize(
    "name, formula",
    [("TiN", "NTi"), ("PVC", "C2H3Cl"), ("pvc", "C2H3Cl"), ("PS", "C8H8"), ("PC", "C16H14O3")],
)
def test_a_material_has_the_attenuation_of_its_compound(name, formula):
    import xraydb

    expected = 1.4 * sum(
        xraydb.atomic_mass(element) * count * xraydb.mu_elam(element, 60e3)
        for element, count in xraydb.chemparse(formula).items()
    )
    expected /= 10 * sum(xraydb.atomic_mass(x) * n for x, n in xraydb.chemparse(formula).items())
    assert dh.Material(name, 1.4).attenuation(60.0) == approx(expected, rel=1e-4)


def test_names_ignore_case_and_formulas_do_not():
    for name in NAMED:
        assert {dh.Material.converted("name", x) for x in (name.upper(), name.title())} == {name}
    for formula in ("TiN", "CoPPEr", "KI", "WC", "BN", "O2", "C0.5H0.5", "CH2"):
        assert dh.Material(formula, 1.0).name == formula


@pytest.mark.parametrize(
    "name", ["PU", "PVDF", "HIPS", "CSF", "CU", "SN", "CSI", "SS304", "H20", "Si02", "Ti6Al4V"]
)
def test_an_ambiguous_formula_is_refused_and_has_an_explicit_form(name):
    with pytest.raises(ValueError, match=f"Ambiguous material '{name}'"):
        dh.Material(name, 1.0)
    explicit = dh.Material(make_formula_explicit(name), 1.0).name
    assert mass_fractions(explicit) == pytest.approx(mass_fractions(name))


@pytest.mark.parametrize(
    "build",
    [
        lambda name: dh.Layer(name, 1.0),
        lambda name: BEAM.filtered(name, 1.0),
        lambda name: dh.Bowtie(np.ones(2), 0.3, material=name),
        lambda name: dh.Ellipse((1, 1), material=name),
        lambda name: dh.PowerLaw(0.1, materials=("water", name)),
        lambda name: dh.Monoenergetic(basis=("water", name)),
    ],
)
def test_every_field_that_takes_a_name_resolves_it(build):
    assert "polystyrene" in repr(build("PS"))
    with pytest.raises(ValueError, match="Ambiguous material 'PU'.*phosphorus, uranium"):
        build("PU")

import dataclasses
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import diffho as dh
from diffho._core.arrays import on_host
from diffho._core.parts import is_valid
from diffho.measurement import tube_tables
from diffho.measurement.composition import Composition
from diffho.measurement.quadrature import condensed
from diffho.phantoms.materials import unit_attenuation

from .cases import small_fan


@pytest.fixture(scope="module")
def tube():
    pytest.importorskip("spekpy")
    return dh.breast_ct_spectrum(min_kvp=60, max_kvp=90)


def test_the_breast_ct_beam(tube):
    assert_allclose(tube.mean_energy(), 42.93, rtol=2e-3)
    # SpekPy's own figure rests on other tables of attenuation.
    assert_allclose(tube.half_value_layer(), 2.74, rtol=0.01)
    energies, shares = on_host(tube).bins()
    passed = shares * np.exp(-140 * np.asarray(dh.Material("breast").attenuation(energies)))
    assert_allclose(-np.log(passed.sum()) / 140, 0.0237, atol=1e-4)


def test_a_tabulated_beam(external_data):
    spectrum = dh.Spectrum(*np.loadtxt(external_data / "spectrum_80kvp.csv", delimiter=",").T)
    assert_allclose(spectrum.mean_energy(), 42.93, atol=0.005)
    assert_allclose(spectrum.half_value_layer(), 2.74, rtol=0.02)


def test_half_value_layer_against_spekpy_on_like_tables():
    spekpy = pytest.importorskip("spekpy")
    direct = spekpy.Spek(kvp=80, th=12, mu_data_source="nist").filter("Al", 2.5)
    assert_allclose(dh.Spectrum(*direct.get_spectrum()).half_value_layer(), direct.get_hvl1(), 3e-3)


@pytest.mark.parametrize("kvp", [62.5, 72.0, 87.5])
def test_between_tabulated_voltages(tube, kvp):
    import spekpy

    def direct(kvp):
        return spekpy.Spek(kvp=kvp, th=12).multi_filter([("Be", 0.8), ("Al", 2.5)])

    expected = direct(kvp)
    edges = np.arange(2, 91)
    binned = np.histogram(expected.get_k(), edges, weights=expected.get_spk())[0]
    shares = on_host(tube.replace({"kvp": kvp})).bins()[1]
    assert abs(shares - binned / binned.sum()).sum() < 0.015
    mean, slope = mean_and_slope(kvp, tube)
    assert_allclose(mean, expected.get_emean(), rtol=2e-3)
    assert_allclose(slope, direct(kvp + 0.5).get_emean() - direct(kvp - 0.5).get_emean(), rtol=0.02)


mean_and_slope = jax.jit(jax.value_and_grad(lambda x, tube: tube.replace({"kvp": x}).mean_energy()))


def test_the_slope_is_continuous_at_a_tabulated_voltage(tube):
    slopes = [mean_and_slope(80 + step, tube)[1] for step in (-1e-6, 0.0, 1e-6)]
    assert_allclose(slopes, slopes[1], rtol=1e-5)


def test_voltages_outside_the_table(tube):
    with pytest.raises(ValueError, match="60 to 90 kV"):
        tube.replace({"kvp": 95})
    valid = jax.jit(lambda kvp: is_valid(tube.replace({"kvp": kvp})))
    assert valid(90.0) and not valid(95.0)
    assert tube.replace({"kvp": 95, "max_kvp": 95}).mean_energy() > tube.mean_energy()


@pytest.mark.parametrize("degrees, kvp, bin_width", [(7, 120, 1.0), (16, 30, 0.5)])
def test_stored_tungsten_spectra_are_spekpys(degrees, kvp, bin_width, monkeypatch):
    pytest.importorskip("spekpy")
    tube = ("W", np.deg2rad(degrees), kvp, bin_width)
    expected = tube_tables.compute_log_ratio(*tube)
    monkeypatch.setitem(sys.modules, "spekpy", None)
    assert_allclose(tube_tables.get_log_ratio(*tube), expected, rtol=0, atol=2e-5)


def test_only_an_unusual_tube_needs_spekpy(tube, monkeypatch):
    monkeypatch.setitem(sys.modules, "spekpy", None)
    fields = {field.name: getattr(tube, field.name) for field in dataclasses.fields(tube)}
    loaded = dh.TubeSpectrum(**fields | {"table": tube.table.tolist()})
    assert loaded.mean_energy() == tube.mean_energy()
    with pytest.raises(ImportError, match=r'pip install "\.\[spectra\]"'):
        tube.replace({"anode_angle": 0.3})


def test_lines_and_filters_against_closed_forms():
    aluminium = 2.7 * unit_attenuation("aluminium", np.array([30.0, 70.0]))
    assert_allclose(dh.Spectrum([30], [5]).half_value_layer(), np.log(2) / aluminium[0])
    passed = np.array([3, 1]) * np.exp(-4 * aluminium)
    spectrum = dh.Spectrum([30, 70], [3, 1]).filtered("aluminium", 4.0)
    assert_allclose(spectrum.mean_energy(), passed @ [30, 70] / passed.sum())


@pytest.mark.parametrize(("water", "iodine"), [(0, 0), (140, 0), (400, 0), (100, 1)])
def test_condensed_spectra_transmit_as_whole_ones(tube, water, iodine):
    def passed(energies, shares):
        energies = np.asarray(energies)
        exponent = water * unit_attenuation("water", energies)
        return (
            np.asarray(shares) * np.exp(-exponent - iodine * unit_attenuation("I", energies))
        ).sum()

    whole = on_host(tube).bins()
    few = jax.jit(condensed, static_argnums=(2, 4))(*whole, 24, tube.highest_energy(), (33.169,))
    assert len(few[0]) == 26 and (few[1] >= 0).all()
    assert_allclose(passed(*few), passed(*whole), rtol=3e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dh.Spectrum([], []), "list of numbers"),
        (lambda: dh.Spectrum([20, 30], [1, -1]), "non-negative"),
        (lambda: dh.Spectrum([20, 30], [0, 0]), "empty"),
        (lambda: dh.Spectrum([20, 30], [1]), "one for each energy"),
        (lambda: dh.Spectrum([20e3, 30e3], [1, 1]), "eV or MeV"),
        (lambda: dh.Spectrum([20], [1]).filtered("lead", 50), "stop the whole beam"),
        (lambda: dh.TubeSpectrum(80, anode="Mo"), "≤ 50 kV"),
        (lambda: dh.TubeSpectrum(80, anode_angle=12), "radians"),
        (lambda: dh.TubeSpectrum(80, table=np.ones((2, 2))), "must have shape"),
    ],
)
def test_errors(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_zeros_past_the_end_of_a_table_change_nothing():
    energies = np.arange(5.0, 500)
    fluence = np.maximum((energies - 4) * (45 - energies), 0)

    def beam(length):
        spectrum = dh.Spectrum(energies[:length], fluence[:length], filters=[])
        return np.array(
            jax.jit(lambda m: m._detected(water.edges())[:2])(dh.Polyenergetic(1e9, spectrum))
        )

    water = Composition.of(dh.Ellipse((9, 9), material="water"))
    padded, clean = beam(None), beam(40)
    for power in (-3, 1):
        assert_allclose(padded[1] @ padded[0] ** power, clean[1] @ clean[0] ** power, rtol=1e-8)


def test_a_traced_voltage_outside_the_table_is_nan(tube):
    energies = jax.vmap(lambda kvp: tube.replace({"kvp": kvp}).mean_energy())(np.array([80.0, 200]))
    assert np.isfinite(energies[0]) and np.isnan(energies[1])


def test_edits_to_a_study_file_take_hold(tube, tmp_path):
    changes = {"measurement": dh.Polyenergetic(1e9, tube), "task.signal.material": "calcium"}
    study = small_fan().replace(changes)
    text = dh.io.to_toml(study).replace('"calcium"', '"hydroxyapatite"')
    text = text.replace(f"anode_angle = {tube.anode_angle}", "anode_angle = 0.1")
    (file := tmp_path / "edited.toml").write_text(text, encoding="utf-8")
    edited = dh.load(file)
    assert edited.task.signal.material.density == 3.16
    assert edited.measurement.spectrum.half_value_layer() > 1.1 * tube.half_value_layer()

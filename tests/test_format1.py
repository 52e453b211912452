"""Files that version 0.1.0 wrote open whole. `figures.json` has what it computed for them."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho._core.plain import to_plain

from .cases import CUTOFF, approx

FOLDER = Path(__file__).parent / "format1"
FIGURES = json.loads((FOLDER / "figures.json").read_text())


def assert_holds(plain, stored):
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "dtype", "windows"}:
            assert_holds(plain[key], stored[key])
    elif isinstance(stored, list) and isinstance(stored[0], dict):
        for pair in zip(plain, stored, strict=True):
            assert_holds(*pair)
    else:
        assert plain == stored


@pytest.mark.parametrize("name", FIGURES)
def test_studies_keep_every_value_and_survive_saving_again(name, tmp_path):
    path = FOLDER / f"{name}.toml"
    study = dh.load(path)
    text = path.read_text(encoding="utf-8").replace('"parker"', '"auto"')
    assert_holds(to_plain(study), tomllib.loads(text))
    dh.save(study, tmp_path / "again.toml")
    again = dh.load(tmp_path / "again.toml")
    assert (to_plain(again), again.layout) == (to_plain(study), study.layout)
    tolerance = 1e-4 if study.dtype == np.float32 else 1e-6
    assert dh.data_snr(study) == approx(FIGURES[name]["data_snr"], rel=tolerance)


@pytest.mark.parametrize("name", ["bare_tube", "cone"])
def test_full_scans_keep_their_figures(name):
    assert dh.snr(dh.load(FOLDER / f"{name}.toml")) == approx(FIGURES[name]["snr"], rel=1e-6)


def test_results_keep_their_bare_beam_and_their_numbers(tmp_path):
    best, swept = dh.load(FOLDER / "optimum.json"), dh.load(FOLDER / "sweep.nc")
    dh.save(swept, tmp_path / "again.nc")
    for result in (best, best.runs[1], swept, dh.load(tmp_path / "again.nc")):
        assert dh.io.study_of(result).measurement.spectrum.filters == ()
    assert dh.efficiency(best.study) == approx(best.value)
    assert best.history.sizes["step"] == len(best.values) > 1
    first = dh.io.study_of(swept).replace({CUTOFF: 0.5})
    assert dh.efficiency(first) == approx(swept.efficiency.sel({CUTOFF: 0.5}))

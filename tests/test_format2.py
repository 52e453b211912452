"""Files of format 2 open whole. `figures.json` has what the version that wrote them computed."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho._core.fields import MAX_TOLERANCE, SCALAR, Quantity
from diffho._core.plain import to_plain
from diffho.io.migrations import migrate_value
from diffho.io.parts import study_from_plain, study_to_plain
from diffho.reports.optimum import before

from .cases import CUTOFF, approx, small_cone

DIRECTORY = Path(__file__).parent / "format2"
FIGURES = json.loads((DIRECTORY / "figures.json").read_text())
# The stored values that loading warns about.
WARNED_VALUES = {
    "parker": [],
    "eye": [],
    "materials": ["'PS'", "'PVC'", "'TiN'"],
    "basis": ["'PS'", "'PVC'", "'PC'"],
    "wrong_units": ["'PS'", "2.0", "'PVC'", "1200.0"],
}


def load_with_warnings(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        item = dh.load(path)
    return item, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", WARNED_VALUES)
def test_studies_warn_about_changed_values_and_save_in_the_current_format(name, tmp_path):
    study, messages = load_with_warnings(DIRECTORY / f"{name}.toml")
    values = [message.split(" = ")[1].split()[0] for message in messages]
    assert set(values) == set(WARNED_VALUES[name])
    dh.save(study, tmp_path / "again.toml")
    reloaded, messages = load_with_warnings(tmp_path / "again.toml")
    assert (to_plain(reloaded), messages) == (to_plain(study), [])


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURES)
def test_studies_keep_their_figures(name):
    result = dh.evaluate(load_with_warnings(DIRECTORY / f"{name}.toml")[0])
    assert {figure: float(getattr(result, figure)) for figure in FIGURES[name]} == approx(
        FIGURES[name], rel=1e-6
    )


def test_values_in_a_wrong_unit_are_moved_within_their_limits():
    study, _ = load_with_warnings(DIRECTORY / "wrong_units.toml")
    assert study.task.signal.material.density == 1.2
    assert study.observer.tolerance == MAX_TOLERANCE


def test_a_stored_angle_above_its_limit_keeps_its_direction():
    rule = Quantity("rad", "any", SCALAR, maximum=2 * np.pi)
    assert migrate_value(-30.0, rule, "angle", 2) == approx(-30 + 10 * np.pi)


def test_only_earlier_formats_are_migrated():
    plain = study_to_plain(small_cone())
    plain["reconstruction"]["row_filter"] = {"type": "Hann", "cutoff": 0.05}
    assert study_from_plain(plain | {"format": 2}).reconstruction.row_filter_reach == 8
    with pytest.raises(ValueError, match="Set row_filter_reach"):
        study_from_plain(plain)


@pytest.mark.slow
def test_results_keep_their_redundancy_weights_and_their_numbers(tmp_path):
    best, swept = dh.load(DIRECTORY / "optimum.json"), dh.load(DIRECTORY / "sweep.nc")
    dh.save(swept, tmp_path / "again.nc")
    assert dh.efficiency(best.study) == approx(best.value)
    assert dh.snr(before(best)) == approx(FIGURES["parker"]["snr"])
    for result in (swept, dh.load(tmp_path / "again.nc")):
        study = dh.io.study_of(result).replace({CUTOFF: 0.5})
        assert dh.efficiency(study) == approx(result.efficiency.sel({CUTOFF: 0.5}))


def test_a_sweep_over_the_alias_warns_about_its_label(tmp_path):
    swept = dh.load(DIRECTORY / "sweep.nc").assign_coords({CUTOFF: ["full", "parker"]})
    swept.assign_attrs(format=2).to_netcdf(tmp_path / "old.nc", engine="h5netcdf")
    with pytest.warns(UserWarning, match="not those of Parker's weights"):
        assert dh.load(tmp_path / "old.nc").identical(swept)

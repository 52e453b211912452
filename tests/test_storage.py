import csv
import json

import equinox as eqx
import numpy as np
import pytest

import diffho as dh

from .cases import CUTOFF, small_cone, small_fan

VOXELS = np.random.default_rng(0).random((160, 150)) / 30
STUDIES = {name: getattr(dh.presets, name) for name in dh.presets.__all__} | {
    "float32": lambda: small_cone().astype(np.float32),
    "resized": lambda: small_fan().replace({"roi.pixel_size": 0.5}),
    "unusual parts": lambda: small_fan().replace(
        {
            "geometry.angles": np.linspace(0, 4, 13),
            "task.background": dh.Voxels(VOXELS, 0.2),
            "reconstruction.filter": dh.SplineFilter(np.ones((13, 4)), smoothing=0.1),
            "roi": dh.Grid((4, 5), pixel_size=0.5),
            "observer": dh.Channelized(dh.Gabor.standard(0.5), internal_noise=0.1),
        }
    ),
}


@pytest.mark.parametrize("name", STUDIES)
def test_studies_round_trip(name, tmp_path):
    study, file = STUDIES[name](), tmp_path / "étude one.TOML"
    dh.save(study, file)
    assert eqx.tree_equal(dh.load(file), study)


def test_format_1_stays_readable(tmp_path):
    text = """
        format = 1
        measurement = {type = "QuantumNoise", photons = 4.17e10}
        reconstruction = {type = "FBP", filter = {type = "Hann", cutoff = 1}}
        roi = {type = "ROI", size = 14, pixel_size = 0.324}
        [geometry]
        type = "FanBeam"
        source_to_isocenter = 458
        source_to_detector = 878
        num_views = 50
        num_bins = 1024
        bin_size = 0.390625
        subsamples = 16
        [task]
        position = [20, 20]
        background = {type = "Ellipse", radii = [70, 70], attenuation = 0.024}
        signal = {type = "Gaussian", fwhm = 0.08, attenuation = 0.211}
    """
    file = tmp_path / "typed.toml"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    typed = dh.presets.microcalcification().replace({"geometry.subsamples": 16})
    assert eqx.tree_equal(dh.load(file), typed)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("bin_size =", "binsize =", "Unknown key 'geometry.binsize'. Did you mean 'bin_size'"),
        ('"Hann"', '"Han"', "Did you mean 'Hann'"),
        ('"FBP"', '"LinearReconstruction"', "cannot have the type"),
        ('"Hann"', '"os.system"', "cannot have the type"),
        ("bin_size = 0.93", "", "'geometry.bin_size' is missing"),
        ("bin_size = 0.93", "bin_size = 0,93", "line .* decimals with a point"),
        ("bin_size = 0.93", "bin_size = -1", "In geometry: .*positive"),
        ("num_bins = 91", "num_bins = 99999999999", "whole number from 1 to"),
        ("format = 3", "format = 4", "later diffho"),
        ("format = 3", "", "starts with `format = 3`"),
        ("format = 3", 'format = "3"', "unquoted"),
    ],
)
def test_mistakes_in_a_study_file(tmp_path, old, new, message):
    file = tmp_path / "study.toml"
    file.write_text(dh.io.to_toml(small_fan()).replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        dh.load(file)


def test_code_is_not_saved_and_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "study.toml"
    file.write_text("mine")
    crop = dh.LinearReconstruction(lambda data, geometry, grid: data[:6, :7])
    with pytest.raises(ValueError, match="holds data only"):
        dh.save(small_fan().replace({"reconstruction": crop}), file)

    def full_disk(descriptor):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        dh.save(small_fan(), file)
    assert file.read_text() == "mine" and list(tmp_path.iterdir()) == [file]


def test_an_optimum_round_trips(tmp_path):
    best = dh.optimize(small_fan(), {CUTOFF: (0.1, 3)}, starts=2)
    dh.save(best, tmp_path / "best.json")
    again = dh.load(tmp_path / "best.json")
    assert eqx.tree_equal(again.study, best.study) and again.history.identical(best.history)
    assert (again.value, again.parameters, len(again.runs)) == (best.value, best.parameters, 2)
    assert json.loads((tmp_path / "best.json").read_text())["diffho_version"] == dh.__version__


def test_a_sweep_keeps_its_study_and_its_text(tmp_path):
    swept = dh.sweep(small_fan(), {"measurement.blank_scan_noise": [True], CUTOFF: [0.5, 1]})
    dh.save(swept, tmp_path / "sweep.nc")
    again = dh.load(tmp_path / "sweep.nc")
    assert again.identical(swept) and eqx.tree_equal(dh.io.study_of(again), small_fan())
    dh.save(
        swept.assign(gain=-swept.snr).assign_coords({CUTOFF: ["=1+1", "@x"]}), tmp_path / "s.csv"
    )
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert [row[CUTOFF] for row in rows] == ["'=1+1", "'@x"]
    assert [float(row["gain"]) for row in rows] == list(-swept.snr.values[0])
    assert json.loads(rows[0]["study"])["geometry"]["num_bins"] == 91
    assert rows[0]["diffho_version"] == dh.__version__


@pytest.mark.parametrize("name", ["cut.nc", "cut.json", "cut.csv"])
def test_damaged_results(tmp_path, name):
    (tmp_path / name).write_text('{"value": 1')
    with pytest.raises(ValueError, match=name):
        dh.load(tmp_path / name)

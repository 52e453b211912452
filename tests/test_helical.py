import json
import sys

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.cli import main

from . import dense
from .cases import approx
from .orbits import BODY, STRIP, scanners, study_on, vectors

slow = pytest.mark.slow
FEED = "geometry.table_feed"


def helix(pitch, detector="flat", length=90.0):
    """A beam 16 mm wide, and a field of view 100 mm across."""
    angles = 2 * np.pi * np.arange(round(96 * (length / (16 * 0.5)))) / 96
    rows = {"num_rows": 16, "row_size": 1.8, "table_feed": 16 * pitch, "detector": detector}
    return dh.ConeBeam(300, 540, angles=angles, num_bins=96, bin_size=1.9, offset=0.25, **rows)


def test_the_pitch_is_shown():
    assert helix(1.25).pitch == approx(1.25)
    assert "table_feed=20,  # pitch 1.25\n" in repr(helix(1.25))
    assert "# pitch 0.912\n" in repr(study_on("helix"))
    assert "[mm]; pitch 0.912\n" in dh.io.to_toml(study_on("helix"))


@pytest.mark.parametrize("detector", [pytest.param("flat", marks=slow), "arc"])
def test_a_uniform_ball_reconstructs_at_any_pitch(detector):
    ball = dh.Ellipsoid((36.0,) * 3, attenuation=0.02, center=(5.0, -3.0, 1.0))
    grid = dh.Grid((11, 13, 13), pixel_size=5.1, center=ball.center)
    inside = np.asarray(ball.replace({"radii": (30.0,) * 3}).sample(grid)) > 0
    for pitch in (0.5, 0.75, 1.0, -1.2, 1.4):
        geometry = helix(pitch, detector)
        image = dh.HelicalFBP(dh.Hann(1.0))(dh.Projector(geometry)(ball), geometry, grid)
        np.testing.assert_allclose(image[inside], 0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("name", "thickness"), [("helix", None), pytest.param("arc helix", 2.5, marks=slow)]
)
def test_the_transpose_is_exact(name, thickness):
    geometry, rng = scanners()[name], np.random.default_rng(0)
    # The larger grid is made in two slabs, slice by slice.
    shape = (35, 33, 32) if thickness is None else (3, 5, 4)
    grid = dh.Grid(shape, pixel_size=(0.6, 0.55, 0.5), slice_thickness=thickness)
    method = dh.HelicalFBP(dh.Hann(0.9), row_filter=thickness and dh.Hann(1.0))
    data, image = rng.normal(size=geometry.data_shape), rng.normal(size=grid.shape)
    forward = np.vdot(method(data, geometry, grid), image)
    assert np.vdot(data, method.transpose(image, geometry, grid)) == approx(forward, 1e-11)


@slow
def test_no_table_feed_gives_the_circles_figures():
    circle = study_on("helix").replace(
        {"geometry": dh.ConeBeam(150, 270, 24, subsamples=1, **STRIP), "task.position[2]": 0.3}
    )
    expected = dh.snr(circle.replace({"reconstruction": dh.FDK(dh.Hann(0.91))}))
    still, slight, more = (dh.snr(circle.replace({FEED: feed})) for feed in (0.0, 1e-3, 1e-2))
    assert still == approx(expected, 1e-9)
    assert abs(slight / expected - 1) < min(abs(more / expected - 1) / 5, 1e-4)


@pytest.mark.parametrize("name", ["helix", pytest.param("arc helix", marks=slow)])
def test_a_study_reads_few_views_and_gives_the_figures_of_all(name):
    study = study_on(name)
    geometry, grid, method = study.geometry, study.grid, study.reconstruction
    assert study.layout.views_read(geometry) < geometry.num_views
    project, signal = dh.Projector(geometry), study.task.signal.moved(study.task.position)
    under, difference = np.ravel(project(BODY)), np.ravel(project(signal))
    variance = ((np.exp(under + difference) + np.exp(under)) / 2 + 1) * under.size / 3e8
    impulses = np.eye(grid.size).reshape(-1, *grid.shape)
    matrix = np.array([np.ravel(method.transpose(x, geometry, grid)) for x in impulses])
    image = matrix @ difference
    result = dh.evaluate(study)
    assert result.data_snr**2 == approx(np.sum(difference**2 / variance), 1e-8)
    assert result.snr**2 == approx(
        image @ np.linalg.solve(matrix * variance @ matrix.T, image), 1e-5
    )


def test_a_longer_helix_reads_no_more_views():
    study = study_on("helix")
    longer = study.replace({"geometry.angles": 0.1 + 2 * np.pi * np.arange(1000) / 20})
    assert longer.with_fresh_layout().layout.views <= study.layout.views < 100


@slow
def test_views_that_miss_the_roi_take_their_share_of_the_photons():
    study = study_on("helix")
    body, ends = (
        dh.Cylinder((11.0, 9.0), 200.0, attenuation=0.03),
        np.r_[np.full(10, 9.0), np.ones(90)],
    )
    study = study.replace({"task.background": body, "measurement.energy": 60.0})
    # The first ten views miss the ROI, and take 90 parts in 180 of the photons.
    moved = study.replace({"measurement.tube_current": ends})
    assert dh.data_snr(moved) ** 2 == approx(dh.data_snr(study) ** 2 / 1.8, 1e-6)


@slow
def test_sweeps_searches_devices_and_observers():
    study, feeds = study_on("helix"), [5.0, 7.3, 10.0]
    expected = [dh.snr(study.replace({FEED: feed})) for feed in feeds]
    assert dh.sweep(study, {FEED: feeds}).snr.values == approx(expected, 1e-6)
    best = dh.optimize(study, {FEED: (5.0, 10.0)}, objective=dh.snr)
    assert best.value >= max(expected) * (1 - 1e-6)
    assert dh.snr(study, devices=jax.devices()) == approx(expected[1], 1e-6)
    assert 0 < dh.snr(study.replace({"observer": dh.NonPrewhitening()})) < expected[1]


@slow
def test_the_command_line_evaluates_a_helix(tmp_path, monkeypatch, capsys):
    dh.save(study_on("helix"), path := tmp_path / "helix.toml")
    monkeypatch.setattr(
        sys, "argv", ["diffho", "evaluate", str(path), "--json", "--set", f"{FEED}=8"]
    )
    with pytest.raises(SystemExit) as ended:
        main()
    expected = dh.snr(study_on("helix").replace({FEED: 8.0}))
    assert ended.value.code == 0 and json.loads(capsys.readouterr().out)["snr"] == approx(expected)


@slow
def test_a_traced_pitch_that_leaves_the_roi_unseen_gives_nan():
    snr_at = jax.jit(lambda feed: dh.snr(study_on("helix").replace({FEED: feed})))
    assert np.isfinite(snr_at(8.0)) and np.isnan(snr_at(24.0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({FEED: 24.0}, "pitch of 3 leaves part of the ROI unseen"),
        ({"task.position[2]": 21.0}, "unseen .* from z = -18.25 to 18.25"),
        ({"geometry.offset": 12.0}, "half fan.* PWLS"),
        ({"geometry.angles": np.linspace(0, 30, 80)}, "by 20° a view"),
        ({"reconstruction.taper": 1.5}, "at most 1"),
    ],
)
def test_scans_that_it_cannot_weight_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        study_on("helix").replace(changes)


@slow
def test_the_datas_snr_in_a_full_size_scanner_is_the_closed_form():
    """Each view that sees the signal adds N/(eᵍ + 1)·∫∫ projection² du dv."""
    detector = {"num_bins": 736, "bin_size": 1.2858, "num_rows": 64, "row_size": 1.0947}
    angles, place = 2 * np.pi * np.arange(4 * 2304) / 2304, np.array([40.0, -30.0, 5.0])
    scanner = dh.ConeBeam(595, 1085.6, angles=angles, table_feed=38.4, detector="arc", **detector)
    body, blob = dh.Ellipse((160, 110), attenuation=0.019), dh.Gaussian(2.0, attenuation=4e-4)
    task, roi = dh.Task(body, blob, position=place), dh.ROI(8, pixel_size=0.7)
    study = dh.Study(scanner, dh.QuantumNoise(4e13), task, dh.HelicalFBP(), roi)
    sources, sigma = vectors(scanner)[0], 2 / np.sqrt(8 * np.log(2))
    distances = np.hypot(*(place - sources).T[:2])
    rays = (place - sources) / np.linalg.norm(place - sources, axis=1, keepdims=True)
    photons = (
        4e13
        / np.prod(scanner.data_shape)
        / (np.exp(dense._shape_integrals(body, (0, 0), sources, rays)) + 1)
    )
    widths = np.array([[1.2858], [1.0947]]) * distances / 1085.6
    # Averaging over a bin adds a twelfth of its width squared to the shadow's variance.
    blurring = np.prod(1 + widths**2 / (12 * sigma**2), axis=0) ** -0.5
    energy = 2 * (np.pi * 4e-4 * sigma**2) ** 2 * blurring / widths.prod(axis=0)
    is_seen = abs(place[2] - sources[:, 2]) < 32 * widths[1]
    assert dh.data_snr(study) == approx(np.sqrt(np.sum(is_seen * photons * energy)), 0.01)

from xml.etree import ElementTree

import numpy as np
import pytest

import diffho as dh
from diffho._core.arrays import on_host
from diffho.io import from_astra, read_rtk_geometry, to_astra, write_rtk_geometry

from . import orbits
from .orbits import scanners

DETECTOR = {"num_bins": 64, "bin_size": 0.5, "num_rows": 31, "row_size": 0.8}
DISTANCES = (
    "<SourceToIsocenterDistance>400</SourceToIsocenterDistance>"
    "<SourceToDetectorDistance>800</SourceToDetectorDistance>"
)


def tag(name, value):
    return f"<{name}>{value}</{name}>"


@pytest.fixture
def rtk(tmp_path):
    def read(common="", second="", prolog="<!DOCTYPE RTKGEOMETRY>", **options):
        views = tag("Projection", tag("GantryAngle", 0)) + tag(
            "Projection", tag("GantryAngle", 90) + second
        )
        root = "RTKThreeDCircularGeometry"
        path = tmp_path / "géométrie 1.XML"
        text = f'{prolog}\r\n<{root} version="3">{DISTANCES}{common}{views}</{root}>'
        path.write_text(text, encoding="utf-8-sig")
        return read_rtk_geometry(path, **DETECTOR | options)

    return read


def test_rtk_file_projects_as_its_own_matrices(external_data):
    path = external_data / "rtk_geometry.xml"
    geometry = read_rtk_geometry(path, **DETECTOR)
    found = ElementTree.parse(path).iter("Matrix")
    matrices = np.array([item.text.split() for item in found], float).reshape(-1, 3, 4)
    for x, y, z in np.random.default_rng(0).uniform(-50, 50, (5, 3)):
        u, v, w = (matrices @ (x, z, y, 1)).T
        expected = (v / w / 0.8 + 15, u / w / 0.5 + 31.5)
        np.testing.assert_allclose(geometry.locate((x, y, z)), expected, atol=1e-9)


def test_rtk_offsets_and_origin(rtk):
    offsets = tag("ProjectionOffsetY", -1.6), tag("ProjectionOffsetX", 1.5)
    # At 90° the source is on +x, so this point is at (u, v) = (−20 − 1.5, 8 + 1.6).
    row, bin = rtk(*offsets).locate((0.0, 10.0, 4.0))
    assert (row[1], bin[1]) == pytest.approx((15 + 9.6 / 0.8, 31.5 - 21.5 / 0.5))
    row, bin = rtk(*offsets, detector_origin=(-30, 0)).locate((0.0, 10.0, 4.0))
    assert (row[1], bin[1]) == pytest.approx((9.6 / 0.8, 8.5 / 0.5))


def test_rtk_fans_and_arcs(rtk):
    fan = {"num_rows": None, "row_size": None}
    assert isinstance(rtk(**fan), dh.FanBeam)
    assert rtk(tag("RadiusCylindricalDetector", 800)).detector == "arc"
    harmless = tag("CollimationUInf", 1.79769313486232e308) + tag("InPlaneAngle", 360)
    assert rtk(harmless).detector == "flat"
    with pytest.raises(ValueError, match="ProjectionOffsetY.*num_rows"):
        rtk(tag("ProjectionOffsetY", 2), **fan)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CollimationVSup", 40),
        ("SourceToDetectorDistance", 0),
        ("RadiusCylindricalDetector", 500),
        ("Wobble", 0),
        ("ProjectionOffsetX", "1,5"),
        ("ProjectionOffsetX", "nan"),
        ("Matrix", "1 " * 12),
    ],
)
def test_rtk_refuses_by_name(rtk, name, value):
    with pytest.raises(ValueError, match=name):
        rtk(second=tag(name, value))


@pytest.mark.parametrize(
    ("prolog", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "11"><!ENTITY c "&b;&b;">]>', "entities"),
        ('<!DOCTYPE a [<!ENTITY c SYSTEM "other.txt">]>', "entities"),
        ('<!DOCTYPE a SYSTEM "other.dtd">', "entities"),
        ("<unclosed", "not XML"),
    ],
)
def test_rtk_expands_no_entities(rtk, prolog, message):
    with pytest.raises(ValueError, match=message):
        rtk(tag("ProjectionOffsetX", "1&c;"), prolog=prolog)


ANGLES = np.array([0.3, 1.0, 2.9, 4.0])
ORBIT = {"ProjectionAngles": ANGLES, "DistanceOriginSource": 400, "DistanceOriginDetector": 300}
PANEL = {"DetectorRowCount": 31, "DetectorColCount": 64}


def astra_vectors(shift=0.0, lift=0.0):
    """[view, (source, detector, u, v), axis], by the formulas of ASTRA's manual."""
    sin, cos, zero = np.sin(ANGLES), np.cos(ANGLES), 0 * ANGLES
    out, along, up = np.array([[sin, -cos, zero], [cos, sin, zero], [zero, zero, zero + 1]])
    middle = -300 * out + shift * along + lift * up
    return np.transpose([400 * out, middle, 0.5 * along, 0.8 * up], (2, 0, 1))


def cone_vec(vectors):
    return {"type": "cone_vec", "Vectors": vectors.reshape(-1, 12), **PANEL}


SHIFTED = astra_vectors(np.array([1, -2, 0, 0.3]), 1.7)
FAN_VECTORS = SHIFTED[:, :3, :2].reshape(-1, 6)


@pytest.mark.parametrize(
    ("geometry", "vectors"),
    [
        ({"type": "fanflat", "DetectorCount": 64, "DetectorWidth": 0.5, **ORBIT}, astra_vectors()),
        ({"type": "fanflat_vec", "DetectorCount": 64, "Vectors": FAN_VECTORS}, SHIFTED),
        (
            {"type": "cone", "DetectorSpacingX": 0.5, "DetectorSpacingY": 0.8, **PANEL, **ORBIT},
            astra_vectors(),
        ),
        (cone_vec(SHIFTED), SHIFTED),
        (cone_vec(SHIFTED.astype(np.float32)), SHIFTED),
    ],
)
def test_astra_rays_meet_the_same_pixels(geometry, vectors):
    scanner = from_astra(geometry, unit=10)
    row, bin = scanner.locate((120.0, 70.0, 50.0))
    for view, (source, middle, u, v) in enumerate(vectors):
        hit = np.linalg.solve(np.transpose([u, v, source - (12, -7, 5)]), source - middle)
        assert bin[view] == pytest.approx(31.5 + hit[0], abs=1e-4)
        if scanner.ndim == 3:
            assert row[view] == pytest.approx(15 + hit[1], abs=1e-4)


@pytest.mark.parametrize(
    ("vector", "change"),
    [
        (0, lambda s: s + (0, 0, 1)),
        (0, lambda s: s * 1.001),
        (0, lambda s: s + (1, 0, 0)),
        (1, lambda d: d * 1.001),
        (2, lambda u: u + (0, 0, 0.001)),
        (2, lambda u: -u),
        (3, lambda v: v + (0, 0.001, 0)),
        (3, lambda v: -v),
    ],
)
def test_astra_vectors_off_the_circle_give_an_orbit(vector, change):
    vectors = astra_vectors()
    vectors[2, vector] = change(vectors[2, vector])
    found = orbits.vectors(orbit := from_astra(cone_vec(vectors)))
    assert isinstance(orbit, dh.Orbit)
    np.testing.assert_array_equal(found.swapaxes(0, 1), vectors * (1, -1, 1))


def test_astra_parallel_beams():
    panel = {"DetectorSpacingX": 0.5, "DetectorSpacingY": 0.8, **PANEL}
    slab = from_astra({"type": "parallel3d", "ProjectionAngles": ANGLES, **panel})
    row = {"DetectorCount": 64, "DetectorWidth": 0.5, "ProjectionAngles": ANGLES}
    bins = 31.5 + (12 * np.cos(ANGLES) - 7 * np.sin(ANGLES)) / 0.5
    np.testing.assert_allclose(slab.locate((12.0, 7.0, 4.0)), [[20] * 4, bins])
    np.testing.assert_allclose(from_astra({"type": "parallel", **row}).locate((12.0, 7.0))[1], bins)


def assert_same_rays(found, expected):
    assert type(found) is type(expected)
    assert getattr(found, "detector", None) == getattr(expected, "detector", None)
    found, expected = on_host((found, expected))
    for point in np.random.default_rng(0).uniform(-20, 20, (4, 3))[:, : expected.ndim]:
        np.testing.assert_allclose(found.locate(point), expected.locate(point), atol=1e-9)


@pytest.mark.parametrize("name", scanners())
def test_import_after_export_to_astra_gives_the_same_rays(name):
    assert_same_rays(from_astra(to_astra(scanners()[name], unit=10), unit=10), scanners()[name])


@pytest.mark.parametrize("name", [*(name for name in scanners() if "orbit" not in name), "rolled"])
def test_import_after_export_to_rtk_gives_the_same_rays(name, tmp_path):
    scanner = orbits.rolled() if name == "rolled" else scanners()[name]
    write_rtk_geometry(scanner, tmp_path / "scan.xml")
    rows, bins = scanner.detector_shape
    sizes = dict(zip(("bin_size", "row_size"), map(float, scanner.pitches()), strict=False))
    sizes |= {"num_bins": bins, "num_rows": rows if scanner.ndim == 3 else None}
    assert_same_rays(read_rtk_geometry(tmp_path / "scan.xml", **sizes), scanner)


def test_exports_refuse_what_the_peer_cannot_hold(tmp_path, rtk):
    with pytest.raises(ValueError, match="not at right angles"):
        write_rtk_geometry(scanners()["orbit"], tmp_path / "scan.xml")
    with pytest.raises(ValueError, match="pitch that varies"):
        write_rtk_geometry(scanners()["orbit in a plane"], tmp_path / "scan.xml")
    with pytest.raises(ValueError, match="an arc .* only on an upright circle"):
        rtk(tag("RadiusCylindricalDetector", 800), tag("OutOfPlaneAngle", 5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Vectors": np.full((2, 12), np.nan)}, "finite"),
        ({"type": "sparse_matrix"}, "sparse_matrix"),
        ({"type": "cyl_cone_vec"}, "shape .views, 13"),
        ({"option": {"ExtraDetectorOffset": 1}}, "ExtraDetectorOffset"),
        ({"vectors": 1}, "Did you mean 'Vectors'"),
        ({"Vectors": FAN_VECTORS}, "shape"),
    ],
)
def test_astra_refuses_keys_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        from_astra(cone_vec(SHIFTED) | changes)


def test_astra_volumes():
    window = {"WindowMinX": 0, "WindowMaxX": 2, "WindowMinY": 1, "WindowMaxY": 7}
    volume = {"GridRowCount": 3, "GridColCount": 2, "option": window}
    x, y = from_astra(volume).axes()
    assert (x.tolist(), y.tolist()) == ([0.5, 1.5], [-6, -4, -2])
    grid = from_astra(volume | {"GridSliceCount": 4}, unit=2)
    assert grid.shape == (4, 3, 2)
    assert grid.axes()[2].tolist() == [-3, -1, 1, 3]
    assert to_astra(from_astra(volume)) == volume
    assert from_astra(to_astra(grid, unit=4), unit=4) == grid

"""Helices in a file's own coordinates, and arc detectors in ASTRA's format."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho.io import from_astra, read_rtk_geometry, to_astra, write_rtk_geometry

from .orbits import BODY, scanners, study_on
from .test_io_geometry import assert_same_rays, tag

DETECTOR = {"num_bins": 64, "bin_size": 2.7, "num_rows": 12, "row_size": 1.8}
VIEW_INDICES = np.arange(240)
TABLE_POSITION = -812.3


def read_helix(directory, heights, *, radius=0, decimals=2, row_shift=0.0):
    projections = "".join(
        tag(
            "Projection",
            tag("GantryAngle", 6 * index % 360)
            + tag("SourceOffsetY", f"{height:.{decimals}f}")
            + tag("ProjectionOffsetY", f"{height + row_shift:.{decimals}f}"),
        )
        for index, height in enumerate(heights)
    )
    common = tag("SourceToIsocenterDistance", 300) + tag("SourceToDetectorDistance", 540)
    common += tag("RadiusCylindricalDetector", radius)
    root = "RTKThreeDCircularGeometry"
    (path := directory / "helix.xml").write_text(
        f'<{root} version="3">{common}{projections}</{root}>'
    )
    return read_rtk_geometry(path, **DETECTOR)


@pytest.mark.parametrize("radius", [0, 540])
@pytest.mark.parametrize(
    ("start", "step", "decimals"),
    [(0.0, 0.2, 2), (-24.342, 0.2037, 2), (TABLE_POSITION, -0.2037, 2), (100.0, 0.2037, 1)],
)
def test_rtk_helix_keeps_the_file_coordinates(tmp_path, radius, start, step, decimals):
    heights = start + step * VIEW_INDICES
    scanner = read_helix(tmp_path, heights, radius=radius, decimals=decimals, row_shift=0.453)
    assert isinstance(scanner, dh.ConeBeam)
    assert scanner.detector == ("arc" if radius else "flat")
    rounding_error = 10.0**-decimals / 2
    np.testing.assert_allclose(scanner.views().source[:, 2], heights, rtol=0, atol=rounding_error)
    assert float(scanner.row_offset) == pytest.approx(0.453 / 1.8, abs=rounding_error)


@pytest.mark.parametrize(
    "heights",
    [
        0.2 * VIEW_INDICES + 0.04 * np.sin(VIEW_INDICES),
        0.2 * VIEW_INDICES + 0.25 * (VIEW_INDICES % 2),
        12.0 * (VIEW_INDICES // 60),
    ],
    ids=["wobble", "flying focal spot", "step and shoot"],
)
def test_deviation_beyond_rounding_is_not_fitted_away(tmp_path, heights):
    orbit = read_helix(tmp_path, heights)
    assert isinstance(orbit, dh.Orbit)
    np.testing.assert_allclose(orbit.sources[:, 2], heights.round(2), atol=1e-9)
    with pytest.raises(ValueError, match="constant table feed"):
        read_helix(tmp_path, heights, radius=540)


@pytest.mark.slow
def test_imported_helix_reconstructs_in_the_file_coordinates(tmp_path):
    scanner = read_helix(tmp_path, TABLE_POSITION + 0.2037 * VIEW_INDICES, radius=540)
    center = (3.0, -2.0, TABLE_POSITION + 27)
    ball = dh.Ellipsoid((25.0, 25.0, 8.0), attenuation=0.02, center=center)
    grid = dh.Grid((5, 3, 3), pixel_size=5.0, center=center)
    image = dh.HelicalFBP(dh.Hann(1.0))(dh.Projector(scanner)(ball), scanner, grid)
    # Within 3% of the ball's attenuation.
    np.testing.assert_allclose(image, ball.sample(grid), atol=6e-4)


@pytest.mark.parametrize("name", ["helix", "arc helix", "tilted", "circle"])
def test_table_position_survives_export_and_import(tmp_path, name):
    scanner = dh.ConeBeam(150, 270, 7, **DETECTOR) if name == "circle" else scanners()[name]
    scanner = scanner.replace({"table_position": 130.5})
    write_rtk_geometry(scanner, path := tmp_path / "scan.xml")
    sizes = {key: np.asarray(getattr(scanner, key)).item() for key in DETECTOR}
    for imported in (read_rtk_geometry(path, **sizes), from_astra(to_astra(scanner))):
        assert_same_rays(imported, scanner)
        assert float(imported.table_position) == pytest.approx(130.5)


def test_astra_helix_in_single_precision():
    scanner = scanners()["arc helix"].replace({"table_position": TABLE_POSITION})
    exported = to_astra(scanner)
    imported = from_astra(exported | {"Vectors": exported["Vectors"].astype(np.float32)})
    assert imported.detector == "arc"
    np.testing.assert_allclose(imported.views().source, scanner.views().source, atol=1e-4)


@pytest.mark.parametrize("is_fan", [False, True])
def test_astra_arc_pixels_lie_on_the_same_rays(is_fan):
    """ASTRA's pixel centres lie on a cylinder of radius R that touches u at the point d."""
    scanner = scanners()["arc helix"].replace({"offset": 4.3})
    if is_fan:
        scanner = dh.FanBeam(150, 270, 7, num_bins=41, bin_size=1.5, offset=4.3, detector="arc")
    exported = to_astra(scanner, unit=10)
    row_count, bin_count = exported["DetectorRowCount"], exported["DetectorColCount"]
    assert (exported["type"], (row_count, bin_count)) == ("cyl_cone_vec", scanner.detector_shape)
    for view in (0, 3):
        source, center, u, v = exported["Vectors"][view, :12].reshape(4, 3)
        radius, outward = exported["Vectors"][view, 12], np.cross(u, v)
        outward *= np.sign(outward @ (center - source)) / np.linalg.norm(outward)
        for row, bin in ((0, 2), (row_count - 1, 40)):
            angle = (bin - (bin_count - 1) / 2) * np.linalg.norm(u) / radius
            bend = (np.cos(angle) - 1) * outward + np.sin(angle) * u / np.linalg.norm(u)
            pixel = center + radius * bend + (row - (row_count - 1) / 2) * v
            rows, bins = scanner.locate((source + pixel) / 2 * (10, -10, 10))
            assert (rows[view], bins[view]) == pytest.approx((row, bin), abs=1e-9)


@pytest.mark.parametrize(
    ("columns", "factor", "message"),
    [
        (slice(12, 13), 1.5, "radius is 405 mm, the source is 270 mm away"),
        (slice(6, 9), -1, "only on an upright circle"),
    ],
)
def test_astra_arc_that_cannot_be_represented_is_refused(columns, factor, message):
    exported = to_astra(scanners()["arc helix"])
    exported["Vectors"][:, columns] *= factor
    with pytest.raises(ValueError, match=message):
        from_astra(exported)


def translate_study(study, shift):
    return study.replace(
        {
            "geometry.table_position": shift,
            "task.position[2]": study.task.position[2] + shift,
            "task.background.center[2]": BODY.center[2] + shift,
        }
    )


def test_table_position_is_stored_only_if_set(tmp_path):
    assert "\ntable_position" not in dh.io.to_toml(study_on("helix"))
    dh.save(translate_study(study_on("helix"), TABLE_POSITION), tmp_path / "study.toml")
    assert dh.load(tmp_path / "study.toml").geometry.table_position == TABLE_POSITION


def test_origin_behind_a_tilted_source_is_refused():
    with pytest.raises(ValueError, match="table_position"):
        scanners()["tilted"].replace({"table_position": TABLE_POSITION})


@pytest.mark.slow
def test_snr_is_invariant_under_translation_along_z():
    study = study_on("arc helix")
    moved = translate_study(study, TABLE_POSITION)
    assert float(dh.snr(moved)) == pytest.approx(float(dh.snr(study)), rel=1e-7)


def test_projection_gradient_in_table_position_opposes_that_in_the_object():
    scanner = scanners()["helix"].replace({"subsamples": 1})
    weights = np.random.default_rng(0).normal(size=scanner.data_shape)

    def compute_score(table_position, object_z):
        blob = dh.Gaussian(4.0, attenuation=0.1, center=(1.0, 2.0, object_z))
        data = dh.Projector(scanner.replace({"table_position": table_position}))(blob)
        return (weights * data).sum()

    by_table, by_object = jax.jit(jax.grad(compute_score, (0, 1)))(50.0, 52.0)
    assert abs(by_object) > 1e-3 and by_table == pytest.approx(-by_object)


def test_hu_fdk_is_invariant_under_translation_along_z():
    scanner = dh.ConeBeam(150, 270, 12, **DETECTOR)
    data = np.random.default_rng(0).normal(size=scanner.data_shape)
    centered, translated = (
        dh.HuFDK()(
            data,
            scanner.replace({"table_position": z}),
            dh.Grid((3, 3, 3), pixel_size=2.0, center=(0, 0, z)),
        )
        for z in (0.0, TABLE_POSITION)
    )
    np.testing.assert_allclose(translated, centered, rtol=1e-7)

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import diffho as dh

from .cases import approx, assert_gradients, leaf_paths, small_cone, small_fan
from .orbits import (
    ARC,
    BODY,
    MIXTURES,
    PANEL,
    ROW,
    SPOT,
    line_integrals,
    orbit_of,
    scanners,
    study_on,
    vectors,
)

slow = pytest.mark.slow
NAMES = list(scanners())
FLAT = [name for name in NAMES if "arc" not in name]


def each_orbit(*quick, among=NAMES):
    cases = [name if name in quick else pytest.param(name, marks=slow) for name in among]
    return pytest.mark.parametrize("name", cases)


def figures(study):
    result = dh.evaluate(study)
    return [result.snr, result.data_snr]


@pytest.mark.parametrize("name", FLAT)
def test_rays_join_the_stated_sources_and_bins(name):
    geometry, phantom = scanners()[name], BODY + SPOT
    expected = line_integrals(phantom, geometry)
    assert expected.max() > 0.5
    np.testing.assert_allclose(dh.Projector(geometry)(phantom), expected, atol=1e-10)
    np.testing.assert_allclose(line_integrals(phantom, geometry.as_orbit()), expected, atol=1e-10)


@each_orbit("orbit", "orbit in a plane")
def test_voxels_project_like_their_shape_and_have_an_exact_transpose(name):
    projector, rng = dh.Projector(scanners()[name]), np.random.default_rng(0)
    ndim = projector.geometry.ndim
    blob = dh.Gaussian((6.0, 7.0, 5.0), attenuation=0.1, center=(1.0, -0.5, 0.7), angle=0.4)
    pitch, center = (0.7, 0.8, 0.6)[:ndim], (0.8, -0.3, 0.5)[:ndim]
    grid = dh.Grid((31, 30, 33)[-ndim:], pixel_size=pitch, center=center)
    expected = projector(blob)
    found = projector(dh.Voxels(blob.sample(grid), pitch, center=center))
    # Linear interpolation lowers the peak by up to Σ pitch²/8σ² over the two axes across a ray.
    np.testing.assert_allclose(found, expected, atol=0.0194 * expected.max())
    image, data = rng.normal(size=grid.shape), rng.normal(size=expected.shape)
    forward = np.vdot(projector(dh.Voxels(image, pitch, center=center)), data)
    assert np.vdot(image, projector.transpose(data, grid)) == approx(forward, 1e-11)


@each_orbit(among=["arc helix", "stationary cone", "parallel", "tilted", "orbit"])
def test_gradients_in_the_geometry(name):
    study = study_on(name)
    assert_gradients(study, [p for p in leaf_paths(study) if p.startswith("geometry.")])


@slow
def test_gradients_of_the_projector_and_its_transpose_in_the_tilt():
    scanner, rng = scanners()["tilted"], np.random.default_rng(0)
    grid = dh.Grid((5, 6, 7), pixel_size=3.0)
    image, data = rng.normal(size=grid.shape), rng.normal(size=scanner.data_shape)

    def products(tilt):
        projector = dh.Projector(scanner.replace({"tilt": tilt}))
        return (projector(dh.Voxels(image, 3.0)) * data).sum(), (
            projector.transpose(data, grid) * image
        ).sum()

    step = 1e-8 * rng.normal(size=7)
    expected = (products(scanner.tilt + step)[0] - products(scanner.tilt - step)[0]) / 2
    gradient = jax.grad(lambda tilt: products(tilt)[1])(scanner.tilt)
    assert np.vdot(gradient, step) == approx(expected, 1e-5)


@slow
def test_gradients_through_the_edges_of_a_signal_in_tilted_views():
    ball = dh.Ellipsoid((1.3, 1.0, 1.6), attenuation=0.1)
    study = study_on("tilted").replace({"task.signal": ball, "geometry.subsamples": None})
    names = ["geometry.tilt", "geometry.angles", "task.signal.radii", "task.position"]
    assert_gradients(study, names, objective=dh.data_snr)


@pytest.mark.parametrize("make", [small_fan, pytest.param(small_cone, marks=slow)])
def test_a_circle_given_as_an_orbit_gives_the_circles_figures(make):
    study = make()
    free = study.replace({"geometry": study.geometry.as_orbit()})
    assert figures(free) == approx(figures(study), 1e-8)


@slow
@pytest.mark.parametrize(
    "signal",
    [
        dh.Gaussian((0.3, 0.5, 0.4), attenuation=0.1),
        dh.Cylinder((0.8, 0.5), 1.3, attenuation=0.1, angle=0.3),
        dh.HalfEllipsoid((0.8, 0.5, 0.9), attenuation=0.1),
        dh.Voxels(np.random.default_rng(0).uniform(0, 0.1, (3, 4, 3)), 0.5),
    ],
    ids=lambda signal: type(signal).__name__,
)
def test_bins_are_integrated_over_a_signal_in_tilted_views(signal):
    changes = {
        "task.signal": signal,
        "geometry.subsamples": None,
        "task.position": (0.3, -0.2, 0.4),
    }
    study = study_on("orbit").replace(changes | {"geometry.num_bins": 7, "geometry.num_rows": 7})
    finely = study.replace({"geometry.subsamples": 48})
    assert dh.data_snr(study) == approx(dh.data_snr(finely), 3e-3)


def test_turning_the_whole_scene_leaves_the_datas_snr():
    def snr_after(turn):
        scanner = scanners()["tilted"]
        turned = orbit_of(turn.apply(vectors(scanner).reshape(-1, 3)).reshape(4, -1, 3), scanner)
        body = dh.Ellipsoid((10.0,) * 3, attenuation=0.1, center=turn.apply((0.5, -1.4, 0.9)))
        ball = dh.Ellipsoid((0.9,) * 3, attenuation=0.1)
        task = dh.Task(body, ball, position=turn.apply((2.3, -1.9, 1.4)))
        roi = dh.ROI(2, pixel_size=1.0)
        return dh.data_snr(dh.Study(turned, dh.QuantumNoise(3e8), task, MIXTURES, roi))

    turned = snr_after(Rotation.from_rotvec([0.9, -1.3, 0.6]))
    assert turned == approx(snr_after(Rotation.identity()), 1e-9)


@pytest.mark.parametrize("name", ["parallel", pytest.param("parallel with rows", marks=slow)])
def test_a_far_source_approaches_the_parallel_beam(name):
    study = study_on(name)
    kind, detector = (dh.FanBeam, ROW) if name == "parallel" else (dh.ConeBeam, PANEL)
    expected, errors = np.array(figures(study)), []
    for distance in (1e4, 1e6):
        far = kind(distance, distance, angles=study.geometry.angles, subsamples=1, **detector)
        errors.append(abs(figures(study.replace({"geometry": far})) / expected - 1).max())
    assert errors[1] < min(errors[0] / 50, 1e-5)


@pytest.mark.parametrize("turns", [0.5, 1])
def test_parallel_fbp_gives_the_attenuation(turns):
    geometry = dh.ParallelBeam(angles=2 * np.pi * turns * np.arange(60) / 60, subsamples=4, **ROW)
    data = dh.Projector(geometry)(dh.Ellipse((20.0, 16.0), attenuation=0.02, center=(2, -1)))
    image = dh.FBP(dh.Hann(1.0))(data, geometry, dh.Grid((7, 7), pixel_size=2.5))
    np.testing.assert_allclose(image, 0.02, rtol=0.005)


@pytest.mark.parametrize("ndim", [2, pytest.param(3, marks=slow)])
def test_tomosynthesis_gives_the_image_of_a_turning_detector_on_the_same_arc(ndim):
    """Both measure the same lines, and FBP does not depend on how those are sampled."""
    detector = {"num_bins": 301, "bin_size": 0.2}
    detector |= {"num_rows": 201, "row_size": 0.2} if ndim == 3 else {}
    kind, method = (dh.FanBeam, dh.FBP()) if ndim == 2 else (dh.ConeBeam, dh.FDK())
    blob = dh.Gaussian(5.0, attenuation=0.02, center=(3.0, 6.0, 2.0)[:ndim])
    grid = dh.Grid((5, 7, 9)[-ndim:], pixel_size=1.0, center=blob.center)
    still, turning = (
        method(dh.Projector(scanner)(blob), scanner, grid)
        for scanner in (
            kind(150, 170, angles=ARC, detector=d, **detector) for d in ("stationary", "flat")
        )
    )
    assert turning.max() > 0.004
    np.testing.assert_allclose(still, turning, atol=0.003 * turning.max())


@slow
def test_reversed_bins_give_the_same_image():
    scanner = dh.FanBeam(150, 270, angles=np.linspace(0, 4, 40), **ROW)
    given, grid = vectors(scanner), dh.Grid((7, 7), pixel_size=2.0)
    given[2] *= -1
    data = dh.Projector(scanner)(BODY)
    found = dh.FBP()(data[:, ::-1], orbit_of(given, scanner), grid)
    np.testing.assert_allclose(found, dh.FBP()(data, scanner, grid), atol=1e-12)


@each_orbit(among=["parallel with rows", "orbit"])
def test_float32_and_a_polyenergetic_beam(name):
    spot = None if "parallel" in name else 0.6
    beam = dh.Polyenergetic(
        3e9, spectrum=dh.Spectrum([40.0, 70.0], [1.0, 2.0]), focal_spot=spot, blur=0.8
    )
    changes = {"task.background.material": "water", "measurement": beam}
    study = study_on(name).replace(changes)
    single = dh.evaluate(study.astype(np.float32))
    assert single.snr.dtype == np.float32
    assert [single.snr, single.data_snr] == approx(figures(study), 2e-3)
    assert 0 < single.efficiency < 1


@pytest.mark.parametrize("name", ["helix", "stationary cone", "parallel", "circle"])
def test_study_files_hold_the_orbit(name, tmp_path):
    circle = small_cone().replace({"geometry": small_cone().geometry.as_orbit()})
    study = circle if name == "circle" else study_on(name)
    dh.save(study, tmp_path / "study.toml")
    loaded = dh.load(tmp_path / "study.toml")
    assert jax.tree.structure(loaded) == jax.tree.structure(study)
    jax.tree.map(np.testing.assert_array_equal, loaded, study)


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("helix", dh.FDK(), "FDK is for .* is a helix.* HelicalFBP or PWLS"),
        ("tilted", dh.HuFDK(), "HuFDK is for .* is tilted.* PWLS"),
        ("tilted", dh.HelicalFBP(), "HelicalFBP is for .* PWLS"),
        ("orbit", dh.FDK(), "FDK is for .* this Orbit is tilted.* PWLS"),
        ("orbit in a plane", dh.FBP(), "FBP is for .* is not round.* PWLS"),
        ("stationary cone", dh.HelicalFBP(), "stationary.* FDK"),
        ("stationary cone", dh.HuFDK(), "HuFDK .* FDK"),
        ("parallel", dh.HelicalFBP(), "with FBP"),
    ],
)
def test_an_algorithm_that_does_not_suit_the_orbit_is_refused(name, method, message):
    geometry = scanners()[name]
    grid = dh.Grid((3,) * geometry.ndim, pixel_size=1.0)
    with pytest.raises(ValueError, match=message):
        method(np.zeros(geometry.data_shape), geometry, grid)


def _with_view_2(field, value):
    given = np.array(getattr(scanners()["orbit"], field))
    given[2] = value
    return {field: given}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("orbit", _with_view_2("bin_steps", 0), "bin_steps is zero in view 2"),
        ("orbit", _with_view_2("row_steps", 0), "row_steps is zero in view 2"),
        (
            "orbit",
            _with_view_2("row_steps", -3 * vectors(scanners()["orbit"])[2, 2]),
            "parallel in view 2",
        ),
        (
            "orbit",
            _with_view_2("sources", vectors(scanners()["orbit"])[1, 2]),
            "detector's plane in view 2",
        ),
        ("orbit", {"sources": np.ones((3, 3))}, "7 vectors for 3 sources"),
        ("orbit", {"num_rows": None}, "must lie in the plane z = 0"),
        ("tilted", {"tilt": np.zeros(3)}, "tilt has 3 values for 7 views"),
        ("tilted", {"tilt": 20.0}, "Convert degrees"),
        ("tilted", {"detector": "arc"}, 'tilt needs detector="flat"'),
        ("stationary fan", {"angles": np.rad2deg(ARC) / 2}, "between −π/2 and π/2"),
        ("parallel", {"row_offset": 1.0}, "needs num_rows"),
    ],
)
def test_bad_scanners_name_the_cause(name, changes, message):
    with pytest.raises(ValueError, match=message):
        scanners()[name].replace(changes)


def test_an_arc_is_no_orbit():
    with pytest.raises(ValueError, match="flat detector"):
        scanners()["arc helix"].as_orbit()


@pytest.mark.parametrize("name", ["helix", "stationary fan"])
def test_a_source_inside_the_body_is_refused(name):
    with pytest.raises(ValueError, match="source lies inside the body"):
        study_on(name).replace({"task.background.radii": (90.0, 170.0, 100.0)})


@pytest.mark.parametrize("name", ["arc helix", "tilted"])
def test_an_orbit_off_the_plane_is_drawn_in_3d(name):
    ax = dh.plot.geometry(study_on(name))
    assert ax.name == "3d"
    lines = {line.get_label(): np.array(line.get_data_3d()).T for line in ax.lines}
    plt.close(ax.figure)
    np.testing.assert_allclose(lines["sources"], vectors(scanners()[name])[0], atol=1e-9)
    assert lines["signal"][0] == approx([2.4, -1.9, 1.4])
    if name == "arc helix":
        assert np.hypot(*(lines["detector"] - lines["sources"][0]).T[:2]) == approx([270.0] * 131)


def test_the_tilted_transpose_is_exact_when_the_rays_do_not_fill_their_batches():
    geometry = dh.ConeBeam(
        150, 270, 7, num_bins=41, bin_size=1.5, num_rows=31, row_size=1.7, tilt=0.3
    )
    project, rng = dh.Projector(geometry), np.random.default_rng(0)
    image, data = rng.random((7, 7, 7)), rng.random(geometry.data_shape)
    spread = project.transpose(data, dh.Grid(image.shape, pixel_size=3.0))
    assert np.vdot(spread, image) == approx(np.vdot(project(dh.Voxels(image, 3.0)), data), 1e-10)

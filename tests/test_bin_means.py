"""By default the data are within 1% of their exact means over the bins, for any shape or pair."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import diffho as dh

from .cases import approx, assert_gradients, small_cone, small_fan

WIDTH = "task.signal.fwhm"


def test_two_discs_that_differ_by_a_thin_ring():
    discs = [dh.Ellipse((radius, radius), attenuation=0.002) for radius in (1.02, 1.0)]
    study = dh.presets.microcalcification().replace(
        {"task.signal": discs[0], "task.alternative": discs[1]}
    )
    assert study.geometry.subsamples is None
    assert dh.efficiency(study) == approx(0.734, abs=1e-3)


def test_a_preset_keeps_its_rays_only_while_they_are_enough():
    study = dh.presets.microcalcification()
    assert study.replace({WIDTH: 0.05}).geometry.subsamples == 16
    assert dh.efficiency(study.replace({WIDTH: 0.005})) == approx(0.524, abs=1e-3)
    assert np.isnan(jax.jit(lambda x: dh.data_snr(study.replace({WIDTH: x})))(0.005))
    cone = dh.presets.breast_cone_beam()
    assert (cone.geometry.subsamples, cone.replace({WIDTH: 0.04}).geometry.subsamples) == (8, None)


def test_a_preset_follows_the_edges_of_a_traced_disc():
    def data_snr(radius):
        disc = dh.Ellipse((radius, radius), attenuation=0.01)
        return dh.data_snr(dh.presets.microcalcification().replace({"task.signal": disc}))

    assert jax.jit(data_snr)(0.3) == approx(data_snr(0.3))


def test_a_count_that_the_user_sets_is_obeyed():
    study = dh.presets.microcalcification().replace({"geometry.subsamples": 16, WIDTH: 0.005})
    assert dh.efficiency(study) == approx(0.380, abs=1e-3)


def test_a_disc_thinner_than_a_row_is_seen_at_any_height():
    study = dh.presets.breast_cone_beam().replace(
        {
            "geometry": dh.ConeBeam(
                458, 878, 30, num_bins=200, bin_size=2, num_rows=40, row_size=2
            ),
            "task.signal": dh.Cylinder(radii=(4, 4), height=0.3, attenuation=0.01),
            "task.position": (5, 5, 0.5),
        }
    )
    assert dh.data_snr(study) == approx(323.78, rel=1e-3), "256² even rays give 323.778"
    # In the mid-plane it is shared between two rows, which halves SNR².
    assert dh.data_snr(study.replace({"task.position[2]": 0})) == approx(323.78 / 2**0.5, rel=0.02)


def test_searches_drop_the_rays_that_their_smallest_signal_falls_between(tmp_path):
    chosen = {"geometry.subsamples": 8, "geometry.automatic_subsamples": True}
    study = small_fan().replace({WIDTH: 3.0} | chosen)
    small = study.replace({WIDTH: 0.02})
    assert (study.geometry.subsamples, small.geometry.subsamples) == (8, None)
    expected = dh.data_snr(small)
    assert dh.sweep(study, {WIDTH: [0.02, 3.0]}).data_snr.values[0] == approx(expected)
    assert dh.worst_over(dh.data_snr, {WIDTH: [0.02, 3.5]})(study) == approx(expected)
    bounded = dh.function_of(study, {WIDTH: (0.02, 5)}, objective=dh.data_snr)
    assert bounded.value_and_grad({WIDTH: 0.02})[0] == approx(expected)
    for saved in (study, small.replace({WIDTH: 3.0})):
        dh.save(saved, tmp_path / "study.toml")
        assert repr(dh.load(tmp_path / "study.toml")) == repr(saved)


def random_shape(kind, rng, change=0.0):
    """From a fifth of a bin to four bins; `change` makes a near twin from the same seed."""
    sizes = np.exp(rng.uniform(np.log(0.1), np.log(2), 3)) * (1 + change * rng.uniform(0.5, 1, 3))
    center = rng.uniform(-0.3, 0.3, 3) * sizes.min() + change * sizes * rng.uniform(-1, 1, 3)
    common = {"attenuation": 0.05, "center": center, "angle": rng.uniform(0, 3)}
    return {
        "Ellipse": lambda: dh.Ellipse(sizes[:2], **common),
        "Ellipsoid": lambda: dh.Ellipsoid(sizes, **common),
        "HalfEllipsoid": lambda: dh.HalfEllipsoid(sizes, **common),
        "Cylinder": lambda: dh.Cylinder(sizes[:2], sizes[2], **common),
        "Gaussian": lambda: dh.Gaussian(sizes, **common),
        "BlurredBar": lambda: dh.BlurredBar(sizes[0], sizes[1] / 2, **common),
        "Voxels": lambda: dh.Voxels(rng.uniform(size=(3, 4, 5)), sizes / 3, **common),
    }[kind]()


@pytest.mark.parametrize(
    "make, kind, is_pair",
    [(small_fan, kind, True) for kind in ("Ellipse", "Ellipsoid", "Gaussian", "BlurredBar")]
    + [(small_fan, "Voxels", False), (small_cone, "Voxels", False), (small_cone, "Gaussian", True)]
    + [(small_cone, "Cylinder", True), (small_cone, "HalfEllipsoid", True)],
)
@pytest.mark.slow
def test_random_shapes_and_near_twins_are_within_a_percent(make, kind, is_pair):
    base = make().replace(
        {"measurement": dh.AffineNoise(0, 1e-5), "geometry.num_views": 5, "headroom": 1}
    )
    tasks = []
    for seed in range(3):
        shape = functools.partial(random_shape, kind)
        twin = shape(np.random.default_rng(seed), 0.1) if is_pair else None
        tasks.append({"task.signal": shape(np.random.default_rng(seed)), "task.alternative": twin})
    found = []
    converged = 256 if base.geometry.ndim == 2 else 32 if kind in ("Voxels", "Gaussian") else 72
    for rays in (None, converged):
        studies = [base.replace(task | {"geometry.subsamples": rays}) for task in tasks]
        # One kind stands for all in the image, which takes far longer to compile.
        figures = (dh.data_snr, dh.efficiency) if kind == "Ellipse" else (dh.data_snr,)
        found.append([jax.vmap(figure)(dh.stack(studies)) for figure in figures])
    np.testing.assert_allclose(*found, rtol=0.01)


@pytest.mark.parametrize("detector", ["flat", "arc"])
def test_intensities_are_averaged_over_a_dense_speck_and_a_focal_spot(detector):
    beam = dh.Polyenergetic(1e9, dh.Spectrum([18.0, 25.0], [1, 1]), focal_spot=0.6)
    speck = dh.Ellipse((0.11, 0.07), material="bone")
    study = small_fan().replace(
        {"measurement": beam, "task.signal": speck, "geometry.detector": detector}
    )
    default, many = (dh.data_snr(study.replace({"geometry.subsamples": n})) for n in (None, 256))
    assert default == approx(many, rel=2e-3)


def test_a_wide_focal_spot_gets_enough_points():
    beam = dh.Polyenergetic(1e9, dh.Spectrum([40.0], [1]), focal_spot=2.4)
    study = small_fan().replace({"measurement": beam, WIDTH: 0.05, "geometry.subsamples": None})
    few, many = (dh.data_snr(study.replace({"measurement.focal_samples": n})) for n in (5, 64))
    assert dh.data_snr(study) == approx(many, rel=0.01) != few


def test_a_studys_geometry_projects_as_the_study_does():
    study = small_fan().replace({"geometry.subsamples": None})
    speck = dh.Ellipse((0.05, 0.02), attenuation=1.0)
    sums = dh.Projector(study.geometry)(speck).sum(axis=1) * 0.93 * 210 / 377
    np.testing.assert_allclose(sums, np.pi * 0.05 * 0.02, rtol=1e-3)


def test_gradients_pass_through_the_edges():
    disc = dh.Cylinder((1.3, 0.8), 0.4, attenuation=0.1, angle=0.3)
    study = small_cone().replace({"geometry.subsamples": None, "task.signal": disc})
    names = ["task.signal.radii", "task.signal.height", "task.position", "geometry.bin_size"]
    assert_gradients(study, names, objective=dh.data_snr)


@pytest.mark.slow
def test_a_fan_beam_with_a_row_size_measures_what_a_cone_beam_of_one_row_does():
    scanner = {"num_views": 6, "num_bins": 96, "bin_size": 1.0, "row_size": 8.0}
    task = dh.Task(
        dh.Ellipse(radii=(20, 15), attenuation=0.02),
        dh.Ellipsoid(radii=(1.0, 1.0, 1.0), attenuation=0.01),
        position=(3.0, 2.0),
    )
    common = {"measurement": dh.QuantumNoise(1e8), "task": task}
    fan = dh.Study(
        dh.FanBeam(400, 700, **scanner),
        reconstruction=dh.FBP(),
        roi=dh.ROI(size=4, pixel_size=0.5),
        **common,
    )
    cone = dh.Study(
        dh.ConeBeam(400, 700, num_rows=1, **scanner),
        reconstruction=dh.FDK(),
        roi=dh.ROI(size=(4, 4, 1), pixel_size=0.5),
        **common,
    )
    assert float(dh.data_snr(fan)) == pytest.approx(float(dh.data_snr(cone)), rel=1e-9)
    # The ball fills under half of the row's height.
    assert dh.evaluate(fan).snr < 0.45 * dh.snr(fan.replace({"geometry.row_size": None}))


@pytest.mark.slow
def test_cuts_that_tie_lose_no_part_of_a_bin_in_optimised_code():
    # A plane that misses the ball gives its top and its bottom the same row.
    script = """
import jax, diffho as dh
from diffho.geometry import Patch
from diffho.measurement.bins import bin_means
geometry = dh.FanBeam(595, 1085.6, 576, num_bins=256, bin_size=1.2858, row_size=9, detector="arc")
ball = dh.Ellipsoid((5, 5, 5), center=(-60, 20, 0), attenuation=1)
def means(geometry, ball):
    patch = Patch.whole(geometry.views())
    return bin_means(lambda rays: 1 + 0 * rays.length(), patch, geometry, [ball])
assert abs(jax.jit(means)(geometry, ball) - 1).max() < 1e-9
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"XLA_FLAGS": ""}, check=True)

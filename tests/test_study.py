import subprocess
import sys

import jax
import numpy as np
import pytest

import diffho as dh

from .cases import CUTOFF, approx, small_cone, small_fan


def test_paths_name_leaves_components_and_parts():
    study = small_fan()
    changed = study.replace(
        {"task.position[-1]": 2, "reconstruction.filter": dh.Hamming(), CUTOFF: 0.4}
    )
    np.testing.assert_array_equal(changed.get("task.position"), [4.3, 2])
    assert (
        isinstance(changed.get("reconstruction.filter"), dh.Hamming) and changed.get(CUTOFF) == 0.4
    )
    assert study.get("task.position[1]") == -2.9
    assert dh.presets.rayleigh().get("task.signal.parts[1].center[0]") == 0.4
    assert all(isinstance(x, jax.Array) and x.dtype == np.float64 for x in jax.tree.leaves(changed))


def test_changes_are_checked_together_and_keep_the_dtype():
    far = {"geometry.source_to_isocenter": 500, "geometry.source_to_detector": 900}
    changed = small_fan().astype(np.float32).replace(far)
    assert {leaf.dtype for leaf in jax.tree.leaves(changed)} == {np.dtype("float32")}


def test_views_and_angles_stay_in_step():
    geometry = small_fan().geometry
    np.testing.assert_allclose(geometry.replace({"num_views": 4}).angles, np.arange(4) * np.pi / 2)
    short = geometry.replace({"angles": np.linspace(1, 5, 9)})
    assert short.num_views == 9
    np.testing.assert_allclose(short.replace({"num_views": 3}).angles, [1, 3, 5])


@pytest.mark.parametrize("size", [4, 5])
def test_offset_zero_is_a_corner_and_a_half_is_a_centre(size):
    for offset, nearest in ((0.0, 0.25), (0.5, 0.0)):
        grid = small_fan().replace({"roi": dh.ROI(size, pixel_size=0.5, offset=offset)}).grid
        assert abs(grid.axes()[0] - 4.3).min() == approx(nearest)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"geometry.bin_size": -1}, "bin_size must be finite and positive; got -1"),
        ({"roi.pixel_size": np.nan}, "pixel_size must be finite"),
        ({"measurement.photons": np.inf}, "photons must be finite"),
        ({"measurement.photons": "many"}, "photons must be one number; got 'many'"),
        ({"task.signal.fwhm": (1, 2, 3, 4)}, r"fwhm must be .* got shape \(4,\)"),
        ({"roi.size": 7.5}, "size must be a whole number"),
        ({"roi.size": (4, 4, 4)}, "size must have one value or 2"),
        ({"geometry.num_views": 10**9}, "num_views must be a whole number from 1 to 2,000,000"),
        ({"geometry.offset": (0, 1)}, "offset has 2 values for 13 views"),
        ({"geometry.angles": np.arange(0, 200, 2.0)}, "must be in radians"),
        ({"geometry.detector": "ark"}, "Did you mean 'arc'"),
        ({"geometry.source_to_detector": 100}, "nearer than the isocentre"),
        ({"task.position": (30, 0)}, "task.position .* outside the field of view"),
        ({"task.position": (900, 0)}, "source's circle|field of view"),
        ({"task.position": (0, 0, 1)}, r"position must be \(x, y\)"),
        ({"task.alternative": small_fan().task.signal}, "identical"),
        ({"task.signal.attenuation": 0}, "identical"),
        ({"task.signal.hounsfield": 0, "measurement.energy": 60}, "identical"),
        ({"reconstruction": dh.FDK()}, "with FBP"),
        ({"reconstruction.view_weights": np.ones(3)}, "view_weights is for 3 views"),
        ({"reconstruction.filter": 0.5}, "filter must be a diffho Filter"),
        ({"roi.pixel_size": 90}, "source's circle"),
        ({"roi.slice_thickness": 1}, "needs a cone beam"),
        ({"roi.pixelsize": 1}, "Did you mean 'roi.pixel_size'"),
        ({"cutoff": 1}, f"Did you mean '{CUTOFF}'"),
        ({"task.position[2]": 1}, "out of range"),
    ],
)
def test_bad_input_names_the_field(changes, message):
    with pytest.raises(ValueError, match=message):
        small_fan().replace(changes)


def test_a_signal_above_the_cone_is_refused():
    with pytest.raises(ValueError, match="field of view"):
        small_cone().replace({"task.position[2]": 14})


def test_a_study_prints_its_values():
    text = repr(dh.presets.microcalcification())
    assert "Hann(cutoff=1)" in text and "position=(20, 20)" in text and "f64" not in text


@pytest.mark.parametrize(
    "setting, expected", [("", "float64"), ("os.environ['JAX_ENABLE_X64'] = '0';", "float32")]
)
def test_importing_turns_on_64_bits_unless_told_otherwise(setting, expected):
    code = f"import os; {setting} import diffho, jax; print(jax.numpy.asarray(1.0).dtype)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected


def test_a_short_scan_through_zero_stays_short():
    geometry = small_fan().geometry.replace({"angles": np.deg2rad(np.arange(260, 461) % 360)})
    np.testing.assert_allclose(
        geometry.replace({"num_views": 3}).angles, np.deg2rad([260, 360, 460])
    )


@pytest.mark.parametrize(
    "degrees", [np.linspace(0, 210, 364).round(2), [100, 0, 30, 45, 90, 140, 175, 210]]
)
def test_a_short_scan_with_uneven_angles_stays_short(degrees):
    geometry = small_fan().geometry.replace({"angles": np.deg2rad(degrees)})
    np.testing.assert_allclose(geometry.replace({"num_views": 3}).angles, np.deg2rad([0, 105, 210]))


@pytest.mark.parametrize("degrees", [np.linspace(-25, 25, 13), np.arange(13) * 360 / 13])
def test_traced_angles_keep_their_range_when_the_views_change(degrees):
    geometry = small_fan().geometry.replace({"angles": np.deg2rad(degrees)})
    traced = jax.jit(lambda geometry: geometry.replace({"num_views": 5}).angles)(geometry)
    np.testing.assert_allclose(traced, geometry.replace({"num_views": 5}).angles, atol=1e-14)

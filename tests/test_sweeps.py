import jax
import numpy as np
import pytest

import diffho as dh
from diffho.design import sweeps

from . import dense
from .cases import CUTOFF, approx, small_fan


def test_axes_of_every_kind_cross_in_the_order_given():
    study = small_fan()
    axes = {
        "roi.pixel_size": [0.3, 2.5],
        "reconstruction.filter": [dh.Hann(0.7), dh.Hann(1.2)],
        "task.position": [(1, 2), (-12, 9), (0, 0)],
        "roi.size": [3, 5],
    }
    swept = dh.sweep(study, axes)
    assert swept.efficiency.dims == tuple(axes) and swept.converged.all()
    assert swept["roi.pixel_size"].units == "mm"
    assert list(swept["reconstruction.filter"].values) == ["Hann(cutoff=0.7)", "Hann(cutoff=1.2)"]
    for index in [(0, 0, 0, 0), (1, 0, 1, 1), (0, 1, 2, 0), (1, 1, 1, 0)]:
        point = study.replace({path: axes[path][i] for path, i in zip(axes, index, strict=True)})
        assert swept.efficiency[index] == approx(dense.figures(point)[0], rel=1e-6)


def test_new_values_and_lengths_do_not_recompile(caplog):
    dh.sweep(small_fan(), {CUTOFF: np.linspace(0.5, 1, 40)})
    dh.optimize(small_fan(), {CUTOFF: (0.1, 2)})
    other = small_fan().replace({"measurement.photons": 5e7, CUTOFF: 1.3})
    with jax.log_compiles():
        dh.sweep(other, {CUTOFF: np.linspace(0.4, 2, 77)})
        dh.optimize(other, {CUTOFF: (0.2, 3)})
    assert not caplog.records


def test_a_map_is_named_by_coordinates():
    found = dh.efficiency_map(small_fan(), x=[-5, 0, 5], y=[1, 2])
    assert found.efficiency.dims == ("y", "x")
    expected = dense.figures(small_fan().replace({"task.position": (5, 1)}))[0]
    assert found.efficiency.sel(x=5, y=1) == approx(expected)


def test_each_point_can_be_adjusted():
    def halved(study):
        return study.replace({CUTOFF: study.get(CUTOFF) / 2})

    swept = dh.sweep(small_fan(), {CUTOFF: [1.66]}, adjust=halved)
    assert swept.efficiency.item() == approx(dense.figures(small_fan())[0])


def test_an_interrupted_sweep_resumes_with_the_same_result(tmp_path, monkeypatch):
    axes, file = (
        {"measurement.blank_scan_noise": [True, False], CUTOFF: np.linspace(0.5, 1, 70)},
        tmp_path / "run",
    )
    whole, remaining, computed = dh.sweep(small_fan(), axes), sweeps._remaining, []

    def stopped(*arguments):
        for columns in remaining(*arguments):
            computed.append(columns.shape[1])
            yield columns
            if sum(computed) - computed[-1] <= 70 < sum(computed):
                raise KeyboardInterrupt

    monkeypatch.setattr(sweeps, "_remaining", stopped)
    with pytest.raises(KeyboardInterrupt):
        dh.sweep(small_fan(), axes, checkpoint=file)
    assert dh.sweep(small_fan(), axes, checkpoint=file).identical(whole)
    assert sum(computed) == 141, "one point is computed again, to confirm the checkpoint"
    with pytest.raises(ValueError, match="another study"):
        dh.sweep(small_fan().replace({"measurement.photons": 1e6}), axes, checkpoint=file)
    file.write_text("my notes")
    with pytest.raises(ValueError, match="not a sweep's checkpoint"):
        dh.sweep(small_fan(), axes, checkpoint=file)
    assert file.read_text() == "my notes"


@pytest.mark.parametrize(
    "axes, message",
    [
        ({CUTOFF: 0.5}, "list of one or more values"),
        ({CUTOFF: []}, "list of one or more values"),
        ({CUTOFF: [0.5, -1]}, "cutoff must be finite and positive"),
        ({"roi.sise": [3]}, "Did you mean 'roi.size'"),
        ({"roi.size": [3, 0]}, "size must be a whole number"),
        ({CUTOFF: np.ones(10**4), "roi.pixel_size": np.ones(10**4)}, "the limit is"),
        ({"task.position[0]": [0, 5, 50], "task.position[1]": [1, 2]}, "field of view"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        dh.sweep(small_fan(), axes)


def test_a_checkpoint_made_with_another_function_is_refused(tmp_path):
    def run(cutoff):
        axes, adjust = {"measurement.photons": [1e6]}, lambda s: s.replace({CUTOFF: cutoff})
        return dh.sweep(small_fan(), axes, adjust=adjust, checkpoint=tmp_path / "run")

    first = run(0.5)
    with pytest.raises(ValueError, match="another study"):
        run(0.9)
    assert run(0.5).identical(first)


def test_a_lesion_across_two_tissues_is_nan_and_the_rest_is_kept():
    body = dh.Ellipse((18, 18), material="adipose") + dh.Ellipse((8, 8), material="glandular")
    task = dh.Task(body, dh.Ellipse((1.5, 1.5), material="muscle"))
    study = small_fan().replace({"task": task, "measurement.energy": 40.0})
    with pytest.warns(
        UserWarning, match=r"1 of 3 points are NaN. At task.position\[0\] = 8.1:.*straddles"
    ):
        swept = dh.efficiency_map(study, x=[0, 8.1, 13])
    assert swept.converged.values.tolist() == [True, False, True]
    assert swept.snr.isnull().values.tolist() == [False, True, False]


def test_a_constraint_keeps_the_dose_of_the_swept_study(tmp_path):
    study, axes = small_fan(), {"task.background.attenuation": [0.01, 0.03]}
    swept = dh.sweep(study, axes, adjust=dh.FixedDose())
    thin = study.replace({"task.background.attenuation": 0.01})
    expected = dense.figures(thin)[1] * np.sqrt(dh.dose(study) / dh.dose(thin))
    np.testing.assert_allclose(swept.snr, [expected, dense.figures(study)[1]], rtol=1e-6)
    dh.save(swept, tmp_path / "fixed.nc")
    assert dh.load(tmp_path / "fixed.nc").identical(swept)
    with pytest.raises(ValueError, match="no limit to hold"):
        dh.FixedDose()(thin)

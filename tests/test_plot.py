"""What each plot draws, read back from its axes."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import diffho as dh

from .cases import CUTOFF, approx, small_cone, small_fan


@pytest.fixture(autouse=True)
def rendered():
    """Rendering catches bad labels and collapsed layouts."""
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


def swept(**axes):
    """A sweep's result whose efficiency counts its points."""
    shape = tuple(map(len, axes.values()))
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    variables = {"efficiency": (list(axes), values), "converged": (list(axes), values >= 0)}
    return xr.Dataset(variables, {k: (k, v, {"units": "mm"}) for k, v in axes.items()})


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def colorbar_label(ax):
    return ax.child_axes[0].get_ylabel()


def test_sweep_draws_a_sorted_curve_for_each_value_of_the_shorter_axis():
    axes = {"roi.offset[0]": [1 / 7, 0.5], CUTOFF: [1.0, 0.5, 0.75]}
    result = dh.sweep(small_fan(), axes)
    ax = dh.plot.sweep(result, "snr")
    for line, expected in zip(ax.lines, result["snr"].to_numpy(), strict=True):
        assert line.get_xdata() == approx([0.5, 0.75, 1.0])
        assert line.get_ydata() == approx(expected[[1, 2, 0]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == (f"{CUTOFF} (Nyquist)", "SNR")
    assert legend(ax) == ["0.142857", "0.5"]
    assert ax.get_legend().get_title().get_text() == "roi.offset[0] (pixels)"


def test_sweep_marks_lower_bounds():
    result = swept(width=[1.0, 2.0, 3.0])
    result["converged"][1] = False
    ax = dh.plot.sweep(result)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [np.nan, 1, np.nan])
    assert legend(ax) == ["lower bound"]


def test_sweep_of_parts_names_each_and_joins_none():
    names = ["Ramp()", "Hann(cutoff=0.5)"]
    ax = dh.plot.sweep(swept(filter=names))
    assert [label.get_text() for label in ax.get_xticklabels()] == names
    assert ax.lines[0].get_ydata() == approx([0, 1])
    assert ax.lines[0].get_linestyle() == "None"


@pytest.mark.parametrize(("draw", "rows"), [(dh.plot.sweep, 7), (dh.plot.efficiency_map, 2)])
def test_heat_maps_put_each_value_at_its_coordinates(draw, rows):
    result = swept(y=-np.arange(rows), x=np.arange(8.0))
    ax = draw(result)
    (mesh,) = ax.collections
    np.testing.assert_array_equal(mesh.get_array(), result["efficiency"][::-1])
    assert (*ax.get_xlim(), *ax.get_ylim()) == approx([-0.5, 7.5, 0.5 - rows, 0.5])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x (mm)", "y (mm)")
    assert colorbar_label(ax) == "efficiency"


def test_sweep_refuses_what_it_cannot_show():
    with pytest.raises(ValueError, match="no 'eficiency'.*efficiency"):
        dh.plot.sweep(swept(x=[1, 2]), "eficiency")
    with pytest.raises(ValueError, match="one or two axes"):
        dh.plot.sweep(swept(x=[1, 2], y=[1, 2], z=[1, 2]))


def test_history_by_evaluation_and_by_parameter():
    values, trials = np.array([0.5, 0.7, 0.6]), {CUTOFF: np.array([1.0, 0.8, 0.6])}
    best = dh.Optimum(small_fan(), {CUTOFF: 0.8}, 0.7, "converged", (), 3, values, trials)
    so_far, each = dh.plot.history(best).lines
    assert so_far.get_xydata().tolist() == [[1, 0.5], [2, 0.7], [3, 0.7]]
    assert each.get_ydata() == approx(values)
    ax = dh.plot.history(best, CUTOFF)
    assert ax.lines[0].get_xydata().tolist() == [[1.0, 0.5], [0.8, 0.7], [0.6, 0.6]]
    assert ax.lines[1].get_xydata().tolist() == [[0.8, 0.7]]
    assert ax.get_xlabel() == f"{CUTOFF} (Nyquist)"
    with pytest.raises(ValueError, match="not a scalar that was free"):
        dh.plot.history(best, "roi.pixel_size")


@pytest.mark.parametrize("with_ramp", [False, True])
def test_filters_draw_their_windows(with_ramp):
    ax = dh.plot.filters({"$5 $filter": dh.Hann(1.5)}, with_ramp=with_ramp)
    f, gain = ax.lines[0].get_data()
    window = np.cos(np.pi * f / 3) ** 2
    np.testing.assert_allclose(gain, window * f if with_ramp else window, atol=1e-6)
    assert (f[0], f[-1], ax.get_xlabel()) == (0, 1, "frequency (Nyquist)")


def test_roc_curves_enclose_their_auc():
    study = small_fan().replace({"measurement.photons": 1e6})
    estimate = dh.estimation.from_scores([1.0, 2.0, 4.0], [0.0, 2.0, 3.0])
    for result, auc in ((study, float(dh.evaluate(study).auc)), (estimate, 5.5 / 9)):
        ax = dh.plot.roc(result, label="mine")
        false, true = ax.lines[0].get_data()
        assert np.trapezoid(true, false) == approx(auc, 1e-4)
        assert legend(ax) == [f"mine, AUC = {auc:.3f}"]


def test_images_lie_on_the_rois_pixels():
    study = small_fan()
    template = np.asarray(dh.evaluate(study).template)
    # The signal is nearest to column 3 of 7 and row 3 of 6.
    row = np.asarray(dh.ROICovariance(study)(np.eye(42)[3 * 7 + 3].reshape(6, 7)))
    x, y = map(np.asarray, study.grid.axes())
    for draw, expected, label in (
        (dh.plot.signal, dh.difference_image(study), "mean difference (1/mm)"),
        (dh.plot.template, template / abs(template).max(), "template (peak 1)"),
        (dh.plot.covariance, row, "covariance (1/mm²)"),
    ):
        ax = draw(study)
        (picture,) = ax.images
        np.testing.assert_allclose(picture.get_array(), expected)
        assert picture.origin == "lower"
        edges = [x[0] - 0.355, x[-1] + 0.355, y[0] - 0.31, y[-1] + 0.31]
        assert (*ax.get_xlim(), *ax.get_ylim()) == approx(edges)
        assert (ax.get_xlabel(), ax.get_ylabel(), colorbar_label(ax)) == ("x (mm)", "y (mm)", label)


def test_a_volume_shows_the_signals_slice():
    ax = dh.plot.signal(small_cone())
    np.testing.assert_allclose(ax.images[0].get_array(), dh.difference_image(small_cone())[1])
    assert ax.get_title() == "z = 3.24 mm"


def test_geometry_places_the_sources_detector_and_signal():
    _, given = plt.subplots()
    assert dh.plot.geometry(small_fan(), ax=given) is given
    lines = {line.get_label(): line.get_xydata() for line in given.lines}
    assert np.hypot(*lines["sources"].T) == approx([210.0] * 13)
    detector, ahead = lines["detector"], -lines["sources"][0] / 210
    assert (detector - lines["sources"][0]) @ ahead == approx([377.0] * len(detector))
    assert np.linalg.norm(detector[-1] - detector[0]) == approx(91 * 0.93)
    assert lines["signal"][0] == approx([4.3, -2.9])
    assert (given.get_xlabel(), given.get_ylabel()) == ("x (mm)", "y (mm)")

"""Questions that the model cannot answer are refused, with the cause."""

import jax
import numpy as np
import pytest

import diffho as dh

from .cases import CUTOFF, approx, small_fan

PHOTONS = "measurement.photons"


def test_a_starved_scan_is_refused_with_its_count():
    study = dh.presets.microcalcification().replace({PHOTONS: 1e5})
    for figure in (dh.efficiency, dh.data_snr, dh.ROICovariance):
        with pytest.raises(ValueError, match=r"starved.* 0\.0[67]\d* photons"):
            figure(study)
    assert np.isnan(jax.jit(dh.data_snr)(study))


def test_starved_rays_matter_only_if_the_figure_depends_on_them():
    study = small_fan().replace({PHOTONS: 3e9})
    pin = dh.Ellipse((0.6, 0.6), attenuation=12.0, center=(-9, 6))
    metal = study.replace({"task.background": study.task.background + pin})
    # The streaks swamp a matched filter. The best observer sees past them.
    with pytest.raises(ValueError, match="starved"):
        dh.snr(metal.replace({"observer": dh.NonPrewhitening()}))
    assert dh.data_snr(metal) == approx(dh.data_snr(study), rel=0.1)


def test_a_sweep_keeps_the_points_that_are_not_starved():
    with pytest.warns(UserWarning, match="1 of 2 points are NaN.*starved"):
        swept = dh.sweep(small_fan(), {PHOTONS: [3e3, 3e7]})
    assert swept.converged.values.tolist() == [False, True]


def test_least_dose_does_not_go_among_starved_scans():
    strong = small_fan().replace({"task.signal": dh.Gaussian((6.0, 6.0), attenuation=0.3)})
    with pytest.raises(ValueError, match=r"starved scan.*least that can be judged") as caught:
        dh.least_dose(strong, 0.9)
    least = float(str(caught.value).split("photons = ")[1].split(",")[0])
    assert dh.auc(strong.replace({PHOTONS: least})) > 0.9
    starved_start = small_fan().replace({PHOTONS: 10.0})
    assert dh.auc(dh.least_dose(starved_start, 0.99)) == approx(0.99)


def test_a_search_stays_out_of_starved_scans():
    with pytest.raises(dh.OptimizationError, match="starved") as caught:
        dh.optimize(small_fan(), {PHOTONS: (1, 1e8)}, objective=lambda s: -dh.data_snr(s))
    assert np.isfinite(dh.data_snr(caught.value.best.study))


@pytest.mark.parametrize(
    "free, cause",
    [
        ({"task.position": (-5, 90)}, "field of view"),
        ({"roi.pixel_size": (0.1, 1e4)}, "source's circle"),
        ({"geometry.source_to_isocenter": (100, 400)}, "nearer than the isocentre"),
    ],
)
def test_bounds_that_reach_invalid_studies_are_refused_before_the_run(free, cause):
    with pytest.raises(ValueError, match=f"The bounds of .*{cause}"):
        dh.optimize(small_fan(), free | {CUTOFF: (0, None)})


def test_voltages_past_the_table_are_refused_before_the_run():
    beam = dh.Polyenergetic(1e9, dh.TubeSpectrum(30, min_kvp=28, max_kvp=32))
    with pytest.raises(ValueError, match="The bounds of .*min_kvp or max_kvp"):
        dh.optimize(
            small_fan().replace({"measurement": beam}), {"measurement.spectrum.kvp": (20, 32)}
        )


def test_a_tube_has_a_usual_filter_unless_told_otherwise():
    tube = dh.TubeSpectrum(80, min_kvp=80, max_kvp=80)
    assert tube.half_value_layer() == approx(2.7, abs=0.1)
    assert tube.replace({"filters": []}).half_value_layer() < 0.1
    assert tube.filtered("copper", 0.1).half_value_layer() > 3.5


@pytest.mark.parametrize("peak", [1e-7, 1e-11])
def test_a_faint_signal_is_no_different_in_float32(peak):
    faint = small_fan().replace({"task.signal.attenuation": peak})
    exact, single = (dh.evaluate(study) for study in (faint, faint.astype("float32")))
    assert single.converged
    assert (single.efficiency, single.snr) == approx((exact.efficiency, exact.snr), rel=1e-3)

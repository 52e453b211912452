"""Values from a separate dense implementation, at the papers' sizes."""

import jax
import numpy as np
import pytest

import diffho as dh

from .cases import CUTOFF, approx

CUTOFFS = [0.25, 0.5, 0.75, 1, 1.5]
TASKS = {
    "microcalcification": (
        [0.271022, 0.512220, 0.659598, 0.595268, 0.374462, 0.180373],
        0.7774,
        0.661190,
        8.52925,
    ),
    "rayleigh": (
        [0.013446, 0.604631, 0.950645, 0.929619, 0.782617, 0.553629],
        0.8069,
        0.955052,
        47.0235,
    ),
}


@pytest.fixture
def study():
    return dh.presets.microcalcification().replace({CUTOFF: 0.75})


@pytest.mark.parametrize("name", TASKS)
def test_fan_beam_efficiencies(name):
    study, (expected, _, _, data_snr) = getattr(dh.presets, name)(), TASKS[name]
    # A Hann window this wide is flat.
    swept = dh.sweep(study, {CUTOFF: [*CUTOFFS, 1e9]})
    np.testing.assert_allclose(swept.efficiency, expected, atol=2e-6)
    np.testing.assert_allclose(swept.data_snr, data_snr, rtol=2e-6)
    assert swept.converged.all()


@pytest.mark.parametrize("name", TASKS)
def test_the_optimum_is_found_from_any_start_in_few_evaluations(name):
    study, (_, cutoff, value, _) = getattr(dh.presets, name)(), TASKS[name]
    starts = [{CUTOFF: start} for start in np.linspace(0.3, 1.8, 31)]
    runs = dh.optimize(study, {CUTOFF: (0.1, 2.0)}, starts=starts).runs
    for run in runs:
        assert run.status == "converged"
        assert run.parameters[CUTOFF] == approx(cutoff, abs=1e-3)
        assert run.value == approx(value, abs=2e-6)
    evaluations = [run.evaluations for run in runs]
    assert np.median(evaluations) <= 10 and max(evaluations) <= 25


def test_slope_in_the_cutoff(study):
    slope = jax.grad(lambda cutoff: dh.efficiency(study.replace({CUTOFF: cutoff})))(0.75)
    assert slope == approx(0.11889, abs=1e-5)


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"reconstruction.filter": dh.Ramp()}, 0.180373),
        ({"roi.size": 40}, 0.739334),
        ({"observer": dh.Channelized(dh.LaguerreGauss(50, 0.56))}, 0.63478),
        ({"observer": dh.NonPrewhitening()}, 0.48019),
    ],
)
def test_other_rois_and_observers(study, changes, expected):
    assert dh.efficiency(study.replace(changes)) == approx(expected, abs=6e-6)


def test_the_optimum_depends_on_the_place_within_a_pixel(study):
    centred = dh.optimize(study.replace({"roi.offset": (0.5, 0.5)}), {CUTOFF: (0.1, 2.0)})
    assert centred.parameters[CUTOFF] == approx(1.49, abs=5e-3)
    assert centred.value == approx(0.930, abs=5e-4)
    offsets = np.arange(4) / 4
    mean = dh.mean_over(dh.efficiency, {"roi.offset[0]": offsets, "roi.offset[1]": offsets})
    averaged = dh.optimize(study, {CUTOFF: (0.1, 2.0)}, objective=mean)
    assert averaged.parameters[CUTOFF] == approx(0.92, abs=5e-3)
    assert averaged.value == approx(0.703, abs=5e-4)


def test_float32_is_close_and_never_wrongly_converged(study):
    swept = dh.sweep(study.astype(np.float32), {CUTOFF: CUTOFFS})
    assert swept[CUTOFF].dtype == np.float64, "labels must align with those of a float64 sweep"
    errors = abs(swept.efficiency.values - TASKS["microcalcification"][0][:5])
    assert swept.converged.values[1:].all()
    assert (errors[swept.converged.values] < 1e-3).all()


@pytest.mark.slow
def test_float32_takes_no_rounding_for_signal_behind_a_narrow_filter():
    axes = {CUTOFF: [0.06, 0.1, 0.13, 0.25], "task.position[0]": [-31.0, 20.0]}
    exact, single = (dh.sweep(dh.presets.rayleigh().astype(t), axes) for t in (float, np.float32))
    errors = (single.efficiency / exact.efficiency - 1).values
    assert single.converged.values[-1].all()
    assert (abs(errors[single.converged.values]) < 1e-3).all()
    assert (errors[~single.converged.values] <= 0).all()


def test_cone_beam_efficiencies():
    pitch = 0.390625
    study = dh.Study(
        dh.ConeBeam(
            458, 878, 36, num_bins=256, bin_size=pitch, num_rows=96, row_size=pitch, subsamples=2
        ),
        dh.AffineNoise(alpha=1e-4, beta=2e-5),
        dh.Task(
            dh.Ellipsoid((20, 20, 20), attenuation=0.024),
            dh.Gaussian(0.3, attenuation=0.211),
            position=(5, 4, 6),
        ),
        dh.FDK(dh.Hann()),
        dh.ROI(6, pixel_size=0.324),
    )
    swept = dh.sweep(study, {CUTOFF: [0.5, 1, 1e9]})
    np.testing.assert_allclose(swept.efficiency, [0.529401, 0.570338, 0.247554], atol=2e-6)
    np.testing.assert_allclose(swept.data_snr, 39.7354, rtol=2e-6)

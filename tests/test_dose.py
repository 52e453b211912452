"""Dose: conservation, closed forms, statistics, derivatives and constraints."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho._core.arrays import cast
from diffho.measurement.collimation import Collimation
from diffho.measurement.dose import deposited
from diffho.measurement.transport.medium import Medium
from diffho.measurement.transport.plan import Plan
from diffho.measurement.transport.source import NO_REPEATS, Source
from diffho.measurement.transport.walk import AbstractTally, transport_photons

from .cases import approx

MILLIJOULES_PER_KEV = 1.602176634e-13
MAS, CURRENT = "measurement.mas", "measurement.tube_current"
ALUMINIUM, BOWTIE = "measurement.spectrum.filters[0].thickness", "measurement.bowtie.thickness"
ENERGIES = np.arange(20.0, 81, 3)


@functools.cache
def breast():
    fluence = 2e3 * (81 - ENERGIES)
    beam = dh.Spectrum(ENERGIES, fluence, calibration=1.0).filtered("aluminium", 2.0)
    return dh.Study(
        dh.FanBeam(400, 700, 6, num_bins=48, bin_size=4.5, row_size=7.0, subsamples=1),
        dh.Polyenergetic(
            mas=20.0,
            spectrum=beam,
            bowtie=dh.Bowtie([5.0, 1.0, 0.5, 4.0], 0.15),
            tube_current=[1.0, 2.0, 1.5, 1.0, 0.7, 1.2],
            num_energies=6,
        ),
        dh.Task(
            dh.Ellipse((50, 35), center=(3, -2), angle=0.3, material="breast"),
            dh.Gaussian(fwhm=8.0, hounsfield=50.0),
            position=(5, 3),
        ),
        dh.FBP(),
        dh.ROI(3, pixel_size=4.0),
    )


def mono(body, geometry=None, energy=50.0):
    changes = {"measurement": dh.QuantumNoise(1e10, energy=energy), "task.background": body}
    return breast().replace(changes | ({} if geometry is None else {"geometry": geometry}))


class Balance(AbstractTally):
    def zero(self):
        return jnp.zeros(2, np.float32)

    def added(self, sums, step, medium):
        photons = step.photons
        escaped = jnp.where(step.escapes, photons.weight * photons.emitted.energy, 0)
        return sums + jnp.stack([deposited(step, medium).sum(), escaped.sum()])

    def error(self, sums):
        return jnp.float32(0)


@pytest.mark.transport
def test_energy_is_conserved_through_every_kind_of_shape():
    body = dh.HalfEllipsoid((55, 45, 60), center=(0, 0, -20), material="muscle")
    body += dh.Cylinder((8, 6), 20, center=(20, 0, 0), material="bone")
    body += dh.Gaussian(12.0, center=(-15, 5, 0), attenuation=0.01)
    body += dh.Voxels(np.random.default_rng(0).random((4, 5, 6)), pixel_size=4.0, hounsfield=500)

    @jax.jit
    def balance(study):
        emission = study.measurement.emission(study.geometry)
        beam = Collimation.of(study.geometry)
        plan = Plan.from_emission(emission, beam, 1)
        source = cast(Source(beam, plan.energies, plan.cells, NO_REPEATS, False), np.float32)
        medium = Medium.of(study.task.background, ())
        return transport_photons(source, medium, Balance(), jnp.zeros(2, np.uint32), 1.0, 2**16)[0]

    absorbed, escaped = balance(mono(body))
    assert absorbed > 10 and absorbed + escaped == approx(50.0, 0.005)


def test_a_faint_body_gets_the_kerma_of_the_open_beam():
    study = mono(dh.Ellipse((20, 20), material=dh.Material("air", 0.01)))
    kilograms = np.pi * 20**2 * 4.0 * 0.01e-6
    assert dh.dose(study) / kilograms == approx(dh.air_kerma(study), 0.02)


@pytest.mark.transport
def test_voxels_and_a_bare_attenuation_absorb_as_the_shape_of_water_does():
    disc = dh.Ellipse((40, 30), material="water")
    bare = dh.at_energy(disc, 50.0)
    values = bare.sample(dh.Grid((40, 50), pixel_size=2.0))
    expected = dh.dose(mono(disc))
    assert dh.dose(mono(bare)) == approx(expected, 1e-3)
    assert dh.dose(mono(dh.Voxels(values, pixel_size=2.0))) == approx(expected, 0.02)


@pytest.mark.transport
def test_one_key_gives_one_result_and_the_error_is_the_spread_over_keys():
    values, errors = np.array(
        [dh.dose(breast(), key=jax.random.key(k), with_error=True) for k in range(24)]
    ).T
    assert dh.dose(breast(), key=jax.random.key(3)) == values[3]
    assert errors.max() < 0.0075 * values.mean()
    assert 0.6 < values.std(ddof=1) / errors.mean() < 1.5
    assert dh.dose(breast(), tolerance=0.002, with_error=True).error < 0.6 * errors.mean()


@pytest.mark.transport
def test_a_spectrum_is_the_sum_of_its_lines_however_it_is_padded():
    plain = {"measurement.photons": 1e10, "measurement.bowtie": None, CURRENT: None}
    study = breast().replace(plain)
    body, (energies, shares) = study.task.background, study.measurement.spectrum.bins()
    expected = sum(x * dh.dose(mono(body, energy=e)) for e, x in zip(energies, shares, strict=True))
    padded = dh.Spectrum(np.r_[energies, 100:500:20], np.r_[shares, np.zeros(20)])
    assert dh.dose(study) == approx(expected, 0.012)
    assert dh.dose(study.replace({"measurement.spectrum": padded})) == approx(expected, 0.012)


@pytest.mark.transport
def test_the_map_and_the_regions_add_up_to_the_whole():
    study = breast()
    found = dh.dose_map(study, dh.Grid((24, 32), pixel_size=4.0), tolerance=0.05)
    assert found.attrs["error"] <= 0.05 and np.isnan(found[0, 0])
    # The tissues in this mixture absorb differently, so its dose is not the glandular one.
    mass = np.pi * 50 * 35 * 4.0 * study.task.background.material.density * 1e-6
    assert found.mean() == approx(dh.dose(study) / mass, 0.03)
    everywhere = dh.Ellipse((99, 99), attenuation=1.0)
    assert dh.dose(study, within=everywhere) == approx(dh.dose(study), 0.025)
    assert dh.plot.dose(found).get_xlabel() == "x (mm)"


@pytest.mark.transport
def test_glandular_dose_of_pure_gland_is_its_energy_over_its_mass():
    gland = dh.Ellipsoid((20, 15, 10), center=(5, 0, 0), material="glandular")
    study = mono(dh.Ellipse((50, 35), material="adipose") + gland)
    mass = 4 / 3 * np.pi * 3000 * 1.02e-6
    assert dh.glandular_dose(study) == approx(dh.dose(study, within=gland) / mass, 0.03)


@pytest.mark.parametrize(
    "shape, whole, in_slab",
    [
        (dh.HalfEllipsoid((3, 4, 5), attenuation=1), 40 * np.pi, 12 * np.pi * (1 - 1 / 75)),
        (dh.Cylinder((3, 4), 5, center=(0, 0, 3), attenuation=1), 60 * np.pi, 6 * np.pi),
        (dh.Gaussian((2, 2), attenuation=1), np.inf, 2 * np.pi / np.log(2)),
        (dh.Voxels(np.ones((4, 2, 3)), pixel_size=2.0), 192, 48),
    ],
)
def test_volumes(shape, whole, in_slab):
    assert shape.volume(2.0) == approx(in_slab, 1e-4)
    assert shape.is_endless or shape.volume() == approx(whole, 1e-6)


@pytest.mark.transport
def test_derivatives_in_the_beam_are_exact():
    paths = [MAS, CURRENT, ALUMINIUM, BOWTIE]
    function = dh.function_of(breast(), paths, objective=dh.glandular_dose)
    value, slopes = function.value_and_grad(function.start)
    assert value == approx(dh.glandular_dose(breast()), 1e-6)
    for path, start in function.start.items():
        step = 1e-5 * np.random.default_rng(0).random(start.shape)
        ends = [
            function.value_and_grad(function.start | {path: start + s})[0] for s in (step, -step)
        ]
        assert np.vdot(slopes[path], step) == approx((ends[0] - ends[1]) / 2, 1e-5), path


@pytest.mark.transport
def test_derivatives_in_geometry_and_body_agree_with_wide_precise_differences():
    study = breast().replace({CURRENT: None})
    steps = {
        "geometry.source_to_isocenter": 30.0,
        "geometry.row_size": 1.0,
        "task.background.radii": np.array([4.0, 3.0]),
        "task.background.material.density": 0.1,
    }
    function = dh.function_of(study, list(steps), objective=dh.dose)
    value, slopes = function.value_and_grad(function.start)
    for path, step in steps.items():
        ends = [
            dh.dose(study.replace({path: study.get(path) + s}), tolerance=0.001)
            for s in (step, -step)
        ]
        assert np.vdot(slopes[path], step) == approx(
            (ends[0] - ends[1]) / 2, 0, 0.005 * float(value)
        ), path


@pytest.mark.transport
def test_the_derivative_in_each_view_angle_is_that_views_own():
    scan = dh.FanBeam(400, 700, angles=[0.0, 0.9, 2.2], num_bins=48, bin_size=4.5)
    study = mono(dh.Ellipse((55, 15), material="water"), scan)
    slopes = jax.grad(lambda x: dh.dose(study.replace({"geometry.angles": x}), tolerance=0.002))
    found = slopes(scan.angles)
    for view in range(3):
        step = 0.1 * np.eye(3)[view]
        ends = [
            dh.dose(study.replace({"geometry.angles": scan.angles + s}), tolerance=0.001)
            for s in (step, -step)
        ]
        assert found[view] == approx((ends[0] - ends[1]) / 0.2, 0, 0.1 * float(abs(found).max()))


def test_derivatives_that_are_refused():
    voxels = mono(dh.Voxels(np.ones((3, 3)), pixel_size=20.0, material="water"))

    def dose_at(study, path):
        return lambda x: dh.dose(study.replace({path: x}))

    with pytest.raises(ValueError, match="no derivative in background.values"):
        jax.eval_shape(jax.grad(dose_at(voxels, "task.background.values")), np.ones((3, 3)))
    with pytest.raises(ValueError, match="no second derivative in geometry.row_size"):
        jax.eval_shape(jax.grad(jax.grad(dose_at(breast(), "geometry.row_size"))), 7.0)


@pytest.mark.transport
def test_a_search_in_the_beam_transports_no_photons():
    held = [dh.FixedDose(glandular=5.0)]
    function = dh.function_of(breast(), [ALUMINIUM, BOWTIE], objective=dh.dose, constraints=held)
    step = jax.make_jaxpr(function.staged.split().run)(function.prepared, function.start)
    assert "while" not in str(step)


@pytest.mark.transport
def test_calibration_and_the_cost_of_a_filter():
    study = dh.calibrated(breast(), air_kerma=3.0)
    assert dh.air_kerma(study) == approx(3.0)
    assert dh.dose(study) / dh.dose(breast()) == approx(3.0 / dh.air_kerma(breast()))
    assert dh.dose(study.replace({ALUMINIUM: 6.0})) < 0.7 * dh.dose(study)


@pytest.mark.transport
def test_the_tubes_limit_wins_and_the_optimum_says_so():
    study, free = breast(), {ALUMINIUM: (0.0, 30.0)}
    limit = float(dh.glandular_dose(study))
    # A harder beam is cheaper in dose, and needs more mAs.
    best = dh.optimize(study, free, constraints=[dh.FixedDose(glandular=limit, max_mas=40.0)])
    # The limits blend over 1%, and the exposure is confirmed to two standard errors of 0.5%.
    assert best.tube_limited and best.converged and best.study.get(MAS) == approx(40.0, 0.02)
    assert 0.9 * limit < dh.glandular_dose(best.study) <= limit and best.study.get(MAS) <= 40
    assert "tube's limit" in repr(best) and "glandular dose" in repr(best) and " HU" in repr(best)
    with pytest.raises(dh.OptimizationError, match="tube cannot reach glandular = 1e\\+03 mGy"):
        dh.optimize(study, free, constraints=[dh.FixedDose(glandular=1e3, max_mas=40.0)])


@pytest.mark.transport
def test_a_sweep_at_fixed_ctdi_gives_the_mas():
    held = dh.FixedDose(ctdi=5.0, phantom="head")
    swept = dh.sweep(breast(), {ALUMINIUM: [1.0, 4.0]}, adjust=held)
    design = held(breast().replace({ALUMINIUM: 4.0}))
    assert dh.ctdi(design, "head") == approx(5.0)
    assert swept["mas"].values[1] == approx(design.get(MAS), 1e-5)


@pytest.mark.transport
def test_a_wide_beam_has_the_ctdi_of_a_narrow_one():
    study = breast()
    narrow, wide = (dh.ctdi(study.replace({"geometry.row_size": x}), "head") for x in (70, 280))
    assert wide == approx(narrow, 1e-3)


def test_least_dose_in_mas():
    least = dh.least_dose(breast(), 0.999)
    assert least.get("measurement.photons") is None and dh.auc(least) == approx(0.999, abs=1e-8)
    with pytest.raises(ValueError, match="tube cannot reach an auc"):
        dh.least_dose(breast(), 0.999, max_mas=0.9 * least.get(MAS))


@pytest.mark.transport
def test_float32_and_vmap():
    study = breast()
    assert dh.dose(study.astype("float32")).dtype == np.float32
    assert dh.dose(study.astype("float32")) == approx(dh.dose(study), 0.005)
    wide = study.replace({"task.background.radii": (55, 45)})
    assert jax.vmap(dh.dose)(dh.stack([study, wide])) == approx(
        [*map(dh.dose, (study, wide))], 1e-4
    )


def test_setting_mas_drops_photons_and_a_file_keeps_it_all(tmp_path):
    counted = breast().replace({"measurement.photons": 1e9})
    assert counted.get(MAS) is None and counted.replace({MAS: 5}).get("measurement.photons") is None
    scatter = dh.Scatter(grid=dh.AntiScatterGrid(0.7, 0.15), seed=3)
    study = breast().replace({"measurement.scatter": scatter, "measurement.water_correction": True})
    dh.save(study, tmp_path / "study.toml")
    assert eqx.tree_equal(dh.load(tmp_path / "study.toml"), study)


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda s: dh.Polyenergetic(1e9, s.measurement.spectrum, mas=1),
            "mas or photons; got both",
        ),
        (lambda s: dh.Polyenergetic(spectrum=s.measurement.spectrum), "got neither"),
        (lambda s: dh.Polyenergetic(mas=1), "needs a spectrum"),
        (lambda s: dh.Polyenergetic(mas=1, spectrum=dh.Spectrum([50], [1])), "calibration"),
        (lambda s: dh.glandular_dose(mono(dh.Ellipse((9, 9), material="water"))), "no glandular"),
        (lambda s: dh.AntiScatterGrid(70, 0.1), "primary is above 1"),
        (lambda s: dh.FixedDose(1.0, ctdi=1.0), "one measure of dose"),
        (lambda s: dh.FixedDose(1e4, max_mas=30)(s), "tube cannot reach energy"),
        (lambda s: dh.FixedDose(1, max_mas=30)(mono(s.task.background)), "needs measurement.mas"),
        (lambda s: dh.FixedPhotons(1e9)(s), "this study has mas"),
        (lambda s: dh.ctdi(s, "Body"), "Did you mean 'body'"),
        (lambda s: dh.dose(s, within=dh.Voxels(np.full((2, 2), 0.02), 9.0)), "reach only 0.02"),
        (lambda s: dh.dose(s, key=0), "must be a JAX key"),
        (lambda s: dh.dose(s, within=(1, 2)), "within must be a diffho Phantom"),
        (lambda s: dh.dose(s, tolerance=0), "tolerance must be finite and positive"),
        (lambda s: dh.calibrated(mono(s.task.background), 1.0), "measurement.mas must be set"),
        (
            lambda s: dh.AffineNoise(1, 1).absorbed_energy(s.task.signal, s.geometry),
            "needs an energy",
        ),
        (
            lambda s: dh.dose(s.replace({"measurement": dh.AffineNoise(1, 1, energy=50)})),
            "no photon",
        ),
        (lambda s: dh.dose(s, tolerance=2), "tolerance must be at most 0.5.*not a percentage"),
        (lambda s: dh.Scatter(tolerance=2), "tolerance must be at most 0.5.*not a percentage"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(breast())


@pytest.mark.transport
def test_ctdi_does_not_depend_on_which_views_get_the_current():
    even = breast().replace({CURRENT: np.ones(6)})
    assert dh.ctdi(breast(), "head") == approx(dh.ctdi(even, "head"), 1e-6)

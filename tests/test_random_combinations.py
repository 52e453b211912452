"""Seeded random studies. Each works in full, or holds a pair that is refused by name."""

import functools

import equinox as eqx
import numpy as np
import pytest

import diffho as dh

from .cases import approx

BEAM = dh.Spectrum([35.0, 50.0, 70.0, 95.0], [1.0, 3.0, 3.0, 1.0], calibration=1e5)
HARD = BEAM.filtered("copper", 1.0)
COUNTER = dh.PhotonCounting([20.0, 58.0], resolution=8.0, charge_sharing=0.2)
SCATTERS = {"none": None, "stated": dh.Scatter(ratio=0.4), "computed": dh.Scatter(tolerance=0.2)}
MEASUREMENTS = {
    "quantum": lambda scatter: dh.QuantumNoise(3e8, energy=50.0),
    "affine": lambda scatter: dh.AffineNoise(1e-4, 2e-5, energy=50.0),
    "tube": lambda scatter: dh.Polyenergetic(
        mas=2.0, spectrum=BEAM, scatter=scatter, water_correction=True
    ),
    "blurred": lambda scatter: dh.Polyenergetic(3e8, BEAM, blur=1.0, scatter=scatter),
    "bins": lambda scatter: dh.Polyenergetic(
        3e8, BEAM, detector=COUNTER, scatter=scatter
    ),
    "dual": lambda scatter: dh.DualEnergy(
        *(dh.Polyenergetic(3e8, beam, scatter=scatter) for beam in (BEAM, HARD))
    ),
}  # fmt: skip
CLUTTERS = {
    "none": None,
    "attenuation": dh.PowerLaw(0.001, 2.0, 12.0, 8.0),
    "materials": dh.PowerLaw(0.1, 2.0, 12.0, 8.0, materials=("adipose", "glandular")),
}
OBSERVERS = {
    "ideal": dh.Hotelling(),
    "channelized": dh.Channelized(dh.LaguerreGauss(2, 6.0), internal_noise=0.1),
    "matched": dh.NonPrewhitening(),
    "fourier": dh.Fourier(),
}
OUTPUTS = {"none": None, "energy": dh.Monoenergetic(60.0), "iodine": dh.MaterialImage("iodine")}
CHOICES = {
    "geometry": [
        "fan",
        "cone",
        "helix",
        "stationary fan",
        "tilted",
        "parallel",
        "orbit in a plane",
    ],
    "measurement": [*MEASUREMENTS],
    "scatter": [*SCATTERS],
    "clutter": [*CLUTTERS],
    "reconstruction": ["analytic", "pwls"],
    "output": [*OUTPUTS],
    "observer": [*OBSERVERS],
    "dtype": ["float64", "float32"],
}
# The refused pairs among these choices, with what each error must say.
REFUSED = {
    "`FBP`, `FDK` or `HelicalFBP` | a `tilt`": (
        lambda c: c["reconstruction"] == "analytic"
        and c["geometry"] in ("tilted", "orbit in a plane"),
        "PWLS",
    ),
    "a parallel beam | `mas`": (
        lambda c: c["geometry"] == "parallel"
        and (c["measurement"] == "tube" or c["scatter"] == "computed"),
        "A parallel beam has no",
    ),
    "an `output` | a measurement with fewer energy channels": (
        lambda c: c["output"] != "none" and c["measurement"] not in ("bins", "dual"),
        "channel|water_correction",
    ),
    "`Fourier` | several energy channels": (
        lambda c: c["observer"] == "fourier"
        and c["measurement"] in ("bins", "dual")
        and c["output"] == "none",
        "Fourier",
    ),
}  # fmt: skip


@functools.cache
def scanners():
    row = {"num_bins": 11, "bin_size": 5.5, "offset": 0.3, "subsamples": 1}
    panel, arc = row | {"num_rows": 7, "row_size": 6.5}, np.linspace(-0.4, 0.4, 5)
    fan, cone = dh.FanBeam(150, 270, 7, **row), dh.ConeBeam(150, 270, 5, **panel)
    turns = 2 * np.pi * np.arange(60) / 20
    return {
        "fan": fan,
        "cone": cone,
        "helix": dh.ConeBeam(150, 270, angles=turns, table_feed=12.0, **panel | {"num_rows": 4}),
        "stationary fan": dh.FanBeam(150, 170, angles=arc, detector="stationary", **row),
        "tilted": cone.replace({"tilt": 0.3 * np.sin(2 * cone.angles)}),
        "parallel": dh.ParallelBeam(7, **row),
        "orbit in a plane": fan.as_orbit().replace({"sources[0]": (9.0, 140.0, 0.0)}),
    }


def built(choice):
    geometry = scanners()[choice["geometry"]]
    ndim, output = geometry.ndim, OUTPUTS[choice["output"]]
    analytic = dh.HelicalFBP if choice["geometry"] == "helix" else (dh.FBP, dh.FDK)[ndim - 2]
    methods = {"analytic": analytic(dh.Hann(0.9), output=output), "pwls": dh.PWLS(output=output)}
    return dh.Study(
        geometry,
        MEASUREMENTS[choice["measurement"]](SCATTERS[choice["scatter"]]),
        dh.Task(
            dh.Ellipsoid((10.0, 8.0, 9.0), center=(0.5, -0.4, 0.3), material="breast"),
            dh.Gaussian(4.0, material=dh.Material("iodine", 0.002), displaces=False),
            position=(2.4, -1.9, 1.4)[:ndim],
            clutter=CLUTTERS[choice["clutter"]],
        ),
        methods[choice["reconstruction"]],
        dh.ROI((3, 2, 2)[:ndim], pixel_size=3.5, offset=0.2),
        OBSERVERS[choice["observer"]],
    ).astype(choice["dtype"])


def refusals(choice):
    return [message for applies, message in REFUSED.values() if applies(choice)]


def drawn(count, is_refused, seed):
    """Of many random choices, each that is kept adds the most pairs not yet seen."""
    rng, seen, kept = np.random.default_rng(seed), set(), []
    pool = [{name: str(rng.choice(x)) for name, x in CHOICES.items()} for _ in range(3000)]
    # A measurement of one energy has no scatter to set.
    pool = [
        c for c in pool if c["scatter"] == "none" or c["measurement"] not in ("quantum", "affine")
    ]
    pool = [
        (c, {(a, b) for a in c.items() for b in c.items()})
        for c in pool
        if bool(refusals(c)) == is_refused
    ]
    for _ in range(count):
        choice, pairs = max(pool, key=lambda one: len(one[1] - seen))
        seen |= pairs
        kept.append(choice)
    return kept


def name_of(choice):
    return "-".join(choice.values())


@pytest.mark.slow
@pytest.mark.parametrize("choice", drawn(14, False, seed=0), ids=name_of)
def test_a_random_study_has_an_efficiency_and_a_gradient_and_can_be_saved(choice, tmp_path):
    study, is_single = built(choice), choice["dtype"] == "float32"
    dh.save(study, tmp_path / "study.toml")
    assert eqx.tree_equal(dh.load(tmp_path / "study.toml"), study)
    method = "strength" if choice["reconstruction"] == "pwls" else "filter.cutoff"
    function = dh.function_of(study, [f"reconstruction.{method}", "task.signal.fwhm"])
    value, gradient = function.value_and_grad(function.start)
    # In clutter, an image SNR above the data's is clamped to an efficiency of 1, so that must fail.
    assert 0 < value < 1 - 1e-5
    for path, x in function.start.items():
        step = float(x) * (1e-2 if is_single else 1e-4)
        ahead, behind = (
            function.value_and_grad(function.start | {path: x + s})[0] for s in (step, -step)
        )
        # Below this the difference is rounding, or the tolerance of a solve.
        floor = float(value) * (1e-4 if is_single else 1e-7)
        assert gradient[path] * step == approx(
            (ahead - behind) / 2, 0.02 if is_single else 1e-3, floor
        )


@pytest.mark.parametrize("choice", drawn(20, True, seed=1), ids=name_of)
def test_a_random_study_with_a_refused_pair_names_it(choice):
    with pytest.raises(ValueError, match="|".join(refusals(choice))):
        dh.efficiency(built(choice))

"""An assumed signal centre is refused if, and only if, the images contradict it."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import diffho as dh
from diffho import estimation
from diffho.estimation.localization import require_signal_at

from .test_cli import run as run

CHANNELS = dh.LaguerreGauss(3, 4.0)
OPTIONS = {"channels": CHANNELS, "pixel_size": 1.0}
SHAPE, MIDDLE = (20, 20), np.array([9.5, 9.5])


def make_blob(center, width=1.5, shape=SHAPE):
    squares = sum((x - c) ** 2 for x, c in zip(np.indices(shape)[::-1], center, strict=True))
    return np.exp(-squares / (2 * width**2))


def draw_stacks(signal, count=200, seed=0, smoothing=0.0):
    noise = np.random.default_rng(seed).normal(size=(2, count, *signal.shape))
    noise = ndimage.gaussian_filter(noise, smoothing, axes=range(2, noise.ndim))
    return [noise[0] / noise.std() + signal, noise[1] / noise.std()]


@pytest.mark.parametrize(
    "estimator",
    [
        functools.partial(estimation.unknown_means, channels=CHANNELS),
        functools.partial(
            estimation.known_difference, difference=make_blob((14, 12)), channels=CHANNELS
        ),
        functools.partial(estimation.holdout, channels=CHANNELS),
        functools.partial(estimation.resubstitution, observer=dh.Channelized(CHANNELS)),
    ],
)
@pytest.mark.parametrize("convert", [jnp.asarray, lambda x: np.concatenate([x[:70], x[70:]])])
def test_off_center_stack_needs_an_explicit_center(estimator, convert):
    stacks = [convert(stack) for stack in draw_stacks(make_blob((14, 12)))]
    with pytest.raises(
        ValueError, match=r"near pixel \(1[34]\.\d, 1[12]\.\d\).*9.5, 9.5.*`center`"
    ):
        estimator(*stacks, pixel_size=1.0)
    low, high = estimator(*stacks, pixel_size=1.0, center=(14, 12), confidence=0.999).snr_interval
    assert low < np.linalg.norm(make_blob((14, 12))) < high


def test_known_difference_locates_the_signal_without_present_images():
    signal = 0.01 * make_blob((14, 12))
    with pytest.raises(ValueError, match=r"near pixel \(14.0, 12.0\)"):
        estimation.known_difference(None, draw_stacks(signal, 20)[1], signal, **OPTIONS)


@pytest.mark.parametrize(
    ("signal", "count"),
    [
        (make_blob((10, 10), width=1.0), 1000),
        (-make_blob((3, 15)), 40),
        (make_blob((12, 9), width=4.0), 100),
        (make_blob((4, 4, 1), shape=(7, 9, 9)), 40),
    ],
    ids=["half a pixel", "negative", "wide", "along z"],
)
def test_displaced_signal_is_refused(signal, count):
    with pytest.raises(ValueError, match="middle of the images"):
        estimation.unknown_means(*draw_stacks(signal, count), **OPTIONS)


def test_stale_remembered_center_is_refused():
    stacks = draw_stacks(make_blob((9, 9)))
    cropped = [estimation.crop(stack, center=(9, 9), size=16) for stack in stacks]
    assert estimation.unknown_means(*cropped, **OPTIONS).snr > 2
    with pytest.raises(ValueError, match="stacks remember"):
        estimation.unknown_means(*(np.roll(stack, 5, axis=2) for stack in cropped), **OPTIONS)


def test_asymmetric_signal_is_scored_at_a_stated_center():
    stacks = draw_stacks(make_blob((9, 9)) + 0.8 * make_blob((11, 9)))
    cropped = [estimation.crop(stack, center=(9, 9), size=15) for stack in stacks]
    expected = estimation.unknown_means(*cropped, **OPTIONS, center=(7, 7)).snr
    assert estimation.unknown_means(*cropped, **OPTIONS).snr == expected


def test_observers_without_a_center_are_not_checked():
    signal = make_blob((1, 1), width=1.0, shape=(8, 8))
    stacks = draw_stacks(signal)
    for options in ({}, {"channels": dh.CustomChannels(signal[None])}):
        low, high = estimation.unknown_means(*stacks, **options, confidence=0.999).snr_interval
        assert low < np.linalg.norm(signal) < high


@pytest.mark.parametrize("smoothing", [0.0, 2.0])
@pytest.mark.parametrize(
    "signal",
    [
        np.zeros(SHAPE),
        make_blob(MIDDLE),
        1.0 * (make_blob(MIDDLE, 5.0) > 0.4),
        make_blob(MIDDLE, 4.0) - make_blob(MIDDLE, 3.0),
        make_blob(MIDDLE + (4, 0)) + make_blob(MIDDLE - (4, 0)),
        make_blob(MIDDLE + (3, 2)) - make_blob(MIDDLE - (3, 2)),
    ],
    ids=["none", "blob", "disc", "ring", "pair", "dipole"],
)
def test_centered_signal_is_accepted_at_any_contrast(signal, smoothing):
    refused_seeds = []
    for seed, contrast in enumerate(np.geomspace(0.1, 30, 25)):
        try:
            require_signal_at(MIDDLE, draw_stacks(contrast * signal, 30, seed, smoothing), "")
        except ValueError:
            refused_seeds.append(seed)
    assert refused_seeds == []


@pytest.mark.parametrize("options", ["", "--size 7", "--size 5 --channels none"])
def test_observe_refuses_the_middle_if_the_signal_is_elsewhere(run, options):
    for name, stack in zip("pa", draw_stacks(make_blob((15, 4))), strict=True):
        np.save(f"{name}.npy", stack)
    command = f"observe --json --present p.npy --absent a.npy {options}"
    code, _, error = run(command)
    assert code == 2 and "differ most near pixel (1" in error and "--center" in error
    assert json.loads(run(f"{command} --center 15 4")[1])["snr"] > 2

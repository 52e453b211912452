"""The estimators look for the signal where a study, or a crop, has put it."""

import jax
import numpy as np
import pytest

import diffho as dh
from diffho import estimation

from .cases import approx, small_cone, small_fan

CHANNELS = dh.LaguerreGauss(3, 0.8)


@pytest.mark.parametrize("make, count", [(small_fan, 6000), (small_cone, 3)])
def test_sample_images_give_the_estimators_the_study_s_signal_place(make, count):
    study = make()
    for offset in (0.0, 0.5, study.roi.offset):
        moved = study.replace({"roi.offset": offset})
        present, absent = dh.sample_images(moved, jax.random.key(0), count, through_data=count < 9)
        center = np.ceil(np.array(study.roi.size) / 2) - 0.5 - np.asarray(offset)
        assert present.center == approx(center) and absent.center == approx(center)


def test_the_two_routes_agree_on_an_odd_roi():
    observer = dh.Channelized(CHANNELS)
    study = small_fan().replace({"roi.size": 7, "roi.offset": 0, "observer": observer})
    stacks, exact = dh.sample_images(study, jax.random.key(0), 3000), float(dh.snr(study))
    view = {"channels": CHANNELS, "pixel_size": study.roi.pixel_size, "confidence": 0.999}
    for estimate in (
        estimation.unknown_means(*stacks, **view),
        estimation.known_difference(*stacks, dh.difference_image(study), **view),
        estimation.holdout(*stacks, **view),
        estimation.resubstitution(*(1000 * stack[:500] - 20 for stack in stacks), **view),
    ):
        assert estimate.snr_interval[0] < exact < estimate.snr_interval[1]
    assert estimation.unknown_means(*stacks, **view, center=3).snr_interval[1] < exact


@pytest.fixture(scope="module")
def scans():
    scans = np.random.default_rng(0).normal(size=(2, 30, 12, 12))
    scans[0, :, 4, 6] += 2
    return scans


@pytest.mark.parametrize("size, center", [(5, (2, 2)), (6, (3, 3)), ((6, 5), (3, 2))])
def test_a_crop_keeps_the_signal_s_place(scans, size, center):
    stacks = [estimation.crop(images, center=(6, 4), size=size) for images in scans]
    view = {"channels": CHANNELS, "pixel_size": 0.5}
    told = estimation.unknown_means(*map(np.asarray, stacks), **view, center=center)
    assert estimation.unknown_means(*stacks, **view).snr == told.snr


def test_the_place_is_forgotten_when_pixels_move(scans):
    stack = estimation.crop(scans[0], center=(6, 4.25), size=6)
    for same in (stack[::2], stack[[3, 1]], stack.astype("f4"), 2 * stack - stack.mean(axis=0)):
        assert same.center == approx([3, 2.25])
    for other in (stack[:, ::-1], stack[:, ::-1].copy(), stack[..., 1:], stack.swapaxes(1, 2)):
        assert other.center is None
    assert estimation.crop(stack, center=(2, 2), size=3).center == approx([2, 1.25])
    assert isinstance(stack.mean(), float) and jax.jit(lambda x: x.sum())(stack) == approx(
        stack.sum()
    )

import numpy as np
import pytest

import diffho as dh
from diffho.estimation import fit_power_law

from .cases import approx

LAW = dh.PowerLaw(0.002, exponent=3.0, longest=8.0, shortest=1.5)


def patches(shape, count, pitch=0.5):
    """Drawn in NumPy, from a periodic field twice as wide."""
    rng, period = np.random.default_rng(0), [2 * n for n in shape]
    squared = sum(np.meshgrid(*[np.fft.fftfreq(n, pitch) ** 2 for n in period], indexing="ij"))
    power = (1 + squared * 8.0**2) ** -1.5 * np.exp(-squared * (np.pi * 1.5) ** 2 / np.log(4))
    gains = 0.002 * np.sqrt(power / power.mean())
    fields = (np.fft.ifftn(gains * np.fft.fftn(rng.normal(size=period))).real for _ in range(count))
    return 0.02 + np.stack([field[tuple(map(slice, shape))] for field in fields])


def assert_is_the_law(found):
    for name, allowed in {"std": 0.05, "exponent": 0.1, "longest": 0.15, "shortest": 0.1}.items():
        assert getattr(found, name) == approx(getattr(LAW, name), allowed), name


@pytest.mark.parametrize("shape, count", [((64, 56), 150), ((32, 32, 32), 30)])
def test_a_law_is_recovered_from_noisy_patches(shape, count):
    noise = 2e-4 * np.random.default_rng(1).normal(size=(count, *shape))
    images = patches(shape, count) + noise
    assert_is_the_law(fit_power_law(images, pixel_size=0.5, longest=8.0))


def test_a_narrow_band_gives_the_spectrum_even_where_it_leaves_the_exponent_open():
    found = fit_power_law(patches((32, 32, 32), 30), pixel_size=0.5)
    squared = np.linspace(0.13, 0.5, 8) ** 2
    fitted, true = (law.std**2 * np.exp(law.log_density(squared, 3)) for law in (found, LAW))
    np.testing.assert_allclose(fitted, true, rtol=0.1)


def test_noise_that_rises_as_a_ramp_is_left_out():
    f = np.hypot(*np.meshgrid(np.fft.fftfreq(64), np.fft.fftfreq(64)))
    white = np.fft.fft2(np.random.default_rng(1).normal(size=(150, 64, 64)))
    noise = 0.003 * np.fft.ifft2(np.sqrt(f) * np.cos(np.pi * np.minimum(f, 0.5)) * white).real
    found = fit_power_law(patches((64, 64), 150) + noise, pixel_size=0.5, longest=8.0)
    assert_is_the_law(found)


def test_a_volumes_law_is_recovered_from_its_slices():
    slabs = patches((48, 48, 48), 12).reshape(-1, 4, 48, 48).mean(axis=1)
    assert_is_the_law(fit_power_law(slabs, pixel_size=0.5, slice_thickness=2.0))


@pytest.mark.parametrize(
    "images, options, message",
    [
        (np.ones((4, 32, 32)), {}, "uniform"),
        (np.random.default_rng(0).normal(size=(20, 32, 32)), {}, "no clutter"),
        (np.ones((4, 8, 8)), {}, "at least 16"),
        (np.ones((4, 16, 16, 16)), {"slice_thickness": 1.0}, "2-D images"),
        (np.ones((4, 32, 32)), {"max_frequency": 0.01}, "max_frequency"),
    ],
)
def test_images_that_cannot_be_fitted_are_named(images, options, message):
    with pytest.raises(ValueError, match=message):
        fit_power_law(images, pixel_size=1.0, **options)

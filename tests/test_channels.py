import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from diffho.observers.channels import CustomChannels, DifferenceOfGaussians, Gabor, LaguerreGauss
from diffho.observers.eye import EyeFilter

sample = jax.jit(lambda channels, offsets: channels.images(offsets))
view = jax.jit(lambda eye, image, pixel_size: eye(image, pixel_size))


def axes(sizes, steps, dtype=float):
    return tuple(
        ((np.arange(n) - n // 2) * step).astype(dtype) for n, step in zip(sizes, steps, strict=True)
    )


def spectrum(images, steps):
    """The Fourier transform about the signal, and the frequencies along x, y (and z)."""
    over = tuple(range(1, images.ndim))
    along = [np.fft.fftfreq(n, d) for n, d in zip(images.shape[1:], steps[::-1], strict=True)]
    transform = np.fft.fftn(np.fft.ifftshift(images, over), axes=over)
    return transform, np.meshgrid(*along, indexing="ij")[::-1]


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_laguerre_gauss_matches_its_formula_where_float32_would_overflow(dtype, tolerance):
    x, y = axes((81, 9), (0.125, 0.25), dtype)
    a = 0.5 / (2 * np.sqrt(np.log(2) / np.pi))
    t = 2 * np.pi * (x.astype(float) ** 2 + y[:, None].astype(float) ** 2) / a**2
    expected = np.exp(-t / 2) * special.eval_laguerre(np.arange(100)[:, None, None], t)
    assert np.abs(expected[-1][t > 250]).max() > 0.01
    images = sample(LaguerreGauss(100, 0.5).astype(dtype), (x, y))
    assert images.dtype == dtype
    np.testing.assert_allclose(images * a**2 / (0.125 * 0.25), expected, atol=tolerance)


def test_laguerre_gauss_has_a_finite_gradient_far_from_the_centre():
    offsets = axes((9, 9), (40.0, 0.1), np.float32)
    gradient = jax.jit(jax.grad(lambda channels: jnp.sum(channels.images(offsets) ** 2)))
    assert np.isfinite(gradient(LaguerreGauss(60, 0.3).astype(np.float32)).fwhm)


def test_spherical_laguerre_gauss_channels_are_orthogonal_with_equal_norms():
    flat = np.reshape(sample(LaguerreGauss(4, 2.0), axes((41, 45, 37), (0.3,) * 3)), (4, -1))
    assert flat[0].sum() == pytest.approx(1)
    gram = flat @ flat.T
    np.testing.assert_allclose(gram / gram[0, 0], np.eye(4), atol=1e-9)


@pytest.mark.parametrize("sizes, steps", [((64, 81), (0.5, 0.4)), ((64, 81, 54), (0.5, 0.4, 0.6))])
def test_difference_of_gaussians_has_its_frequency_response(sizes, steps):
    widths = np.array([0.06, 0.08])
    images = sample(DifferenceOfGaussians(widths, 1.67), axes(sizes, steps))
    transform, frequencies = spectrum(images, steps)
    u = np.multiply.outer(widths**-2, sum(f**2 for f in frequencies))
    np.testing.assert_allclose(transform, np.exp(-u / 1.67**2 / 2) - np.exp(-u / 2), atol=1e-6)


def test_gabor_has_its_frequency_response():
    channels = Gabor([0.3, 0.45], [0.15, 0.2], num_orientations=3)
    images = sample(channels, axes((81, 96), (0.5, 0.4)))
    transform, (fx, fy) = spectrum(images, (0.5, 0.4))
    u, v = 0.45 * np.cos(np.pi / 3), 0.45 * np.sin(np.pi / 3)
    ahead, behind = (0.5 ** (((fx - s * u) ** 2 + (fy - s * v) ** 2) / 0.1**2) for s in (1, -1))
    assert len(images) == channels.count == 12
    np.testing.assert_allclose(transform[8], ahead + behind, atol=1e-6)
    np.testing.assert_allclose(transform[9], 1j * (ahead - behind), atol=1e-6)


def test_published_sets_are_converted_from_cycles_per_pixel():
    dense, sparse = DifferenceOfGaussians.dense(0.5), DifferenceOfGaussians.sparse(0.5)
    gabor = Gabor.standard(0.5)
    assert (dense.count, sparse.count, gabor.count) == (10, 3, 40)
    assert (dense.ratio, sparse.ratio) == (1.67, 2)
    np.testing.assert_allclose(dense.widths[:2], [0.014, 0.0196])
    np.testing.assert_allclose(sparse.widths, [0.06, 0.12, 0.24])
    np.testing.assert_allclose(gabor.frequencies, np.array([3, 6, 12, 24]) / 64)
    np.testing.assert_allclose(gabor.bandwidths, np.array([2, 4, 8, 16]) / 64)


SETS = [LaguerreGauss(5, 3.0), DifferenceOfGaussians.sparse(0.8), Gabor.standard(0.8)]


@pytest.mark.parametrize("channels", SETS)
def test_responses_do_not_depend_on_the_pixel_size(channels):
    def responses(step):
        x, y = axes((64, 64), (step, 1.1 * step))
        blob = np.exp(-((x - 0.4) ** 2 + (y[:, None] + 0.3) ** 2) / 2)
        return np.tensordot(sample(channels, (x, y)), blob, 2)

    np.testing.assert_allclose(responses(0.25), responses(0.4), atol=1e-10)


@pytest.mark.parametrize("part", [*SETS, EyeFilter()])
def test_every_leaf_has_the_gradient_of_finite_differences(part):
    offsets = axes((7, 6, 3), (0.5, 0.6, 1.0))
    weights = np.random.default_rng(0).normal(size=(3, 6, 7))

    @jax.jit
    @jax.value_and_grad
    def score(part):
        seen = part(weights, 0.5) if isinstance(part, EyeFilter) else part.images(offsets)
        return jnp.sum(seen * weights)

    leaves, structure = jax.tree.flatten(part)
    for k, gradient in enumerate(jax.tree.leaves(score(part)[1])):
        moved = ([*leaves[:k], leaves[k] * s, *leaves[k + 1 :]] for s in (1 + 1e-6, 1 - 1e-6))
        up, down = (float(score(structure.unflatten(values))[0]) for values in moved)
        assert np.vdot(gradient, leaves[k]) == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_custom_channels_are_used_as_given():
    arrays = np.arange(24.0).reshape(2, 3, 4)
    channels = CustomChannels(arrays)
    assert channels.count == 2
    np.testing.assert_array_equal(channels.images(axes((4, 3), (0.3, 0.3))), arrays)
    with pytest.raises(ValueError, match=r"shape \(3, 4\), and the images have shape \(4, 3\)"):
        channels.images(axes((3, 4), (0.3, 0.3)))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: LaguerreGauss(0, 1.0), "count must be a whole number"),
        (lambda: DifferenceOfGaussians([0.1], 1.0), "must exceed 1"),
        (lambda: DifferenceOfGaussians.dense(0.0), "pixel_size must be finite and positive"),
        (lambda: Gabor([0.1, 0.2], [0.1]), "one bandwidth for each frequency"),
        (lambda: CustomChannels(np.ones((4, 4))), "3-D array"),
        (lambda: EyeFilter(viewing_distance=0.0), "positive"),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_eye_filter_scales_a_wave_by_its_response_in_cycles_per_degree():
    eye = EyeFilter(viewing_distance=400.0, display_scale=2.0)
    x, y = axes((140, 120), (0.3, 0.4))
    wave = np.cos(2 * np.pi * (0.6 * x + 0.3 * y[:, None]))
    f = np.array([np.hypot(0.6, 0.3) * 200 * np.pi / 180, np.sqrt(1.3 / 0.08)])
    here, peak = f**1.3 * np.exp(-0.04 * f**2)
    assert eye.response(np.hypot(0.6, 0.3)) == pytest.approx(here / peak)
    middle = np.s_[50:70, 60:80]
    seen = view(eye, wave, (0.3, 0.4))
    np.testing.assert_allclose(seen[middle], here / peak * wave[middle], atol=2e-3)


def test_eye_filter_is_symmetric_and_works_slice_by_slice():
    impulses = np.eye(30, dtype=np.float32).reshape(30, 5, 6)
    matrix = view(EyeFilter(), impulses, (0.3, 0.4, 2.0)).reshape(30, 30)
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-7)
    surrounded = view(EyeFilter(), np.pad(impulses[0], 20), (0.3, 0.4))
    np.testing.assert_allclose(matrix[0], surrounded[20:-20, 20:-20].ravel(), atol=1e-7)

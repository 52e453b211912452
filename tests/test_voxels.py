import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffho as dh
from diffho.geometry import Patch
from diffho.phantoms import joseph

# Eight even views include those along the axes and at 45°.
FAN = dh.FanBeam(60.0, 110.0, 8, num_bins=25, bin_size=1.3)
CONE = dh.ConeBeam(60.0, 110.0, 8, num_bins=25, bin_size=1.3, num_rows=14, row_size=1.2)
STEEP = dh.ConeBeam(20.0, 30.0, 8, num_bins=25, bin_size=1.3, num_rows=14, row_size=6.0)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def on(grid, values, **options):
    return dh.Voxels(values, grid.pixel_size, center=grid.center, **options)


def worst(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def plain_joseph(geometry, grid, values):
    """Every voxel's weight in every ray, from the definition, with no clipping or tiling."""
    rays = Patch.whole(geometry.views()).rays()
    pitch = np.append(np.broadcast_to(grid.pixel_size, grid.ndim), 1.0)[:3]
    ray = [np.asarray(a)[..., None] for a in (*rays.origin, *rays.direction)]
    (x0, y0, z0), (dx, dy, dz) = ray[:3], ray[3:]
    x, y, *z = (np.broadcast_to(a, grid.shape).ravel() for a in grid.coordinates())
    along_y = abs(dy / pitch[1]) > abs(dx / pitch[0])
    speed = np.where(along_y, dy, dx)
    t, step = np.where(along_y, y - y0, x - x0) / speed, abs(pitch[1 * along_y] / speed)
    miss = np.where(along_y, (x0 + t * dx - x) / pitch[0], (y0 + t * dy - y) / pitch[1])
    weights = np.maximum(1 - abs(miss), 0) * step * np.sqrt(dx**2 + dy**2 + dz**2)
    if z:
        rise = np.maximum(abs(dz) * step / pitch[2], 1)
        weights *= np.clip((rise + 1) / 2 - abs(z0 + t * dz - z[0]) / pitch[2], 0, 1) / rise
    return (weights @ values.ravel()).reshape(geometry.data_shape)


CASES = {
    "fan, anisotropic": (FAN, (67, 70), (0.2, 0.13), (1.5, -2.0)),
    "fan, a strip past the detector's ends": (FAN, (3, 31), (0.9, 1.2), (0.3, 1.0)),
    "cone, through a 2-D image": (CONE, (7, 7), 1.5, (0.0, 0.0)),
    "cone, voxels taller than rows": (CONE, (5, 11, 4), (1.9, 1.1, 2.9), (1.0, -0.5, 2.2)),
    "cone, rays that climb many voxels": (STEEP, (21, 5, 6), (2.0, 1.5, 0.4), (1.0, 0.0, 3.0)),
    "fan, through a volume": (FAN, (3, 5, 5), 2.0, (0.0, 1.0, 0.7)),
}


@pytest.mark.parametrize("case", CASES)
def test_projection_and_transpose_follow_the_definition(case):
    geometry, shape, pixel_size, center = CASES[case]
    geometry = geometry.replace({"offset": np.linspace(-2.3, 1.1, 8)})
    grid = dh.Grid(shape, pixel_size=pixel_size, center=center)
    image, data = noise(shape), noise(geometry.data_shape, 1)
    projector = dh.Projector(geometry)
    projected = projector(on(grid, image))
    assert worst(projected, plain_joseph(geometry, grid, image)) < 1e-12
    assert np.vdot(image, projector.transpose(data, grid)) == pytest.approx(
        np.vdot(projected, data), rel=1e-11
    )


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_adjoint_with_an_arc_subsamples_and_uneven_batches(dtype, tolerance, monkeypatch):
    if dtype == np.float64:
        monkeypatch.setattr(joseph, "batch_size", lambda *_, **__: 4)
    changes = {"detector": "arc", "subsamples": 2, "row_offset": 1.7, "num_views": 7}
    projector = dh.Projector(CONE.replace(changes))
    image = jnp.asarray(abs(noise((6, 5, 5))), dtype)
    data = abs(noise(projector.geometry.data_shape, 1)).astype(dtype)
    # Voxels finer than rows, spanning several, and spanning all; then a volume round the source.
    for pixel_size in [(0.2, 0.3, 0.25), (2.0, 3.0, 2.5), (2.0, 2.0, 30.0), (31.0, 29.0, 9.0)]:
        grid = dh.Grid(image.shape, pixel_size=pixel_size, center=(0.4, 0.2, -0.3))
        projected, spread = projector(on(grid, image)), projector.transpose(data, grid)
        assert projected.dtype == spread.dtype == dtype
        assert np.vdot(image, spread) == pytest.approx(np.vdot(projected, data), rel=tolerance)


@pytest.mark.parametrize(
    "geometry, shape, pixel_size",
    [
        (FAN.replace({"detector": "arc"}), (90, 110), (0.2, 0.25)),
        (CONE, (64, 60, 60), (0.3, 0.3, 0.25)),
        (STEEP, (300, 60, 60), (0.3, 0.3, 0.06)),
    ],
)
def test_a_sampled_gaussian_has_the_analytic_line_integrals(geometry, shape, pixel_size):
    place = {"center": (1.0, -2.0, 1.5)[: len(shape)], "attenuation": 0.3, "angle": 0.4}
    fwhm = (5.0, 4.0, 4.5)[: len(shape)]
    values = dh.Gaussian(fwhm, attenuation=1.0).sample(dh.Grid(shape, pixel_size=pixel_size))
    patch, _ = Patch.whole(geometry.views()).from_focal_point(0.5, 1.0)
    project = jax.jit(lambda x: x.line_integrals(patch.rays(0.2, -0.3)))
    expected = project(dh.Gaussian(fwhm, **place))
    assert worst(project(dh.Voxels(values, pixel_size, **place)), expected) < 6e-3


def test_a_block_of_ones_is_as_wide_as_its_pixels_and_adds_to_other_shapes():
    block = dh.Voxels(np.ones((7, 7)), (1.5, 0.5))
    disc = dh.Ellipse((2.0, 2.0), attenuation=0.25)
    data = dh.Projector(FAN)(block + disc)
    np.testing.assert_allclose(data[::2, 12], np.array([3.5, 10.5, 3.5, 10.5]) + 1)
    assert data[0, 0] == data[2, 0] == 0


def test_profile_and_reach():
    grid = dh.Grid((3, 4, 5), pixel_size=(1.0, 2.0, 0.5), center=(1.0, 2.0, 3.0))
    values = noise(grid.shape)
    voxels = on(grid, values, attenuation=2.0)
    sample = jax.jit(lambda grid: voxels.sample(grid))
    np.testing.assert_allclose(sample(grid), 2 * values, atol=1e-12)
    halfway = sample(grid.replace({"center[0]": 1.5}))
    np.testing.assert_allclose(halfway[..., -1], values[..., -1], atol=1e-12)
    np.testing.assert_allclose(voxels.reach(), (np.hypot(3.0, 5.0), 1.0))
    assert dh.Voxels(values[0], 1.0).reach()[1] == np.inf


def generic(geometry, shape):
    """Values at which no ray meets a voxel's centre, where derivatives have a kink."""
    geometry = geometry.replace({"angles": [0.3, 0.9, 2.7]})
    pixel_size, center = (1.1, 1.3, 0.9)[: len(shape)], (0.3, -0.4, 0.2)[: len(shape)]
    return geometry, dh.Grid(shape, pixel_size=pixel_size, center=center)


def check_every_leaf(function, arguments):
    value_and_grad = jax.jit(jax.value_and_grad(function))
    gradients = jax.tree.leaves(value_and_grad(arguments)[1])
    leaves, structure = jax.tree.flatten(arguments)
    for k, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        step = 1e-7 * noise(leaf.shape, k)
        high, low = (
            value_and_grad(structure.unflatten([*leaves[:k], leaf + s, *leaves[k + 1 :]]))[0]
            for s in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx(float(high - low) / 2, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize("geometry, shape", [(FAN, (5, 5)), (STEEP, (6, 4, 4))])
def test_gradients_of_projection_match_finite_differences(geometry, shape):
    geometry, grid = generic(geometry, shape)
    weights = noise(geometry.data_shape, 1)
    check_every_leaf(
        lambda given: jnp.vdot(weights, dh.Projector(given[0])(given[1])),
        (geometry, on(grid, noise(shape), angle=0.2)),
    )


def test_gradients_of_the_transpose_match_finite_differences():
    geometry, grid = generic(CONE, (6, 4, 4))
    weights = noise(grid.shape, 1)
    check_every_leaf(
        lambda given: jnp.vdot(weights, dh.Projector(given[0]).transpose(*given[1:])),
        (geometry, jnp.asarray(noise(geometry.data_shape)), grid),
    )


def test_vmap_and_forward_mode():
    geometry, grid = generic(CONE, (6, 4, 4))
    image, data = noise(grid.shape), noise(geometry.data_shape, 1)

    def both_ways(height):
        tall, projector = grid.replace({"pixel_size[2]": height}), dh.Projector(geometry)
        return jnp.vdot(data, projector(on(tall, image))), jnp.vdot(
            image, projector.transpose(data, tall)
        )

    heights = jnp.array([0.05, 2.5, 2.5 + 1e-7])
    values, slopes = jax.jit(lambda x: jax.jvp(jax.vmap(both_ways), (x,), (jnp.ones(3),)))(heights)
    np.testing.assert_allclose(*values, rtol=1e-11)
    np.testing.assert_allclose(*slopes, rtol=1e-9)
    assert slopes[0][1] == pytest.approx(float(values[0][2] - values[0][1]) / 1e-7, rel=1e-4)


def test_a_gradient_keeps_no_array_per_slice():
    geometry = dh.FanBeam(458.0, 878.0, 4000, num_bins=1024, bin_size=0.4)
    voxels = dh.Voxels(np.zeros((512, 512)), 0.3)
    gradient = jax.jit(jax.grad(lambda *x: jnp.sum(dh.Projector(x[0])(x[1]) ** 2), (0, 1)))
    memory = gradient.lower(geometry, voxels).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * 8 * np.prod(geometry.data_shape)


def test_both_directions_and_their_gradients_lower_for_gpu_and_tpu():
    def loss(geometry, grid, image):
        projector = dh.Projector(geometry)
        return jnp.sum(projector.transpose(projector(on(grid, image)), grid) ** 2)

    geometry, grid = (part.astype(np.float32) for part in generic(CONE, (6, 4, 4)))
    leaves, structure = jax.tree.flatten((geometry, grid, jnp.ones(grid.shape, np.float32)))
    function = jax.jit(jax.value_and_grad(lambda flat: loss(*structure.unflatten(flat))))
    exported = jax.export.export(function, platforms=["cuda", "tpu"])(leaves)
    assert {aval.dtype for aval in exported.out_avals} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: dh.Voxels(np.ones(4), 1.0), "2-D array or a 3-D array"),
        (lambda: dh.Voxels(np.full((2, 2), np.nan), 1.0), "finite"),
        (lambda: dh.Voxels(np.ones((2, 2)), (1.0, 1.0, 1.0)), "one value or 2"),
        (lambda: dh.Projector(FAN)(np.ones((2, 2))), "such as Voxels"),
        (
            lambda: dh.Projector(FAN).transpose(np.ones((25, 8)), dh.Grid((2, 2), pixel_size=1)),
            "8, 25",
        ),
        (lambda: dh.Projector(FAN).transpose(np.ones((8, 25)), dh.ROI(2, pixel_size=1)), "a Grid"),
        (
            lambda: dh.Projector(FAN).transpose(
                np.ones((8, 25)), dh.Grid((10**5,) * 3, pixel_size=1)
            ),
            "GB of memory",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

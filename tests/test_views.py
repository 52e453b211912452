"""Kernels read any upright vectors, and not only those of a circle."""

import numpy as np
import pytest

from diffho.geometry import Envelope, Footprint, Patch, Views


@pytest.mark.parametrize("weight", [1.0, 0.0], ids=["point source", "parallel beam"])
def test_rays_and_shadows_follow_the_vectors(weight):
    rng, turn = np.random.default_rng(0), np.arange(4.0)
    toward = np.stack([np.sin(turn), np.cos(turn), 0 * turn], axis=1)
    across = np.stack([np.cos(turn), -np.sin(turn), 0 * turn], axis=1)
    source, center = (side * toward + rng.normal(0, 25, (4, 3)) for side in (300, -200))
    bin_step, row_step = 1.3 * across, np.tile([0, 0, 0.7], (4, 1))
    vectors = (source, np.full(4, weight), center, bin_step, row_step)
    views = Views.of(np.arange(4), *vectors, shape=(5, 6))
    rays = Patch.whole(views).rays()
    origin, direction = (np.stack(np.broadcast_arrays(*parts), axis=-1) for parts in rays[:2])
    row, bin = np.indices((5, 6))[..., None]
    ends = center[:, None, None] + (bin - 2.5) * bin_step[:, None, None]
    ends = ends + (row - 2) * row_step[:, None, None]
    np.testing.assert_allclose(np.cross(ends - origin, direction), 0, atol=1e-10)
    to_source = source[:, None, None] - weight * origin
    np.testing.assert_allclose(np.cross(to_source, direction), 0, atol=1e-10)

    point = origin[2, 3, 1] + 17 * direction[2, 3, 1]
    shadow = views.upright.shadow(*point[:2])
    landing = (shadow.level_row[2] + point[2] * shadow.rows_per_mm[2], shadow.bin[2])
    np.testing.assert_allclose(landing, (3, 1))
    footprint = Footprint.of(views, [Envelope(point, 1e-6, 1e-6)])
    np.testing.assert_allclose([footprint.low[:, 2], footprint.high[:, 2]], [(3, 1)] * 2, atol=1e-4)

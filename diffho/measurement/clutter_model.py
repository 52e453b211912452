"""A local Fourier model of clutter in the data. It only preconditions, and changes no figure.

A wave of f cycles a bin in view v is the wave f·∇uᵥ in the body, where u is the bin in which a
point lands. Two views share its clutter as far as their waves stay in phase across the body.
"""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.arrays import Real, Scalar, per_axis, safe_divide
from ..geometry import Grid, Views
from ..phantoms.voxels import Image
from .clutter import PowerLaw
from .covariance import AbstractSpectra
from .lattice import reduction

# Overlaps are counted for at most this many views, and at these frequencies in cycles a bin.
COUNTED_VIEWS = 64
COUNTED_FREQUENCIES = np.geomspace(2.0**-11, 0.5, 21)


class Seen(NamedTuple):
    """How each view sees a point, along the bins and then across the rows."""

    # Samples from the detector's centre, and their gradients in samples per mm.
    places: Float[Array, "view 2"]
    gradients: Float[Array, "view 2 3"]
    reduction: Float[Array, " view"]
    # 1 where the point lies within the rows, which on a helix is in few of the views.
    is_seen: Float[Array, " view"]

    def apertures(self, views: Views, axis: int, focal_size: Real) -> tuple[Scalar, Real]:
        """The mean widths, in mm at the point, of a bin and of the focal spot's blur."""
        shares = (self.is_seen + 1e-6) / jnp.sum(self.is_seen + 1e-6)
        widths = jax.lax.rsqrt(jnp.sum(self.gradients[:, axis] ** 2, axis=1))
        return jnp.sum(shares * widths), focal_size * jnp.sum(shares * (1 - self.reduction))


def seen_from(views: Views, point: Float[Array, " 3"]) -> Seen:
    """An arc is taken as its tangent plane."""
    steps = jnp.stack([views.bin_step, views.row_step], axis=1)
    normal = jnp.cross(views.bin_step, views.row_step)

    def places(point: Float[Array, " 3"]) -> Float[Array, "view 2"]:
        direction = views.source_weight[:, None] * point - views.source
        away = point - views.detector_center
        hit = away - direction * ((normal * away).sum(1) / (normal * direction).sum(1))[:, None]
        return (hit[:, None] * steps).sum(2) / (steps**2).sum(2)

    found = places(point)
    is_seen = (abs(found[:, 1]) <= views.num_rows / 2) | (views.num_rows == 1)
    gradients = jax.jacfwd(places)(point)
    return Seen(found, gradients, reduction(views, point), is_seen.astype(point.dtype))


@final
class ClutterModel(AbstractSpectra):
    """For all the views of a scan. The body is taken as a Gaussian with its mean and `spread`."""

    clutter: PowerLaw
    at_signal: Seen
    at_center: Seen
    spread: Float[Array, "axis axis"]

    @staticmethod
    def of(
        clutter: PowerLaw, views: Views, point: Float[Array, " 3"], grid: Grid, inside: Image
    ) -> "ClutterModel":
        # Only the plane counts, since views differ little in how they see z.
        shares = inside.reshape(-1, *grid.shape[-2:]).sum(0)
        shares = safe_divide(shares, shares.sum())
        places = jnp.stack(jnp.broadcast_arrays(*grid.coordinates()[:2]))
        mean = jnp.sum(shares * places, axis=(1, 2))
        away = places - mean[:, None, None]
        spread = jnp.sum(shares * away * away[:, None], axis=(2, 3))
        center = jnp.stack([*per_axis(mean, 2), point[2]])
        return ClutterModel(
            clutter=clutter,
            at_signal=seen_from(views, point),
            at_center=seen_from(views, center),
            spread=spread,
            ndim=grid.ndim,
        )

    def own(
        self, index: Int[Array, " view"], up: Float[Array, " up"], along: Float[Array, " along"]
    ) -> Float[Array, "view up along"]:
        per_mm = jnp.sum(self.at_signal.gradients[index] ** 2, axis=2)[..., None, None]
        squared = per_mm[:, 0] * along**2 + per_mm[:, 1] * up[:, None] ** 2
        samples = jnp.sqrt(jnp.prod(per_mm[:, : self.ndim - 1], axis=1))
        return self.clutter.std**2 * samples * jnp.exp(self.clutter.log_density(squared, self.ndim))

    def _phase_variance(self, apart: Float[Array, "*pair 3"]) -> Float[Array, "*pair"]:
        """Over the body, in cycles², between waves of one cycle a bin that differ by `apart`."""
        apart = apart[..., :2]
        return jnp.sum(apart[..., None] * self.spread * apart[..., None, :], axis=(-2, -1))

    def overlap(
        self, index: Int[Array, " view"], along: Float[Array, " along"]
    ) -> Float[Array, "view along"]:
        waves, counts = self.at_center.gradients[:, 0], self.at_signal.is_seen
        stride = -(-len(waves) // COUNTED_VIEWS)
        some, nodes = waves[::stride, None], COUNTED_FREQUENCIES.astype(along.dtype)
        # A view from the other side sees the same waves.
        same, opposite = (
            _coherence(self._phase_variance(some - x), nodes) for x in (waves, -waves)
        )
        table = jnp.log(jnp.maximum(jnp.sum((same + opposite) * counts, axis=2), 1))
        at = jnp.log(jnp.maximum(abs(along), nodes[0]))
        rows = jax.vmap(lambda row: jnp.interp(at, np.log(nodes), row), in_axes=1)(table)
        return jnp.exp(rows)[index // stride]

    def centers(self) -> Float[Array, " view"]:
        return self.at_center.places[:, 0]

    def coherence(self, along: Float[Array, " along"]) -> Float[Array, "along view view"]:
        waves = self.at_center.gradients[:, 0]
        return _coherence(self._phase_variance(waves[:, None] - waves), along)

    def coherence_by_lag(
        self, along: Float[Array, " along"], lags: Float[Array, " lag"]
    ) -> Float[Array, "along lag"]:
        steps = self._phase_variance(jnp.diff(self.at_center.gradients[:, 0], axis=0))
        return _coherence(jnp.median(steps) * lags**2, along)


def _coherence(
    variance: Float[Array, "*pair"], along: Array | np.ndarray
) -> Float[Array, "along *pair"]:
    return jnp.exp(-2 * np.pi**2 * along.reshape(-1, *[1] * variance.ndim) ** 2 * variance)

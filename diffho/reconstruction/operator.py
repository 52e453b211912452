"""Filtered backprojection as an operator: weights, a convolution along the rows, backprojection."""

import math
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Scalar, T
from .._core.batching import batch_size, map_batches
from .._core.stencils import correlate
from ..geometry import Patch
from ..geometry.patches import PatchData
from ..geometry.sizes import DENSE_PROBED, has_dense_plane, has_dense_volume
from ..measurement import RayNoise
from ..observers.preconditioners import AbstractPreconditioner, Cholesky, Kronecker
from ..observers.statistics import FLOOR
from .backprojection import Backprojector
from .base import AbstractOperator, Image
from .coloured import ColouredNoise, separable_noise
from .convolution import Convolution
from .covariance import ImageCovariance, ViewGroup
from .explicit import explicit_covariance, has_explicit_covariance
from .helical_backprojection import HelicalBackprojector
from .separable import SeparableNoise
from .sparse_views import Woodbury

# The cone's tilt adds about this fraction of the mean variance where plane ⊗ column has none.
INSEPARABLE = 1e-5


def _weights(patch: Patch, ray_weights: Float[Array, "view 1 bin"]) -> PatchData:
    """With the cosine of each ray's angle to the central one, and the kernel's scale."""
    rays, view = patch.rays(), patch.views.upright.expanded(2)
    across = view.local(*rays.direction[:2])[0]
    ahead = jnp.cos(rays.fan_angle) if view.is_arc else 1 - across * view.slant
    return ray_weights / view.bin_size * ahead / rays.length()


@final
class FilteredBackprojection(AbstractOperator):
    """Each view's patch puts its window at one place, so that all share one filter matrix."""

    ray_weights: Float[Array, "view 1 bin"]
    convolution: Convolution
    row_taps: Float[Array, " tap"] | None
    backprojector: Backprojector | HelicalBackprojector
    adds_hu_term: bool = eqx.field(static=True)
    factored_samples: int = eqx.field(static=True)
    # The second filter of a `HelicalBackprojector`, and what undoes the cosine weight before it.
    hilbert: Convolution | None = None
    secants: Float[Array, "view 1 bin"] | None = None

    def weights(self) -> PatchData:
        size = batch_size(len(self.patch.views), math.prod(self.patch.shape))
        return map_batches(lambda batch: _weights(*batch), (self.patch, self.ray_weights), size)

    def across_rows(self, data: Array) -> Array:
        return data if self.row_taps is None else correlate(data, self.row_taps, axis=-2)

    def __call__(self, data: PatchData) -> Image:
        return self._backprojected(Convolution.__call__, data, self.secants)

    def image_of(self, data: PatchData, patch: Patch) -> Image:
        rows, length = self.patch.shape
        if self.convolution.shape[0] * patch.shape[1] > rows * length:
            return super().image_of(data, patch)
        # A narrow patch is cheaper to filter on its own.
        part = Patch(
            self.patch.views, self.patch.first_row, patch.first_bin, (rows, patch.shape[1])
        )
        first = part.first_bin - self.patch.first_bin
        index = first[:, None, None] + np.arange(patch.shape[1], dtype=np.int32)
        ray_weights, secants = jax.tree.map(
            lambda x: jnp.take_along_axis(x, index, axis=2, mode="clip"),
            (self.ray_weights, self.secants),
        )
        data = _weights(part, ray_weights) * part.paste(data, patch)
        return self._backprojected(lambda filter, x: filter.of_part(x, first), data, secants)

    def _backprojected(
        self,
        convolve: Callable[[Convolution, PatchData], PatchData],
        data: PatchData,
        secants: Array | None,
    ) -> Image:
        filtered = self.across_rows(convolve(self.convolution, data))
        if isinstance(self.backprojector, HelicalBackprojector):
            assert self.hilbert is not None
            second = convolve(self.hilbert, data if secants is None else data * secants)
            return self.backprojector(filtered, self.across_rows(second))
        image = self.backprojector(filtered)
        if not self.adds_hu_term:
            return image
        slopes = self._hu_slopes(data.sum(axis=-1, keepdims=True))
        everywhere = jnp.broadcast_to(slopes, self.backprojector.window.data_shape)
        return image + self._heights() * self.backprojector(everywhere)

    def transpose(self, image: Image) -> PatchData:
        if isinstance(self.backprojector, HelicalBackprojector):
            assert self.hilbert is not None
            first, second = map(self.across_rows, self.backprojector.transpose(image))
            second = self.hilbert.transpose(second) * (1 if self.secants is None else self.secants)
            return self.convolution.transpose(first) + second
        data = self.convolution.transpose(self.across_rows(self.backprojector.transpose(image)))
        if not self.adds_hu_term:
            return data
        sums = self.backprojector.transpose(self._heights() * image).sum(axis=-1, keepdims=True)
        return data + jax.linear_transpose(self._hu_slopes, sums)(sums)[0]

    def _heights(self) -> Float[Array, "z 1 1"]:
        """Relative to the plane of the source's circle."""
        return self.grid.coordinates()[2] - self.patch.views.source[:, 2].mean()

    def _hu_slopes(self, row_sums: Float[Array, "view row 1"]) -> Float[Array, "view row 1"]:
        view = self.patch.views.upright.expanded(2)
        # Undo the 1/bin_size in `weights` and the backprojector's SID·SDD.
        nearness = view.convergence**2 / view.magnification
        scale = -(view.bin_size**2) * nearness / (2 * np.pi**2 * view.row_size)
        return scale * self.across_rows(jnp.asarray(jnp.gradient(row_sums, axis=1)))

    def mean_variance(self, noise: RayNoise) -> Scalar:
        return SeparableNoise.of(self, noise).mean_variance()

    def covariance_matrix(self, noise: RayNoise) -> Float[Array, "pixel pixel"] | None:
        return explicit_covariance(self, noise) if has_explicit_covariance(self, noise) else None

    def preconditioner(self, covariance: ImageCovariance) -> AbstractPreconditioner:
        """From `SeparableNoise`, which knows each ray's own noise and a term's rough spectra."""
        shape, variance = covariance.shape, covariance.mean_variance()
        terms = covariance.groups.noise.terms
        is_probed = not all(term.is_modelled for term in terms) and math.prod(shape) <= DENSE_PROBED
        # In float32 the floor is lost in rounding, and so large a factor would not pay.
        samples = self.factored_samples * (variance.dtype == jnp.float64)
        if 0 < samples < math.prod(shape) and covariance.mesh is None:
            noise = separable_noise(self, covariance.groups.noise)
            return Woodbury.of(noise.bin_tables(), noise.noisy_columns(), FLOOR * variance, samples)
        if is_probed or not (has_dense_plane(shape) or samples >= math.prod(shape)):
            return super().preconditioner(covariance)

        def model(method: Callable[..., T], *arguments: Scalar) -> T:
            def of_group(group: ViewGroup, *arguments: Scalar) -> T:
                return method(separable_noise(group.operator, group.noise), *arguments)  # type: ignore[arg-type]

            return covariance.total(of_group, *arguments)

        if len(shape) == 2:
            shift = (FLOOR + Cholesky.rounding(variance.dtype)) * variance / covariance.num_groups
            return Cholesky.of_upper(model(SeparableNoise.plane_matrix, shift))
        # On a helix each slice has its own views, so no product of plane and column will do.
        is_dense = has_dense_volume(shape, covariance.num_views if self.hilbert is None else 1)
        if any(term.is_modelled for term in terms):
            if is_dense:
                return Cholesky.of(model(ColouredNoise.summed_volume), FLOOR * variance)
            bands = model(ColouredNoise.columns_and_planes)
            return Kronecker.of_sum(*bands, INSEPARABLE * variance)
        if is_dense:
            return Cholesky.of(model(SeparableNoise.volume_matrix), FLOOR * variance)
        plane = model(SeparableNoise.plane_matrix, 0 * variance)
        return Kronecker.of(model(SeparableNoise.column_matrix), plane, INSEPARABLE * variance)

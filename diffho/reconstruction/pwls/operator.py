"""A = S·H⁻¹·PᵀW, where S reads the ROI from the field, and the covariance that it gives."""

import dataclasses
import math
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.arrays import HIGHEST, Scalar
from ..._core.batching import map_batches
from ...geometry.patches import PatchData
from ...measurement import RayNoise
from ...observers.preconditioners import AbstractPreconditioner
from ..base import AbstractOperator, Image
from ..covariance import ImageCovariance, ViewGroup
from .block_gradients import Stack
from .filter_bank import FilterBank
from .normal_equations import NormalEquations

# The most images in one solve, and the most numbers that their fields and data hold together.
MOST_TOGETHER, MOST_NUMBERS = 128, 2**24
# The most pixels whose covariance is worth a solve each, and the most numbers in their solutions.
MOST_TABULATED, MOST_KEPT = 1024, 2**26
# The mean variance only sets the white floor, so a rough solve is enough for it.
FLOOR_TOLERANCE = 1e-3


def images_together(count: int, pixels: int, samples: int) -> int:
    """How many of `count` images share one solve, for a field and data of these sizes."""
    # Each step adds a direction for each image, and a small field would soon have none left.
    most = max(1, min(MOST_TOGETHER, pixels // 16, MOST_NUMBERS // (2 * pixels + samples)))
    return math.ceil(count / math.ceil(count / most))


@final
class PenalisedOperator(AbstractOperator):
    equations: NormalEquations

    def accuracy(self) -> float:
        return self.equations.tolerance

    def weights(self) -> PatchData:
        return self.equations.hessian.weights

    def __call__(self, data: PatchData) -> Image:
        hessian = self.equations.hessian
        return hessian.field.read(self.equations.solve(hessian.projection.transpose(data[None])))[0]

    def transpose(self, image: Image) -> PatchData:
        return self.equations.hessian.projection(self._on_field(image[None]))[0]

    def _on_field(self, images: Stack) -> Stack:
        """H⁻¹·Sᵀ·images."""
        return self.equations.solve(self.equations.hessian.field.spread(images))

    def mean_variance(self, noise: RayNoise) -> Scalar:
        """That of the middle pixel, since each pixel costs a solve."""
        middle = tuple(size // 2 for size in self.grid.shape)
        impulse = jnp.zeros(self.grid.shape, noise.variance.dtype).at[middle].set(1)
        rough = dataclasses.replace(self, equations=self.equations.loosened(FLOOR_TOLERANCE))
        return noise.variance_of(rough.transpose(impulse))

    def noise_on_field(self, images: Stack, noise: Callable[[PatchData], PatchData]) -> Stack:
        """Pᵀ·K·P·images for these views, where `noise` applies the weighted data's K."""
        projection = self.equations.hessian.projection
        return projection.transpose(jax.lax.map(noise, projection(images)))

    def gram(
        self, images: Stack, noise: Callable[[PatchData], PatchData]
    ) -> Float[Array, "count count"]:
        count, pixels = len(images), self.equations.hessian.field.grid.size
        size = images_together(count, pixels, math.prod(self.patch.data_shape))
        # Whole batches spare compiling a second solve.
        images = jnp.pad(images, [(0, -count % size)] + [(0, 0)] * self.grid.ndim)
        solutions = map_batches(self._on_field, images, size)
        rows = solutions.reshape(-1, pixels)

        def with_all(some: Stack) -> Array:
            products = self.noise_on_field(some, noise).reshape(-1, pixels)
            return jnp.matmul(products, rows.T, precision=HIGHEST)

        return map_batches(with_all, solutions, size)[:count, :count]

    def is_worth_tabulating(self) -> bool:
        pixels, field = self.grid.size, self.equations.hessian.field.grid.size
        return pixels <= MOST_TABULATED and pixels * field <= MOST_KEPT

    def preconditioner(self, covariance: ImageCovariance) -> AbstractPreconditioner:
        def bank(group: ViewGroup) -> FilterBank:
            operator, hessian = _operator_of(group), _operator_of(group).equations.hessian

            def product(images: Stack) -> Stack:
                own = operator.noise_on_field(images, covariance.noise_of(group))
                return hessian.over_all_views(own)

            none = jax.tree.map(jnp.zeros_like, hessian.penalty)
            whole = FilterBank.of(product, hessian.coverage(), none, hessian.field)
            return jax.tree.map(lambda x: x / covariance.num_groups, whole)

        return _Sandwich(covariance, covariance.total(bank))


def _operator_of(group: ViewGroup) -> PenalisedOperator:
    assert isinstance(group.operator, PenalisedOperator)
    return group.operator


@final
class _Sandwich(AbstractPreconditioner):
    """The whole field's covariance is H⁻¹·F·H⁻¹, so its inverse H·F⁻¹·H needs no solve with H."""

    covariance: ImageCovariance
    inverse: FilterBank

    def __call__(self, residual: Image) -> Image:
        def of_group(group: ViewGroup, inverse: FilterBank, residual: Image) -> Image:
            hessian = _operator_of(group).equations.hessian
            field = hessian.field
            return field.read(hessian(inverse(hessian(field.spread(residual[None])))))[0]

        return self.covariance.total(of_group, self.inverse, residual)

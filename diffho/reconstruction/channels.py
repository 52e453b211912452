"""One image for each energy channel."""

import dataclasses
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.arrays import Scalar, T
from ..geometry import Grid, Patch
from ..geometry.patches import PatchData
from ..measurement import RayNoise, Scan
from ..observers.preconditioners import AbstractPreconditioner, EachChannel
from .base import AbstractOperator, AbstractReconstruction, Image
from .covariance import ImageCovariance, ViewGroup


def operator_for(method: AbstractReconstruction, scan: Scan, grid: Grid) -> AbstractOperator:
    """The operator for all the channels of `scan`."""
    if (count := scan.measurement.num_channels) == 1:
        return method.operator(scan, grid)
    if not method.reads_noise:
        shared = method.operator(scan, grid)
        return ChannelOperator(shared.patch, grid, shared, count, True, status=shared.status)
    if len(scan.views) != len(scan.all_views):
        name = type(method).__name__
        raise ValueError(
            f"{name} of several energy channels cannot be split by views over devices."
        )
    each = jax.vmap(lambda c: method.operator(dataclasses.replace(scan, channel=c), grid))
    stack = each(jnp.arange(count))
    patch = jax.tree.map(lambda x: x[0], stack.patch)
    return ChannelOperator(patch, grid, stack, count, False, status=stack.status.worst())


@final
class ChannelOperator(AbstractOperator):
    """`operators` is one that all the channels share, or a stack with one for each."""

    operators: AbstractOperator
    count: int = eqx.field(static=True)
    is_shared: bool = eqx.field(static=True)

    def _each(self, function: Callable[[AbstractOperator, Array], T], items: Array) -> T:
        return jax.vmap(function, (None if self.is_shared else 0, 0))(self.operators, items)

    def __call__(self, data: PatchData) -> Image:
        return self._each(lambda operator, x: operator(x), data)

    def transpose(self, image: Image) -> PatchData:
        return self._each(lambda operator, x: operator.transpose(x), image)

    def image_of(self, data: PatchData, patch: Patch) -> Image:
        return self._each(lambda operator, x: operator.image_of(x, patch), data)

    def weights(self) -> Array:
        if self.is_shared:
            return self.operators.weights()
        return jax.vmap(lambda operator: operator.weights())(self.operators)

    def mean_variance(self, noise: RayNoise) -> Scalar:
        """The quietest channel's, so that an empty channel's huge one does not set the floor."""
        channels = jnp.arange(self.count)
        return self._each(
            lambda operator, c: operator.mean_variance(noise.channel(c)), channels
        ).min()

    def accuracy(self) -> float:
        return self.operators.accuracy()

    def preconditioner(self, covariance: ImageCovariance) -> AbstractPreconditioner:
        """Each channel's own, which leaves out the noise that they share."""

        def of_channel(operator: AbstractOperator, index: Array) -> AbstractPreconditioner:
            group = ViewGroup(operator, covariance.groups.noise.channel(index), None)
            alone = dataclasses.replace(covariance, groups=group, shape=self.grid.shape)
            variance = alone.total(lambda group: group.operator.mean_variance(group.noise.rays))
            return dataclasses.replace(alone, pixel_variance=variance).preconditioner()

        each = self._each(of_channel, jnp.arange(self.count))
        return EachChannel(each, covariance.groups.noise.is_ray_by_ray)

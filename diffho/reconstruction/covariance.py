"""The image covariance A·K·Aᵀ, which is applied and never formed."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from .._core.arrays import Scalar, inner
from .._core.batching import batch_size, map_batches
from .._core.devices import AXIS, SPLIT, WHOLE, on_each
from .._core.memory import require_memory
from ..geometry.sizes import is_large
from ..measurement import DataCovariance
from ..observers.preconditioners import AbstractPreconditioner
from ..observers.statistics import (
    FLOOR,
    AbstractCovariance,
    AbstractImageCovariance,
    Image,
    TabulatedCovariance,
    gram_of,
)

if TYPE_CHECKING:
    from .base import AbstractOperator

T = TypeVar("T")


@final
class ViewGroup(eqx.Module):
    """The views on one device: their part of A, and their K with A's ray weights folded in."""

    operator: "AbstractOperator"
    noise: DataCovariance
    # The rays with too few photons for that noise, if the measurement counts them.
    starved: Bool[Array, "view row bin"] | None


@final
class ImageCovariance(AbstractImageCovariance):
    """The sum over `groups`, plus the white floor. With a mesh, each device holds one group."""

    groups: ViewGroup
    pixel_variance: Scalar
    shape: tuple[int, ...] = eqx.field(static=True)
    num_views: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def total(self, term: Callable[..., T], *arguments: Any) -> T:
        """The sum of term(group, *arguments) over the groups."""
        if self.mesh is None:
            return term(self.groups, *arguments)

        def on_device(stacked: ViewGroup, arguments: tuple[Any, ...]) -> T:
            return self._over_devices(term(jax.tree.map(lambda x: x[0], stacked), *arguments))

        return on_each(on_device, self.mesh, (SPLIT, WHOLE), WHOLE)(self.groups, arguments)

    def _over_devices(self, parts: T) -> T:
        return parts if self.mesh is None else jax.lax.psum(parts, AXIS)

    @property
    def num_groups(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def mean_variance(self) -> Scalar:
        return self.pixel_variance

    def is_large(self) -> bool:
        return is_large(self.groups.operator.grid.shape)

    def __call__(self, image: Image) -> Image:
        def product(group: ViewGroup, image: Image) -> Image:
            return group.operator(group.noise(group.operator.transpose(image), self._over_devices))

        return self.total(product, image) + FLOOR * self.pixel_variance * image

    def variance(self, template: Image) -> Scalar:
        def of_group(group: ViewGroup, template: Image) -> Scalar:
            return group.noise.variance_of(group.operator.transpose(template), self._over_devices)

        white = FLOOR * self.pixel_variance * inner(template, template)
        return self.total(of_group, template) + white

    def starved_variance(self, template: Image) -> tuple[Scalar, Scalar]:
        """The variance that starved rays give a template, and that which all rays give it."""

        def of_group(group: ViewGroup, template: Image) -> tuple[Scalar, Scalar]:
            variances = group.noise.rays.diagonal() * jnp.square(group.operator.transpose(template))
            return jnp.sum(variances, where=group.starved), jnp.sum(variances)

        return self.total(of_group, template)

    def _batched(self, function: Callable[[Array], Image], items: Array) -> Array:
        size = batch_size(len(items), self.groups.noise.size() + math.prod(self.shape))
        return map_batches(jax.vmap(function), items, size)

    def apply_to_each(self, images: Float[Array, "count *image"]) -> Float[Array, "count *image"]:
        return self._batched(self, images)

    def noise_of(self, group: ViewGroup) -> Callable[[Array], Array]:
        """K for the data of one group, inside `total`."""
        return lambda data: group.noise(data, self._over_devices)

    def gram(self, images: Float[Array, "count *image"]) -> Float[Array, "count count"]:
        shared = self.total(lambda group, x: group.operator.gram(x, self.noise_of(group)), images)
        if shared is None:
            return super().gram(images)
        return shared + FLOOR * self.pixel_variance * gram_of(images, images)

    def accuracy(self) -> float:
        return self.groups.operator.accuracy()

    def for_solving(self) -> AbstractCovariance:
        is_tabulated = self.groups.operator.is_worth_tabulating()
        return TabulatedCovariance(self.matrix()) if is_tabulated else self

    def _column(self, pixel: Array) -> Image:
        impulse = jax.nn.one_hot(pixel, math.prod(self.shape), dtype=self.pixel_variance.dtype)
        return self(impulse.reshape(self.shape))

    def matrix(self) -> Float[Array, "pixel pixel"]:
        size = math.prod(self.shape)
        needed = 3 * size**2 * self.pixel_variance.dtype.itemsize
        require_memory(needed, f"The covariance matrix of {size:,} pixels", "Lower roi.size.")
        columns = None
        if self.groups.noise.is_ray_by_ray:
            columns = self.total(lambda group: group.operator.covariance_matrix(group.noise.rays))
        if self.accuracy():
            columns = self.gram(
                jnp.eye(size, dtype=self.pixel_variance.dtype).reshape(-1, *self.shape)
            )
        elif columns is None:
            columns = self._batched(self._column, jnp.arange(size)).reshape(size, size)
        else:
            columns += FLOOR * self.pixel_variance * jnp.identity(size, bool)
        return (columns + columns.T) / 2

    def preconditioner(self) -> AbstractPreconditioner:
        return self.groups.operator.preconditioner(self)

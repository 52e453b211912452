"""The data's covariance K as a sum: each ray's own noise, and terms that couple the views."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.arrays import Scalar, inner, safe_sqrt
from .._core.parts import Part
from ..geometry import Patch, Views
from ..geometry.patches import PatchData
from .neighbours import Correlations, Neighbours
from .noise import RayNoise


class AbstractSpectra(eqx.Module):
    """A term's rough power spectra, at frequencies in cycles a row (`up`) and a bin (`along`)."""

    ndim: int = eqx.field(static=True, kw_only=True)

    @abc.abstractmethod
    def own(
        self, index: Int[Array, " view"], up: Float[Array, " up"], along: Float[Array, " along"]
    ) -> Float[Array, "view up along"]:
        """In each of these views alone, on a scale where white noise has its variance."""

    @abc.abstractmethod
    def overlap(
        self, index: Int[Array, " view"], along: Float[Array, " along"]
    ) -> Float[Array, "view along"]:
        """How many views of the scan share each wave."""

    @abc.abstractmethod
    def centers(self) -> Float[Array, " view"]:
        """The bins, from the middle one, at which the views' waves are in phase."""

    @abc.abstractmethod
    def coherence(self, along: Float[Array, " along"]) -> Float[Array, "along view view"]:
        """The correlation of each wave between any two views."""

    @abc.abstractmethod
    def coherence_by_lag(
        self, along: Float[Array, " along"], lags: Float[Array, " lag"]
    ) -> Float[Array, "along lag"]:
        """The same for typical views, that many apart in the scan's order."""


class StationaryModel(NamedTuple):
    """Near each ray, a term's noise has about `strength` times `spectra`."""

    strength: PatchData
    spectra: AbstractSpectra


class AbstractCovarianceTerm(Part):
    """Noise that a linear map F makes from independent unit normals, so that K gains F·Fᵀ."""

    # Whether it has a `stationary` model.
    is_modelled: ClassVar[bool] = False
    # Whether it tells energy channels apart. If not, it adds the same noise to each.
    has_channels: ClassVar[bool] = False

    @abc.abstractmethod
    def sources(self, views: Views) -> tuple[int, ...]:
        """The shape of the unit normals. It must be the same for any subset of the views."""

    @abc.abstractmethod
    def __call__(self, normals: Array, patch: Patch) -> PatchData:
        """F: the noise that they make in the log data of `patch`."""

    def transpose(self, data: PatchData, patch: Patch) -> Array:
        """Fᵀ. Override it where there is a faster way than the derived one."""
        zero = jnp.zeros(self.sources(patch.views), data.dtype)
        _, pull = jax.vjp(lambda x: jnp.broadcast_to(self(x, patch), data.shape), zero)
        return pull(data)[0]

    def stationary(self, patch: Patch) -> StationaryModel:
        """A rough model of F·Fᵀ, if it `is_modelled`. It speeds solves, and changes no figure."""
        raise NotImplementedError

    def channel(self, index: Int[Array, ""]) -> Self:
        """Its part in one energy channel."""
        return self


def unchanged(sums: list[Array]) -> list[Array]:
    return sums


class DataCovariance(eqx.Module):
    """K on `patch`, for data that have been multiplied by `weights` if there are any.

    Where other devices hold the other views, `over_all_views` adds up what each has found.
    """

    patch: Patch
    rays: RayNoise
    terms: tuple[AbstractCovarianceTerm, ...] = ()
    weights: PatchData | None = None
    correlations: Correlations | None = None

    @property
    def is_ray_by_ray(self) -> bool:
        """Whether `rays` is all of it."""
        return not self.terms and self.correlations is None

    def weighted(self, weights: PatchData) -> "DataCovariance":
        kept = None if self.is_ray_by_ray else weights
        return dataclasses.replace(self, rays=self.rays.weighted(weights), weights=kept)

    def channel(self, index: Int[Array, ""]) -> "DataCovariance":
        """One energy channel's own noise, without what it shares with its neighbours."""
        weights, rays = self.weights, self.rays
        if weights is not None and weights.ndim == rays.variance.ndim:
            weights = weights[..., index, :, :, :]
        terms = tuple(term.channel(index) for term in self.terms)
        return DataCovariance(self.patch, rays.channel(index), terms, weights)

    def _neighbours(self) -> Neighbours | None:
        if self.correlations is None:
            return None
        sign = 1 if self.weights is None else jnp.sign(self.weights)
        deviation = jnp.where(self.patch.on_detector(), sign * safe_sqrt(self.rays.variance), 0)
        return Neighbours(deviation, self.correlations)

    def _masked(self, data: PatchData) -> PatchData:
        weights = 1 if self.weights is None else self.weights
        return jnp.where(self.patch.on_detector(), weights * data, 0)

    def size(self) -> int:
        """The numbers that one product with it passes through."""
        sources = (math.prod(term.sources(self.patch.views)) for term in self.terms)
        return self.rays.variance.size + sum(sources)

    def stationary(self) -> StationaryModel | None:
        """The model of the first term that has one, for the weighted data."""
        for term in self.terms:
            if term.is_modelled:
                model = term.stationary(self.patch)
                return model._replace(strength=self._masked(self._masked(model.strength)))
        return None

    def sources_of(self, data: PatchData) -> list[Array]:
        """Fᵀ·data for each term. These add up over the views."""
        data = self._masked(data) if self.terms else data
        summed = data.sum(0) if data.ndim > 3 else data
        return [x.transpose(data if x.has_channels else summed, self.patch) for x in self.terms]

    def _with_terms(self, data: PatchData, sources: list[Array]) -> PatchData:
        for term, normals in zip(self.terms, sources, strict=True):
            data += self._masked(term(normals, self.patch))
        return data

    def __call__(
        self, data: PatchData, over_all_views: Callable[[list[Array]], list[Array]] = unchanged
    ) -> PatchData:
        own = self.rays(data)
        if (neighbours := self._neighbours()) is not None:
            own += neighbours(data)
        return self._with_terms(own, over_all_views(self.sources_of(data)))

    def variance_of(
        self, template: PatchData, over_all_views: Callable[[list[Array]], list[Array]] = unchanged
    ) -> Scalar:
        """These views' part of q·Kq."""
        own, local = self.sources_of(template), self.rays.variance_of(template)
        if (neighbours := self._neighbours()) is not None:
            local += inner(template, neighbours(template))
        return sum(map(inner, own, over_all_views(own)), local)

    def sample(self, key: PRNGKeyArray) -> PatchData:
        dtype = self.rays.variance.dtype
        sources = [
            jax.random.normal(jax.random.fold_in(key, 2 + i), term.sources(self.patch.views), dtype)
            for i, term in enumerate(self.terms)
        ]
        noise, neighbours = self.rays.sample(key, self.patch), self._neighbours()
        return self._with_terms(
            noise if neighbours is None else neighbours.coloured(noise), sources
        )

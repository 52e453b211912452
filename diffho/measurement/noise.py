"""The data's covariance, as an operator on a patch."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.arrays import Scalar, inner
from .._core.stencils import correlate
from ..geometry.patches import Patch, PatchData


class Blur(eqx.Module):
    """A separable, symmetric spread of each bin's signal to its neighbours."""

    across_rows: Float[Array, " row_taps"]
    along_rows: Float[Array, " bin_taps"]

    def __call__(self, data: PatchData) -> PatchData:
        return correlate(correlate(data, self.across_rows, axis=-2), self.along_rows, axis=-1)


class RayNoise(eqx.Module):
    """K = diag(variance) + S·B·diag(spread)·B·S, with B = `blur` and S = diag(scale).

    Without `blur` only the first term is there.
    """

    variance: PatchData
    spread: PatchData | None = None
    scale: PatchData | None = None
    blur: Blur | None = None

    def __call__(self, data: PatchData) -> PatchData:
        if self.blur is None or self.scale is None or self.spread is None:
            return self.variance * data
        shared = self.blur(self.spread * self.blur(self.scale * data))
        return self.variance * data + self.scale * shared

    def variance_of(self, template: PatchData) -> Scalar:
        """q·Kq as a sum of squares, which rounds and differentiates better than applying K."""
        own = inner(self.variance, jnp.square(template))
        if self.blur is None or self.scale is None or self.spread is None:
            return own
        return own + inner(self.spread, jnp.square(self.blur(self.scale * template)))

    def shared_variance(self) -> PatchData:
        """The diagonal of the correlated term."""
        if self.blur is None or self.scale is None or self.spread is None:
            return jnp.zeros_like(self.variance)
        return self.scale**2 * jax.tree.map(jnp.square, self.blur)(self.spread)

    def diagonal(self) -> PatchData:
        return self.variance if self.blur is None else self.variance + self.shared_variance()

    def sample(self, key: PRNGKeyArray, patch: Patch) -> PatchData:
        """Noise on whole rows. Each has its own key, so that it is the same on any patch."""
        dtype = self.variance.dtype
        if self.variance.ndim > 3:
            channels = jnp.arange(len(self.variance))
            return jax.vmap(lambda c: self.channel(c).sample(jax.random.fold_in(key, c), patch))(
                channels
            )
        row_numbers = patch.views.index[:, None] * patch.views.num_rows + patch.rows()[..., 0]

        def white(key: PRNGKeyArray) -> PatchData:
            def of_row(number: Array) -> Array:
                return jax.random.normal(jax.random.fold_in(key, number), patch.shape[1:], dtype)

            return jax.vmap(jax.vmap(of_row))(row_numbers)

        own, shared = jax.random.split(key)
        noise = jnp.sqrt(self.variance) * white(own)
        if self.blur is None or self.scale is None or self.spread is None:
            return noise
        return noise + self.scale * self.blur(jnp.sqrt(self.spread) * white(shared))

    def channel(self, index: Int[Array, ""]) -> "RayNoise":
        return self.map(lambda values: values[..., index, :, :, :])

    def weighted(self, weights: PatchData) -> "RayNoise":
        """The noise of `weights * data`."""
        scale = None if self.scale is None else self.scale * weights
        return RayNoise(self.variance * weights**2, self.spread, scale, self.blur)

    def map(self, function: Callable[..., PatchData], *others: "RayNoise") -> "RayNoise":
        """Apply `function` to each array that has a value per ray."""
        arrays = ((noise.variance, noise.spread, noise.scale) for noise in (self, *others))
        variance, spread, scale = jax.tree.map(function, *arrays)
        return RayNoise(variance, spread, scale, self.blur)

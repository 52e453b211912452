"""What an observer is given, and what it returns."""

import abc
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.arrays import HIGHEST, Scalar, inner, safe_divide, safe_sqrt
from .preconditioners import AbstractPreconditioner, Cholesky

Image = Float[Array, "*image"]
Offsets = tuple[Float[Array, " _pixel"], ...]
# Called with the number of steps taken, and the bound on SNR² that they reach.
StepReport = Callable[[Int[Array, ""], Scalar], None]

# White noise of this fraction of the mean pixel variance is part of every image covariance.
# It gives a singular covariance a finite, smooth answer.
FLOOR = 1e-10


def unit_peak(image: Image) -> Image:
    """`image` over a constant, so that its squares stay in float32's range."""
    return safe_divide(image, jax.lax.stop_gradient(jnp.max(abs(image))))


def gram_of(
    first: Float[Array, "count *image"], second: Float[Array, "count *image"]
) -> Float[Array, "count count"]:
    rows, columns = (stack.reshape(len(stack), -1) for stack in (first, second))
    return jnp.matmul(rows, columns.T, precision=HIGHEST)


class AbstractCovariance(eqx.Module):
    """A symmetric, positive definite operator C."""

    @abc.abstractmethod
    def __call__(self, image: Image) -> Image: ...

    @abc.abstractmethod
    def preconditioner(self) -> AbstractPreconditioner: ...

    def variance(self, template: Image) -> Scalar:
        """w·Cw. Override it where that is cheaper or rounds better than applying C."""
        return inner(template, self(template))

    def apply_to_each(self, images: Float[Array, "count *image"]) -> Float[Array, "count *image"]:
        return jax.vmap(self)(images)

    def gram(self, images: Float[Array, "count *image"]) -> Float[Array, "count count"]:
        """wᵢ·Cwⱼ for each pair."""
        return gram_of(self.apply_to_each(images), images)

    def accuracy(self) -> float:
        """The relative error of a product, if that takes an iterative solve of its own."""
        return 0.0

    def for_solving(self) -> "AbstractCovariance":
        """The same operator, in the form that is cheapest to apply many times."""
        return self


class AbstractImageCovariance(AbstractCovariance):
    @abc.abstractmethod
    def mean_variance(self) -> Scalar: ...

    def autocovariance(self, shape: tuple[int, ...], pixel: tuple[Array | int, ...] = ()) -> Image:
        """One pixel's covariances, by default the middle one's, with lag zero first."""
        pixel = pixel or tuple(n // 2 for n in shape)
        row = self(jnp.zeros(shape, self.mean_variance().dtype).at[pixel].set(1))
        return jnp.roll(row, -jnp.asarray(pixel), tuple(range(row.ndim)))

    def is_large(self) -> bool:
        """Whether this is a whole image or volume, for which a solve takes many steps."""
        return False


@final
class TabulatedCovariance(AbstractCovariance):
    """A matrix as it is, with no floor added."""

    matrix: Float[Array, "pixel pixel"]

    def __call__(self, image: Image) -> Image:
        return jnp.matmul(self.matrix, image.ravel(), precision=HIGHEST).reshape(image.shape)

    def preconditioner(self) -> AbstractPreconditioner:
        return Cholesky.of(self.matrix)


@final
class DenseCovariance(AbstractImageCovariance):
    matrix: Float[Array, "pixel pixel"]

    def mean_variance(self) -> Scalar:
        return jnp.mean(jnp.diagonal(self.matrix))

    def __call__(self, image: Image) -> Image:
        product = jnp.matmul(self.matrix, image.ravel(), precision=HIGHEST)
        return product.reshape(image.shape) + FLOOR * self.mean_variance() * image

    def preconditioner(self) -> AbstractPreconditioner:
        return Cholesky.of(self.matrix, FLOOR * self.mean_variance())


@final
class ImageStatistics(eqx.Module):
    """The difference of two classes' mean images, and their covariance.

    `offsets` holds the pixel centres along x, y[, z], in mm from the signal.
    """

    difference: Image
    covariance: AbstractImageCovariance
    offsets: Offsets

    @staticmethod
    def from_matrix(
        difference: ArrayLike, covariance: ArrayLike, offsets: Sequence[ArrayLike]
    ) -> "ImageStatistics":
        matrix = DenseCovariance(jnp.asarray(covariance))
        return ImageStatistics(jnp.asarray(difference), matrix, tuple(map(jnp.asarray, offsets)))

    @property
    def num_images(self) -> int:
        """More than one if a leading axis holds the images of several energy channels."""
        return len(self.difference) if self.difference.ndim > len(self.offsets) else 1

    def pixel_size(self) -> Float[Array, " axis"]:
        return jnp.stack([x[1] - x[0] if len(x) > 1 else jnp.ones_like(x[0]) for x in self.offsets])

    def signal_pixel(self) -> tuple[Int[Array, ""], ...]:
        """The index of the pixel nearest the signal; the later one, if it lies between two."""
        nudges = 1e-3 * self.pixel_size()
        return tuple(jnp.argmin(abs(x - nudges[i])) for i, x in enumerate(self.offsets))[::-1]

    def snr_squared(self, template: Image) -> Scalar:
        """What any template w achieves: (w·Δ)²/(w·Cw)."""
        template = unit_peak(template)
        deviation = safe_sqrt(self.covariance.variance(template))
        return safe_divide(inner(template, self.difference), deviation) ** 2


@final
class Observation(eqx.Module):
    """An observer's template and the SNR² that it achieves.

    If not `converged`, `snr_squared` is a lower bound. `bounds[k]` is the bound after k steps,
    and NaN past `iterations`. `nominal_snr_squared` is an approximate observer's own estimate.
    """

    snr_squared: Scalar
    template: Image
    converged: Bool[Array, ""] = eqx.field(default=True, converter=jnp.asarray)
    iterations: Int[Array, ""] = eqx.field(default=0, converter=jnp.asarray)
    bounds: Float[Array, " step"] | None = None
    nominal_snr_squared: Scalar | None = None

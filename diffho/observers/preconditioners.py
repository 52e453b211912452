"""Cheap approximations M of a covariance, applied as M⁻¹. They change no result, only its cost."""

import abc
import functools
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.arrays import HIGHEST, Scalar, one_or_nan
from .._core.batching import lapack_call
from .._core.jax_internals import lapack_target
from .._core.stencils import faded

# With several threads and AVX-512, OpenBLAS ends the process on a matrix of some 16,000 rows.
# Larger ones than this are therefore factored in panels.
LARGEST_WHOLE, PANEL = 12_000, 2048


class AbstractPreconditioner(eqx.Module):
    @abc.abstractmethod
    def __call__(self, residual: Array) -> Array: ...

    def is_nearly_exact(self) -> bool:
        """Whether r·M⁻¹r can be trusted as the error that is left."""
        return False


@final
class Diagonal(AbstractPreconditioner):
    diagonal: Array

    def __call__(self, residual: Array) -> Array:
        return residual / self.diagonal


@final
class EachChannel(AbstractPreconditioner):
    """A stack of preconditioners, one for each item along the leading axis."""

    stack: AbstractPreconditioner
    are_independent: bool = eqx.field(static=True)

    def __call__(self, residual: Array) -> Array:
        return jax.vmap(lambda one, x: one(x))(self.stack, residual)

    def is_nearly_exact(self) -> bool:
        return self.are_independent and self.stack.is_nearly_exact()


def _factor(matrix: Array) -> tuple[Array, Array]:
    factor = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False).T
    return factor, jnp.isnan(factor[0, 0])


def _factor_in_place(matrix: Array) -> tuple[Array, Array]:
    """The LAPACK call behind `_factor`, without the two copies that cost as much as it does.

    Column-major LAPACK sees our upper triangle as its lower one.
    """
    call = jax.ffi.ffi_call(
        lapack_target("potrf", matrix.dtype),
        (jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), jax.ShapeDtypeStruct((), np.int32)),
        input_output_aliases={0: 0},
    )
    factor, status = call(matrix, uplo=np.uint8(ord("L")))
    return factor, status != 0


def _factor_in_panels(matrix: Array) -> tuple[Array, Array]:
    """`_factor_in_place`, a few rows at a time."""
    failed = jnp.array(False)
    for top in range(0, len(matrix), PANEL):
        above, end = matrix[:top, top:], min(top + PANEL, len(matrix))
        # Without the barrier, XLA folds the transpose into a product that is half as fast.
        beside = jax.lax.optimization_barrier(above[:, :PANEL].T)
        panel = matrix[top:end, top:] - jnp.matmul(beside, above, precision=HIGHEST)
        corner, is_singular = _factor_in_place(panel[:, :PANEL])
        rows = jax.lax.linalg.triangular_solve(corner.T, panel.T, lower=True, transpose_a=True).T
        rows = jax.lax.dynamic_update_slice(rows, corner, (0, 0))
        matrix, failed = (
            jax.lax.dynamic_update_slice(matrix, rows, (top, top)),
            failed | is_singular,
        )
    return matrix, failed


def _solve(factor: Array, rows: Array) -> Array:
    columns = rows.T
    for transposed in (False, True):
        columns = jax.lax.linalg.triangular_solve(
            factor.T, columns, left_side=True, lower=True, transpose_a=transposed
        )
    return columns.T


@final
class Cholesky(AbstractPreconditioner):
    """M = Uᵀ·U, over the trailing axes. Only the upper triangle of `factor` holds U."""

    factor: Float[Array, "n n"]
    failed: Bool[Array, ""]

    @staticmethod
    def rounding(dtype: np.dtype) -> float:
        """The fraction of the diagonal to add to it, so that rounding leaves no negative pivot."""
        return 1e-5 if dtype == jnp.float32 else 1e-14

    @staticmethod
    def of_upper(matrix: Float[Array, "n n"]) -> "Cholesky":
        """Factor a matrix that is safely positive definite, reading only its upper triangle."""
        on_cpu = _factor_in_place if len(matrix) <= LARGEST_WHOLE else _factor_in_panels
        return Cholesky(*lapack_call(_factor, matrix, on_cpu=on_cpu))

    @staticmethod
    def of(matrix: Float[Array, "n n"], floor: Scalar | float = 0.0) -> "Cholesky":
        diagonal = jnp.diagonal(matrix)
        shift = floor + Cholesky.rounding(matrix.dtype) * jnp.maximum(diagonal, diagonal.mean())
        return Cholesky.of_upper(matrix + jnp.diag(shift))

    def __call__(self, residual: Array) -> Array:
        rows = lapack_call(_solve, self.factor, residual.reshape(-1, len(self.factor)))
        return rows.reshape(residual.shape) * one_or_nan(~self.failed, residual)

    def is_nearly_exact(self) -> bool:
        return self.factor.dtype == jnp.float64


@final
class Kronecker(AbstractPreconditioner):
    """M = across ⊗ within + floor·I, held as the two factors' eigenvectors and M's eigenvalues."""

    across: Float[Array, "z z"]
    within: Float[Array, "pixel pixel"]
    eigenvalues: Float[Array, "z pixel"]

    @staticmethod
    def of(across: Array, within: Array, floor: Scalar) -> "Kronecker":
        """Reads the upper triangles, and scales `across` to a mean variance of 1."""
        eigh = functools.partial(jnp.linalg.eigh, UPLO="U", symmetrize_input=False)
        (first, across), (second, within) = (lapack_call(eigh, x) for x in (across, within))
        return Kronecker(across, within, jnp.outer(abs(first) / first.mean(), abs(second)) + floor)

    @staticmethod
    def of_sum(
        across: Float[Array, "term z z"], within: Float[Array, "term pixel pixel"], floor: Scalar
    ) -> "Kronecker":
        """For Σ acrossₖ ⊗ withinₖ, kept diagonal in one basis. Σ across is scaled as in `of`."""
        shares = jnp.trace(across, axis1=1, axis2=2) / jnp.trace(across.sum(0))
        levels = jnp.trace(within, axis1=1, axis2=2)[:, None, None]
        basis = Kronecker.of((levels * across).sum(0), jnp.tensordot(shares, within, 1), floor)

        def diagonals(matrices: Array, vectors: Array) -> Array:
            def of_one(upper: Array) -> Array:
                matrix = jnp.triu(upper) + jnp.triu(upper, 1).T
                return abs(jnp.sum(vectors * jnp.matmul(matrix, vectors, precision=HIGHEST), 0))

            return jax.lax.map(of_one, matrices)

        first, second = diagonals(across, basis.across), diagonals(within, basis.within)
        eigenvalues = jnp.matmul(first.T, second, precision=HIGHEST) / first.sum(0).mean()
        return Kronecker(basis.across, basis.within, eigenvalues + floor)

    def __call__(self, residual: Array) -> Array:
        product = functools.partial(jnp.linalg.multi_dot, precision=HIGHEST)
        slices = residual.reshape(len(residual), -1)
        modes = product([self.across.T, slices, self.within]) / self.eigenvalues
        return product([self.across, modes, self.within.T]).reshape(residual.shape)


@final
class Circulant(AbstractPreconditioner):
    """M = F⁻¹·diag(spectrum)·F: stationary noise."""

    spectrum: Float[Array, "*frequency"]

    @staticmethod
    def of(
        covariance: Callable[[Array], Array], shape: tuple[int, ...], dtype: np.dtype
    ) -> "Circulant":
        """The noise power averaged over the image, from its product with one white image."""
        phases = jnp.sign(jnp.fft.rfftn(jax.random.normal(jax.random.key(0), shape, dtype)))
        response = jnp.fft.rfftn(covariance(jnp.fft.irfftn(phases, shape)))
        by_lag = jnp.fft.irfftn(response * phases.conj(), shape)
        # Fading out long lags averages neighbouring frequencies, and so the probe's randomness.
        by_lag = faded(by_lag, lambda lags, n: np.exp(-((lags / max(n / 10, 3)) ** 2) / 2))
        spectrum = jnp.fft.rfftn(by_lag).real
        return Circulant(spectrum.clip(jnp.maximum(-spectrum.min(), 1e-4 * spectrum.max())))

    def __call__(self, residual: Array) -> Array:
        return jnp.fft.irfftn(jnp.fft.rfftn(residual) / self.spectrum, residual.shape)

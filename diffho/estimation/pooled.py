"""The sample Hotelling template S⁻¹d, and what it becomes in every resample.

One factorisation takes the features to coordinates in which the pooled scatter matrix is the
identity. There, leaving an image out is a rank-one change with a closed-form inverse, and a
bootstrap resample's scatter is so near the identity that a few conjugate-gradient steps, shared
by a whole batch of resamples as matrix products, replace forming and factoring it.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple, final

import numpy as np
from jaxtyping import Float
from scipy import linalg

from ..observers.statistics import FLOOR
from .features import Rows
from .resampling import Picks, multiplicities

Vectors = Float[np.ndarray, "resample feature"]

# A resample that needs more steps is too ill-conditioned for float32, and is solved directly.
MAX_STEPS = 50
# With fewer distinct images for each feature, nearly every resample would need more.
ITERATE_ABOVE = 1.5
# A resample that keeps less than this fraction of the scatter in some direction is singular.
SINGULAR = 1e-11


class Refits(NamedTuple):
    templates: Vectors
    # Only a Hotelling fit has these.
    distances_squared: Float[np.ndarray, " resample"] = np.empty(0)


def _dot(a: Vectors, b: Vectors) -> Float[np.ndarray, " resample"]:
    return np.einsum("ij,ij->i", a, b)


@final
class PooledFit:
    """The template S⁻¹d and the distance d·S⁻¹d, with S the covariance pooled over `groups`.

    d is the first group's mean minus the second's, or a known `difference` with a single group.
    Directions with less variance than the exact observer's white floor are left out.
    """

    def __init__(self, groups: Sequence[Rows], difference: np.ndarray | None = None) -> None:
        self.sizes = [len(group) for group in groups]
        self._signs = (1, -1) if difference is None else (0,)
        edges = itertools.accumulate(self.sizes, initial=0)
        self._spans = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._freedom = sum(self.sizes) - len(groups)
        means = [group.mean(axis=0) for group in groups]
        difference = means[0] - means[1] if difference is None else difference
        if not difference.any():
            raise ValueError(
                "The difference between the classes' means is exactly zero. Check that they are "
                "different images, and that the signal lies within the ROI and the channels."
            )

        residuals = np.concatenate([g - mean for g, mean in zip(groups, means, strict=True)])
        whitened, scales, directions = np.linalg.svd(residuals, full_matrices=False)
        floor = FLOOR * np.mean(scales**2)
        self.rank = int(np.sum(scales**2 > floor))
        self._whitened = whitened[:, : self.rank]
        self._whitening = directions[: self.rank] / scales[: self.rank, None]
        self._difference = self._whitening @ difference
        seen = self._difference @ self._difference
        if not self.rank or np.sum((directions[self.rank :] @ difference) ** 2) > floor * seen:
            raise ValueError(
                f"The noise spans only {self.rank:,} of the {len(difference):,} features, and the "
                "classes differ where there is none. Remove repeated images and noise-free "
                "pixels, or use fewer features."
            )
        self.template = self._freedom * self._difference @ self._whitening
        self.distance_squared = float(self._freedom * seen)

    def _refits(self, solutions: Vectors, distances: np.ndarray, freedom: int) -> Refits:
        return Refits(solutions @ (freedom * self._whitening), freedom * distances)

    def left_out(self) -> list[Refits]:
        """For each group, the fit without each of its images in turn (Sherman-Morrison)."""
        refits = []
        for span, n, sign in zip(self._spans, self.sizes, self._signs, strict=True):
            z = self._whitened[span]
            differences = self._difference - sign / (n - 1) * z
            remaining = (n - 1) / n - _dot(z, z)
            if remaining.min() < SINGULAR:
                raise ValueError(
                    "The covariance is singular without one of the images, so its uncertainty "
                    "cannot be found. Use more images, or crop pixels that hardly ever change."
                )
            solutions = differences + (_dot(z, differences) / remaining)[:, None] * z
            refits.append(self._refits(solutions, _dot(solutions, differences), self._freedom - 1))
        return refits

    def resampled(self, picks: Picks, tolerance: float) -> Refits:
        """The fit to each resample, to a relative error of about `tolerance` in the distance."""
        counts = multiplicities(picks, np.float32)
        if require_distinct(counts, self.rank + len(self.sizes)) > ITERATE_ABOVE * self.rank:
            solutions, distances, unreliable = self._iterated(counts, tolerance)
        else:
            solutions, distances = np.empty((len(counts), self.rank)), np.empty(len(counts))
            unreliable = np.ones(len(counts), bool)
        for row in np.flatnonzero(unreliable):
            solutions[row], distances[row] = self._factored(counts[row].astype(float))
        return self._refits(solutions, distances, self._freedom)

    def _moments(self, counts: np.ndarray, z: Rows) -> tuple[list[np.ndarray], np.ndarray]:
        """Each group's mean, and the mean difference, with the images repeated `counts` times."""
        means = [counts[..., s] @ z[s] / n for s, n in zip(self._spans, self.sizes, strict=True)]
        shifts = (sign * mean for sign, mean in zip(self._signs, means, strict=True))
        return means, self._difference + sum(shifts)

    def _iterated(self, counts: np.ndarray, tolerance: float) -> tuple[np.ndarray, ...]:
        """Conjugate gradients: the solutions, the distances, and which cannot be trusted."""
        # Whitening has taken up the ill-conditioning, so float32 loses little and is twice as fast.
        z = self._whitened.astype(np.float32)
        means, targets = self._moments(counts, z)
        unit = np.linalg.norm(targets, axis=1, keepdims=True) + 1e-300

        def scatter_times(vectors: Vectors) -> Vectors:
            along = vectors @ z.T
            along *= counts
            product = along @ z
            for n, mean in zip(self.sizes, means, strict=True):
                product -= n * _dot(mean, vectors)[:, None] * mean
            return product

        residual = (targets / unit).astype(np.float32)
        direction, solutions, energy = residual.copy(), 0 * residual, _dot(residual, residual)
        distances = np.zeros(len(counts))
        for _ in range(MAX_STEPS):
            # The error left is r·W⁻¹r, and w·w/(w·Ww) tells how much W⁻¹ magnifies.
            active = energy * _dot(solutions, solutions) >= tolerance * distances**2
            if not active.any():
                break
            product = scatter_times(direction)
            length = active * energy / np.maximum(_dot(direction, product), 1e-6 * energy + 1e-30)
            solutions += length[:, None] * direction
            residual -= length[:, None] * product
            distances += length * energy
            energy, previous = _dot(residual, residual), energy
            direction = residual + (active * energy / (previous + 1e-30))[:, None] * direction
        # A solution far longer than its target marks a nearly singular resample.
        unreliable = active | (np.linalg.norm(solutions, axis=1) > 100)
        return solutions * unit, distances * unit[:, 0] ** 2, unreliable

    def _factored(self, counts: np.ndarray) -> tuple[np.ndarray, float]:
        means, difference = self._moments(counts, self._whitened)
        drawn = np.flatnonzero(counts)
        residuals = self._whitened[drawn] - np.array(means)[1 * (drawn >= self.sizes[0])]
        residuals *= np.sqrt(counts[drawn, None])
        with contextlib.suppress(np.linalg.LinAlgError):
            factor = np.linalg.cholesky(residuals.T @ residuals)
            if np.diagonal(factor).min() ** 2 > SINGULAR:
                solution = linalg.cho_solve((factor, True), difference, check_finite=False)
                return solution, solution @ difference
        raise ValueError(
            "A bootstrap resample has a singular covariance. Use the jackknife or more images, "
            "or crop pixels that hardly ever change."
        )


def require_distinct(counts: Float[np.ndarray, "resample image"], needed: int) -> int:
    """The fewest distinct images in any resample."""
    if (fewest := np.count_nonzero(counts, axis=1).min()) < needed:
        raise ValueError(
            f"A bootstrap resample holds only {fewest:,} distinct images, and the fit needs "
            f"{needed:,}. Use the jackknife, or at least {2 * needed + 20:,} images in the fit."
        )
    return fewest

"""The published ROI method in NumPy and BLAS: an explicit matrix, its Gram product, Cholesky.

All that does not depend on the filter is done beforehand and is not timed.
"""

import jax
import numpy as np
from scipy import fft, linalg, sparse

import diffho as dh
from diffho.geometry import Patch
from diffho.study.data import data_snr_squared, scan_of


class PublishedMethod:
    """The efficiency against the Hann cutoff, from the `bins` bins of each view nearest the ROI.

    For a cone beam, `bins` = None takes the whole of each detector row that the ROI reads.
    """

    def __init__(self, study: dh.Study, bins: int | None = 82) -> None:
        geometry, grid = jax.device_get((study.geometry, study.grid))
        views, self.bins = geometry.views(), bins or geometry.num_bins
        x, y, *z = (np.broadcast_to(axis, grid.shape).ravel() for axis in grid.coordinates())
        shadow = views.upright.shadow(x, y)
        rows = shadow.level_row + (z[0] if z else 0) * shadow.rows_per_mm
        first_row, first_filtered = (
            np.floor(a.min(axis=1)).astype(int) for a in (rows, shadow.bin)
        )
        self.rows = int(np.ceil(rows - first_row[:, None]).max()) + 1
        self.filtered = int(np.ceil(shadow.bin - first_filtered[:, None]).max()) + 1
        first = np.rint(shadow.bin.mean(axis=1) - self.bins / 2).astype(int)
        first = np.clip(first, 0, geometry.num_bins - self.bins)

        strip = Patch(study.geometry.views(), first_row, 0 * first, (self.rows, geometry.num_bins))
        difference, variance, cosine, self.data_snr_squared = jax.device_get(
            _statistics(study, strip)
        )
        kept = first[:, None, None] + np.arange(self.bins)
        difference, variance, cosine = (
            np.take_along_axis(a, kept, axis=2) for a in (difference, variance, cosine)
        )
        self.scale = cosine * np.sqrt(variance)
        self.whitened = difference / np.sqrt(variance)
        self.period = 2 << (geometry.num_bins - 1).bit_length()
        self.lags = (first_filtered[:, None] + np.arange(self.filtered)).astype(int)
        self.lags = (self.lags[:, :, None] - kept) % self.period
        lag = np.minimum(np.arange(self.period), self.period - np.arange(self.period))
        ram_lak = np.where(lag == 0, 1 / 4, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2)
        self.ramp = fft.rfft(ram_lak).real
        weights = shadow.rows_per_mm**2
        places = (rows - first_row[:, None], shadow.bin - first_filtered[:, None])
        # Views are taken in groups whose part of the matrix is at most 256 MB.
        each = max(1, 2**25 // (grid.size * self.rows * self.bins))
        self.groups = [slice(v, v + each) for v in range(0, len(views), each)]
        self.interpolation = [
            self._sparse(weights[g], places[0][g], places[1][g]) for g in self.groups
        ]

    def _sparse(self, weights: np.ndarray, row: np.ndarray, place: np.ndarray) -> sparse.csr_array:
        """From each filtered (view, row, bin) to each pixel's (view, row)."""
        views, pixels = weights.shape
        view, pixel = np.indices(weights.shape)
        entries = []
        for r in (np.floor(row).astype(int) + k for k in range(min(2, self.rows))):
            for b in (np.floor(place).astype(int) + k for k in range(2)):
                value = weights * (1 - abs(row - r)) * (1 - abs(place - b))
                line = view * self.rows + np.minimum(r, self.rows - 1)
                column = line * self.filtered + np.minimum(b, self.filtered - 1)
                entries.append((value, pixel * views * self.rows + line, column))
        value, *index = (np.ravel(part) for part in zip(*entries, strict=True))
        lines = views * self.rows
        return sparse.csr_array((value, index), shape=(pixels * lines, lines * self.filtered))

    def __call__(self, cutoff: float) -> float:
        f = np.linspace(0, 1, len(self.ramp)) / cutoff
        kernel = fft.irfft(self.ramp * np.where(f < 1, (1 + np.cos(np.pi * f)) / 2, 0))
        gram, difference = None, 0.0
        for group, interpolation in zip(self.groups, self.interpolation, strict=True):
            filtering = kernel[self.lags[group]][:, None] * self.scale[group][:, :, None]
            whitened = self.whitened[group].ravel()
            matrix = (interpolation @ filtering.reshape(-1, self.bins)).reshape(-1, len(whitened)).T
            gram = linalg.blas.dsyrk(1.0, matrix, float(gram is not None), gram, 1, 1, 1)
            difference += linalg.blas.dgemv(1.0, matrix, whitened, trans=1)
        gram[np.diag_indices_from(gram)] += 1e-10 * np.trace(gram) / len(gram)
        factor = linalg.cho_factor(gram, lower=True, overwrite_a=True, check_finite=False)
        template = linalg.cho_solve(factor, difference, check_finite=False)
        return float(template @ difference / self.data_snr_squared)


@jax.jit
def _statistics(study: dh.Study, strip: Patch) -> tuple[jax.Array, ...]:
    scan, _ = scan_of(study)
    variance = scan.noise(strip).rays.variance
    return scan.difference(strip), variance, 1 / strip.rays().length(), data_snr_squared(scan)[0]

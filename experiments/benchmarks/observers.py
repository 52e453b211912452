"""Noisy ROI images beside filtering whole sinograms, and how channelized observers scale."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy import fft, sparse

import diffho as dh
from diffho.reconstruction.convolution import ramp_kernel

from .timing import cold_and_warm, once, print_table, warm

IMAGES = 3000


def filter_whole_sinograms(study: dh.Study) -> float:
    """Seconds for NumPy to add noise to each sinogram, filter it and backproject onto the ROI."""
    geometry, grid = jax.device_get((study.geometry, study.grid))
    mean = np.asarray(dh.Projector(study.geometry)(study.task.background))
    deviation = np.sqrt((np.exp(mean) + 1) * mean.size / float(study.measurement.photons))
    kernel = ramp_kernel(study.reconstruction.filter, study.geometry.views(), 0)
    response = fft.rfft(np.asarray(kernel)).real
    u = (np.arange(geometry.num_bins) - (geometry.num_bins - 1) / 2) * geometry.bin_size
    cosine = np.cos(np.arctan(u / geometry.source_to_detector))
    shadow = geometry.views().upright.shadow(
        *(np.broadcast_to(a, grid.shape).ravel() for a in grid.coordinates())
    )
    view, pixel = np.indices(shadow.bin.shape)
    period, left = 2 * (len(response) - 1), np.floor(shadow.bin).astype(int)
    backprojection = sum(
        sparse.csr_array(
            (
                (shadow.rows_per_mm**2 * (1 - abs(shadow.bin - b))).ravel(),
                (pixel.ravel(), (view * period + b).ravel()),
            ),
            shape=(grid.size, len(mean) * period),
        )
        for b in (left, left + 1)
    )
    rng = np.random.default_rng(0)

    def image() -> np.ndarray:
        noisy = (mean + deviation * rng.standard_normal(mean.shape)) * cosine
        return backprojection @ fft.irfft(fft.rfft(noisy, period) * response).ravel()

    return once(lambda: [image() for _ in range(IMAGES)])


def sampling_rows() -> Iterator[list[Any]]:
    study, key = dh.presets.microcalcification(), jax.random.key(0)
    baseline = filter_whole_sinograms(study)
    yield ["NumPy, whole sinograms", "", baseline, ""]
    for name, through_data in (("`sample_images`", False), ("with `through_data`", True)):
        cold, seconds = cold_and_warm(
            lambda through=through_data: dh.sample_images(
                study, key, IMAGES // 2, through_data=through
            )
        )
        yield [name, cold, seconds, f"{baseline / seconds:.1f}×"]


def channelized_rows() -> Iterator[list[Any]]:
    names = ["reconstruction.filter.cutoff", "observer.channels.fwhm"]
    for size in (32, 64, 128, 256):
        observer = dh.Channelized(dh.LaguerreGauss(10, 2.0))
        study = dh.presets.microcalcification().replace({"roi.size": size, "observer": observer})
        function = dh.function_of(study, names)
        seconds = warm(lambda f=function: f.value_and_grad(f.start))
        yield [f"{size}²", 1e3 * seconds, 1e6 * seconds / size**2]


def main() -> None:
    print_table(
        [f"{IMAGES:,} noisy 14² images", "first call (s)", "warm (s)", "faster"], sampling_rows()
    )
    header = ["ROI, 10 channels", "value and gradient (ms)", "per pixel (µs)"]
    print_table(header, channelized_rows())


if __name__ == "__main__":
    main()

"""Work that fills an accelerator: FDK of a large volume, and a long sweep."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import typer

import diffho as dh

from .timing import cold_and_warm, print_table


def rows(size: int, points: int) -> Iterator[list[Any]]:
    bins = 3 * size // 2
    geometry = dh.ConeBeam(
        458, 878, 360, num_bins=bins, bin_size=400 / bins, num_rows=bins, row_size=400 / bins
    )
    grid = dh.Grid((size,) * 3, pixel_size=170 / size)
    data, image = (
        jax.random.normal(jax.random.key(0), s, np.float32)
        for s in (geometry.data_shape, grid.shape)
    )
    fdk, projector = dh.FDK(), dh.Projector(geometry)
    voxels = dh.Voxels(image, grid.pixel_size)
    for name, run in {
        "FDK": lambda: fdk(data, geometry, grid),
        "FDK's transpose": lambda: fdk.transpose(image, geometry, grid),
        "voxel projection": lambda: projector(voxels),
        "its transpose": lambda: projector.transpose(data, grid),
    }.items():
        cold, seconds = cold_and_warm(run)
        rate = f"{360 * grid.size / seconds / 1e9:.3g} billion voxel updates/s"
        yield [f"{name}, {size}³, 360 views of {bins}², float32", cold, seconds, rate]
    study, axes = (
        dh.presets.microcalcification(),
        {"reconstruction.filter.cutoff": np.linspace(0.3, 2, points)},
    )
    cold, seconds = cold_and_warm(lambda: dh.sweep(study, axes, progress=False))
    yield [
        f"fan-beam sweep, {points:,} points, float64",
        cold,
        seconds,
        f"{points / seconds:,.0f} points/s",
    ]


def main(size: int = 512, points: int = 10_000) -> None:
    """The default volume takes many minutes on a small CPU; try --size 128 there."""
    print_table(["work", "first call (s)", "warm (s)", "rate"], rows(size, points))


if __name__ == "__main__":
    typer.run(main)

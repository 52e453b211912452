"""Timing and reporting shared by the benchmarks."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax


def once(function: Callable[[], Any]) -> float:
    """Seconds for one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def cold_and_warm(function: Callable[[], Any], budget: float = 1.0) -> tuple[float, float]:
    """Seconds for the first call, and the median of later ones over about `budget` seconds."""
    cold = once(function)
    times = [once(function)]
    while sum(times) < budget and len(times) < 1000:
        times.append(once(function))
    return cold, statistics.median(times)


def warm(function: Callable[[], Any], budget: float = 1.0) -> float:
    return cold_and_warm(function, budget)[1]


def hardware() -> str:
    devices = jax.devices()
    return (
        f"{len(devices)} × {devices[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"jax {jax.__version__}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table under a line that names the hardware, row by row as they arrive."""
    print(f"\n{hardware()}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)

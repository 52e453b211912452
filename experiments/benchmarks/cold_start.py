"""The main job as a whole process, beside a process that only starts JAX."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import typer

from .timing import once, print_table

ONLY_JAX = "import jax; jax.numpy.zeros(1).block_until_ready()"
SCRIPT = """
import diffho as dh
study = dh.presets.microcalcification().replace({{"roi.size": {size}}})
print(dh.optimize(study, {{"reconstruction.filter.cutoff": (0.1, 2.0)}}))
"""


def seconds(command: list[str], cache: str) -> float:
    environment = os.environ | {"DIFFHO_CACHE": cache}
    return once(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))


def rows(sizes: list[int], rounds: int) -> Iterator[list[float | str]]:
    program = str(Path(sys.executable).with_name("diffho"))
    for size in sizes:
        jobs = {
            "`diffho optimize`": [program, "optimize", "--set", f"roi.size={size}"],
            "Python script": [sys.executable, "-c", SCRIPT.format(size=size)],
        }
        for name, job in jobs.items():
            times = []
            for _ in range(rounds):
                with tempfile.TemporaryDirectory() as cache:
                    commands = ([sys.executable, "-c", ONLY_JAX], job, job)
                    times.append([seconds(command, cache) for command in commands])
            bare, cold, cached = map(statistics.median, zip(*times, strict=True))
            ratios = (f"{time:.2f} ({time / bare:.1f}×)" for time in (cold, cached))
            yield [f"{name}, {size}²", bare, *ratios]


def main(sizes: list[int] = typer.Argument(None), rounds: int = 5) -> None:  # noqa: B008
    """Median seconds at each ROI size; by default 14 and 19."""
    header = ["Job", "only JAX (s)", "empty cache (s)", "again (s)"]
    print_table(header, rows(sizes or [14, 19], rounds))


if __name__ == "__main__":
    typer.run(main)

"""Every feature through Python and the command line, cold and warm, on studies not tuned for."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import diffho as dh
from diffho.study.readings import dose_figures

from .timing import cold_and_warm, once, print_table

CUTOFF = "reconstruction.filter.cutoff"
# Views, bins, ROI side, sweep points and images. "large" is ten times "small" in data, pixels and
# images, and "long" in points.
SIZES = {
    "small": (72, 601, 11, 50, 100),
    "large": (360, 1201, 35, 50, 1000),
    "long": (72, 601, 11, 500, 100),
}


def head_scan(views: int, bins: int, side: int) -> dh.Study:
    return dh.Study(
        dh.FanBeam(
            595,
            1085,
            views,
            num_bins=bins,
            bin_size=600 / bins,
            offset=0.25,
            subsamples=4,
            detector="arc",
        ),
        dh.QuantumNoise(1e11),
        dh.Task(
            dh.Ellipse((80, 100), attenuation=0.02),
            dh.Ellipse((1, 1.3), attenuation=2e-3),
            position=(-31, 17),
        ),
        dh.FBP(dh.Cosine(0.9)),
        dh.ROI(side, pixel_size=400 / bins),
    )


def python_jobs(size: str, folder: Path) -> dict[str, Callable[[], Any]]:
    *shape, points, count = SIZES[size]
    study = head_scan(*shape)
    images = np.random.default_rng(0).normal(size=(2, count, 64, 64))
    for name, stack in zip(("present", "absent"), images, strict=True):
        np.save(folder / f"{name}.npy", stack)
    dh.save(study, folder / "study.toml")
    places = np.linspace(-50, 50, round(points**0.5))
    channels = dh.LaguerreGauss(5, 16)
    spectral = study.replace(
        {"measurement": dh.Polyenergetic(1e11, dh.Spectrum([40, 60, 80], [2, 3, 1]), blur=0.4)}
    )
    data = np.zeros(study.geometry.data_shape)
    tube = dh.TubeSpectrum(110, filters=[dh.Layer("aluminium", 6.0)], min_kvp=80, max_kvp=130)
    clinical = study.replace(
        {
            "measurement": dh.Polyenergetic(mas=200.0, spectrum=tube, num_energies=8),
            "geometry.row_size": 6.0,
            "task.background.material": "water",
        }
    )
    dh.save(clinical, folder / "clinical.toml")
    scattered = clinical.replace({"measurement.scatter": dh.Scatter()})
    counted = clinical.replace({"measurement.detector": dh.PhotonCounting([20, 50, 70])})
    cluttered = study.replace({"task.clutter": dh.PowerLaw(0.001, 2.0, 20.0, 4.0)})
    return {
        "evaluate": lambda: dh.evaluate(study),
        "optimize": lambda: dh.optimize(study, {CUTOFF: (0.1, 2)}, progress=False),
        "sweep": lambda: dh.sweep(study, {CUTOFF: np.linspace(0.3, 2, points)}, progress=False),
        "map": lambda: dh.efficiency_map(study, x=places, y=places, progress=False),
        "sensitivity": lambda: dh.sensitivity(study),
        "observe": lambda: dh.estimation.unknown_means(
            *(dh.io.read_images(folder / f"{name}.npy") for name in ("present", "absent")),
            channels=channels,
            pixel_size=1,
        ),
        "init": lambda: dh.io.to_toml(dh.load(folder / "study.toml")),
        "evaluate, channelized": lambda: dh.evaluate(
            study.replace({"observer": dh.Channelized(dh.Gabor.standard(0.5))})
        ),
        "evaluate, spectrum and blur": lambda: dh.evaluate(spectral),
        "least_dose": lambda: dh.least_dose(study, 0.9),
        "dose": lambda: dose_figures(clinical),
        "evaluate, scatter": lambda: dh.evaluate(scattered),
        "evaluate, three bins": lambda: dh.evaluate(counted),
        "snr, clutter": lambda: dh.snr(cluttered),
        "report": lambda: dh.report(study, folder / "page.html"),
        "sample_images": lambda: dh.sample_images(study, jax.random.key(0), count),
        "task_transfer_function": lambda: dh.task_transfer_function(study),
        "FBP onto 400²": lambda: study.reconstruction(
            data, study.geometry, dh.Grid((400, 400), pixel_size=0.5)
        ),
    }


def command_lines(size: str) -> dict[str, str]:
    points = SIZES[size][3]
    places = f"-50:50:{round(points**0.5)}"
    return {
        name: f"{name} study.toml"
        for name in ("evaluate", "optimize", "sensitivity", "init", "report")
    } | {
        "sweep": f"sweep study.toml --over {CUTOFF}=0.3:2:{points}",
        "map": f"map study.toml --x={places} --y={places}",
        "dose": "dose clinical.toml",
        "observe": "observe --present present.npy --absent absent.npy",
    }


def rows(size: str) -> Iterator[list[Any]]:
    with tempfile.TemporaryDirectory() as name:
        folder, lines = Path(name), command_lines(size)
        environment = os.environ | {"DIFFHO_CACHE": str(folder / "cache")}

        def command(line: str) -> None:
            program = Path(sys.executable).with_name("diffho")
            subprocess.run(
                [program, *line.split()],
                cwd=folder,
                env=environment,
                check=True,
                capture_output=True,
            )

        for feature, job in python_jobs(size, folder).items():
            if size == "long" and feature not in ("sweep", "map"):
                continue
            times: list[Any] = list(cold_and_warm(job, 0.2))
            for _ in range(2):
                times.append(once(lambda f=feature: command(lines[f])) if feature in lines else "")
            yield [feature, *times]


def main() -> None:
    for size in sys.argv[1:] or SIZES:
        jax.clear_caches()
        header = [f"{size} (s)", "Python, cold", "warm", "command, cold", "cached"]
        print_table(header, rows(size))


if __name__ == "__main__":
    main()

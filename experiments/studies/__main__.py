"""Run the design studies: python -m experiments.studies [NAME…] [--quick] [--output results]."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

NAMES = (
    "free-form-filter",
    "current-and-bowtie",
    "spectrum",
    "patient-size",
    "view-angles",
    "slice-thickness",
    "cone-angle",
    "current-and-penalty",
    "dose-in-clutter",
    "tomosynthesis-arc",
    "helical-pitch",
    "c-arm-tilt",
    "energy-channels",
)


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}; by default all.")
    ] = None,
    quick: Annotated[bool, typer.Option(help="Fewer positions, steps and comparisons.")] = False,
    output: Annotated[Path, typer.Option(help="Folder for plots and numbers.")] = Path("results"),
) -> None:
    """Print and save each study's gains, on the training and on the held-out positions."""
    if unknown := [name for name in names or () if name not in NAMES]:
        raise typer.BadParameter(f"No study is named {unknown[0]}; choose from {', '.join(NAMES)}.")
    for name in names or NAMES:
        module = importlib.import_module(f".{name.replace('-', '_')}", __package__)
        print(f"\n## {name}: {module.__doc__}\n", flush=True)
        report = module.run(quick)
        print(report, flush=True)
        report.save(output, name)


if __name__ == "__main__":
    typer.run(main)
